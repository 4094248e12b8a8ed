"""Requests whose body is a file."""

import asyncio
import hashlib
from collections.abc import Coroutine
from pathlib import Path
from typing import Any, TypeVar

from fastapi import Request
from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect

from fusefleet.api.problems import Problem
from fusefleet.configs.errors import InputError

T = TypeVar("T")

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
        raise InputError("the file is empty, or was not sent as the request's body")
    return digest.hexdigest()


async def while_connected(request: Request, work: Coroutine[Any, Any, T]) -> T:
    """For a request whose body has been read. If its client leaves, the work is cancelled and its result dropped."""
    working, leaving = asyncio.ensure_future(work), asyncio.ensure_future(request.receive())
    try:
        done, _ = await asyncio.wait((working, leaving), return_when=asyncio.FIRST_COMPLETED)
    finally:
        working.cancel()
        leaving.cancel()
        await asyncio.gather(working, leaving, return_exceptions=True)
    if leaving in done:
        raise ClientDisconnect
    return working.result()
