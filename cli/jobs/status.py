"""`fusefleet jobs` and `status`."""

from itertools import islice
from typing import TYPE_CHECKING, Annotated

import typer

from fusefleet.cli.terminal.flags import JobId, Json, Server, Watch
from fusefleet.cli.terminal.printing import complain, duration, local_time, printable, table
from fusefleet.configs.replies import State

if TYPE_CHECKING:
    from fusefleet.client import Checkpoint, Job

_ROWS, _NAME_WIDTH, _LATEST = 30, 32, 5


def jobs(
    state: Annotated[list[State] | None, typer.Option(help="Only jobs in this state. Repeat it for several.")] = None,
    limit: Annotated[
        int | None,
        typer.Option(min=0, max=2**31, metavar="N", help=f"By default {_ROWS}, or all with --json. 0 lists all."),
    ] = None,
    server: Server = None,
    as_json: Json = False,
) -> None:
    """List a coordinator's jobs, newest first.

    Examples:
      fusefleet jobs --state running --state queued
      fusefleet jobs --json | jq -r '.[].id'
    """
    from fusefleet.cli.jobs.connecting import connect, reply_json

    most = (_ROWS if limit is None and not as_json else limit) or None
    with connect(server) as client:
        every = client.jobs(*map(str, state or ()))
        listed, has_more = list(islice(every, most)), next(every, None) is not None
    if as_json:
        print(f"[{', '.join(map(reply_json, listed))}]")
    elif listed:
        print(
            table(("id", "name", "state", "step", "left", "score", "submitted"), list(map(_row, listed)), 7), flush=True
        )
        if has_more:
            complain("There are older jobs too; --limit 0 lists all.")
    else:
        complain("No job is in that state." if state else "There are no jobs yet. To add one: fusefleet submit SPEC")


def status(job_id: JobId, watch: Watch = False, server: Server = None, as_json: Json = False) -> None:
    """Show a job's progress, results and checkpoints.

    With --watch, the exit status is 0 only if the job succeeds.

    Examples:
      fusefleet status 3f9a1c0b7d2e
      fusefleet status 3f9a1c0b7d2e --watch && fusefleet download 3f9a1c0b7d2e
    """
    from fusefleet.cli.jobs.connecting import connect, reply_json
    from fusefleet.cli.jobs.watching import last_seq, watch_and_exit

    with connect(server) as client:
        job = client.job(job_id)
        if watch:
            watch_and_exit(client, job, 0 if job.stopped else last_seq(client, job_id), as_json)
        facts = {} if as_json else _facts(job, client.checkpoints(job_id))
    lines = (f"{'' if n else name:13}{printable(line)}" for name, some in facts.items() for n, line in enumerate(some))
    print(reply_json(job) if as_json else "\n".join(lines))


def _row(job: "Job") -> tuple[str, ...]:
    from fusefleet.cli.jobs.display import score, status_text

    name = job.name if len(job.name) <= _NAME_WIDTH else f"{job.name[: _NAME_WIDTH - 3]}..."
    left = "" if job.seconds_left is None else duration(job.seconds_left)
    return job.id, name, status_text(job), f"{job.step}/{job.total_steps}", left, score(job), local_time(job.created_at)


def _facts(job: "Job", checkpoints: "list[Checkpoint]") -> dict[str, list[str]]:
    from fusefleet.cli.jobs.display import number, status_text

    left = "" if job.seconds_left is None else f", {duration(job.seconds_left)} left"
    detail = "" if status_text(job) == job.state else f": {status_text(job)}"
    metrics = ", ".join(f"{name} {number(value, '.5g')}" for name, value in job.metrics.items())
    hosts = dict.fromkeys(rank.host for rank in job.ranks)
    took = f", after training for {duration(job.seconds_trained)}" if job.seconds_trained else ""
    return {
        "job": [f"{job.id} ({job.name})"],
        "state": [job.state + detail],
        "error": job.error.message.splitlines() if job.error else [],
        "step": [f"{job.step} of {job.total_steps}{left}"],
        "metrics": [metrics] if metrics else [],
        "fleet": [f"{len(job.ranks)} rank(s) on {', '.join(hosts)}"] if hosts else [],
        "submitted": [local_time(job.created_at)],
        "started": [local_time(job.started_at)] if job.started_at else [],
        "stopped": [local_time(job.finished_at) + took] if job.finished_at else [],
        "crashes": [f"{local_time(one.time)}, step {one.step}: {one.message}" for one in job.crashes[-_LATEST:]],
        "checkpoints": [f"{one.name} ({one.size / 1e6:,.1f} MB)" for one in checkpoints],
    }
