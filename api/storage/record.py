"""All that the coordinator remembers of a job."""

from dataclasses import replace
from datetime import UTC, datetime
from typing import Any, Self

from pydantic import BaseModel

from fusefleet.configs.replies import Job, JobError, State
from fusefleet.configs.tasks import TaskKind, task_kind


class FinalEvent(BaseModel, frozen=True):
    """A fleet's `finished` or `failed` event."""

    type: str
    message: str
    outcome: str | None = None  # of a `finished` event


class Record(BaseModel, frozen=True):
    """Stored as JSON. A new field needs a default. One in `job` also needs a migration: lists send the stored JSON."""

    job: Job
    # What it needs. Restarts keep the ranks and the threads, and so give the same bits.
    ranks: int = 0
    threads: int = 0
    memory: int = 0
    rank_memory: int | None = None  # the limit that it was checked against, which `train.recompute` keeps within
    # True if it was resumed on a different upload, and no fleet has yet confirmed that the samples are the same.
    has_unproven_data: bool = False
    # Its latest fleet.
    launch: int = 0  # the number of launches so far
    reason: str = "submitted"
    launcher_kind: str = "mpirun"
    cpus: tuple[int, ...] = ()  # on the coordinator's host,
    hosts: tuple[str, ...] = ()  # or whole other hosts, or neither if the launcher picks them
    fleet_tokens: dict[str, str] = {}  # for an external fleet: the digest of the last launches' tokens, by launch
    first_step: int = 0  # the step of the checkpoint that the launch started from
    oom_kills: int | None = None  # the kernel's count while the fleet was last seen alive
    stop_asked_at: float | None = None  # Unix time, so that the deadline outlasts the coordinator
    restarts_forgiven: int = 0  # restarts that do not count: from before the last resume, or for a time limit
    rollbacks_forgiven: int = 0  # rollbacks from before a resume last set a new learning rate
    # What its events have said, up to `seq`.
    seq: int = 0
    disk_bytes: int = 0  # of its checkpoints
    blowups: tuple[int, ...] = ()  # the `seq` of each, so that listing them reads no other events
    last_word: FinalEvent | None = None
    timed_until: float | None = None  # the time of the last event in `seconds_trained`; None between fleets
    paced_from: tuple[int, float] | None = None  # the first logged step since it started or went back, and its time
    step_seconds: float | None = None  # the mean since then, with evaluations and checkpoints

    @property
    def launcher(self) -> str:
        return self.job.spec.get("fleet", {}).get("launcher", "mpirun")

    @property
    def cores(self) -> int:
        return self.ranks * self.threads

    @property
    def task(self) -> TaskKind:
        return task_kind(self.job.spec["data"].get("task"))

    def replace(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)

    def with_job(self, **changes: Any) -> Self:
        job = replace(self.job, **changes)
        pace = self.step_seconds if job.state is State.RUNNING else None
        left = None if pace is None else round(pace * max(job.total_steps - job.step, 0), 1)
        return self.replace(job=replace(job, seconds_left=left))

    def stopped(self, state: State, error: JobError | None = None) -> Self:
        return self.replace(stop_asked_at=None).with_job(
            state=state, error=error, progress=None, waiting_for=None, stopping=None, finished_at=datetime.now(UTC)
        )
