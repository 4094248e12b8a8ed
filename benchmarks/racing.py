"""Whole commands that take turns of a few seconds while the others are frozen, so that a machine whose speed drifts
treats them alike."""

import os
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from fusefleet.cli.bench.contestant import TUNED_MALLOC
from fusefleet.run_folder.folder import RunFolder
from fusefleet.trainer.data import fashion_mnist

ROOT = Path(__file__).parents[1]


@dataclass
class Runner:
    """`python -m` with these arguments, and with caches of its own in `folder`."""

    folder: Path
    arguments: Sequence[str | Path]
    turn_seconds: float
    seconds: float = 0

    @classmethod
    def ours(cls, folder: Path, *arguments: str | Path, turn_seconds: float = 10) -> "Runner":
        return cls(folder, ["fusefleet.cli", "train", *arguments, "--out", folder / "run"], turn_seconds)

    @classmethod
    def peer(cls, folder: Path, script: str, mode: str) -> "Runner":
        """It has longer turns, so that both last about as many."""
        return cls(folder, [script, fashion_mnist.locate(), *["--compile"] * (mode == "compile")], 25)

    @property
    def is_ours(self) -> bool:
        return self.arguments[0] == "fusefleet.cli"

    @property
    def accuracy(self) -> float:
        return outcome(self.folder / "run")[1] if self.is_ours else float((self.folder / "log").read_text().split()[-1])

    def start(self, held: ExitStack) -> None:
        environment = os.environ | empty_caches(self.folder) | ({} if self.is_ours else TUNED_MALLOC)
        log = held.enter_context((self.folder / "log").open("w"))
        self.process = psutil.Popen([sys.executable, "-m", *self.arguments], cwd=ROOT, stdout=log, env=environment)
        held.callback(self._to_all, psutil.Process.kill)

    def take_turn(self) -> None:
        start = time.perf_counter()
        self._to_all(psutil.Process.resume)
        try:
            if status := self.process.wait(self.turn_seconds):
                sys.exit(f"{self.process.args} ended with status {status}")
        except psutil.TimeoutExpired:
            self._to_all(psutil.Process.suspend)
        self.seconds += time.perf_counter() - start

    def _to_all(self, act: Callable[[psutil.Process], None]) -> None:
        """Each is acted on before its children are listed, so that none that it starts is missed."""
        family = [psutil.Process(self.process.pid)] if self.process.poll() is None else []
        for process in family:
            with suppress(psutil.NoSuchProcess):
                act(process)
                family += process.children()


def race(runners: dict[str, Runner]) -> None:
    """Prints each one's accuracy and time, and the first one's share of each other's time."""
    with ExitStack() as held:
        for runner in runners.values():
            runner.start(held)
            runner.take_turn()
        while running := [runner for runner in runners.values() if runner.process.poll() is None]:
            for runner in running:
                runner.take_turn()
    first = next(iter(runners.values()))
    for name, runner in runners.items():
        share = "" if runner is first else f"; the first took {first.seconds / runner.seconds:.2f} of that"
        print(f"{name}: {runner.accuracy:.2%} in {runner.seconds:.0f} s{share}")


def empty_caches(folder: Path) -> dict[str, str]:
    """They hold only Fashion-MNIST, so that nobody's time has its download."""
    (folder / "data").mkdir(parents=True)
    (folder / "data" / "fashion-mnist").symlink_to(fashion_mnist.locate())
    return {"FUSEFLEET_CACHE": str(folder), "TORCHINDUCTOR_CACHE_DIR": f"{folder}/torch", "TMPDIR": str(folder)}


def outcome(out: Path) -> tuple[list[dict], float]:
    """A run's events and its last accuracy."""
    events = RunFolder(next(out.glob("coordinator/jobs/*/run"))).read_events()
    return events, [event["accuracy"] for event in events if event["type"] == "eval"][-1]
