"""The Fashion-MNIST recipe from the command to its last evaluation, with empty caches, beside a PyTorch script.

    python -m benchmarks.recipe

The two take turns of a few seconds while the other is frozen, so a machine whose speed drifts treats them alike. It
exits with 1 if our accuracy is under 93%, or if our loss curve has left the stored one.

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
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from fusefleet.checkpoints.run_folder import RunFolder
from fusefleet.cli.bench.contestant import TUNED_MALLOC
from fusefleet.trainer.data import fashion_mnist

ROOT = Path(__file__).parents[1]
RECIPE = ROOT / "configs" / "recipes" / "fashion-mnist.yaml"
CURVE = Path(__file__).with_name("recipe-loss.json")  # the mean of each epoch's logged losses
CURVE_TOLERANCE = 0.15  # of each; another rounding sends a run its own way, and ten batches make a rough mean
ACCURACY = 0.93
LARGEST_LOSS = 0.003  # of accuracy, to a change that is meant only to save time


@dataclass
class Runner:
    process: psutil.Popen
    turn_seconds: float
    seconds: float = 0

    def take_turn(self) -> None:
        start = time.perf_counter()
        self.to_all(psutil.Process.resume)
        try:
            if status := self.process.wait(self.turn_seconds):
                sys.exit(f"{self.process.args} ended with status {status}")
        except psutil.TimeoutExpired:
            self.to_all(psutil.Process.suspend)
        self.seconds += time.perf_counter() - start

    def to_all(self, act: Callable[[psutil.Process], None]) -> None:
        """Each is acted on before its children are listed, so that none that it starts is missed."""
        family = [psutil.Process(self.process.pid)] if self.process.poll() is None else []
        for process in family:
            with suppress(psutil.NoSuchProcess):
                act(process)
                family += process.children()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--peer", choices=["eager", "compile", "none"], default="eager", help="PyTorch's mode")
    parser.add_argument("--store", action="store_true", help="make this run's loss curve the stored one")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="change our spec")
    parser.add_argument("--compare", nargs="+", metavar="CHANGE", help="each is one KEY=VALUE, or several with spaces")
    parser.add_argument("--seeds", type=int, default=3, help="how many --compare takes the mean of")
    options, data = parser.parse_args(), fashion_mnist.locate()
    with tempfile.TemporaryDirectory() as folder, ExitStack() as held:
        scratch = Path(folder)
        (scratch / "data").mkdir()
        (scratch / "data" / "fashion-mnist").symlink_to(data)  # neither downloads
        caches = {"FUSEFLEET_CACHE": folder, "TORCHINDUCTOR_CACHE_DIR": f"{folder}/torch", "TMPDIR": folder}
        if options.compare:
            sys.exit(0 if _compare(options.compare, options.set, options.seeds, scratch, caches) else 1)

        def start(name: str, turn_seconds: float, arguments: list[str | Path], environment: dict[str, str]) -> Runner:
            log = held.enter_context((scratch / name).open("w"))
            command = [sys.executable, "-m", *arguments]
            runner = Runner(psutil.Popen(command, cwd=ROOT, stdout=log, env=os.environ | environment), turn_seconds)
            held.callback(runner.to_all, psutil.Process.kill)
            runner.take_turn()
            return runner

        changes = [f"--set={change}" for change in options.set]
        runners = [start("ours", 10, ["fusefleet.cli", "train", RECIPE, "--out", scratch / "run", *changes], caches)]
        if options.peer != "none":  # longer turns, so that both last about as many
            script = ["benchmarks.peer_recipe", data, *["--compile"] * (options.peer == "compile")]
            runners.append(start("peer", 25, script, caches | TUNED_MALLOC))
        while running := [runner for runner in runners if runner.process.poll() is None]:
            for runner in running:
                runner.take_turn()

        events, accuracy = _outcome(scratch / "run")
        print(f"fusefleet: {accuracy:.2%} in {runners[0].seconds:.0f} s")
        for peer in runners[1:]:
            reached = float((scratch / "peer").read_text().split()[-1])
            print(f"PyTorch, {options.peer}: {reached:.2%} in {peer.seconds:.0f} s")
            print(f"our share of its time: {runners[0].seconds / peer.seconds:.2f}")
    sys.exit(0 if _follows_curve(events, options.store) and accuracy >= ACCURACY else 1)


def _compare(changes: list[str], common: list[str], seeds: int, scratch: Path, caches: dict[str, str]) -> bool:
    def accuracy(change: str, seed: int) -> float:
        out = Path(tempfile.mkdtemp(dir=scratch)) / "run"
        keys = [f"--set={key}" for key in (*common, *change.split(), f"seed={seed}")]
        command = [sys.executable, "-m", "fusefleet.cli", "train", RECIPE, "--out", out, *keys]
        subprocess.run(command, cwd=ROOT, stdout=subprocess.DEVNULL, env=os.environ | caches, check=True)
        return _outcome(out)[1]

    means: list[float] = []
    print("| change | by seed | mean | points gained |\n|---|---|---|---|")
    for change in ("", *changes):
        reached = [accuracy(change, seed) for seed in range(seeds)]
        means.append(mean := statistics.mean(reached))
        each = ", ".join(f"{one:.2%}" for one in reached)
        print(f"| {change or 'none'} | {each} | {mean:.2%} | {100 * (mean - means[0]):+.2f} |", flush=True)
    return round(means[0] - min(means), 9) <= LARGEST_LOSS


def _outcome(out: Path) -> tuple[list[dict], float]:
    """A run's events and its last accuracy."""
    events = RunFolder(next(out.glob("coordinator/jobs/*/run"))).read_events()
    return events, [event["accuracy"] for event in events if event["type"] == "eval"][-1]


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
