"""What routes ask FastAPI for."""

from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, Query, Request

from fusefleet.api.datasets import Datasets
from fusefleet.api.errands import Errands
from fusefleet.api.home import Home
from fusefleet.api.intake import Intake
from fusefleet.api.record import Record
from fusefleet.api.scheduler import Scheduler
from fusefleet.api.store import Store
from fusefleet.checkpoints.run_folder import RunFolder


@dataclass(frozen=True)
class Coordinator:
    home: Home
    store: Store
    intake: Intake
    scheduler: Scheduler
    datasets: Datasets
    errands: Errands


async def _coordinator(request: Request) -> Coordinator:
    return request.app.state.coordinator


TheCoordinator = Annotated[Coordinator, Depends(_coordinator)]


async def _record(job_id: str, coordinator: TheCoordinator) -> Record:
    return coordinator.scheduler.get(job_id)  # one row by its key: quicker than the hop to a thread


TheRecord = Annotated[Record, Depends(_record)]


async def _run(record: TheRecord, coordinator: TheCoordinator) -> RunFolder:
    return coordinator.home.job(record.job.id).run


TheRun = Annotated[RunFolder, Depends(_run)]

Limit = Annotated[int, Query(ge=1, le=1000, description="The most items on a page.")]
