"""The coordinator never opens a user's file: it has other processes check, unpack, export and predict."""

import asyncio
import errno
import json
import logging
import secrets
import shutil
import signal
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from subprocess import PIPE
from typing import Any

from starlette.concurrency import run_in_threadpool

from fusefleet.api.children import FUSEFLEET, child_environment, dying_with_this_thread
from fusefleet.api.problems import Problem
from fusefleet.api.settings import Settings
from fusefleet.configs.errors import InputError
from fusefleet.configs.spec import JobSpec

MAX_AT_ONCE = 2  # for checks, and separately for other work, so that a long check never blocks that work

log = logging.getLogger(__name__)


class Subprocesses:
    def __init__(self, settings: Settings, scratch: Path) -> None:
        self._settings, self._scratch = settings, scratch
        self._checks, self._others = asyncio.Semaphore(MAX_AT_ONCE), asyncio.Semaphore(MAX_AT_ONCE)
        shutil.rmtree(scratch, ignore_errors=True)  # what a killed coordinator left

    @asynccontextmanager
    async def folder(self) -> AsyncIterator[Path]:
        """Yields an empty scratch folder in the home, and removes it afterwards."""
        folder = self._scratch / secrets.token_hex(8)
        try:
            folder.mkdir(parents=True)
            yield folder
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE):
                raise
            raise Problem(507, "disk_full", f"the coordinator cannot write to its disk: {error.strerror}") from error
        finally:
            await run_in_threadpool(shutil.rmtree, folder, ignore_errors=True)

    async def check(self, spec: JobSpec, roots: Sequence[Path], rank_memory: int | None) -> dict[str, Any]:
        """The facts that `trainer.check` finds, or its `InputError`."""
        text = spec.model_dump_json(exclude_none=True)
        async with self._checks:
            output = await self._call("checking the job", (*FUSEFLEET, "_check"), roots, text.encode(), rank_memory)
        verdict = json.loads(output.splitlines()[-1])
        if "error" in verdict:
            raise InputError(verdict["error"])
        return verdict["facts"]

    async def run(self, what: str, command: Sequence[str | Path], folder: Path, roots: Sequence[Path] = ()) -> bytes:
        """What the command prints. Its exit status 2 is an InputError, with the first of its complaints."""
        async with self._others:
            return await self._call(what, command, roots, hidden_prefix=f"{folder}/")

    async def _call(
        self,
        what: str,
        command: Sequence[str | Path],
        roots: Sequence[Path],
        given: bytes = b"",
        rank_memory: int | None = None,
        hidden_prefix: str = "",
    ) -> bytes:
        seconds = self._settings.limits.check_seconds
        environment = child_environment(roots, self._settings.private, rank_memory) | {"OPENBLAS_NUM_THREADS": "1"}
        process = await asyncio.create_subprocess_exec(
            *command, stdin=PIPE, stdout=PIPE, stderr=PIPE, env=environment, preexec_fn=dying_with_this_thread()
        )
        try:
            async with asyncio.timeout(seconds):
                output, errors = await process.communicate(given)
        except TimeoutError:
            raise Problem(504, "timed_out", f"{what} took more than {seconds:g} s") from None
        finally:
            with suppress(ProcessLookupError):  # it still runs only after a timeout or a cancellation
                process.kill()
            status = await process.wait()
        if status == 0:
            return output
        lines = errors.decode(errors="replace").replace(hidden_prefix, "").strip().splitlines()
        complaints = [line.partition(": ")[2] for line in lines if line.startswith(("warning: ", "error: "))]
        if status == 2 and complaints:
            raise InputError(complaints[0])
        log.error("%s ended with status %d:\n%s", what, status, "\n".join(lines))
        reason = signal.strsignal(-status) if status < 0 else "".join(lines[-1:])
        # A signal is blamed on the user's file: it took too much memory, or crashed the library that reads it.
        raise Problem(422 if status < 0 else 500, "crashed", f"{what} failed: {reason}")
