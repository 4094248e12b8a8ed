"""Events, blow-ups and logs."""

import asyncio
import bisect
import functools
import json
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Annotated, Any

from fastapi import APIRouter, Query, Response
from fastapi.responses import PlainTextResponse, StreamingResponse
from starlette.concurrency import run_in_threadpool

from fusefleet.api.event_pages import event_page
from fusefleet.api.models import Page, page_json
from fusefleet.api.problems import Problem
from fusefleet.api.routes.context import Limit, TheCoordinator, TheRecord, TheRun
from fusefleet.api.store import Store
from fusefleet.checkpoints.run_folder import RunFolder

CHUNK_BYTES = 1 << 16
FOLLOW_S = 0.2

_After = Annotated[int, Query(ge=0, description="Only events whose `seq` is above this.")]

router = APIRouter(tags=["reports"])


@router.get("/jobs/{job_id}/events", response_model=Page[dict[str, Any]])
def list_events(run: TheRun, after: _After = 0, limit: Limit = 1000) -> Response:
    """The events whose `seq` is above `after`, in order. Pass a page's `next` as `after`."""
    return Response(event_page(run, after, limit), media_type="application/json")


@router.get("/jobs/{job_id}/blowups", response_model=Page[dict[str, Any]])
def list_blowups(record: TheRecord, run: TheRun, after: _After = 0, limit: Limit = 1000) -> Response:
    """The `blowup` events: where each NaN or Inf first appeared, and what was done. Pass a page's `next` as `after`."""
    seqs = record.blowups[bisect.bisect_right(record.blowups, after) :]
    events = (_event(run, seq) for seq in seqs[:limit])
    return Response(
        page_json(filter(None, events), seqs[limit - 1] if len(seqs) > limit else None), media_type="application/json"
    )


@functools.lru_cache(maxsize=2000)
def _event(run: RunFolder, seq: int) -> bytes:
    """An event never changes, and finding one takes a search."""
    return b"".join(json.dumps(event).encode() for event in run.read_events(seq - 1, 1))


@router.get("/jobs/{job_id}/logs", response_class=PlainTextResponse)
def get_logs(
    record: TheRecord,
    run: TheRun,
    coordinator: TheCoordinator,
    rank: Annotated[int, Query(ge=0, lt=2**31)] = 0,
    follow: bool = False,
) -> StreamingResponse:
    """One rank's log. With `follow`, the reply stays open until the job stops."""
    if 0 < record.ranks <= rank and not run.log_path(rank).exists():  # it may have been resumed on fewer
        raise Problem(404, "not_found", f"job {record.job.id} has no rank {rank}; its last is {record.ranks - 1}")
    chunks = _tail(run.log_path(rank), coordinator.store, record.job.id, follow)
    return StreamingResponse(chunks, media_type="text/plain", headers={"X-Content-Type-Options": "nosniff"})


async def _tail(path: Path, store: Store, job_id: str, follow: bool) -> AsyncIterator[bytes]:
    offset = 0
    while True:
        # Asked before reading, or the lines written just before the end could be missed.
        record = await run_in_threadpool(store.get, job_id) if follow else None
        while chunk := await run_in_threadpool(_read_at, path, offset):
            offset += len(chunk)
            yield chunk
        if record is None or record.job.state.stopped:
            return
        await asyncio.sleep(FOLLOW_S)


def _read_at(path: Path, offset: int) -> bytes:
    try:
        with path.open("rb") as file:
            file.seek(offset)
            return file.read(CHUNK_BYTES)
    except FileNotFoundError:  # the rank has not started yet
        return b""
