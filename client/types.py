"""Replies as the client reads them.

They are looser than the coordinator's own models on purpose: unknown fields are ignored, and the spec stays a
plain mapping, so that a client keeps working with a newer coordinator. They are not pydantic's, which would double
the time that a command takes to start.
"""

from dataclasses import dataclass, field, fields, is_dataclass
from datetime import datetime
from typing import Any, TypeVar, get_args

from fusefleet.client.errors import ClientError

T = TypeVar("T")

Event = dict[str, Any]  # `seq`, `time`, `type`, and that type's fields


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
    rank: int | None
    signal: str | None
    restarted: bool


@dataclass(frozen=True, kw_only=True)
class Job:
    id: str
    name: str
    state: str
    spec: dict[str, Any] = field(repr=False)
    uploads: dict[str, str | None] = field(default_factory=dict)
    step: int
    total_steps: int
    seconds_left: float | None = None
    seconds_trained: float | None = None
    queue_position: int | None = None
    metrics: dict[str, float | None] = field(default_factory=dict)
    progress: Progress | None = None
    waiting_for: str | None = None
    stopping: str | None = None
    restarts: int = 0
    crashes: list[Crash] = field(default_factory=list)
    created_at: datetime
    started_at: datetime | None = None
    finished_at: datetime | None = None
    ranks: list[Rank] = field(default_factory=list)
    error: JobError | None = None

    @property
    def stopped(self) -> bool:
        """Whether nothing more will happen to this job by itself."""
        return self.state not in ("queued", "starting", "running")


@dataclass(frozen=True, kw_only=True)
class Holder:
    id: str
    name: str
    state: str
    version: str


@dataclass(frozen=True, kw_only=True)
class Dataset:
    name: str
    version: str = ""
    size: int
    files: int
    is_model: bool = False
    sha256: str
    created_at: datetime
    jobs: list[Holder] = field(default_factory=list, compare=False)  # the upload is the same whoever uses it


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    name: str
    step: int
    size: int
    sha256: str


def from_reply(kind: type[T], reply: Any) -> T:
    try:
        return _converted(kind, reply)
    except (TypeError, ValueError) as error:
        raise ClientError(f"the coordinator's reply is no {kind.__name__.lower()}: {error}") from None


def _converted(hint: Any, value: Any) -> Any:
    for kind in () if value is None else (hint, *get_args(hint)):
        if kind is datetime:
            return datetime.fromisoformat(value)
        if isinstance(kind, type) and is_dataclass(kind):
            if kind is not hint and isinstance(value, list):
                return [_converted(kind, item) for item in value]
            return kind(
                **{one.name: _converted(one.type, value[one.name]) for one in fields(kind) if one.name in value}
            )
    return value
