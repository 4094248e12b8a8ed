"""Requests whose body is a file."""

import hashlib
from pathlib import Path

from fastapi import Request
from starlette.concurrency import run_in_threadpool

from fusefleet.api.problems import Problem
from fusefleet.configs.errors import InputError

_WRITE_BYTES = 1 << 20


async def save_body(request: Request, path: Path, limit: int, too_large: str) -> str:
    """Streams it to `path`, and gives its SHA-256."""
    if request.headers.get("Content-Type", "").startswith("multipart/"):
        raise InputError("send the file itself as the body, not a form: with curl, `-T FILE` or `--data-binary @FILE`")
    if int(request.headers.get("Content-Length", 0)) > limit:
        raise Problem(413, "too_large", too_large)
    digest, pending, size = hashlib.sha256(), bytearray(), 0
    with path.open("xb") as file:

        def write() -> None:
            digest.update(pending)
            file.write(pending)
            pending.clear()

        async for chunk in request.stream():
            if (size := size + len(chunk)) > limit:
                raise Problem(413, "too_large", too_large)
            pending.extend(chunk)
            if len(pending) >= _WRITE_BYTES:
                await run_in_threadpool(write)
        write()
    if not size:
        raise InputError("the body is empty; send the file as the body")
    return digest.hexdigest()
