"""Which splits of this machine to try, and the timing of one. They run one after another, to need little memory."""

import re
import statistics
from dataclasses import dataclass, replace

import psutil

from fusefleet.cli.bench.contestant import BenchConfig, ContestantError, Workload, started
from fusefleet.cli.bench.trainers import spec_of
from fusefleet.configs.errors import InputError
from fusefleet.system.topology import Topology, read_memory, resolve_fleet
from fusefleet.trainer.inspection.check import check_job

TURNS = 5
_PEER_MEMORY = 3  # the room that PyTorch is given, in multiples of our estimate
_MANY_CORES = 16  # from here on, a small model may be faster on half of them


@dataclass(frozen=True)
class Trial:
    trainer: str
    ranks: int
    threads: int
    precision: str
    images_per_s: float | None = None  # the median of the turns
    turns: tuple[float, ...] = ()
    version: str | None = None  # PyTorch's
    problem: str | None = None  # why it was not timed


def parse_split(text: str) -> tuple[int, int]:
    if not (found := re.fullmatch(r"([1-9]\d{0,3})[x×]([1-9]\d{0,3})", text)):
        raise InputError(f"--fleet takes RANKSxTHREADS, such as 2x8, not {text!r}")
    return int(found[1]), int(found[2])


def splits_for(topology: Topology, batch: int) -> list[tuple[int, int]]:
    """(ranks, threads): what `auto` takes, one rank for each cache domain, and a few ranks. Each has two samples."""
    cores = topology.usable_cores
    counts = {1, 2, 4, len(topology.domains)}
    splits = {(ranks, cores // ranks) for ranks in counts if cores % ranks == 0 and 2 * ranks <= batch}
    splits |= {(1, cores), resolve_fleet("auto", "auto", batch, topology)}
    return sorted(splits | ({(1, cores // 2)} if cores >= _MANY_CORES else set()))


def busy_share(topology: Topology) -> float:
    """How much of these CPUs other programs are using."""
    by_cpu = psutil.cpu_percent(0.2, percpu=True)
    return min(sum(by_cpu[cpu] for cpu in topology.cpus if cpu < len(by_cpu)) / (100 * len(topology.cores)), 1)


def check_case(case: Workload) -> None:
    try:
        check_job(spec_of(case, BenchConfig("fusefleet", threads=1)))
    except InputError as error:
        raise InputError(f"{case}: {error}") from None


def run_trial(case: Workload, entry: BenchConfig, seconds: float) -> Trial:
    trial = Trial(entry.trainer, entry.ranks, entry.threads, entry.precision)
    try:
        needed = check_job(spec_of(case, entry))["memory_bytes"] * (1 if entry.trainer == "fusefleet" else _PEER_MEMORY)
        if needed > read_memory():
            return replace(trial, problem=f"it may need {needed / 2**30:,.0f} GiB of memory")
        with started(case, entry) as contestant:
            trial = replace(trial, version=contestant.facts.get("version"))
            if entry.precision == "bf16" and not contestant.facts.get("has_bf16", True):
                return replace(trial, problem="it has no fast bf16 on this CPU")  # a step could take many minutes
            steps = contestant.steps_in(seconds / TURNS)
            turns = tuple(case.batch / contestant.take_steps(steps) for _ in range(TURNS))
    except (ContestantError, InputError) as error:
        return replace(trial, problem=" ".join(str(error).split()))
    return replace(trial, images_per_s=statistics.median(turns), turns=turns)
