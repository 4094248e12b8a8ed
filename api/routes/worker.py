"""The private routes of an external fleet. They may change with any release, and both ends must be of the same."""

import errno
import hashlib
import os
import re
import secrets
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from importlib.metadata import version
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Request
from fastapi.responses import FileResponse
from pydantic import Base64Bytes, BaseModel, Field
from starlette.concurrency import run_in_threadpool

from fusefleet.api.fleets import claims
from fusefleet.api.problems import Problem
from fusefleet.api.routes.context import Coordinator, TheCoordinator, TheRecord
from fusefleet.api.users.accounts import digest_of, new_token_secret
from fusefleet.api.users.gate import require_fleet, require_token_itself
from fusefleet.run_folder.event_log import copy_events
from fusefleet.run_folder.folder import Failure, RankStatus, RunFolder

_MIRRORED = re.compile(
    r"checkpoints/step-\d{1,18}\.h5|evaluations/step-\d{1,18}\.json|(checkpoints|rollback|timeline)\.json|splits\.csv",
    re.ASCII,
)
_claim_lock = threading.Lock()  # keeps an old fleet from writing while a claim is in progress

router = APIRouter(prefix="/worker/{job_id}", include_in_schema=False)


class Claim(BaseModel):
    release: str
    ranks: Annotated[int, Field(ge=1, lt=2**20)]


class MirroredEvent(BaseModel, extra="allow"):
    seq: int
    time: float
    type: str


class Report(BaseModel):
    rank: Annotated[int, Field(ge=0, lt=2**20)]
    status: RankStatus | None = None
    failure: Failure | None = None
    log: Base64Bytes = b""
    log_offset: Annotated[int, Field(ge=0)] = 0  # so that a repeated report adds nothing
    events: list[MirroredEvent] = []
    wants_statuses: bool = False
    has_ended: bool = False


@router.post("/claim", dependencies=[Depends(require_token_itself)])
def claim(body: Claim, record: TheRecord, coordinator: TheCoordinator) -> dict[str, Any]:
    job_id, folder = record.job.id, coordinator.home.job(record.job.id)
    if record.launcher != "external":
        raise Problem(409, "not_external", f"job {job_id} is ours to start; submit it with `fleet.launcher: external`")
    if body.release != (ours := version("fusefleet")):
        raise Problem(409, "other_release", f"the fleet has fusefleet {body.release}, but the coordinator has {ours}")
    spec, inputs = claims.describe_inputs(record, coordinator.home, coordinator.access.roots_of(record))
    tops = {kind: offer.pop("within") for kind, offer in inputs.items()}
    token = new_token_secret()
    with _claim_lock, _on_disk():
        record = coordinator.scheduler.amend(
            job_id, lambda now: claims.claimed(now, body.ranks, folder, tops, digest_of(token))
        )
        claims.require_current(record, record.launch)
        run = folder.run
        kept = [str(path.relative_to(run.path)) for path in (*run.path.glob("*.json"), *run.path.glob("checkpoints/*"))]
        return {
            "launch": record.launch,
            "token": token,
            "reason": record.reason,
            "seq": record.seq,
            "spec": spec.model_dump(mode="json", exclude_none=True),
            "inputs": inputs | {"run": {"files": [name for name in kept if _MIRRORED.fullmatch(name)]}},
            "log_sizes": [_size(run, rank) for rank in range(body.ranks)],
        }


@router.get("/{launch}/{kind}/{name:path}", dependencies=[Depends(require_fleet)])
def send_file(launch: int, kind: str, name: str, record: TheRecord, coordinator: TheCoordinator) -> FileResponse:
    claims.require_current(record, launch)
    folder = coordinator.home.job(record.job.id)
    if kind == "run" and _MIRRORED.fullmatch(name) and (folder.out / name).is_file():
        return FileResponse(folder.out / name)
    return FileResponse(claims.input_file(folder, kind, name, coordinator.access.roots_of(record)))


@router.put("/{launch}/run/{name:path}", status_code=204, dependencies=[Depends(require_fleet)])
async def take_file(
    job_id: str, launch: int, name: str, sha256: str, request: Request, coordinator: TheCoordinator
) -> None:
    claims.require_current(coordinator.scheduler.get(job_id), launch)
    if not _MIRRORED.fullmatch(name):
        raise Problem(404, "not_found", f"a run folder has no file {name}")
    run, digest = coordinator.home.job(job_id).run, hashlib.sha256()
    staged = run.path / f".{secrets.token_hex(8)}.partial"  # a retry may overlap the attempt that it follows
    try:
        with _on_disk(), staged.open("xb") as file:
            async for chunk in request.stream():
                digest.update(chunk)
                await run_in_threadpool(file.write, chunk)
        if digest.hexdigest() != sha256:
            raise Problem(422, "damaged", f"{name} arrived damaged")

        def install() -> None:
            with _on_disk():
                with staged.open("rb") as written:
                    os.fsync(written.fileno())
                with _current(coordinator, job_id, launch):
                    run.install(staged, name)

        await run_in_threadpool(install)
    except FileNotFoundError:  # another fleet's claim has cleared it away, or the job has been deleted
        claims.require_current(coordinator.scheduler.get(job_id), launch)
        raise
    finally:
        staged.unlink(missing_ok=True)


@router.post("/{launch}/report", dependencies=[Depends(require_fleet)])
def take_report(job_id: str, launch: int, report: Report, coordinator: TheCoordinator) -> dict[str, Any]:
    folder = coordinator.home.job(job_id)
    with _current(coordinator, job_id, launch), _on_disk():
        run = folder.run
        if report.log:
            with run.log_path(report.rank).open("ab") as file:
                file.write(report.log[max(file.tell() - report.log_offset, 0) :])
        copy_events(run.events, [event.model_dump() for event in report.events])
        if report.status:
            run.write_status(report.status)
        if report.failure:
            run.write_failure(report.failure)
        if report.has_ended:
            claims.ended_mark(folder, launch).touch()
    statuses = run.read_statuses() if report.wants_statuses else []
    return {"stop": coordinator.scheduler.get(job_id).job.stopping, "statuses": list(map(asdict, statuses))}


@contextmanager
def _current(coordinator: Coordinator, job_id: str, launch: int) -> Iterator[None]:
    with _claim_lock:
        claims.require_current(coordinator.scheduler.get(job_id), launch)
        yield


@contextmanager
def _on_disk() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise Problem(507, "disk_full", "the coordinator's disk is full") from None


def _size(run: RunFolder, rank: int) -> int:
    return run.log_path(rank).stat().st_size if run.log_path(rank).exists() else 0
