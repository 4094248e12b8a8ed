"""The faults. Each begins with rank 0 held still, proves that it struck, and says what it did."""

import random
import signal
import time
from contextlib import suppress
from dataclasses import dataclass

import psutil

from fusefleet.client import Job
from fusefleet.configs.replies import Crash
from fusefleet.run_folder.folder import RunFolder
from tests.api.harness import processes_under, until
from tests.soak.rig import Rig

# Ranks that outlive their launcher may have time to notice, and save a checkpoint.
LAUNCHER_DEATHS = ("killed", "fleet_lost", "launcher_lost", "terminated")


class Missed(Exception):
    """The fleet ended before this fault could strike, so it is tried again."""


class TakenForStall(Missed):
    """With so short a `stall_seconds`, a busy machine can stall a fleet before our fault is noticed."""


@dataclass(frozen=True)
class Victim:
    rig: Rig
    job: Job  # as it was before the fault
    ranks: list[psutil.Process]
    random: random.Random
    has_met: bool = True  # until MPI has started, its launcher cannot tell which rank died

    @property
    def run(self) -> RunFolder:
        return self.rig.home.job(self.job.id).run

    def now(self) -> Job:
        return self.rig.client.job(self.job.id)

    def release(self) -> None:
        with suppress(psutil.NoSuchProcess):
            self.ranks[0].resume()

    def has_crashed(self) -> bool:
        return (now := self.now()).restarts > self.job.restarts or now.stopped

    def crash(self, *codes: str) -> Crash:
        """What the coordinator has recorded of the fault. By then the old fleet must be gone."""
        until(self.has_crashed)
        now = self.now()
        assert now.restarts > self.job.restarts, f"the job was not restarted: {now.state}, {now.error}"
        crash = now.crashes[self.job.restarts - now.restarts]
        if crash.code == "stall" and "stall" not in codes:
            raise TakenForStall(crash.message)
        assert crash.code in codes, crash
        assert not any(map(is_alive, self.ranks)), "a rank has outlived its fleet"
        return crash


def killed_rank(victim: Victim) -> str:
    rank = victim.random.randrange(len(victim.ranks))
    number = victim.random.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGSEGV, signal.SIGABRT])
    victim.ranks[rank].send_signal(number)
    victim.release()
    crash = victim.crash("killed")
    assert crash.signal == number.name, crash
    assert crash.rank == rank or (crash.rank is None and not victim.has_met), crash
    return crash.message


def stopped_rank(victim: Victim) -> str:
    if rank := victim.random.randrange(len(victim.ranks)):
        hold(victim.ranks[rank])
        victim.release()
    crash = victim.crash("stall")
    assert crash.rank == rank, crash
    return crash.message


def killed_launcher(victim: Victim) -> str:
    launcher = victim.random.choice(victim.ranks[0].parents()[:2])  # MPICH's is two processes
    name = launcher.name()
    assert name in ("mpiexec", "hydra_pmi_proxy")
    launcher.kill()
    victim.release()
    return f"{name}: {victim.crash(*LAUNCHER_DEATHS).message}"


def killed_coordinator(victim: Victim) -> str:
    rig, with_fleet = victim.rig, victim.random.random() < 0.3
    rig.kill_coordinator()
    assert rig.coordinator.returncode == -signal.SIGKILL
    if with_fleet:  # as in a reboot
        for process in processes_under(rig.home.path):
            with suppress(psutil.NoSuchProcess):
                process.kill()
        until(lambda: not any(map(is_alive, victim.ranks)))
        rig.start_coordinator()
        assert victim.has_crashed(), "a dead fleet is shown as running"
        return f"with its fleet: {victim.crash(*LAUNCHER_DEATHS).message}"
    victim.release()
    rig.start_coordinator()
    now = victim.now()
    if now.restarts > victim.job.restarts:
        victim.crash()  # which nothing but a stall can excuse
    assert now.state in ("starting", "running", "succeeded"), now
    assert {rank.pid for rank in now.ranks} <= {rank.pid for rank in victim.ranks}, "the fleet was not adopted"
    return f"its successor found the job {now.state}"


def kill_in_checkpoint(victim: Victim) -> str:
    def partial() -> list[str]:
        return [path.name for path in (victim.run.path / "checkpoints").glob(".step-*.partial")]

    while not (names := partial()):  # seen while the writer is held, so it is still there at the kill
        victim.release()
        while not partial():
            if not is_alive(victim.ranks[0]):
                raise Missed
            time.sleep(0.0005)
        hold(victim.ranks[0])
    unfinished = names[0].split(".")[1]
    assert unfinished not in [checkpoint.name for checkpoint in victim.rig.client.checkpoints(victim.job.id)]
    victim.ranks[0].kill()
    crash = victim.crash("killed")
    assert (crash.rank, crash.signal) == (0, "SIGKILL"), crash
    return f"{unfinished} was half written"


def full_disk(victim: Victim) -> str:
    rig, with_coordinator = victim.rig, victim.random.random() < 0.5
    rig.fill_disk()
    victim.release()
    until(lambda: rig.fill_disk() or victim.has_crashed())  # pruning makes room again
    try:
        crash = victim.crash("disk_full")
    except Missed:
        rig.free_disk()
        raise
    if with_coordinator:  # it may not have been able to store the crash, and its successor must see it for itself
        rig.kill_coordinator()
        rig.fill_disk()
        rig.start_coordinator()
    until(lambda: rig.fill_disk() or victim.now().waiting_for == "disk")
    assert victim.now().restarts == victim.job.restarts + 1, "restarts were wasted on a full disk"
    rig.free_disk()
    return f"and a killed coordinator: {crash.message}" if with_coordinator else crash.message


def hold(process: psutil.Process) -> None:
    """Stop it, and wait until every thread has."""
    try:
        process.suspend()
        while any(psutil.Process(thread.id).status() != psutil.STATUS_STOPPED for thread in process.threads()):
            if not is_alive(process):
                raise Missed
            time.sleep(0.0005)
    except psutil.NoSuchProcess:
        with suppress(psutil.NoSuchProcess):  # it may be only a thread that has ended
            process.resume()
        raise Missed from None


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
