"""A fleet that is a Slurm job: submitted with `sbatch`, followed with `squeue`, ended with `scancel`."""

import math
import shlex
import time
from collections.abc import Mapping
from typing import Self

from fusefleet.api.fleets.autopsy import Cause
from fusefleet.api.fleets.fleet import mpi_command
from fusefleet.api.launchers.config import Slurm
from fusefleet.api.launchers.side_command import SideCommand
from fusefleet.api.storage.home import JobFolder
from fusefleet.api.storage.record import Record
from fusefleet.configs.sections.fleet import FleetSpec

COMMAND_S = 120
MEMORY_MARGIN = 1.25  # over the estimate
HURRIED_S = 1.0  # between looks, once the job is known to be ending

_FILTERS = ("SQUEUE_", "SCANCEL_")  # a user's defaults, which would hide our job, so that it seemed to have ended
# What describes an allocation that the coordinator itself runs in. The new job's `srun` would take it for its own.
_ALLOCATION = (
    *("SLURM_MEM_", "SLURM_CPU", "SLURM_NTASKS", "SLURM_NPROCS", "SLURM_TASKS_", "SLURM_TRES_", "SLURM_GPU"),
    *("SLURM_JOB", "SLURM_STEP", "SLURM_NNODES", "SLURM_NODELIST", "SLURM_DISTRIBUTION", "SLURM_THREADS_PER_CORE"),
    *("SLURM_HINT", "SLURM_EXACT", "SLURM_OVERCOMMIT", "SRUN_CPUS_PER_TASK"),
)
_SETS_THREADS = ("--hint", "--threads-per-core", "--extra-node-info", "-B")  # sbatch takes only one of these
_SQUEUE = ("squeue", "--noheader", "--all", "--states=all", "--format=%T")  # `--all`: in hidden partitions too
_WAITING = ("PENDING", "CONFIGURING", "SUSPENDED", "STOPPED", "REQUEUED", "REQUEUE_HOLD", "RESV_DEL_HOLD")
_FORGOTTEN = "FORGOTTEN"  # a few minutes after its end, without accounting
_CAUSES = {
    "TIMEOUT": Cause("time_limit", "the Slurm job reached its time limit"),
    "DEADLINE": Cause("time_limit", "the Slurm job reached its deadline"),
    "PREEMPTED": Cause("time_limit", "the Slurm job was preempted"),
    "CANCELLED": Cause("cancelled", "the Slurm job was cancelled"),
    "OUT_OF_MEMORY": Cause("out_of_memory", "Slurm killed the job for using more memory than it was given"),
    "NODE_FAIL": Cause("host_lost", "a node of the Slurm job failed"),
    "BOOT_FAIL": Cause("host_lost", "a node of the Slurm job failed to boot"),
}
_ENDED = (*_CAUSES, "COMPLETED", "FAILED", _FORGOTTEN)


class SlurmFleet:
    """It is known by its name, so a coordinator that dies before `sbatch` has answered does not lose it."""

    def __init__(self, record: Record, launcher: Slurm, environment: Mapping[str, str]) -> None:
        self._name, self._launcher = f"fusefleet-{record.job.id}-{record.launch}", launcher
        self._environment = {
            name: value
            for name, value in environment.items()
            if not name.startswith(_FILTERS if name in launcher.environment else _FILTERS + _ALLOCATION)
        }
        self._state = "PENDING"
        self._submitting: SideCommand | None = None
        self._looking: SideCommand | None = None
        self._cancelling: SideCommand | None = None
        self._looked_at, self._every_s = -math.inf, launcher.poll_seconds
        self._refusal: Cause | None = None

    def submit(self, folder: JobFolder, record: Record, fleet: FleetSpec) -> Self:
        launcher, script, log = self._launcher, folder.path / "job.sh", folder.launcher_log(record.launch)
        # One step task starts all of a node's ranks, so it must not be held to one task's CPUs.
        script.write_text(
            "#!/bin/sh\nunset SLURM_CPUS_PER_TASK SLURM_TRES_PER_TASK\nexport SLURM_CPU_BIND=none\n"
            f"exec {shlex.join(mpi_command(folder, record, launcher))}\n"
        )
        minutes = fleet.time_limit or launcher.time_limit
        warning_s = min(launcher.warning_seconds, 20 * minutes) if minutes else launcher.warning_seconds
        per_cpu = math.ceil(MEMORY_MARGIN * record.memory / (record.ranks * record.threads) / 2**20)
        options = {
            "job-name": self._name,
            "output": str(log).replace("%", "%%"),
            "open-mode": "append",
            "chdir": folder.path,
            "ntasks": record.ranks,
            "cpus-per-task": record.threads,
            # Else Slurm counts hardware threads, and with SMT two of ours would share a core.
            "threads-per-core": None if any(one.startswith(_SETS_THREADS) for one in launcher.options) else 1,
            "mem-per-cpu": f"{per_cpu}M" if launcher.memory else None,
            "nodes": len(fleet.hosts) if isinstance(fleet.hosts, tuple) else fleet.hosts,
            "nodelist": ",".join(fleet.hosts) if isinstance(fleet.hosts, tuple) else None,
            "partition": launcher.partition,
            "account": launcher.account,
            "time": minutes,
            "signal": f"B:USR1@{warning_s}",  # to mpiexec, which passes it on
        }
        flags = [f"--{name}={value}" for name, value in options.items() if value is not None]
        log.touch()
        self._submitting = self._run("sbatch", "--no-requeue", "--export=ALL", *flags, *launcher.options, str(script))
        return self

    def is_running(self) -> bool:
        """While Slurm cannot be reached, its last word stands."""
        if self._submitting and (result := self._submitting.result()):
            self._submitting = None
            if not result.ok:  # it may have been taken all the same, which the next look will show
                self._refusal = Cause("launch_failed", f"sbatch failed: {result.output}", repeats=True)
        if self._looking and (result := self._looking.result()):
            self._looking, self._looked_at = None, time.monotonic()
            if result.ok:
                self._state = result.output.split()[-1] if result.output else _FORGOTTEN
                self._refusal = None if result.output else self._refusal
            elif self._refusal:
                self._state = _FORGOTTEN
        is_due = time.monotonic() - self._looked_at >= self._every_s
        if is_due and not (self._submitting or self._looking or self._state in _ENDED):
            self._looking = self._run(*_SQUEUE, f"--name={self._name}")
        return self._state not in _ENDED

    def is_waiting(self) -> bool:
        return self._state in _WAITING

    def hurry(self) -> None:
        self._every_s = min(self._every_s, HURRIED_S)

    def exit_status(self) -> int | None:
        return None

    def cause(self) -> Cause | None:
        """What Slurm knows of its end, beyond what the run folder and the launcher say."""
        cancelled_by_us = self._state == "CANCELLED" and self._cancelling
        return self._refusal or (None if cancelled_by_us else _CAUSES.get(self._state))

    def kill(self) -> bool:
        """True once Slurm says that it has ended, so call it until then."""
        self.hurry()
        if not self.is_running():
            return self._cancelling is None or self._cancelling.result() is not None
        result = self._cancelling and self._cancelling.result()
        if not self._submitting and (self._cancelling is None or (result and not result.ok)):
            self._cancelling = self._run("scancel", f"--name={self._name}")
        return False

    def _run(self, *command: str) -> SideCommand:
        return SideCommand(command, self._environment, COMMAND_S)
