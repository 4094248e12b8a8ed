"""Replies as the client reads them.

They are looser than the coordinator's own models on purpose: unknown fields are ignored, and the spec stays a
plain mapping, so that a client keeps working with a newer coordinator.
"""

from datetime import datetime
from typing import Any

from pydantic import BaseModel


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
    rank: int | None
    signal: str | None
    restarted: bool


class Job(BaseModel, frozen=True):
    id: str
    name: str
    state: str
    spec: dict[str, Any]
    step: int
    total_steps: int
    metrics: dict[str, float | None]
    progress: Progress | None
    waiting_for: str | None = None
    stopping: str | None = None
    restarts: int
    crashes: list[Crash] = []
    created_at: datetime
    started_at: datetime | None
    finished_at: datetime | None
    ranks: list[Rank]
    error: JobError | None

    @property
    def stopped(self) -> bool:
        """Whether nothing more will happen to this job by itself."""
        return self.state not in ("queued", "starting", "running")


class Dataset(BaseModel, frozen=True):
    name: str
    size: int
    files: int
    sha256: str
    created_at: datetime


class Checkpoint(BaseModel, frozen=True):
    name: str
    step: int
    size: int
    sha256: str
