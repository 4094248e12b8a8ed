"""A fleet that is a Slurm job: submitted with `sbatch`, followed with `squeue`, ended with `scancel`."""

import math
import shlex
import shutil
import time
from typing import Annotated, ClassVar, Literal

from fusefleet.api.fleets.exit_causes import ExitCause
from fusefleet.api.launchers.background_command import BackgroundCommand
from fusefleet.api.launchers.base import LaunchedFleet, Site
from fusefleet.api.launchers.mpi import MpiLauncher
from fusefleet.api.scheduling.capacity import FleetSizer
from fusefleet.api.storage.record import Record
from fusefleet.configs.errors import InputError
from fusefleet.configs.fields import Count, OneOrMore, Positive, Text
from fusefleet.configs.replies import Resource
from fusefleet.configs.sections.fleet import Minutes
from fusefleet.configs.spec import JobSpec
from fusefleet.run_folder.folder import Failure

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
_FORGOTTEN = "FORGOTTEN"  # without accounting, Slurm forgets a job a few minutes after its end
_CAUSES = {
    "TIMEOUT": ExitCause("time_limit", "the Slurm job reached its time limit"),
    "DEADLINE": ExitCause("time_limit", "the Slurm job reached its deadline"),
    "PREEMPTED": ExitCause("time_limit", "the Slurm job was preempted"),
    "CANCELLED": ExitCause("cancelled", "the Slurm job was cancelled"),
    "OUT_OF_MEMORY": ExitCause("out_of_memory", "Slurm killed the job for using more memory than it was given"),
    "NODE_FAIL": ExitCause("host_lost", "a node of the Slurm job failed"),
    "BOOT_FAIL": ExitCause("host_lost", "a node of the Slurm job failed to boot"),
}
_ENDED = (*_CAUSES, "COMPLETED", "FAILED", _FORGOTTEN)
_WARNED = ExitCause("time_limit", "the fleet saved a checkpoint and stopped, as Slurm had warned it to")


class Slurm(MpiLauncher):
    has_time_limit: ClassVar[bool] = True

    kind: Literal["slurm"] = "slurm"
    partition: Text | None = None
    account: Text | None = None
    time_limit: Minutes | None = None  # for jobs that give none; None: the partition's
    warning_seconds: Count = 180  # before the limit, to finish a step and save a checkpoint
    options: Annotated[tuple[Text, ...], OneOrMore] = ()  # more of sbatch's
    poll_seconds: Positive = 10.0

    def fleet(self, record: Record, site: Site) -> "SlurmFleet":
        return SlurmFleet(self, record, site)

    def capacity(self, spec: JobSpec, site: Site) -> FleetSizer:
        if not shutil.which("sbatch", path=self.environment.get("PATH")):
            raise InputError("fleet.launcher: the coordinator's host has no `sbatch`, so it cannot submit to Slurm")
        return super().capacity(spec, site)


class SlurmFleet(LaunchedFleet):
    """The Slurm job is found by name, so it is not lost if the coordinator dies before `sbatch` answers."""

    def __init__(self, launcher: Slurm, record: Record, site: Site) -> None:
        super().__init__(record, site)
        self._name, self._launcher = f"fusefleet-{record.job.id}-{record.launch}", launcher
        self._environment = {
            name: value
            for name, value in launcher.fleet_environment(record, site).items()
            if not name.startswith(_FILTERS if name in launcher.environment else _FILTERS + _ALLOCATION)
        }
        self._state = "PENDING"
        self._submitting: BackgroundCommand | None = None
        self._looking: BackgroundCommand | None = None
        self._cancelling: BackgroundCommand | None = None
        self._looked_at, self._every_s = -math.inf, launcher.poll_seconds
        self._refusal: ExitCause | None = None

    def start(self, record: Record, spec: JobSpec) -> None:
        launcher, folder, fleet, script = self._launcher, self.folder, spec.fleet, self.folder.path / "job.sh"
        # One step task starts all of a node's ranks, so it must not be held to one task's CPUs.
        script.write_text(
            "#!/bin/sh\nunset SLURM_CPUS_PER_TASK SLURM_TRES_PER_TASK\nexport SLURM_CPU_BIND=none\n"
            f"exec {shlex.join(launcher.mpi_command(folder, record))}\n"
        )
        minutes = fleet.time_limit or launcher.time_limit
        warning_s = min(launcher.warning_seconds, 20 * minutes) if minutes else launcher.warning_seconds
        per_cpu = math.ceil(MEMORY_MARGIN * record.memory / (record.ranks * record.threads) / 2**20)
        options = {
            "job-name": self._name,
            "output": str(self.log).replace("%", "%%"),
            "open-mode": "append",
            "chdir": folder.path,
            "ntasks": record.ranks,
            "cpus-per-task": record.threads,
            # Else Slurm counts hardware threads, and with SMT two of ours would share a core.
            "threads-per-core": None if any(one.startswith(_SETS_THREADS) for one in launcher.options) else 1,
            "mem-per-cpu": f"{per_cpu}M" if launcher.memory else None,
            "nodes": fleet.host_count,
            "nodelist": ",".join(fleet.named_hosts) or None,
            "partition": launcher.partition,
            "account": launcher.account,
            "time": minutes,
            "signal": f"B:USR1@{warning_s}",  # to mpiexec, which passes it on
        }
        flags = [f"--{name}={value}" for name, value in options.items() if value is not None]
        self.log.touch()
        self._submitting = self._run("sbatch", "--no-requeue", "--export=ALL", *flags, *launcher.options, str(script))

    def is_running(self) -> bool:
        """While Slurm cannot be reached, its last answer stands."""
        if self._submitting and (result := self._submitting.result()):
            self._submitting = None
            if not result.ok:  # Slurm may have accepted the job anyway; the next `squeue` will show
                self._refusal = ExitCause("launch_failed", f"sbatch failed: {result.output}", repeats=True)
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

    def waiting_for(self) -> Resource | None:
        return "slurm" if self._state in _WAITING else None

    def expect_end(self) -> None:
        self._every_s = min(self._every_s, HURRIED_S)

    def reported_cause(self, record: Record, failure: Failure | None) -> ExitCause | None:
        cancelled_by_us = self._state == "CANCELLED" and self._cancelling
        was_warned = record.last_word and record.last_word.outcome == "terminated"
        ending = None if cancelled_by_us else _CAUSES.get(self._state)
        return self._refusal or ending or (_WARNED if was_warned else None)

    def kill(self) -> bool:
        if not self.is_started():
            return True
        self.expect_end()
        if not self.is_running():
            return self._cancelling is None or self._cancelling.result() is not None
        result = self._cancelling and self._cancelling.result()
        if not self._submitting and (self._cancelling is None or (result and not result.ok)):
            self._cancelling = self._run("scancel", f"--name={self._name}")
        return False

    def _run(self, *command: str) -> BackgroundCommand:
        return BackgroundCommand(command, self._environment, COMMAND_S)
