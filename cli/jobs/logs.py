"""`fusefleet logs`."""

import json
from typing import Annotated

import typer

from fusefleet.cli.terminal.flags import JobId, Server
from fusefleet.cli.terminal.printing import printable_lines


def logs(
    job_id: JobId,
    rank: Annotated[int, typer.Option(min=0, metavar="R", help="Whose log.")] = 0,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on until the job stops.")] = False,
    events: Annotated[bool, typer.Option("--events", help="Print the job's events instead, as lines of JSON.")] = False,
    server: Server = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print each line as JSON, with its rank.")] = False,
) -> None:
    """Print a rank's log, or a job's events.

    Examples:
      fusefleet logs 3f9a1c0b7d2e --rank 1 --follow
      fusefleet logs 3f9a1c0b7d2e --events | jq 'select(.type == "eval").accuracy'
    """
    from fusefleet.cli.jobs.connecting import connect, on_ctrl_c

    with on_ctrl_c(f"Stopped reading. That does not stop job {job_id}."), connect(server) as client:
        if events:
            for event in client.stream_events(job_id) if follow else client.events(job_id):
                print(json.dumps(event), flush=follow)
        else:
            for line in client.logs(job_id, rank=rank, follow=follow):
                print(json.dumps({"rank": rank, "line": line}) if as_json else printable_lines(line), flush=follow)
