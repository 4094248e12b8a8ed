"""A job's life: submit, look, pause, resume, cancel, delete."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from typing import Annotated

from fastapi import APIRouter, Header, Query, Request, Response
from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect

from fusefleet.api.admission.changes import as_resumed
from fusefleet.api.admission.mistakes import mistakes_in
from fusefleet.api.models import Facts, Page, page_json
from fusefleet.api.problems import Problem
from fusefleet.api.routes.bodies import while_connected
from fusefleet.api.routes.context import Cursor, JobId, Limit, Me, TheCoordinator, TheRecord, TheRun
from fusefleet.api.scheduling.scheduler import wrong_state
from fusefleet.api.storage.idempotency import Idempotency
from fusefleet.configs.document import MAX_BYTES, parse_document
from fusefleet.configs.errors import InputError
from fusefleet.configs.replies import Job, State
from fusefleet.configs.spec import JobSpec, parse_spec

router = APIRouter(tags=["jobs"])

_LOCATION = {"Location": {"description": "The job's own path.", "schema": {"type": "string"}}}

IdempotencyKey = Annotated[
    str | None, Header(min_length=1, max_length=255, description="Makes it safe to send this again.")
]


@router.post("/jobs", status_code=201, responses={201: {"headers": _LOCATION}})
async def submit_job(
    request: Request, response: Response, me: Me, coordinator: TheCoordinator, idempotency_key: IdempotencyKey = None
) -> Job:
    """Check a spec against its data and queue it. A refused spec leaves nothing behind."""
    async with _posted_spec(request) as spec:
        idempotency = Idempotency(idempotency_key, spec, me.name) if idempotency_key else None
        if (job := coordinator.scheduler.submitted_before(idempotency)) is None:
            await run_in_threadpool(coordinator.quotas.require_room_for_job, me.name)
            async with coordinator.intake.candidate(spec, me.name) as (record, _):
                if await request.is_disconnected():  # whoever gave up waiting would never learn the job's id
                    raise ClientDisconnect
                job = await run_in_threadpool(coordinator.scheduler.submit, record, idempotency)
    request.scope["audit"] = job.id, job.name
    response.headers["Location"] = request.url_for("get_job", job_id=job.id).path
    return coordinator.store.shown(job)


@router.post("/jobs/validate")
async def validate_job(request: Request, me: Me, coordinator: TheCoordinator) -> Facts:
    """Make every check that submitting would, and describe the job without queueing it."""
    async with _posted_spec(request) as spec, AsyncExitStack() as held:
        # Few checks run at once, so one that nobody waits for any more must make way.
        _, facts = await while_connected(request, held.enter_async_context(coordinator.intake.candidate(spec, me.name)))
        return facts


@router.get("/jobs", response_model=Page[Job])
async def list_jobs(
    coordinator: TheCoordinator,
    me: Me,
    cursor: Cursor = None,
    limit: Limit = 100,
    state: Annotated[list[State] | None, Query(description="Only jobs in this state. Repeat it for several.")] = None,
) -> Response:
    """Newest first. Pass a page's `next` as `cursor`."""
    return Response(
        page_json(*coordinator.store.page(cursor, limit, state or (), me.viewer)), media_type="application/json"
    )


@router.get("/jobs/{job_id}")
async def get_job(record: TheRecord, coordinator: TheCoordinator) -> Job:
    """Its state, its progress and its latest metrics."""
    return coordinator.store.shown(record.job)


@router.delete("/jobs/{job_id}", status_code=204)
def delete_job(record: TheRecord, coordinator: TheCoordinator) -> None:
    """Forget a queued or stopped job, and remove its checkpoints, events and logs."""
    job = record.job
    if job.sweep and (sweep := coordinator.sweeps.find(job.sweep)) and sweep.state in (State.RUNNING, State.PAUSED):
        raise Problem(409, "wrong_state", f"job {job.id} is a trial of sweep {sweep.id}; cancel or delete that")
    coordinator.scheduler.delete(job.id)
    coordinator.datasets.collect()


@router.post("/jobs/{job_id}/pause")
def pause_job(job_id: JobId, coordinator: TheCoordinator) -> Job:
    """A running job saves a checkpoint first, and is `paused` once its last process has gone."""
    return coordinator.scheduler.stop(job_id, "pause")


@router.post("/jobs/{job_id}/cancel")
def cancel_job(job_id: JobId, coordinator: TheCoordinator) -> Job:
    """A running job saves a checkpoint first, and is `cancelled` once its last process has gone."""
    return coordinator.scheduler.stop(job_id, "cancel")


@router.post("/jobs/{job_id}/resume")
async def resume_job(request: Request, record: TheRecord, run: TheRun, coordinator: TheCoordinator) -> Job:
    """Queue a stopped job again, to go on from its last checkpoint.

    The body is a part of a spec. The model, the data, the seed, the batches and the kind of optimizer must stay.
    """
    if not record.job.stopped:
        raise wrong_state(record.job, "resume", "; wait until it has stopped" if record.job.stopping else "")
    await run_in_threadpool(coordinator.quotas.require_room_for_job, record.job.owner)
    changes = await run_in_threadpool(parse_document, await read_spec_body(request), if_empty={})
    async with AsyncExitStack() as held:
        changed = await while_connected(request, held.enter_async_context(coordinator.intake.changed(record, changes)))
        changed = await run_in_threadpool(as_resumed, record, changed, run)
        return coordinator.store.shown(await run_in_threadpool(coordinator.scheduler.resume, record, changed))


@asynccontextmanager
async def _posted_spec(request: Request) -> AsyncIterator[JobSpec]:
    """Yields the posted spec. If it is refused, here or in the block, the error lists its other mistakes too."""
    text = await read_spec_body(request)
    check_path = partial(request.app.state.coordinator.access.check_path, request.scope["principal"])
    try:
        yield await run_in_threadpool(parse_spec, text)
    except InputError as first:
        raise (await run_in_threadpool(mistakes_in, text, check_path, first) or first) from None


async def read_spec_body(request: Request) -> bytes:
    too_large = Problem(413, "too_large", f"a spec may be at most {MAX_BYTES >> 20} MiB")
    if int(request.headers.get("Content-Length", 0)) > MAX_BYTES:
        raise too_large
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BYTES:
            raise too_large
    request.state.spec_text = bytes(body)  # so that a refusal can point into it
    return request.state.spec_text
