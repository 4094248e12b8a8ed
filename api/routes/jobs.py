"""Submit, list, get and cancel."""

from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect

from fusefleet.api.checker import check
from fusefleet.api.models import Job, Page
from fusefleet.api.problems import Problem
from fusefleet.api.roots import confine
from fusefleet.api.routes.context import Coordinator, Limit, TheCoordinator, TheRecord
from fusefleet.configs.document import MAX_BYTES
from fusefleet.configs.spec import JobSpec, parse_spec

router = APIRouter(tags=["jobs"])

# The route reads its body itself, to bound it and to take YAML, so FastAPI cannot infer this.
_EXAMPLE = {"model": {"arch": "resnet20"}, "data": {"builtin": "fashion-mnist-sample"}, "train": {"epochs": 1}}
_SPEC_BODY = {
    "required": True,
    "content": {
        media_type: {"schema": {"type": "object"}, "example": _EXAMPLE}
        for media_type in ("application/json", "application/yaml")
    },
}


@router.post("/jobs", status_code=201, openapi_extra={"requestBody": _SPEC_BODY})
async def submit_job(request: Request, response: Response, coordinator: TheCoordinator) -> Job:
    """Check a spec against its data and queue it. A refused spec leaves nothing behind."""
    spec = await run_in_threadpool(_admit, await _read_body(request), coordinator)
    async with coordinator.checks:
        facts = await check(spec)
    if await request.is_disconnected():  # whoever gave up waiting would never learn the job's id
        raise ClientDisconnect
    job = await run_in_threadpool(coordinator.scheduler.submit, spec, facts["total_steps"])
    response.headers["Location"] = request.url_for("get_job", job_id=job.id).path
    return job


@router.get("/jobs")
def list_jobs(
    coordinator: TheCoordinator, cursor: Annotated[int | None, Query(ge=0, lt=2**63)] = None, limit: Limit = 100
) -> Page[Job]:
    """Newest first. Pass a page's `next` as `cursor`."""
    jobs, after = coordinator.store.page(cursor, limit)
    return Page(items=jobs, next=None if after is None else str(after))


@router.get("/jobs/{job_id}")
def get_job(record: TheRecord) -> Job:
    return record.job


@router.post("/jobs/{job_id}/cancel")
def cancel_job(record: TheRecord, coordinator: TheCoordinator) -> Job:
    """A running job saves a checkpoint first, and is `cancelled` once its last process has gone."""
    return coordinator.scheduler.cancel(record.job.id)


async def _read_body(request: Request) -> bytes:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BYTES:
            raise Problem(413, "too_large", f"a spec may be at most {MAX_BYTES >> 20} MiB")
    return bytes(body)


def _admit(body: bytes, coordinator: Coordinator) -> JobSpec:
    """The checks that need no other process."""
    spec = parse_spec(body)
    coordinator.capacity.size(spec)
    return confine(spec, coordinator.settings.data_roots)
