"""What the dashboard reads that the public routes do not give in a form that stays small."""

import math
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request
from fastapi.responses import JSONResponse
from starlette.concurrency import run_in_threadpool

from fusefleet.api.admission.changes import has_stopped_early, rollbacks_in_force
from fusefleet.api.admission.mistakes import mistakes_in
from fusefleet.api.dashboard.history import History
from fusefleet.api.dashboard.job_list import name_for_clone
from fusefleet.api.problems import Problem
from fusefleet.api.routes.context import Me, TheCoordinator, TheRecord, TheRun
from fusefleet.api.routes.datasets import UploadName, visible_upload
from fusefleet.api.routes.jobs import read_spec_body
from fusefleet.configs.found import without_found
from fusefleet.configs.recipes import Recipe, list_recipes
from fusefleet.configs.spec import dump_spec, validate_spec
from fusefleet.configs.yaml12 import to_yaml
from fusefleet.run_folder.folder import RunFolder

LOG_BYTES = 256 << 10  # in one reply

_Whole = Annotated[int, Query(ge=0, lt=2**63)]

router = APIRouter()


@contextmanager
def _history(request: Request, run: RunFolder) -> Iterator[History]:
    try:
        with request.app.state.histories.of(run.events) as history:
            yield history
    except FileNotFoundError:
        raise Problem(404, "not_found", "this job has just been deleted") from None


@router.get("/jobs/{job_id}/curves")
def curves(request: Request, run: TheRun, low: float = 0, high: float = math.inf, smooth: _Whole = 1) -> JSONResponse:
    with _history(request, run) as history:
        return JSONResponse(history.curves(low, high, smooth))  # encoded here, in a thread


@router.get("/jobs/{job_id}/ranks")
def ranks(request: Request, run: TheRun) -> JSONResponse:
    with _history(request, run) as history:
        return JSONResponse(history.ranks())


@router.get("/jobs/{job_id}/layers")
def layers(request: Request, run: TheRun, step: int | None = None) -> JSONResponse:
    with _history(request, run) as history:
        return JSONResponse(history.layers(step))


@router.get("/jobs/{job_id}/log")
def log_tail(record: TheRecord, run: TheRun, rank: _Whole = 0, offset: _Whole = 0) -> dict[str, Any]:
    """The whole lines from `offset` on, or the last of them if they are many."""
    logged = (path.stem.removeprefix("rank-") for path in run.log_path(0).parent.glob("rank-*.log"))
    known = sorted({0, *range(record.ranks), *map(int, filter(str.isdecimal, logged))})
    try:
        with run.log_path(rank).open("rb") as file:
            start = max(offset, os.fstat(file.fileno()).st_size - LOG_BYTES)
            chunk = os.pread(file.fileno(), LOG_BYTES, start)
    except FileNotFoundError:
        start, chunk = offset, b""
    first, after = chunk.find(b"\n") + 1 if start > offset else 0, chunk.rfind(b"\n") + 1
    lines = chunk[first:after].decode(errors="replace").split("\n")[:-1]
    return {"ranks": known, "lines": lines, "offset": start + after, "skipped": start > offset}


@router.get("/jobs/{job_id}/shelf")
def shelf(run: TheRun) -> list[dict[str, Any]]:
    """The checkpoints, newest first, with what sets each apart."""
    best = run.find_checkpoint("best")
    return [
        {key: getattr(info, key) for key in ("name", "step", "size", "sha256", "epoch", "score", "best_by")}
        | {"best": info == best and info.score is not None, "evaluated": run.evaluation_path(info.step).exists()}
        for info in reversed(run.list_checkpoints())
    ]


@router.get("/jobs/{job_id}/spec")
def spec_text(record: TheRecord, me: Me, coordinator: TheCoordinator, clone: bool = False) -> dict[str, str]:
    """A clone has a name of its own, and leaves out what was found in the data, since it will find that again."""
    if not clone:
        return {"text": to_yaml(record.job.spec)}
    name = name_for_clone(record.job.name, coordinator.store, me.viewer)
    return {"text": dump_spec(without_found(validate_spec(record.job.spec | {"name": name})))}


@router.get("/jobs/{job_id}/course")
def run_state(record: TheRecord, run: TheRun) -> dict[str, Any]:
    """What a resume has to reckon with, besides the spec."""
    rollbacks = rollbacks_in_force(record, run)
    return {"rollbacks": rollbacks.used, "lr_factor": rollbacks.lr_factor, "stopped_early": has_stopped_early(record)}


@router.post("/lint", status_code=204)
async def lint(request: Request, me: Me, coordinator: TheCoordinator) -> None:
    """The checks that open no data, and so are quick enough to make while somebody types."""
    text, check_path = await read_spec_body(request), partial(coordinator.access.check_path, me)
    if error := await run_in_threadpool(mistakes_in, text, check_path):
        raise error


@router.get("/me")
async def who_am_i(me: Me, coordinator: TheCoordinator) -> dict[str, Any]:
    return {"name": me.name, "role": me.role, "is_alone": len(coordinator.access.accounts.users()) == 1}


@router.get("/recipes")
def recipes() -> list[Recipe]:
    return list_recipes()


@router.get("/datasets/{name}/spec")
async def first_spec(name: UploadName, me: Me, coordinator: TheCoordinator) -> dict[str, str]:
    """One that suits what the upload holds."""
    dataset, uploads = await run_in_threadpool(visible_upload, coordinator, me, name), coordinator.home.datasets
    entry = f"{dataset.name}@{dataset.version}"
    command = sys.executable, "-P", "-m", "fusefleet.trainer.inspection.first_spec", uploads / entry, name
    text = await coordinator.subprocesses.run(
        "looking at the upload", command, uploads, coordinator.access.roots(me, [entry])
    )
    return {"text": text.decode()}
