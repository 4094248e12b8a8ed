"""The comparisons. Each takes a case and gives one row of figures."""

import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.library_models import USUAL
from benchmarks.photos import write_jpegs
from benchmarks.trainers import started
from fusefleet.cli.bench.contestant import WARM_UP_STEPS, BenchConfig, Contestant, Workload
from fusefleet.cli.bench.trainers import BATCHES

Row = dict[str, Any]


@dataclass(frozen=True)
class Rules:
    threads: int
    precision: str
    rounds: int
    turn_seconds: float
    peers: tuple[str, ...]  # PyTorch's modes: eager, compile

    @property
    def ours(self) -> BenchConfig:
        return BenchConfig("fusefleet", self.threads, self.precision)

    def peer(self, mode: str) -> BenchConfig:
        return BenchConfig(mode, self.threads, self.precision, tuned_malloc=True)


def speed(case: Workload, rules: Rules) -> Row:
    """Speed and peak memory against the fastest of PyTorch's modes, and for volumes of its layouts too."""
    peers = {mode: rules.peer(mode) for mode in rules.peers}
    if case.is_volume:
        peers |= {f"{mode} NCDHW": replace(entry, channels_last=False) for mode, entry in peers.items()}
    entries = {"fusefleet": rules.ours} | peers
    if rules.precision != "fp32":
        entries["our float32"] = replace(rules.ours, precision="fp32")
    runs = _race(case, entries, rules)
    ours = runs["fusefleet"]
    best = max(peers, key=lambda mode: runs[mode]["images_per_s"])
    with started(case, replace(peers[best], trainer="eager", tuned_malloc=False)) as plain:
        plain.take_steps(2 * WARM_UP_STEPS)
        plain_mib = plain.peak_mib()
    return _compare(runs, "fusefleet", best) | {
        "memory_ratio": ours["peak_mib"] / runs[best]["peak_mib"],
        # A CUDA build of PyTorch is larger on import than one for the CPU, which should not count against it.
        "memory_ratio_above_imports": _above_imports(ours) / _above_imports(runs[best]),
        "default_malloc_mib": plain_mib,
        "default_malloc_ratio": ours["peak_mib"] / plain_mib,
    }


def threads(case: Workload, rules: Rules) -> Row:
    """All threads against one."""
    runs = _race(case, {"all threads": rules.ours, "one thread": replace(rules.ours, threads=1)}, rules)
    return _compare(runs, "all threads", "one thread")


def guard(case: Workload, rules: Rules) -> Row:
    """With the guard against without."""
    runs = _race(case, {"guard on": rules.ours, "guard off": replace(rules.ours, guard=False)}, rules)
    return _compare(runs, "guard on", "guard off")


def recompute(case: Workload, rules: Rules) -> Row:
    """In two thirds of the network's memory, against keeping every tensor."""
    runs = _race(case, {"recomputing": replace(rules.ours, memory_share=2 / 3), "keeping": rules.ours}, rules)
    return _compare(runs, "recomputing", "keeping") | {"peaks_mib": [run["peak_mib"] for run in runs.values()]}


def images(case: Workload, rules: Rules) -> Row:
    """From a folder of JPEGs, augmented and once they are cached, against synthetic data."""
    with tempfile.TemporaryDirectory() as folder:
        write_jpegs(
            Path(folder), 16 * case.batch, case.sides if case.sides[0] < 64 else (500, 375), min(case.classes, 10)
        )
        runs = _race(case, {"JPEGs": replace(rules.ours, folder=folder), "synthetic": rules.ours}, rules)
    return _compare(runs, "JPEGs", "synthetic")


def inference(case: Workload, rules: Rules) -> Row:
    """Batched inference against onnxruntime."""
    entries = {
        "fusefleet": BenchConfig("inference", rules.threads),
        "onnxruntime": BenchConfig("onnxruntime", rules.threads),
    }
    return _compare(_race(case, entries, rules), *entries)


