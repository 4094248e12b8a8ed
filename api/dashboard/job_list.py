"""The list of jobs as the dashboard shows it: searched, counted and ordered over all of them."""

import itertools
import re
from collections import Counter
from typing import Annotated, Any

from fastapi import APIRouter, Query
from fastapi.responses import JSONResponse

from fusefleet.api.models import adapter
from fusefleet.api.routes.context import Me, TheCoordinator
from fusefleet.api.storage.store import Store
from fusefleet.configs.replies import ACTIVE, Job, State

_STEM_LENGTH = 190  # which leaves room for a number within the longest name

router = APIRouter()


@router.get("/jobs")
def jobs(
    me: Me,
    coordinator: TheCoordinator,
    search: Annotated[str, Query(max_length=1000)] = "",
    state: Annotated[list[State] | None, Query()] = None,
    limit: Annotated[int, Query(ge=1, lt=2**31)] = 100,
    ticked: Annotated[list[str] | None, Query()] = None,
) -> JSONResponse:
    """The running jobs, then the queue in its order, then the rest from the newest.

    `counts` are by state, of all that match the search. `ticked` comes back without the jobs that have been deleted.
    """
    store = coordinator.store
    found, positions = store.states(search.split(), me.viewer), store.queue_positions()
    is_stopped = {one.value: one not in ACTIVE for one in state or State}  # for each state that was asked for
    wanted = [job_id for job_id, own in found.items() if own in is_stopped]
    wanted.sort(key=lambda job_id: (is_stopped[found[job_id]], positions.get(job_id, 0)))
    records = filter(None, map(store.get, wanted[:limit]))
    reply: dict[str, Any] = {
        "items": [adapter(Job).dump_python(store.shown(record.job), mode="json") for record in records],
        "has_more": len(wanted) > limit,
        "counts": Counter(found.values()),
        "ticked": [
            one.job.id for one in map(store.get, ticked or ()) if one and coordinator.access.sees_job(me, one.job)
        ],
    }
    return JSONResponse(reply)  # encoded here, in a thread


def name_for_clone(name: str, store: Store, viewer: str | None) -> str:
    """`name (2)`, or `name (3)` and so on: the first such name that no job has."""
    stem = re.sub(r" \(\d+\)$", "", name)[:_STEM_LENGTH]
    taken = {record.job.name for record in map(store.get, store.states([f"{stem} ("], viewer)) if record}
    return next(free for number in itertools.count(2) if (free := f"{stem} ({number})") not in taken)
