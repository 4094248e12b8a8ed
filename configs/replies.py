"""The coordinator's replies that its client reads too.

They are plain dataclasses, since pydantic would double the time that a command takes to start. The coordinator
validates and documents them with pydantic all the same.
"""

from dataclasses import dataclass, field
from datetime import datetime
from enum import StrEnum
from typing import Any, Literal

Stop = Literal["pause", "cancel"]
Resource = Literal["cores", "memory", "disk", "hosts", "slurm"]
Role = Literal["admin", "member", "viewer"]

FIRST_ADMIN = "admin"  # the user who has the coordinator's own token
EVERYONE = "*"  # stands for all users, in the list that something is shared with


class State(StrEnum):
    QUEUED = "queued"
    STARTING = "starting"
    RUNNING = "running"
    PAUSED = "paused"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"


ACTIVE = (State.QUEUED, State.STARTING, State.RUNNING)
STATE_AFTER: dict[Stop, State] = {"pause": State.PAUSED, "cancel": State.CANCELLED}


def _doc(description: str, **options: Any) -> Any:
    """A field with its text in the OpenAPI document."""
    return field(metadata={"description": description}, **options)


@dataclass(frozen=True, kw_only=True)
class Rank:
    rank: int
    host: str
    pid: int


@dataclass(frozen=True, kw_only=True)
class Progress:
    phase: str
    done: int
    total: int


@dataclass(frozen=True, kw_only=True)
class JobError:
    code: str
    message: str


@dataclass(frozen=True, kw_only=True)
class Crash:
    time: datetime
    step: int
    code: str
    message: str
    rank: int | None = None
    signal: str | None = _doc("Such as `SIGKILL`, if one ended the rank or the launcher.", default=None)
    restarted: bool = False


@dataclass(frozen=True, kw_only=True)
class Job:
    id: str
    name: str
    owner: str = FIRST_ADMIN
    sweep: str | None = _doc("The id of the sweep whose trial it is.", default=None)
    state: State = State.QUEUED
    spec: dict[str, Any] = _doc("The submitted spec, with every default filled in.", repr=False)
    uploads: dict[str, str | None] = _doc("The version that it holds of each; null if not known.", default_factory=dict)
    step: int = 0
    total_steps: int
    seconds_left: float | None = _doc("While it runs, at its pace since it last started.", default=None)
    seconds_trained: float | None = _doc("Not counting the queue, start-up or stops. Null if not known.", default=None)
    queue_position: int | None = _doc("While queued: 1 if it is its launcher's next job.", default=None)
    metrics: dict[str, float | None] = _doc("From the latest `step` and `eval` events.", default_factory=dict)
    progress: Progress | None = _doc("While the fleet loads, tunes and compiles.", default=None)
    waiting_for: Resource | None = _doc("What keeps it from starting, if it is next.", default=None)
    stopping: Stop | None = _doc("A request that its fleet has yet to carry out.", default=None)
    restarts: int = 0
    crashes: list[Crash] = _doc("How its fleets have failed, oldest first.", default_factory=list)
    created_at: datetime
    started_at: datetime | None = None
    finished_at: datetime | None = None
    ranks: list[Rank] = field(default_factory=list)
    error: JobError | None = None

    @property
    def stopped(self) -> bool:
        """Whether nothing more will happen to this job by itself."""
        return self.state not in ACTIVE


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    name: str
    step: int
    size: int
    sha256: str


@dataclass(frozen=True, kw_only=True)
class Holder:
    id: str
    name: str
    owner: str = FIRST_ADMIN
    state: State
    version: str = _doc("The version that the job holds, which may be an earlier one.")


@dataclass(frozen=True, kw_only=True)
class Dataset:
    name: str = _doc("Give it as `data.path`, or as the start of one.")
    version: str = _doc("Of the files that the name stands for now. In quotes, it is the ETag.", default="")
    owner: str = FIRST_ADMIN
    size: int = _doc("Bytes, unpacked.")
    files: int
    is_model: bool = _doc("It is a converted model, to give as `model.file`.", default=False)
    sha256: str = _doc("Of the file that was sent.")
    created_at: datetime
    jobs: list[Holder] = _doc("Those that need it to run or resume, newest first.", default_factory=list, compare=False)


@dataclass(frozen=True, kw_only=True)
class Sweep:
    id: str
    name: str
    owner: str
    state: State
    stopping: Stop | None = _doc("A request that its trials have yet to carry out.", default=None)
    spec: dict[str, Any] = _doc("As it was submitted, with its paths resolved.", repr=False)
    metric: str = _doc("What a `score` is.")
    total_trials: int
    trials: list[dict[str, Any]] = _doc("So far: `trial`, `job`, `state`, `steps`, `score`, and each parameter.")
    failures: dict[str, str] = _doc("Why each trial that failed did, by its number.")
    best: dict[str, Any] | None = _doc("The best trial. With folds its `score` is their mean; see `spread` and `jobs`.")
    error: JobError | None = None
    created_at: datetime
    finished_at: datetime | None = None

    @property
    def stopped(self) -> bool:
        return self.state not in ACTIVE


@dataclass(frozen=True, kw_only=True)
class User:
    name: str
    role: Role
    created_at: datetime


@dataclass(frozen=True, kw_only=True)
class NewUser(User):
    token: str = field(repr=False)


@dataclass(frozen=True, kw_only=True)
class Token:
    id: str
    user: str
    name: str
    created_at: datetime
    expires_at: datetime | None
    job: str | None = _doc("If set, it can only claim this job for an external fleet.", default=None)


@dataclass(frozen=True, kw_only=True)
class NewToken(Token):
    token: str = field(repr=False)


@dataclass(frozen=True, kw_only=True)
class AuditEntry:
    time: datetime
    user: str
    action: str = _doc("The route's name, such as `cancel_job`.")
    subject: str = _doc("The id or name of what was changed.")
    detail: str
