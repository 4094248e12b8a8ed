"""List and download checkpoints, as they are or in another format."""

import os
import shutil
from contextlib import ExitStack, suppress
from io import BufferedReader
from pathlib import Path
from typing import Annotated, Any, BinaryIO, Literal

from fastapi import APIRouter, Query, Response
from fastapi.responses import FileResponse
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import Headers
from starlette.types import Message, Receive, Scope, Send

from fusefleet.api.admission.subprocesses import Subprocesses
from fusefleet.api.children import FUSEFLEET
from fusefleet.api.models import Page, adapter, page_json
from fusefleet.api.problems import Problem
from fusefleet.api.routes.conditions import TheConditions
from fusefleet.api.routes.context import CheckpointName, TheCoordinator, TheRecord, TheRun
from fusefleet.api.storage.digests import Digests
from fusefleet.api.storage.home import JobFolder
from fusefleet.configs.replies import Checkpoint
from fusefleet.run_folder.checkpoint_store import CheckpointInfo
from fusefleet.run_folder.folder import RunFolder

FORMATS = {  # the ending, and the media type
    "hdf5": (".h5", "application/x-hdf5"),
    "onnx": (".onnx", "application/octet-stream"),
    "onnx_any_size": (".any-size.onnx", "application/octet-stream"),
    "safetensors": (".safetensors", "application/octet-stream"),
    "text": (".txt", "text/plain"),
}
_FILE: dict[str, Any] = {
    "content": {media_type: {} for _, media_type in FORMATS.values()},
    "headers": {"ETag": {"description": "The whole file's SHA-256, in quotes.", "schema": {"type": "string"}}},
}

router = APIRouter(tags=["checkpoints"])
_digests = Digests()


class _OpenFileResponse(FileResponse):
    """Starlette's ranges and streaming, from a file that is already open and so cannot be pruned away."""

    chunk_size = 1 << 20

    def __init__(self, file: BinaryIO, filename: str, media_type: str, headers: dict[str, str]) -> None:
        super().__init__(f"/dev/fd/{file.fileno()}", headers=headers, media_type=media_type, filename=filename)
        self._file = file

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_unless_refused(message: Message) -> None:
            if message.get("status") in (400, 416):  # Starlette would say so in plain text
                size = os.fstat(self._file.fileno()).st_size
                detail = f"`Range` should be like `bytes=100-` or `bytes=0-99`, within the file's {size} bytes"
                raise Problem(message["status"], "bad_range", detail, {"Content-Range": f"bytes */{size}"})
            await send(message)

        unit, is_range, _ = Headers(scope=scope).get("Range", "").partition("=")
        if is_range and unit.strip().lower() != "bytes":  # which RFC 9110 says to ignore, and Starlette refuses
            scope = {**scope, "headers": [header for header in scope["headers"] if header[0] != b"range"]}
        with self._file:
            await super().__call__(scope, receive, send_unless_refused)


@router.get("/jobs/{job_id}/checkpoints", response_model=Page[Checkpoint])
def list_checkpoints(run: TheRun) -> Response:
    """The checkpoints that are kept, oldest first."""
    kept = (
        Checkpoint(name=one.name, step=one.step, size=one.size, sha256=one.sha256) for one in run.list_checkpoints()
    )
    # Given a model, FastAPI would take a second trip to a thread to check it.
    return Response(page_json(map(adapter(Checkpoint).dump_json, kept), None), media_type="application/json")