def start(case: Workload, rules: Rules) -> Row:
    """Seconds from a process's birth to the end of its first step (empty caches), or to its start (warm ones)."""
    row = {
        "cold_first_step_s": _first_step(case, rules.ours)[1],
        "warm_ready_s": _first_step(case, rules.ours)[0],
    }
    if "compile" in rules.peers:
        row["compile_cold_first_step_s"] = _first_step(case, rules.peer("compile"))[1]
    return row


CONTESTS: dict[str, Callable[[Workload, Rules], Row]] = {
    contest.__name__: contest for contest in (speed, threads, guard, recompute, images, inference, start)
}


def prepared(case: Workload, folder: Path, cold: bool) -> tuple[Workload, float]:
    """With empty caches if `cold`. A library's model gets its file, and the seconds that a new process took for it."""
    folder.mkdir()
    case, birth = replace(case, caches=str(folder) if cold else None), time.perf_counter()
    if case.model not in USUAL:
        return case, 0
    file = str(folder / "net.safetensors")
    command = [sys.executable, "-m", "benchmarks.library_models", case.model, "x".join(map(str, case.sides)), file]
    subprocess.run(command, cwd=Path(__file__).parents[1], check=True)
    seconds, arrays = time.perf_counter() - birth, _write_volumes(case, folder) if case.is_volume else None
    return replace(case, file=file, arrays=arrays), seconds


def _write_volumes(case: Workload, folder: Path) -> str:
    """Random bytes and labels, as PyTorch gets."""
    rng, shape, path = np.random.default_rng(0), (BATCHES * case.batch, *case.sides), folder / "volumes.npz"
    images, labels = rng.integers(256, size=(*shape, case.channels)), rng.integers(case.classes, size=shape)
    arrays: dict[str, Any] = {"train/images": images.astype(np.uint8), "train/labels": labels.astype(np.uint8)}
    np.savez(path, **arrays)
    return str(path)


def _above_imports(run: Row) -> float:
    return run["peak_mib"] - run["imported_mib"]


def _first_step(case: Workload, entry: BenchConfig) -> tuple[float, float]:
    """When the first step begins and ends."""
    birth = time.perf_counter()
    with started(case, entry) as contestant:
        ready = time.perf_counter() - birth
        return ready, ready + contestant.take_steps(1)


def _race(case: Workload, entries: dict[str, BenchConfig], rules: Rules) -> dict[str, Row]:
    """The entries take turns, so that a machine whose speed drifts treats them alike."""
    with ExitStack() as stack:
        field = {name: stack.enter_context(_warm(case, entry)) for name, entry in entries.items()}
        steps = {name: contestant.steps_in(rules.turn_seconds) for name, contestant in field.items()}
        rates: dict[str, list[float]] = {name: [] for name in field}
        for number in range(rules.rounds):
            for name in list(field)[:: -1 if number % 2 else 1]:
                rates[name].append(case.batch / field[name].take_steps(steps[name]))
        return {
            name: {"images_per_s": statistics.median(rates[name]), "rounds": rates[name], "peak_mib": one.peak_mib()}
            | one.facts
            for name, one in field.items()
        }


def _warm(case: Workload, entry: BenchConfig) -> AbstractContextManager[Contestant]:
    """A contestant whose caches an earlier process has filled, so that compiling is no part of its peak memory."""
    if entry.trainer != "eager" and not (entry.trainer == "compile" and case.caches):  # `start` has filled those
        with started(case, entry) as primer:
            primer.take_steps(1)
    return started(case, entry)


def _compare(runs: dict[str, Row], subject: str, baseline: str) -> Row:
    ratios = [a / b for a, b in zip(runs[subject]["rounds"], runs[baseline]["rounds"], strict=True)]
    return {
        "subject": subject,
        "baseline": baseline,
        "ratio": statistics.median(ratios),
        "ratio_range": [min(ratios), max(ratios)],
        "runs": runs,
    }
