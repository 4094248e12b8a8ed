"""The routes' FastAPI dependencies. None depends on another, as resolving that would cost more than many replies."""

from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, Path, Query, Request

from fusefleet.api.admission.intake import Intake
from fusefleet.api.admission.subprocesses import Subprocesses
from fusefleet.api.monitoring.prometheus import PrometheusMetrics
from fusefleet.api.routes.streams import FileStreams
from fusefleet.api.scheduling.scheduler import Scheduler
from fusefleet.api.storage.datasets import Datasets
from fusefleet.api.storage.home import Home
from fusefleet.api.storage.record import Record
from fusefleet.api.storage.store import Store
from fusefleet.api.sweeps.record import SweepRecord
from fusefleet.api.sweeps.service import Sweeps
from fusefleet.api.users.access import Access
from fusefleet.api.users.accounts import Principal
from fusefleet.api.users.quotas import Quotas
from fusefleet.run_folder.folder import RunFolder


@dataclass(frozen=True)
class Coordinator:
    home: Home
    store: Store
    intake: Intake
    scheduler: Scheduler
    datasets: Datasets
    subprocesses: Subprocesses
    meters: PrometheusMetrics
    streams: FileStreams
    access: Access
    quotas: Quotas
    sweeps: Sweeps


async def _coordinator(request: Request) -> Coordinator:
    return request.app.state.coordinator


TheCoordinator = Annotated[Coordinator, Depends(_coordinator)]


JobId = Annotated[str, Path(description="The job's `id`.")]


async def _record(job_id: JobId, request: Request) -> Record:
    if "record" not in request.scope:
        # One row by its key: quicker than the hop to a thread.
        request.scope["record"] = request.app.state.coordinator.scheduler.get(job_id)
    return request.scope["record"]


TheRecord = Annotated[Record, Depends(_record)]


async def _run(job_id: JobId, request: Request) -> RunFolder:
    return request.app.state.coordinator.home.job((await _record(job_id, request)).job.id).run


TheRun = Annotated[RunFolder, Depends(_run)]

CheckpointName = Annotated[str, Path(description="`step-N`, `latest` or `best`.")]
Limit = Annotated[int, Query(ge=1, le=1000, description="The most items on a page.")]
Cursor = Annotated[int | None, Query(ge=0, lt=2**63, description="The `next` of the page before.")]


async def _principal(request: Request) -> Principal:
    return request.scope["principal"]


Me = Annotated[Principal, Depends(_principal)]


async def _sweep(sweep_id: Annotated[str, Path(description="The sweep's `id`.")], request: Request) -> SweepRecord:
    return request.scope["sweep"]


TheSweep = Annotated[SweepRecord, Depends(_sweep)]
