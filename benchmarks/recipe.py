"""The Fashion-MNIST recipe from the command to its last evaluation, with empty caches, beside a PyTorch script.

    python -m benchmarks.recipe

It exits with 1 if our accuracy is under 93%, or if our loss curve has left the stored one.

    python -m benchmarks.recipe --compare comms.local_steps=16 comms.compression=powersgd --seeds 3

runs the recipe as it is and with each change, without PyTorch. It exits with 1 if a change costs over 0.3 points.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from benchmarks.racing import ROOT, Runner, empty_caches, outcome, race

RECIPE = ROOT / "configs" / "recipes" / "fashion-mnist.yaml"
CURVE = Path(__file__).with_name("recipe-loss.json")  # the mean of each epoch's logged losses
CURVE_TOLERANCE = 0.15  # of each; another rounding sends a run its own way, and ten batches make a rough mean
ACCURACY = 0.93
LARGEST_LOSS = 0.003  # of accuracy, to a change that is meant only to save time


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--peer", choices=["eager", "compile", "none"], default="eager", help="PyTorch's mode")
    parser.add_argument("--store", action="store_true", help="make this run's loss curve the stored one")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="change our spec")
    parser.add_argument("--compare", nargs="+", metavar="CHANGE", help="each is one KEY=VALUE, or several with spaces")
    parser.add_argument("--seeds", type=int, default=3, help="how many --compare takes the mean of")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        if options.compare:
            sys.exit(0 if _compare(options.compare, options.set, options.seeds, scratch, empty_caches(scratch)) else 1)
        runners = {"fusefleet": Runner.ours(scratch / "1", RECIPE, *(f"--set={change}" for change in options.set))}
        if options.peer != "none":
            runners[f"PyTorch, {options.peer}"] = Runner.peer(scratch / "2", "benchmarks.peer_recipe", options.peer)
        race(runners)
        events, accuracy = outcome(scratch / "1" / "run")
    sys.exit(0 if _follows_curve(events, options.store) and accuracy >= ACCURACY else 1)


def _compare(changes: list[str], common: list[str], seeds: int, scratch: Path, caches: dict[str, str]) -> bool:
    def accuracy(change: str, seed: int) -> float:
        out = Path(tempfile.mkdtemp(dir=scratch)) / "run"
        keys = [f"--set={key}" for key in (*common, *change.split(), f"seed={seed}")]
        command = [sys.executable, "-m", "fusefleet.cli", "train", RECIPE, "--out", out, *keys]
        subprocess.run(command, cwd=ROOT, stdout=subprocess.DEVNULL, env=os.environ | caches, check=True)
        return outcome(out)[1]

    means: list[float] = []
    print("| change | by seed | mean | points gained |\n|---|---|---|---|")
    for change in ("", *changes):
        reached = [accuracy(change, seed) for seed in range(seeds)]
        means.append(mean := statistics.mean(reached))
        each = ", ".join(f"{one:.2%}" for one in reached)
        print(f"| {change or 'none'} | {each} | {mean:.2%} | {100 * (mean - means[0]):+.2f} |", flush=True)
    return round(means[0] - min(means), 9) <= LARGEST_LOSS


def _follows_curve(events: list[dict], store: bool) -> bool:
    losses = defaultdict(list)
    for event in events:
        if event["type"] == "step":
            losses[event["epoch"]].append(event["loss"])
    curve = [round(statistics.mean(epoch), 4) for epoch in losses.values()]
    if store:
        CURVE.write_text(json.dumps(curve) + "\n")
    stored = json.loads(CURVE.read_text())
    print(f"loss by epoch: {curve}\nstored:        {stored}")
    return all(abs(loss / known - 1) <= CURVE_TOLERANCE for loss, known in zip(curve, stored, strict=True))


if __name__ == "__main__":
    main()
