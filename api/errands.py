"""Work on users' files that the coordinator hands to a process of its own: unpacking, exporting and predicting."""

import asyncio
import logging
import secrets
import shutil
import signal
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from subprocess import DEVNULL, PIPE

from starlette.concurrency import run_in_threadpool

from fusefleet.api.fleet import child_environment
from fusefleet.api.problems import Problem
from fusefleet.api.settings import Settings
from fusefleet.configs.errors import InputError

MAX_ERRANDS = 2  # at a time

log = logging.getLogger(__name__)


class Errands:
    def __init__(self, settings: Settings, scratch: Path) -> None:
        self._settings, self._scratch, self._turns = settings, scratch, asyncio.Semaphore(MAX_ERRANDS)
        shutil.rmtree(scratch, ignore_errors=True)  # what a killed coordinator left

    @asynccontextmanager
    async def folder(self) -> AsyncIterator[Path]:
        """An empty one in the home, for the length of the block."""
        folder = self._scratch / secrets.token_hex(8)
        try:
            folder.mkdir(parents=True)
            yield folder
        except OSError as error:
            raise Problem(507, "disk_full", f"the coordinator cannot write to its disk: {error.strerror}") from error
        finally:
            await run_in_threadpool(shutil.rmtree, folder, ignore_errors=True)

    async def run(self, what: str, command: Sequence[str | Path], folder: Path) -> bytes:
        """What the command prints. Its exit status 2 is an InputError, with the first of its complaints."""
        seconds = self._settings.limits.check_seconds
        environment = child_environment(self._settings) | {"OPENBLAS_NUM_THREADS": "1"}
        async with self._turns:
            process = await asyncio.create_subprocess_exec(
                *command, stdin=DEVNULL, stdout=PIPE, stderr=PIPE, env=environment
            )
            try:
                async with asyncio.timeout(seconds):
                    output, errors = await process.communicate()
            except TimeoutError:
                raise Problem(504, "timed_out", f"{what} took more than {seconds:g} s") from None
            finally:
                with suppress(ProcessLookupError):  # it is still there only after a timeout, or at shutdown
                    process.kill()
                status = await process.wait()
        if status == 0:
            return output
        lines = errors.decode(errors="replace").replace(f"{folder}/", "").strip().splitlines()
        complaints = [line.partition(": ")[2] for line in lines if line.startswith(("warning: ", "error: "))]
        if status == 2 and complaints:
            raise InputError(complaints[0])
        log.error("%s ended with status %d:\n%s", what, status, "\n".join(lines))
        reason = signal.strsignal(-status) if status < 0 else "".join(lines[-1:])
        raise Problem(422 if status < 0 else 500, "crashed", f"{what} failed: {reason}")
