"""The moments at which faults strike. Each catches a job's fleet there, and holds its rank 0 still."""

import random
import time
from collections.abc import Callable

import psutil

from fusefleet.client import Job
from fusefleet.run_folder.folder import RunFolder
from tests.api.harness import processes_under, until
from tests.soak.faults import Missed, Victim, hold, is_alive
from tests.soak.rig import Rig

EPOCH = 16  # steps
STEPS = 50 * EPOCH  # each epoch has an evaluation and a checkpoint
LAST_STEP = STEPS - 100  # after which no fault begins, so that each has time to strike

Moment = Callable[[Rig, Job, random.Random], Victim]


def launch(rig: Rig, job: Job, chance: random.Random) -> Victim:
    """The ranks import their modules or start MPI, and have no heartbeat yet."""
    run, ranks = _new_fleet(rig, job)
    time.sleep(chance.uniform(0, 0.5))
    hold(ranks[0])
    if run.read_statuses():
        raise _let_go(rig, job, ranks)
    return Victim(rig, rig.client.job(job.id), ranks, chance, has_met=False)


def loading(rig: Rig, job: Job, chance: random.Random) -> Victim:
    """They read the data and the checkpoint, or load their kernels."""
    run, ranks = _new_fleet(rig, job)
    seq = _seq(run)
    if run.read_statuses():
        raise _let_go(rig, job, ranks)
    _watch(ranks, lambda: len(run.read_statuses()) == 2)
    hold(ranks[0])
    if run.read_events(seq):
        raise _let_go(rig, job, ranks)
    return Victim(rig, rig.client.job(job.id), ranks, chance)


def training(rig: Rig, job: Job, chance: random.Random) -> Victim:
    run, ranks = _fleet_after(rig, job, chance.randint(1, 80))
    hold(ranks[0])
    return _in_mid_run(rig, job, run, ranks, chance)


def evaluation(rig: Rig, job: Job, chance: random.Random) -> Victim:
    run, ranks = _fleet_after(rig, job, chance.randint(1, 80))
    seq = 0

    def is_evaluating() -> bool:
        """The last step of an epoch has been reported, and its evaluation has not."""
        nonlocal seq
        last = [event for event in run.read_events(seq) if event["type"] != "checkpoint"][-1]
        seq = last["seq"] - 1
        return last["type"] == "step" and last["step"] % EPOCH == 0

    while True:
        _watch(ranks, is_evaluating)
        hold(ranks[0])
        if is_evaluating():
            return _in_mid_run(rig, job, run, ranks, chance)
        ranks[0].resume()


def _new_fleet(rig: Rig, job: Job) -> tuple[RunFolder, list[psutil.Process]]:
    folder, ranks = rig.home.job(job.id), {}

    def is_launched() -> bool:
        ranks.update((process.environ().get("PMI_RANK"), process) for process in processes_under(folder.path))
        return {"0", "1"} <= ranks.keys() or rig.client.job(job.id).stopped

    until(is_launched)
    found, latest = [ranks[rank] for rank in "01" if rank in ranks], folder.run.find_checkpoint("latest")
    if len(found) < 2 or (latest and latest.step > LAST_STEP):
        raise _let_go(rig, job, found)
    return folder.run, found


def _fleet_after(rig: Rig, job: Job, steps: int) -> tuple[RunFolder, list[psutil.Process]]:
    run = rig.home.job(job.id).run
    seq = _seq(run)
    until(lambda: sum(e["type"] == "step" for e in run.read_events(seq)) >= steps or rig.client.job(job.id).stopped)
    try:
        ranks = [psutil.Process(status.pid) for status in run.read_statuses()]
    except psutil.NoSuchProcess:
        ranks = []
    if len(ranks) < 2:
        raise _let_go(rig, job, ranks)
    return run, ranks


def _in_mid_run(rig: Rig, job: Job, run: RunFolder, ranks: list[psutil.Process], chance: random.Random) -> Victim:
    if [event["step"] for event in run.read_events() if event["type"] == "step"][-1] <= LAST_STEP:
        job = until(lambda: (now := rig.client.job(job.id)).state != "starting" and now)
        if [rank.pid for rank in job.ranks] == [rank.pid for rank in ranks]:
            return Victim(rig, job, ranks, chance)
    raise _let_go(rig, job, ranks)


def _watch(ranks: list[psutil.Process], has_come: Callable[[], bool]) -> None:
    while not has_come():
        if not is_alive(ranks[0]):
            raise Missed
        time.sleep(0.001)


def _let_go(rig: Rig, job: Job, ranks: list[psutil.Process]) -> Missed:
    """It is too late for this fleet, so wait for its end."""
    for rank in filter(is_alive, ranks):
        rank.resume()
    until(lambda: not any(map(is_alive, ranks)) and rig.client.job(job.id).state != "running")
    return Missed()


def _seq(run: RunFolder) -> int:
    return max((event["seq"] for event in run.read_events()), default=0)
