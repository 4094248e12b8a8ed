"""The two commands that a coordinator runs: a rank of a fleet, and the check of a submitted job."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from fusefleet.cli.terminal.flags import Overrides


def worker(
    spec: Annotated[Path | None, typer.Argument(metavar="[SPEC]", help="The job's spec, YAML or JSON.")] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="A new or empty folder; it becomes the run folder.")
    ] = None,
    overrides: Overrides = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Go on from the last checkpoint in DIR, or start afresh if it has none.")
    ] = False,
    server: Annotated[
        str | None, typer.Option(metavar="URL", help="The coordinator of --job; by default, FUSEFLEET_SERVER.")
    ] = None,
    job: Annotated[str | None, typer.Option(metavar="ID", help="A job with `fleet.launcher: external`.")] = None,
    data_root: Annotated[
        Path | None, typer.Option(metavar="DIR", help="With --job: read the data here, instead of fetching it.")
    ] = None,
    reason: Annotated[str | None, typer.Option(hidden=True)] = None,  # a coordinator's, for the `resumed` event
) -> None:
    """Be one rank of a fleet that you start yourself.

    It needs no coordinator. Or it runs a coordinator's job, with FUSEFLEET_TOKEN set.

    Examples:
      mpirun -n 2 fusefleet worker spec.yaml --out run
      mpirun -n 2 fusefleet worker --server URL --job ID
    """
    from fusefleet.configs.errors import InputError

    if job is not None and not (spec or out or overrides):
        from fusefleet.external.worker import run_external

        raise typer.Exit(run_external(server or "", job, data_root))
    if spec is None or out is None or server or job or data_root:
        raise InputError("give either SPEC and --out DIR (and any --set), or --server URL and --job ID")
    from fusefleet.cli.specs.overrides import load
    from fusefleet.trainer.worker import run_worker

    status = run_worker(spec, out, resume=resume, reason=reason, load=lambda path, old: load(path, overrides, old))
    raise typer.Exit(status)


def _check() -> None:
    """Read a spec from standard input, and print `{"facts": ...}` or `{"error": ...}` as the last line."""
    from fusefleet.configs.errors import InputError
    from fusefleet.configs.spec import parse_spec
    from fusefleet.trainer.inspection.check import check_job

    try:
        print(json.dumps({"facts": check_job(parse_spec(sys.stdin.buffer.read()))}))
    except InputError as error:
        print(json.dumps({"error": str(error)}))
