"""`fusefleet submit` and `resume`, which put a job in the queue."""

from functools import partial
from typing import Annotated

import typer

from fusefleet.cli.terminal.flags import JobId, Json, Overrides, Server, Spec, Watch
from fusefleet.cli.terminal.printing import complain
from fusefleet.cli.terminal.progress import open_meter
from fusefleet.configs.errors import InputError


def submit(
    spec: Spec,
    overrides: Overrides = None,
    watch: Watch = False,
    key: Annotated[
        str | None,
        typer.Option("--idempotency-key", metavar="KEY", help="The same key and spec again give the same job."),
    ] = None,
    server: Server = None,
    as_json: Json = False,
) -> None:
    """Queue a job, and print its id.

    Data and weights that lie here, where the coordinator cannot read them, are uploaded first.

    Examples:
      fusefleet submit spec.yaml --watch
      id=$(fusefleet submit spec.yaml --set train.epochs=3 --set name=short)
    """
    from fusefleet.cli.jobs.connecting import connect, on_ctrl_c, reply_json
    from fusefleet.cli.jobs.display import status_text
    from fusefleet.cli.jobs.uploading import with_uploads
    from fusefleet.cli.jobs.watching import watch_and_exit
    from fusefleet.cli.specs.overrides import read

    document = read(spec, overrides, remote=True)
    with connect(server) as client:
        with (
            on_ctrl_c("Interrupted. No job was queued, unless its check had just ended; `fusefleet jobs` will tell."),
            open_meter("checking") as meter,
        ):
            try:
                job = with_uploads(client, document, meter, partial(client.submit, idempotency_key=key))
            except ValueError as error:
                raise InputError(str(error)) from None
        if watch:
            watch_and_exit(client, job, 0, as_json)
    print(reply_json(job) if as_json else job.id, flush=True)
    if not as_json:
        complain(f"Job {job.id} is {status_text(job)}. To follow it: fusefleet status {job.id} --watch")


def resume(
    job_id: JobId, overrides: Overrides = None, watch: Watch = False, server: Server = None, as_json: Json = False
) -> None:
    """Queue a stopped job again, from its last checkpoint.

    --set may change all but the model, the data, the seed, the batches and the kind of optimizer.

    Examples:
      fusefleet resume 3f9a1c0b7d2e --watch
      fusefleet resume 3f9a1c0b7d2e --set train.epochs=90 --set train.optimizer.lr=0.01
    """
    from fusefleet.cli.jobs.connecting import connect, on_ctrl_c, reply_json
    from fusefleet.cli.jobs.display import outcome
    from fusefleet.cli.jobs.watching import last_seq, watch_and_exit
    from fusefleet.cli.specs.overrides import patch

    changes = patch(overrides)
    with connect(server) as client:
        with (
            on_ctrl_c(f"Interrupted. The job may be resumed all the same; see `fusefleet status {job_id}`."),
            open_meter("checking"),
        ):
            seq = last_seq(client, job_id) if watch else 0
            job = client.resume(job_id, changes)
        if watch:
            watch_and_exit(client, job, seq, as_json)
    print(reply_json(job) if as_json else outcome(job))
