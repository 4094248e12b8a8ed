"""Follows a job until it stops."""

import bisect
import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager

import typer

from fusefleet.cli.jobs.connecting import on_ctrl_c, reply_json
from fusefleet.cli.jobs.display import describe, length, outcome, position
from fusefleet.cli.terminal.printing import complain, printable_lines
from fusefleet.cli.terminal.progress import ProgressDisplay, open_meter
from fusefleet.client import Client, ClientError, Job
from fusefleet.client.connection import is_transient

POLL_S = 0.2
SILENCE_S = 300.0  # how long a coordinator may be out of reach


def job_meter(phase: str, as_json: bool) -> AbstractContextManager[ProgressDisplay]:
    return open_meter(phase, sys.stderr if as_json else sys.stdout, each_phase=True)


def last_seq(client: Client, job_id: str) -> int:
    """The `seq` of a job's last event. It is found by bisection, since a long job has a million events."""

    def is_past(seq: int) -> bool:
        return not client.events(job_id, after=seq, limit=1)

    return bisect.bisect_left(range(next(16**n for n in range(16) if is_past(16**n))), True, key=is_past)


def watch(
    client: Client, job: Job, seq: int, meter: ProgressDisplay, each_turn: Callable[[], None] = lambda: None
) -> Job:
    """Shows its progress, and its events after `seq`."""
    answered_at, retry_seconds = time.monotonic(), client.retry_seconds
    client.retry_seconds = 0  # this loop retries for longer, while heeding Ctrl-C and showing that it waits
    try:
        while not job.stopped:
            time.sleep(POLL_S)
            each_turn()
            try:
                now, events = client.job(job.id), client.events(job.id, after=seq)
            except ClientError as error:  # a coordinator can be restarted while its fleets go on
                if not is_transient(error) or time.monotonic() - answered_at > SILENCE_S:
                    raise
                meter.show("waiting for the coordinator")
                continue
            if now.restarts > job.restarts:
                meter.say(f"Restart {now.restarts}: {now.crashes[-1].message}")
            for line in filter(None, map(describe, events)):
                meter.say(line)
            job, answered_at, seq = now, time.monotonic(), events[-1]["seq"] if events else seq
            if not job.stopped:
                meter.show(*position(job))
    finally:
        client.retry_seconds = retry_seconds
    return job


def watch_and_exit(client: Client, job: Job, seq: int, as_json: bool) -> None:
    """What `--watch` does. Ctrl-C leaves the job be."""
    advice = f"`fusefleet status {job.id} --watch` follows it again, and `fusefleet pause {job.id}` stops it."
    with on_ctrl_c(f"Stopped watching. Job {job.id} goes on: {advice}"), job_meter(job.state, as_json) as meter:
        meter.say(f"Job {job.id} ({job.name}): {length(job)}")
        job = watch(client, job, seq, meter)
    if as_json:
        print(reply_json(job))
    if job.state != "succeeded":
        complain(outcome(job))
    elif not as_json:
        print(printable_lines(f"{outcome(job)}\nFor its model: fusefleet download {job.id}"))
    raise typer.Exit(exit_status(job))


def exit_status(job: Job) -> int:
    return 0 if job.state == "succeeded" else 2 if job.error and job.error.code == "invalid_input" else 1
