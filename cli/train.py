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
) -> None:
    """Train a model, from spec to checkpoint.

    Leaves model.h5 (the latest checkpoint), best.h5 and the full spec.yaml in DIR. Ctrl-C cancels the job and keeps
    a checkpoint.

    Example: fusefleet train spec.yaml --out runs/first
    """
    from fusefleet.cli.training import run

    raise typer.Exit(run(spec, out, server))
