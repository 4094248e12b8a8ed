"""The two commands that a coordinator runs: a rank of a fleet, and the check of a submitted job."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer


def worker(
    spec: Annotated[Path, typer.Argument(metavar="SPEC", help="The job's spec, YAML or JSON.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new or empty folder; it becomes the run folder.")],
    resume: Annotated[
        bool, typer.Option("--resume", help="Go on from the last checkpoint in DIR, or start afresh if it has none.")
    ] = False,
    reason: Annotated[str | None, typer.Option(hidden=True)] = None,  # a coordinator's, for the `resumed` event
) -> None:
    """Be one rank of a fleet, with no coordinator.

    Example: mpirun -n 2 fusefleet worker spec.yaml --out run
    """
    from fusefleet.trainer.worker import run_worker

    raise typer.Exit(run_worker(spec, out, resume=resume, reason=reason))


def check_for_coordinator() -> None:
    """Read a spec from standard input, and print `{"facts": ...}` or `{"error": ...}` as the last line."""
    from fusefleet.configs.errors import InputError
    from fusefleet.configs.spec import parse_spec
    from fusefleet.trainer.check import check_job

    try:
        print(json.dumps({"facts": check_job(parse_spec(sys.stdin.buffer.read()))}))
    except InputError as error:
        print(json.dumps({"error": str(error)}))
