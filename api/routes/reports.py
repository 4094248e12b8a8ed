"""Events, blow-ups and logs."""

import bisect
import functools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

from fastapi import APIRouter, Header, Query, Request, Response
from fastapi.responses import PlainTextResponse, StreamingResponse

from fusefleet.api.models import Page, page_json
from fusefleet.api.problems import Problem
from fusefleet.api.routes.context import Limit, TheCoordinator, TheRecord, TheRun
from fusefleet.api.storage.event_pages import event_lines, event_page
from fusefleet.run_folder.folder import RunFolder

CHUNK_BYTES = 1 << 16
EVENTS_AT_ONCE = 1000
EVENT_STREAM = "text/event-stream"

_LIVE = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}  # else nginx holds a stream back
_STREAM_EXAMPLE = (
    'id: 7\ndata: {"seq": 7, "time": 1800000000.0, "type": "checkpoint", "step": 94, "name": "step-94"}\n\n'
)

_After = Annotated[int, Query(ge=0, description="Only events whose `seq` is above this.")]

router = APIRouter(tags=["reports"])


@router.get(
    "/jobs/{job_id}/events",
    response_model=Page[dict[str, Any]],
    responses={
        200: {"content": {EVENT_STREAM: {"schema": {"type": "string"}, "example": _STREAM_EXAMPLE}}},
        204: {"description": "The job has stopped, and a stream that reconnects has had all of its events."},
    },
)
def list_events(
    request: Request,
    record: TheRecord,
    run: TheRun,
    coordinator: TheCoordinator,
    after: _After = 0,
    limit: Limit = 1000,
    last_event_id: Annotated[int | None, Header(ge=0, description="For a stream, in place of `after`.")] = None,
) -> Response:
    """The events whose `seq` is above `after`, in order. Pass a page's `next` as `after`.

    With `Accept: text/event-stream` they come as server-sent events, whose id is the `seq`, until the job stops.
    """
    if EVENT_STREAM not in request.headers.get("Accept", "").lower():
        return Response(event_page(run, after, limit), media_type="application/json", headers={"Vary": "Accept"})
    seq = after if last_event_id is None else last_event_id
    if last_event_id is not None and record.job.stopped and not run.read_events(seq, 1):
        return Response(status_code=204)  # the only thing that keeps a browser from reconnecting for ever

    def read(seq: int) -> tuple[bytes, int]:
        lines, seqs = event_lines(run, seq, EVENTS_AT_ONCE)
        pairs = zip(seqs, map(bytes.strip, lines), strict=True)
        return b"".join(b"id: %d\ndata: %b\n\n" % pair for pair in pairs), seqs[-1] if seqs else seq

    headers = _LIVE | {"Content-Type": f"{EVENT_STREAM}; charset=utf-8", "Vary": "Accept"}
    path = run.events
    return coordinator.streams.response(record.job.id, path, read, seq, headers, keep_alive=b": keep-alive\n\n")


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
    rank: Annotated[int, Query(ge=0, lt=2**31, description="Whose log.")] = 0,
    follow: Annotated[bool, Query(description="Send new lines as they come.")] = False,
    offset: Annotated[int, Query(ge=0, lt=2**40, description="The bytes to leave out, as after a cut.")] = 0,
) -> StreamingResponse:
    """One rank's log. With `follow`, the reply stays open until the job stops."""
    if 0 < record.ranks <= rank and not run.log_path(rank).exists():  # it may have been resumed on fewer
        raise Problem(404, "not_found", f"job {record.job.id} has no rank {rank}; its last is {record.ranks - 1}")

    path = run.log_path(rank)
    headers = _LIVE | {"Content-Type": "text/plain; charset=utf-8", "X-Content-Type-Options": "nosniff"}
    if follow:
        return coordinator.streams.response(record.job.id, path, functools.partial(_read_at, path), offset, headers)
    return StreamingResponse(_rest(path, offset), headers=headers)


def _rest(path: Path, offset: int) -> Iterator[bytes]:
    while (found := _read_at(path, offset))[0]:
        chunk, offset = found
        yield chunk


def _read_at(path: Path, offset: int) -> tuple[bytes, int]:
    try:
        with path.open("rb") as file:
            file.seek(offset)
            return file.read(CHUNK_BYTES), file.tell()
    except FileNotFoundError:  # the rank has not started yet
        return b"", offset
