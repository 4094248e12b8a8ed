"""`fusefleet train`."""

import time
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from fusefleet.cli.terminal.flags import Out, Overrides
from fusefleet.configs.errors import InputError


def train(
    spec: Annotated[Path | None, typer.Argument(metavar="[SPEC]", help="The job's spec, YAML or JSON.")] = None,
    out: Out = None,
    data: Annotated[
        Path | None, typer.Option(metavar="PATH", help="In place of SPEC: a folder of images, a table or arrays.")
    ] = None,
    arch: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="With --data: a built-in model, a model file, timm:NAME, torchvision:NAME or smp:ARCH/ENCODER. "
            "By default it is chosen.",
        ),
    ] = None,
    pretrained: Annotated[
        bool, typer.Option("--pretrained", help="Start from that library's trained weights.")
    ] = False,
    weights: Annotated[
        str | None, typer.Option(metavar="FILE", help="With --data: starting weights, a file or hf:OWNER/NAME.")
    ] = None,
    folds: Annotated[
        int | None,
        typer.Option(metavar="K", min=2, max=1000, help="Cross-validate: train one model for each of K folds."),
    ] = None,
    overrides: Overrides = None,
    server: Annotated[
        str | None,
        typer.Option(
            metavar="URL", help="Submit to this coordinator, uploading data that it lacks. Set FUSEFLEET_TOKEN."
        ),
    ] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Go on with the job in DIR, or start it if there is none.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print only the job and `out`, as JSON, at the end.")] = False,
) -> None:
    """Train a model, from spec to checkpoint.

    Leaves model.h5 (the latest checkpoint), best.h5 and the full spec.yaml in DIR. Ctrl-C pauses the job, and
    --resume goes on with it, with a longer run or another learning rate if SPEC now says so.

    Examples:
      fusefleet train --data photos/ --set train.time_budget=10m
      fusefleet train --data photos/ --arch resnet18 --weights hf:timm/resnet18.a1_in1k
      fusefleet train --data photos/ --arch timm:convnext_atto --pretrained
      fusefleet train spec.yaml --out runs/first --set train.epochs=3
      fusefleet train spec.yaml --out runs/first --resume
      fusefleet train spec.yaml --folds 5
    """
    from fusefleet.cli.jobs.converting import FILE, Conversion
    from fusefleet.cli.jobs.training import choose_spec, run
    from fusefleet.configs.sections.model import LIBRARIES

    if out is None:
        if resume:
            raise InputError("--resume needs --out, with the folder of the job to go on with")
        out = Path("runs", time.strftime("%Y%m%d-%H%M%S"))
    conversion = Conversion(arch, pretrained, out.absolute() / FILE) if arch and arch.startswith(LIBRARIES) else None
    if pretrained and (weights or not conversion):
        raise InputError("--pretrained goes with --arch timm:, torchvision: or smp:, in place of --weights")
    choose = partial(
        choose_spec, spec, data, arch, weights, overrides, remote=server is not None, conversion=conversion
    )
    if folds:
        from fusefleet.cli.jobs.folds import run_folds

        raise typer.Exit(run_folds(choose, folds, out, server, resume, as_json, conversion))
    raise typer.Exit(run(choose, out, server, resume, as_json, conversion))
