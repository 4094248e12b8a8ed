"""What the routes return."""

from collections.abc import Iterable
from datetime import datetime
from enum import StrEnum
from typing import Any, Generic, Literal, TypeVar

from pydantic import BaseModel, Field

from fusefleet.checkpoints.run_folder import Stop

Item = TypeVar("Item")
Resource = Literal["cores", "memory", "disk", "hosts", "slurm"]


class State(StrEnum):
    QUEUED = "queued"
    STARTING = "starting"
    RUNNING = "running"
    PAUSED = "paused"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"

    @property
    def stopped(self) -> bool:
        return self not in (State.QUEUED, State.STARTING, State.RUNNING)


STATE_AFTER: dict[Stop, State] = {"pause": State.PAUSED, "cancel": State.CANCELLED}


class Rank(BaseModel, frozen=True):
    rank: int
    host: str
    pid: int


class Progress(BaseModel, frozen=True):
    phase: str
    done: int
    total: int


class JobError(BaseModel, frozen=True):
    code: str
    message: str


class Crash(BaseModel, frozen=True):
    time: datetime
    step: int
    code: str
    message: str
    rank: int | None = None
    signal: str | None = Field(default=None, description="Such as `SIGKILL`, if one ended the rank or the launcher.")
    restarted: bool = False


class Job(BaseModel, frozen=True):
    id: str
    name: str
    state: State = State.QUEUED
    spec: dict[str, Any] = Field(description="The submitted spec, with every default filled in.")
    uploads: dict[str, str | None] = Field(
        default={}, description="The version that it holds of each upload that its spec names; null if not known."
    )
    step: int = 0
    total_steps: int
    seconds_left: float | None = Field(default=None, description="While it runs, at its pace since it last started.")
    seconds_trained: float | None = Field(
        default=None, description="Without its time in the queue, starting up or stopped. Null if that is not known."
    )
    queue_position: int | None = Field(default=None, description="While queued: 1 if it is its launcher's next job.")
    metrics: dict[str, float | None] = Field(default={}, description="From the latest `step` and `eval` events.")
    progress: Progress | None = Field(default=None, description="While the fleet loads, tunes and compiles.")
    waiting_for: Resource | None = Field(default=None, description="What keeps it from starting, if it is next.")
    stopping: Stop | None = Field(default=None, description="A request that its fleet has yet to carry out.")
    restarts: int = 0
    crashes: list[Crash] = Field(default=[], description="How its fleets have failed, oldest first.")
    created_at: datetime
    started_at: datetime | None = None
    finished_at: datetime | None = None
    ranks: list[Rank] = []
    error: JobError | None = None


class Layer(BaseModel, frozen=True):
    name: str
    op: str
    shape: list[int] = Field(description="Of one sample's output: channels, height, width.")
    parameters: int
    fusions: list[str] = Field(description="The work that its kernels do on the way, such as `bn`, `relu` or `update`.")
    fused_into: list[str] = Field(description="The layers that compute this one as they read it; it is never stored.")


class Facts(BaseModel, frozen=True, extra="allow"):
    """What a job would be."""

    spec: dict[str, Any] = Field(description="With every default filled in.")
    input_shape: list[int]
    classes: int
    train_samples: int
    val_samples: int
    parameters: int
    layers: list[Layer]
    notes: list[str] = Field(description="Such as files that are left out, and which weights are loaded.")
    steps_per_epoch: int
    total_steps: int
    ranks: int
    threads: int
    memory_bytes: int = Field(description="An estimate, for all ranks together.")


class Host(BaseModel, frozen=True):
    name: str
    launchers: list[str]
    cores: int
    cores_in_use: int
    memory_bytes: int | None
    memory_in_use: int = Field(description="By the jobs' estimates.")
    jobs: list[str]
    error: str | None = Field(default=None, description="Why it did not answer, if it was asked in the last minute.")


class Checkpoint(BaseModel, frozen=True):
    name: str
    step: int
    size: int
    sha256: str


class Holder(BaseModel, frozen=True):
    id: str
    name: str
    state: State
    version: str = Field(description="The version that the job holds, which may be an earlier one.")


class Dataset(BaseModel, frozen=True):
    name: str = Field(description="Give it as `data.path`, or as the start of one.")
    version: str = Field(description="Of the files that the name stands for now. In quotes, it is the ETag.")
    size: int = Field(description="Bytes, unpacked.")
    files: int
    is_model: bool = Field(default=False, description="It is a converted model, to give as `model.file`.")
    sha256: str = Field(description="Of the file that was sent.")
    created_at: datetime
    jobs: list[Holder] = Field(default=[], description="Those that need it to run or to resume, newest first.")


class Page(BaseModel, Generic[Item]):
    items: list[Item]
    next: str | None = Field(default=None, description="The cursor of the next page, or null on the last.")


def page_json(items: Iterable[bytes], cursor: int | None) -> bytes:
    """A `Page` of items that are JSON already."""
    return b'{"items":[%b],"next":%b}' % (b",".join(items), b"null" if cursor is None else b'"%d"' % cursor)
