"""What routes ask FastAPI for."""

import asyncio
from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, Query, Request

from fusefleet.api.capacity import Capacity
from fusefleet.api.home import Home
from fusefleet.api.problems import Problem
from fusefleet.api.scheduler import Scheduler
from fusefleet.api.settings import Settings
from fusefleet.api.store import Record, Store
from fusefleet.checkpoints.run_folder import RunFolder


@dataclass(frozen=True)
class Coordinator:
    settings: Settings
    home: Home
    store: Store
    capacity: Capacity
    scheduler: Scheduler
    checks: asyncio.Semaphore  # each check is a process that reads a data set, so only a few run at once


async def _coordinator(request: Request) -> Coordinator:
    return request.app.state.coordinator


TheCoordinator = Annotated[Coordinator, Depends(_coordinator)]


def _record(job_id: str, coordinator: TheCoordinator) -> Record:
    if (record := coordinator.store.get(job_id)) is None:
        raise Problem(404, "not_found", f"there is no job {job_id}")
    return record


TheRecord = Annotated[Record, Depends(_record)]


async def _run(record: TheRecord, coordinator: TheCoordinator) -> RunFolder:
    return coordinator.home.job(record.job.id).run


TheRun = Annotated[RunFolder, Depends(_run)]

Limit = Annotated[int, Query(ge=1, le=1000, description="The most items on a page.")]
