"""Checks a job against its data, in another process: the coordinator itself never opens a user's file."""

import asyncio
import json
import logging
import signal
from contextlib import suppress
from subprocess import PIPE
from typing import Any

from fusefleet.api.fleet import FUSEFLEET, child_environment
from fusefleet.api.problems import Problem
from fusefleet.api.settings import Settings
from fusefleet.configs.errors import InputError
from fusefleet.configs.spec import JobSpec

log = logging.getLogger(__name__)


async def check(spec: JobSpec, settings: Settings) -> dict[str, Any]:
    """The facts that `trainer.check` finds, or its `InputError`."""
    seconds = settings.limits.check_seconds
    process = await asyncio.create_subprocess_exec(
        *FUSEFLEET, "_check", stdin=PIPE, stdout=PIPE, stderr=PIPE, env=child_environment(settings)
    )
    try:
        async with asyncio.timeout(seconds):
            output, errors = await process.communicate(spec.model_dump_json(exclude_none=True).encode())
    except TimeoutError:
        raise Problem(504, "check_timed_out", f"checking the job's data took more than {seconds:g} s") from None
    finally:
        with suppress(ProcessLookupError):  # it is still there only after a timeout, or at shutdown
            process.kill()
        status = await process.wait()
    if status == 0:
        verdict = json.loads(output.splitlines()[-1])
        if "error" in verdict:
            raise InputError(verdict["error"])
        return verdict["facts"]
    said = errors.decode(errors="replace").strip()
    log.error("the check of a job ended with status %d:\n%s", status, said)
    reason = signal.strsignal(-status) if status < 0 else said.rpartition("\n")[2]
    # A signal comes of the user's file: a lack of memory, or a fault in the library that reads it.
    raise Problem(422 if status < 0 else 500, "check_crashed", f"the process that checks the job crashed: {reason}")
