"""List and download checkpoints."""

import os
from typing import Annotated, BinaryIO

from fastapi import APIRouter, Header, Response
from fastapi.responses import FileResponse
from starlette.types import Message, Receive, Scope, Send

from fusefleet.api.models import Checkpoint, Page
from fusefleet.api.problems import Problem
from fusefleet.api.routes.context import TheRun
from fusefleet.checkpoints.run_folder import CheckpointInfo, RunFolder

MEDIA_TYPE = "application/x-hdf5"

router = APIRouter(tags=["checkpoints"])


class _OpenFileResponse(FileResponse):
    """Starlette's ranges and streaming, from a file that is already open and so cannot be pruned away."""

    chunk_size = 1 << 20

    def __init__(self, file: BinaryIO, filename: str, headers: dict[str, str]) -> None:
        super().__init__(f"/dev/fd/{file.fileno()}", headers=headers, media_type=MEDIA_TYPE, filename=filename)
        self._file = file

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_unless_refused(message: Message) -> None:
            if message.get("status") in (400, 416):  # Starlette would say so in plain text
                size = os.fstat(self._file.fileno()).st_size
                detail = f"`Range` should be like `bytes=100-` or `bytes=0-99`, within the file's {size} bytes"
                raise Problem(message["status"], "bad_range", detail, {"Content-Range": f"bytes */{size}"})
            await send(message)

        with self._file:
            await super().__call__(scope, receive, send_unless_refused)


@router.get("/jobs/{job_id}/checkpoints")
def list_checkpoints(run: TheRun) -> Page[Checkpoint]:
    """The checkpoints that are kept, oldest first."""
    return Page(items=[Checkpoint.model_validate(info, from_attributes=True) for info in run.list_checkpoints()])


@router.head("/jobs/{job_id}/checkpoints/{name}", include_in_schema=False)
@router.get(
    "/jobs/{job_id}/checkpoints/{name}", response_class=Response, responses={200: {"content": {MEDIA_TYPE: {}}}}
)
def download_checkpoint(run: TheRun, name: str, if_none_match: Annotated[str, Header()] = "") -> Response:
    """`name` is `step-N`, `latest` or `best`. The ETag is the file's SHA-256. Takes `Range` and `If-Range`."""
    info, file = _open(run, name)
    headers = {"ETag": f'"{info.sha256}"', "Cache-Control": "private, no-cache"}
    if {"*", headers["ETag"]} & {tag.strip().removeprefix("W/") for tag in if_none_match.split(",")}:
        file.close()
        return Response(status_code=304, headers=headers)
    return _OpenFileResponse(file, info.path.name, headers)


def _open(run: RunFolder, name: str) -> tuple[CheckpointInfo, BinaryIO]:
    while info := run.find_checkpoint(name):
        try:
            return info, info.path.open("rb")
        except FileNotFoundError:  # pruned just now; `latest` and `best` have moved on
            continue
    kept = [info.name for info in run.list_checkpoints()]
    choice = f"choose from latest, best, {', '.join(kept[-10:])}" if kept else "it has none yet"
    raise Problem(404, "not_found", f"this job has no checkpoint {name}; {choice}")
