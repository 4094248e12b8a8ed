"""Strikes jobs with faults until there have been enough, and then checks what has become of each."""

import itertools
import random
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from fusefleet.client import Job
from tests.api.harness import bits, processes_under, stopped, tiny_spec
from tests.soak import faults
from tests.soak.faults import Missed, TakenForStall, Victim
from tests.soak.moments import STEPS, Moment, evaluation, launch, loading, training
from tests.soak.rig import Rig, open_rig

STALL_S = 2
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


def soak(folder: Path, kinds: Sequence[str], count: int, seed: int) -> Outcome:
    """Raises an AssertionError at the first thing that is not as it should be."""
    chance, stalls = random.Random(seed), list[str]()
    turns = {kind: itertools.cycle(_MOMENTS[FAULTS[kind]]) for kind in kinds}
    plan = [(kind, next(turns[kind])) for kind in itertools.islice(itertools.cycle(kinds), count)]
    chance.shuffle(plan)
    with open_rig(folder, with_small_disk="full_disk" in kinds) as rig:
        # It goes first, and so has compiled the kernels before any job has a short `stall_seconds`.
        undisturbed = stopped(rig.client, rig.client.submit(_spec(stall_seconds=300)))
        assert (undisturbed.state, undisturbed.restarts) == ("succeeded", 0), undisturbed
        jobs = [undisturbed]
        for number, (kind, moment) in enumerate(plan, 1):
            report = _strike(rig, jobs, kind, moment, stalls, seed=chance.random()).splitlines()[0]
            print(f"{number:3} {kind:18} {moment.__name__:10} job {len(jobs) - 1}, {report[:150]}", flush=True)
            assert len(stalls) <= 2 + count // FAULTS_PER_STALL, f"too many faults were taken for stalls: {stalls}"
            assert [job.id for job in rig.client.jobs()] == [job.id for job in reversed(jobs)], "a job is lost"
        expected = _result(rig, undisturbed, folder)
        for job in jobs[1:]:
            assert _result(rig, job, folder) == expected, f"job {job.id} has other bits than an undisturbed run"
        assert processes_under(rig.home.path) == psutil.Process(rig.coordinator.pid).children(recursive=True) == []
        assert list(rig.home.path.rglob(".step-*.partial")) == []
        assert "Traceback" not in rig.logs()
    struck, moments = Counter(kind for kind, _ in plan), Counter(moment.__name__ for _, moment in plan)
    return Outcome(struck, moments, stalls, len(jobs) - 1)


def _spec(stall_seconds: float) -> dict:
    spec = tiny_spec(steps=STEPS, ranks=2, restarts=1000, guard={"stall_seconds": stall_seconds})
    spec["data"] |= {"shuffle": True, "augment": ["flip"]}
    spec["train"] |= {"schedule": "cosine", "log_every": 1}
    return spec | {"checkpoint": {"every_steps": 23}}  # in mid-epoch


def _strike(rig: Rig, jobs: list[Job], kind: str, moment: Moment, stalls: list[str], seed: float) -> str:
    """Adds to `jobs` whenever the last has ended, and to `stalls` if the fault is taken for one."""
    before = len(stalls)
    for _ in range(MAX_MISSES):
        if rig.client.job(jobs[-1].id).stopped:
            jobs.append(rig.client.submit(_spec(STALL_S)))
        victim = None
        try:
            victim = moment(rig, jobs[-1], random.Random(seed))
            return f"after step {victim.job.step}: {FAULTS[kind](victim)}"
        except TakenForStall as stall:
            stalls.append(f"{kind} in {moment.__name__}: {stall}")
            print(f"    taken for a stall, and struck again: {stalls[-1]}", flush=True)
            assert len(stalls) == before + 1, f"a fault was twice taken for a stall: {stalls[-1]}"
        except (Missed, psutil.NoSuchProcess):
            if victim:
                victim.release()
    raise AssertionError(f"{kind} found no moment to strike in {moment.__name__}")


def _result(rig: Rig, job: Job, folder: Path) -> tuple[dict, dict, dict]:
    """The latest and the best checkpoint, and each step's loss, however often it was taken."""
    job = stopped(rig.client, job)
    assert (job.state, job.step) == ("succeeded", STEPS), job
    events = rig.client.events(job.id)
    assert [event["seq"] for event in events] == list(range(1, len(events) + 1))
    losses = sorted({(event["step"], event["loss"]) for event in events if event["type"] == "step"})
    assert [step for step, _ in losses] == list(range(1, STEPS + 1))
    latest, best = (bits(rig.client.download(job.id, name, folder / "result.h5")) for name in ("latest", "best"))
    assert latest
    return latest, best, dict(losses)
