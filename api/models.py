"""What the routes return."""

from datetime import datetime
from enum import StrEnum
from typing import Any, Generic, TypeVar

from pydantic import BaseModel, Field

Item = TypeVar("Item")


class State(StrEnum):
    QUEUED = "queued"
    STARTING = "starting"
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"

    @property
    def stopped(self) -> bool:
        return self not in (State.QUEUED, State.STARTING, State.RUNNING)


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


class Job(BaseModel, frozen=True):
    id: str
    name: str
    state: State = State.QUEUED
    spec: dict[str, Any] = Field(description="The submitted spec, with every default filled in.")
    step: int = 0
    total_steps: int
    metrics: dict[str, float | None] = Field(default={}, description="From the latest `step` and `eval` events.")
    progress: Progress | None = Field(default=None, description="While the fleet loads, tunes and compiles.")
    restarts: int = 0
    created_at: datetime
    started_at: datetime | None = None
    finished_at: datetime | None = None
    ranks: list[Rank] = []
    error: JobError | None = None


class Checkpoint(BaseModel, frozen=True):
    name: str
    step: int
    size: int
    sha256: str


class Page(BaseModel, Generic[Item]):
    items: list[Item]
    next: str | None = Field(default=None, description="The cursor of the next page, or null on the last.")
