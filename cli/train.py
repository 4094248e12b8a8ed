"""`fusefleet train`."""

from pathlib import Path
from typing import Annotated

import typer


def train(
    spec: Annotated[Path, typer.Argument(metavar="SPEC", help="The job's spec, YAML or JSON.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new or empty folder for the results.")],
    server: Annotated[
        str | None,
        typer.Option(metavar="URL", help="Submit to this coordinator, with the token in FUSEFLEET_TOKEN."),
    ] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Go on with the job in DIR, or start it if there is none.")
    ] = False,
) -> None:
    """Train a model, from spec to checkpoint.

    Leaves model.h5 (the latest checkpoint), best.h5 and the full spec.yaml in DIR. Ctrl-C pauses the job, and
    --resume goes on with it, with a longer run or another learning rate if SPEC now says so.

    Example: fusefleet train spec.yaml --out runs/first
    """
    from fusefleet.cli.training import run

    raise typer.Exit(run(spec, out, server, resume))
