"""`fusefleet train`."""

import time
from pathlib import Path
from typing import Annotated

import typer

from fusefleet.configs.errors import InputError


def train(
    spec: Annotated[Path | None, typer.Argument(metavar="[SPEC]", help="The job's spec, YAML or JSON.")] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="A new or empty folder for the results; by default, in runs/.")
    ] = None,
    data: Annotated[
        Path | None, typer.Option(metavar="PATH", help="In place of SPEC: a folder of images, a manifest or arrays.")
    ] = None,
    arch: Annotated[str | None, typer.Option(metavar="NAME", help="With --data: a built-in model.")] = None,
    weights: Annotated[
        str | None, typer.Option(metavar="FILE", help="With --data: starting weights, a file or hf:OWNER/NAME.")
    ] = None,
    server: Annotated[
        str | None,
        typer.Option(
            metavar="URL", help="Submit to this coordinator, uploading data that it lacks. Set FUSEFLEET_TOKEN."
        ),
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
    from fusefleet.cli.training import choose_spec, run

    if out is None:
        if resume:
            raise InputError("--resume needs --out, with the folder of the job to go on with")
        out = Path("runs", time.strftime("%Y%m%d-%H%M%S"))
    raise typer.Exit(run(choose_spec(spec, data, arch, weights, remote=server is not None), out, server, resume))
