"""What early stopping saves, and what passes between trials. It exits with 1 if a goal is missed.

    python -m benchmarks.sweep

Both sweeps take the same 24 random pairs of rate and weight decay, on a short Fashion-MNIST run. One runs them all to
the end, and the other stops weak ones by ASHA. Each trial has one core.
"""

import argparse
import secrets
import statistics
import sys
import tempfile
from pathlib import Path

from fusefleet.api.server import serving
from fusefleet.api.settings import Settings
from fusefleet.client import Client, Sweep
from fusefleet.system.topology import read_topology

MAX_POINTS, MAX_SHARE, MAX_GAP_S = 0.5, 0.4, 2.0
PARAMETERS = {
    "train.optimizer.lr": {"log_uniform": [0.003, 1]},
    "train.optimizer.weight_decay": {"log_uniform": [1e-5, 1e-2]},
}


def gaps(client: Client, sweep: Sweep, cores: int, last: str) -> list[float]:
    """From each trial's `last` event, a step or an evaluation, to the first step of the one that takes its core."""
    events = [client.events(row["job"]) for row in sweep.trials]
    firsts = sorted(next(one["time"] for one in own if one["type"] == "step") for own in events)
    lasts = sorted(max(one["time"] for one in own if one["type"] == last) for own in events)
    return [first - last for first, last in zip(firsts[cores:], lasts, strict=False)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=468, help="of 128 images")
    parser.add_argument("--seed", type=int, default=0)
    options, cores, token = parser.parse_args(), read_topology().usable_cores, secrets.token_hex(16)
    spec = {
        "seed": options.seed,
        "model": {"arch": "airnet_s"},
        "data": {"builtin": "fashion-mnist"},
        "train": {"steps": options.steps, "batch_size": 128, "log_every": 1, "reproducible": True},
        "fleet": {"ranks": 1, "threads": 1},
    }
    search = {"parameters": PARAMETERS, "trials": 24, "sampler": "random", "parallel": cores}
    with (
        tempfile.TemporaryDirectory() as home,
        serving(Settings(home=Path(home), token=token)) as url,
        Client(url, token) as client,
    ):
        client.wait(client.submit(spec | {"train": spec["train"] | {"steps": 1}}).id)  # which fills the caches
        full, asha = (
            client.wait_for_sweep(client.submit_sweep(spec | {"sweep": search | {"stopping": stopping}}).id)
            for stopping in ("none", "asha")
        )
        between, after_eval = (gaps(client, full, cores, last) for last in ("step", "eval"))
    steps = [sum(row["steps"] for row in sweep.trials) for sweep in (full, asha)]
    for name, sweep, taken in zip(("in full", "ASHA"), (full, asha), steps, strict=True):
        seconds = (sweep.finished_at - sweep.created_at).total_seconds()
        print(
            f"{name}: {sweep.best['score']:.2%} by trial {sweep.best['trial']}, in {taken:,} steps and {seconds:.0f} s"
        )
    points, share, gap = (
        100 * (full.best["score"] - asha.best["score"]),
        steps[1] / steps[0],
        statistics.median(between),
    )
    print(f"ASHA is {points:.2f} points behind, in {share:.2f} of the steps")
    print(f"between trials, with evaluating and saving: {gap:.2f} s at the median, {max(between):.2f} s at most")
    print(f"without the last evaluation, of 10,000 images: {statistics.median(after_eval):.2f} s at the median")
    sys.exit(0 if points <= MAX_POINTS and share <= MAX_SHARE and gap < MAX_GAP_S else 1)


if __name__ == "__main__":
    main()
