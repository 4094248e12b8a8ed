"""Strikes jobs with faults until there have been enough, and then checks what has become of each."""

import itertools
import random
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from fusefleet.client import Job
from tests.api.harness import bits, processes_under, stopped, tiny_spec, until
from tests.soak import faults
from tests.soak.faults import Missed, Victim
from tests.soak.rig import Rig, open_rig

STEPS = 800  # 50 epochs, each with an evaluation and a checkpoint
LAST_STEPS = 100  # in which no fault begins, so that each has time to strike
STALL_S = 2
MAX_MISSES = 20  # in a row

FAULTS: dict[str, Callable[[Victim], str]] = {
    fault.__name__: fault
    for fault in (
        *(faults.killed_rank, faults.stopped_rank, faults.killed_launcher),
        *(faults.killed_coordinator, faults.kill_in_checkpoint, faults.full_disk),
    )
}


@dataclass(frozen=True)
class Outcome:
    struck: Counter[str]
    jobs: int


def soak(folder: Path, kinds: Sequence[str], count: int, seed: int) -> Outcome:
    """Raises an AssertionError at the first thing that is not as it should be."""
    chance, struck = random.Random(seed), Counter[str]()
    plan = list(itertools.islice(itertools.cycle(kinds), count))
    chance.shuffle(plan)
    with open_rig(folder, with_small_disk="full_disk" in kinds) as rig:
        # It goes first, and so has compiled the kernels before any job has a short `stall_seconds`.
        undisturbed = stopped(rig.client, rig.client.submit(_spec(stall_seconds=300)))
        assert (undisturbed.state, undisturbed.restarts) == ("succeeded", 0), undisturbed
        jobs = [undisturbed]
        for number, kind in enumerate(plan, 1):
            report = _strike(rig, jobs, kind, seed=chance.random())
            struck[kind] += 1
            print(f"{number:3} {kind:18} job {len(jobs) - 1}, {report.splitlines()[0][:150]}", flush=True)
            assert [job.id for job in rig.client.jobs()] == [job.id for job in reversed(jobs)], "a job is lost"
        expected = _result(rig, undisturbed, folder)
        for job in jobs[1:]:
            assert _result(rig, job, folder) == expected, f"job {job.id} has other bits than an undisturbed run"
        assert processes_under(rig.home.path) == psutil.Process(rig.coordinator.pid).children(recursive=True) == []
        assert list(rig.home.path.rglob(".step-*.partial")) == []
        assert "Traceback" not in rig.logs()
    return Outcome(struck, len(jobs) - 1)


def _spec(stall_seconds: float) -> dict:
    spec = tiny_spec(steps=STEPS, ranks=2, restarts=1000, guard={"stall_seconds": stall_seconds})
    spec["data"] |= {"shuffle": True, "augment": ["flip"]}
    spec["train"] |= {"schedule": "cosine", "log_every": 1}
    return spec | {"checkpoint": {"every_steps": 23}}  # in mid-epoch


def _strike(rig: Rig, jobs: list[Job], kind: str, seed: float) -> str:
    """Adds to `jobs` whenever the last has ended."""
    for _ in range(MAX_MISSES):
        if rig.client.job(jobs[-1].id).stopped:
            jobs.append(rig.client.submit(_spec(STALL_S)))
        chance = random.Random(seed)
        try:
            victim, step = _catch(rig, jobs[-1], chance)
            return f"step {step}: {FAULTS[kind](victim)}"
        except (Missed, psutil.NoSuchProcess):
            continue
    raise AssertionError(f"{kind} found no moment to strike")


def _catch(rig: Rig, job: Job, chance: random.Random) -> tuple[Victim, int]:
    """Let the job's fleet take some steps, and hold it there."""
    run, steps = rig.home.job(job.id).run, chance.randint(1, 80)
    seq = max((event["seq"] for event in run.read_events()), default=0)

    def has_stepped() -> bool:
        taken = sum(event["type"] == "step" for event in run.read_events(seq))
        return taken >= steps or rig.client.job(job.id).stopped

    until(has_stepped)
    try:
        ranks = [psutil.Process(status.pid) for status in run.read_statuses()]
    except psutil.NoSuchProcess:
        ranks = []
    if len(ranks) == 2:
        faults.hold(ranks[0])
        step = [event["step"] for event in run.read_events() if event["type"] == "step"][-1]
        if step <= STEPS - LAST_STEPS:
            job = until(lambda: (now := rig.client.job(job.id)).state != "starting" and now)
            if [rank.pid for rank in job.ranks] == [rank.pid for rank in ranks]:
                return Victim(rig, job, ranks, chance), step
        ranks[0].resume()
    until(lambda: not any(map(faults.is_alive, ranks)) and rig.client.job(job.id).state != "running")
    raise Missed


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
