"""`fusefleet pause`, `cancel` and `delete`."""

import json
import sys
from collections.abc import Callable, Iterator
from typing import Annotated, Literal, TypeVar

import typer

from fusefleet.cli.terminal.flags import Server, complete_job
from fusefleet.cli.terminal.printing import complain, printable_lines
from fusefleet.cli.terminal.progress import open_meter

T = TypeVar("T")

_Ids = Annotated[list[str], typer.Argument(metavar="ID...", help="One job or more.", autocompletion=complete_job)]
_Wait = Annotated[bool, typer.Option(help="Wait until it has saved its checkpoint and stopped.")]
_Json = Annotated[bool, typer.Option("--json", help="Print a line of JSON for each job.")]


def pause(job_ids: _Ids, wait: _Wait = True, server: Server = None, as_json: _Json = False) -> None:
    """Have a job save a checkpoint and free its cores.

    Example: fusefleet pause 3f9a1c0b7d2e
    """
    _stop("pause", job_ids, wait, server, as_json)


def cancel(job_ids: _Ids, wait: _Wait = True, server: Server = None, as_json: _Json = False) -> None:
    """Stop a job. Its checkpoints and logs stay.

    Example: fusefleet cancel 3f9a1c0b7d2e 81d0c4aa96f5 --no-wait
    """
    _stop("cancel", job_ids, wait, server, as_json)


def delete(
    job_ids: _Ids,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first. Only a terminal is asked.")] = False,
    server: Server = None,
    as_json: _Json = False,
) -> None:
    """Remove a queued or stopped job, with all its files.

    Example: fusefleet delete $(fusefleet jobs --state failed --json | jq -r '.[].id')
    """
    from fusefleet.cli.jobs.connecting import connect, leave, on_ctrl_c

    with connect(server) as client:
        if not yes and sys.stdin.isatty() and sys.stderr.isatty():
            which = f"job {job_ids[0]} ({client.job(job_ids[0]).name})" if len(job_ids) == 1 else f"{len(job_ids)} jobs"
            with on_ctrl_c("\nNothing was deleted."):
                complain(f"Delete {which}, with all checkpoints and logs? [y/N] ", end="")
                if sys.stdin.readline().strip().lower() not in ("y", "yes"):
                    leave("Nothing was deleted.")
        deleted = 0
        with on_ctrl_c("Interrupted. `fusefleet jobs` lists the jobs that are left."):
            for job_id, _ in _each(client.delete, job_ids):
                print(json.dumps({"id": job_id, "deleted": True}) if as_json else f"Job {job_id} is deleted")
                deleted += 1
    raise typer.Exit(0 if deleted == len(set(job_ids)) else 2)


def _stop(how: Literal["pause", "cancel"], job_ids: list[str], wait: bool, server: str | None, as_json: bool) -> None:
    from fusefleet.cli.jobs.connecting import connect, on_ctrl_c, reply_json
    from fusefleet.cli.jobs.display import outcome

    with connect(server) as client:
        with on_ctrl_c("Interrupted. `fusefleet jobs` shows which jobs have been asked to stop."):
            asked = [job for _, job in _each(client.pause if how == "pause" else client.cancel, job_ids)]
        for job in asked:
            if wait and not job.stopped:
                with on_ctrl_c(f"Stopped waiting. The request to {how} stands."), open_meter("saving a checkpoint"):
                    job = client.wait(job.id)
            print(reply_json(job) if as_json else printable_lines(outcome(job)))
    raise typer.Exit(0 if len(asked) == len(set(job_ids)) else 2)


def _each(call: Callable[[str], T], job_ids: list[str]) -> Iterator[tuple[str, T]]:
    """A job that is unknown, or in the wrong state, is named and passed over."""
    from fusefleet.client import ApiError

    for job_id in dict.fromkeys(job_ids):
        try:
            yield job_id, call(job_id)
        except ApiError as error:
            if error.status not in (404, 409):
                raise
            complain(f"error: {error}")
