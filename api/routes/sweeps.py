"""A sweep's life: submit, look, pause, resume, cancel, delete."""

from fastapi import APIRouter, Request, Response
from starlette.concurrency import run_in_threadpool

from fusefleet.api.models import Page
from fusefleet.api.routes.bodies import while_connected
from fusefleet.api.routes.context import Cursor, Limit, Me, TheCoordinator, TheSweep
from fusefleet.api.routes.jobs import IdempotencyKey, read_spec_body
from fusefleet.configs.document import parse_document
from fusefleet.configs.replies import Sweep

router = APIRouter(tags=["sweeps"])

_LOCATION = {"Location": {"description": "The sweep's own path.", "schema": {"type": "string"}}}


@router.post("/sweeps", status_code=201, responses={201: {"headers": _LOCATION}})
async def submit_sweep(
    request: Request, response: Response, me: Me, coordinator: TheCoordinator, idempotency_key: IdempotencyKey = None
) -> Sweep:
    """Check a spec with a `sweep` section, and one of its trials against the data, and start it."""
    document = await run_in_threadpool(parse_document, await read_spec_body(request))
    sweep = await while_connected(request, coordinator.sweeps.checked(me.name, document, idempotency_key))
    sweep = await coordinator.sweeps.add(sweep)
    request.scope["audit"] = sweep.id, sweep.name
    response.headers["Location"] = request.url_for("get_sweep", sweep_id=sweep.id).path
    return sweep.reply()


@router.get("/sweeps")
async def list_sweeps(me: Me, coordinator: TheCoordinator, cursor: Cursor = None, limit: Limit = 20) -> Page[Sweep]:
    """Newest first. Pass a page's `next` as `cursor`."""
    sweeps, after = await run_in_threadpool(coordinator.sweeps.page, me.viewer, cursor, limit)
    return Page(items=[sweep.reply() for sweep in sweeps], next=None if after is None else str(after))


@router.get("/sweeps/{sweep_id}")
async def get_sweep(sweep: TheSweep) -> Sweep:
    """Its state, its trials so far, and the best of them."""
    return sweep.reply()


@router.delete("/sweeps/{sweep_id}", status_code=204)
async def delete_sweep(sweep: TheSweep, coordinator: TheCoordinator) -> None:
    """Forget a stopped sweep, and delete its trials' jobs."""
    await coordinator.sweeps.delete(sweep.id)
    await run_in_threadpool(coordinator.access.accounts.share, "sweep", sweep.id, [])
    await run_in_threadpool(coordinator.datasets.collect)


@router.post("/sweeps/{sweep_id}/pause")
async def pause_sweep(sweep: TheSweep, coordinator: TheCoordinator) -> Sweep:
    """Its running trials save a checkpoint, and no others start. It is `paused` once they have stopped."""
    return (await coordinator.sweeps.stop(sweep.id, "pause")).reply()


@router.post("/sweeps/{sweep_id}/cancel")
async def cancel_sweep(sweep: TheSweep, coordinator: TheCoordinator) -> Sweep:
    """As a pause, but its trials are `cancelled`."""
    return (await coordinator.sweeps.stop(sweep.id, "cancel")).reply()


@router.post("/sweeps/{sweep_id}/resume")
async def resume_sweep(sweep: TheSweep, coordinator: TheCoordinator) -> Sweep:
    """Its paused and cancelled trials go on from their checkpoints, and then the search does."""
    return (await coordinator.sweeps.resume(sweep.id)).reply()