@router.head("/jobs/{job_id}/checkpoints/{name}", include_in_schema=False)
@router.get(
    "/jobs/{job_id}/checkpoints/{name}",
    response_class=Response,
    responses={
        200: _FILE,
        206: _FILE | {"description": "The part that `Range` asked for."},
        304: {"description": "`If-None-Match` has the file's ETag."},
    },
)
async def download_checkpoint(
    record: TheRecord,
    coordinator: TheCoordinator,
    name: CheckpointName,
    conditions: TheConditions,
    format: Annotated[
        Literal["hdf5", "onnx", "onnx_any_size", "safetensors", "text"], Query(description="As it is, or an export.")
    ] = "hdf5",
) -> Response:
    """The ETag is the file's SHA-256. `Range`, `HEAD` and conditional requests work."""
    job, (suffix, media_type) = coordinator.home.job(record.job.id), FORMATS[format]
    if format == "hdf5":
        info, file = await run_in_threadpool(_open, job.run, name)
        sha256 = info.sha256
    else:
        info, file = await _exported(job, name, format, coordinator.subprocesses)
        sha256 = await run_in_threadpool(_digests.of, file)
    headers = {"ETag": f'"{sha256}"', "Cache-Control": "private, no-cache"}
    with ExitStack() as unless_sent:
        modified = os.fstat(unless_sent.enter_context(file).fileno()).st_mtime
        conditions.require_match(sha256, f"checkpoint {name}", modified)
        if conditions.excludes(sha256):
            return Response(status_code=304, headers=headers)
        unless_sent.pop_all()
    return _OpenFileResponse(file, info.path.with_suffix(suffix).name, media_type, headers)


def link_checkpoint(run: RunFolder, name: str, to: Path) -> CheckpointInfo:
    """Links or copies a checkpoint to `to`, where pruning cannot remove it."""
    info, file = _open(run, name)
    with file:
        try:
            os.link(info.path, to)
        except OSError:  # pruned just now, or on a file system without hard links
            with to.open("xb") as copy:
                shutil.copyfileobj(file, copy)
    return info


async def _exported(
    job: JobFolder, name: str, format: str, subprocesses: Subprocesses
) -> tuple[CheckpointInfo, BufferedReader]:
    """A job keeps its last export in each format, so that a download in ranges gets one file's bytes."""
    flags = ["--any-size"] if format == "onnx_any_size" else []
    suffix = f".{format}" if flags else FORMATS[format][0]  # under which it is kept, apart from the plain ONNX export
    async with subprocesses.folder() as folder:
        info = await run_in_threadpool(link_checkpoint, job.run, name, folder / "model.h5")
        made = folder / f"export{FORMATS[format][0]}"
        if file := await run_in_threadpool(_kept_export, job, info, suffix):
            return info, file
        await subprocesses.run("exporting", (*FUSEFLEET, "export", folder / "model.h5", "--to", made, *flags), folder)
        if file := await run_in_threadpool(_kept_export, job, info, suffix):  # another request has made it meanwhile
            return info, file
        sha256 = await run_in_threadpool(_digests.of, file := made.open("rb"))
        with suppress(OSError):  # the job has just been deleted
            job.exports.mkdir(exist_ok=True)
            for old in job.exports.glob(f"*{suffix}"):
                old.unlink()
            made.rename(job.exports / f"{info.sha256[:32]}.{sha256}{suffix}")
        return info, file


def _kept_export(job: JobFolder, info: CheckpointInfo, suffix: str) -> BufferedReader | None:
    """Opens a cached export, unless it is damaged. Its name holds the checkpoint's SHA-256 and then its own."""
    for path in job.exports.glob(f"{info.sha256[:32]}.*{suffix}"):
        with suppress(FileNotFoundError):
            if _digests.of(file := path.open("rb")) == path.name.split(".")[1]:
                return file
            file.close()
    return None


def _open(run: RunFolder, name: str) -> tuple[CheckpointInfo, BufferedReader]:
    while info := run.find_checkpoint(name):
        try:
            file = info.path.open("rb")
        except FileNotFoundError:  # pruned just now; `latest` and `best` have moved on
            continue
        if os.fstat(file.fileno()).st_size == info.size and _digests.of(file) == info.sha256:
            return info, file
        file.close()
        if run.find_checkpoint(name) == info:  # else it has just been saved again
            raise Problem(409, "damaged", f"checkpoint {info.name} is damaged; take another")
    kept = [info.name for info in run.list_checkpoints()]
    choice = f"choose from latest, best, {', '.join(kept[-10:])}" if kept else "it has none yet"
    raise Problem(404, "not_found", f"this job has no checkpoint {name}; {choice}")
