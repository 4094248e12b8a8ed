"""Strikes jobs with faults until there have been enough, and then checks what has become of each."""

import itertools
import random
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from tests.api.harness import processes_under
from tests.soak import faults
from tests.soak.faults import Missed, TakenForStall, Victim
from tests.soak.moments import Moment, evaluation, launch, loading, training
from tests.soak.rig import Rig, open_rig
from tests.soak.workloads import WORKLOADS, Jobs, Sweeps

MAX_MISSES = 20  # in a row
FAULTS_PER_STALL = 25  # one in so many may be taken for a stall, and two more; but no fault twice

# Each kind takes its moments in turn. A rank that is stopped before its first heartbeat is missed only after 2 minutes.
_MOMENTS: dict[Callable[[Victim], str], tuple[Moment, ...]] = {
    faults.killed_rank: (launch, training, loading, evaluation),
    faults.stopped_rank: (evaluation, training, loading),
    faults.killed_launcher: (loading, training, launch, evaluation),
    faults.killed_coordinator: (training, launch, evaluation, loading),
    faults.kill_in_checkpoint: (training,),
    faults.full_disk: (training, loading, evaluation, launch),
}
FAULTS = {fault.__name__: fault for fault in _MOMENTS}


@dataclass(frozen=True)
class Outcome:
    struck: Counter[str]
    moments: Counter[str]
    stalls: list[str]  # of the faults that were taken for one, and so were struck again
    jobs: int


def soak(folder: Path, kinds: Sequence[str], count: int, seed: int, workload: str = "plain") -> Outcome:
    """Raises an AssertionError at the first thing that is not as it should be."""
    chance, stalls = random.Random(seed), list[str]()
    turns = {kind: itertools.cycle(_MOMENTS[FAULTS[kind]]) for kind in kinds}
    plan = [(kind, next(turns[kind])) for kind in itertools.islice(itertools.cycle(kinds), count)]
    chance.shuffle(plan)
    with open_rig(folder, with_small_disk="full_disk" in kinds) as rig:
        spec = WORKLOADS[workload](rig.data)
        jobs = (Sweeps if "sweep" in spec else Jobs)(rig, spec)
        for number, (kind, moment) in enumerate(plan, 1):
            report = _strike(rig, jobs, kind, moment, stalls, seed=chance.random()).splitlines()[0]
            print(
                f"{number:3} {kind:18} {moment.__name__:10} {workload} {len(jobs.ids) - 1}, {report[:150]}", flush=True
            )
            assert len(stalls) <= 2 + count // FAULTS_PER_STALL, f"too many faults were taken for stalls: {stalls}"
            jobs.check_none_is_lost()
        jobs.check_results()
        assert processes_under(rig.home.path) == psutil.Process(rig.coordinator.pid).children(recursive=True) == []
        assert list(rig.home.path.rglob(".step-*.partial")) == []
        assert "Traceback" not in rig.logs()
        ended = sum(1 for _ in rig.client.jobs())
    struck, moments = Counter(kind for kind, _ in plan), Counter(moment.__name__ for _, moment in plan)
    return Outcome(struck, moments, stalls, ended)


def _strike(rig: Rig, jobs: Jobs, kind: str, moment: Moment, stalls: list[str], seed: float) -> str:
    """Adds to `stalls` if the fault is taken for one."""
    before = len(stalls)
    for _ in range(MAX_MISSES):
        victim = None
        try:
            victim = moment(rig, jobs.running(), random.Random(seed))
            return f"after step {victim.job.step}: {FAULTS[kind](victim)}"
        except TakenForStall as stall:
            stalls.append(f"{kind} in {moment.__name__}: {stall}")
            print(f"    taken for a stall, and struck again: {stalls[-1]}", flush=True)
            assert len(stalls) == before + 1, f"a fault was twice taken for a stall: {stalls[-1]}"
        except (Missed, psutil.NoSuchProcess):
            if victim:
                victim.release()
    raise AssertionError(f"{kind} found no moment to strike in {moment.__name__}")
