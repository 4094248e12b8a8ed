"""Checks a job against its data, in another process: the coordinator itself never opens a user's file."""

import json
import logging
import signal
from typing import Any

import anyio

from fusefleet.api.fleet import FUSEFLEET, child_environment
from fusefleet.api.problems import Problem
from fusefleet.configs.errors import InputError
from fusefleet.configs.spec import JobSpec, dump_spec

TIMEOUT_S = 1800  # a check may have to download a built-in data set

log = logging.getLogger(__name__)


async def check(spec: JobSpec) -> dict[str, Any]:
    """The facts that `trainer.check` finds, or its `InputError`."""
    try:
        with anyio.fail_after(TIMEOUT_S):
            result = await anyio.run_process(
                [*FUSEFLEET, "_check"], input=dump_spec(spec).encode(), env=child_environment(), check=False
            )
    except TimeoutError:
        raise Problem(504, "check_timed_out", f"checking the job's data took more than {TIMEOUT_S} s") from None
    if result.returncode == 0:
        verdict = json.loads(result.stdout.splitlines()[-1])
        if "error" in verdict:
            raise InputError(verdict["error"])
        return verdict["facts"]
    output = result.stderr.decode(errors="replace").strip()
    log.error("the check of a job ended with status %d:\n%s", result.returncode, output)
    reason = signal.strsignal(-result.returncode) if result.returncode < 0 else output.rpartition("\n")[2]
    raise Problem(500, "check_crashed", f"the process that checks the job crashed: {reason}")
