"""`fusefleet export`: a checkpoint's model, for other programs."""

import json
from pathlib import Path
from typing import Annotated

import typer

from fusefleet.cli.models.finding import load_checkpoint
from fusefleet.cli.terminal.flags import AnySize, Checkpoint, Json, Server
from fusefleet.cli.terminal.printing import printable
from fusefleet.cli.terminal.progress import open_meter
from fusefleet.configs.errors import InputError


def export(
    checkpoint: Checkpoint,
    to: Annotated[Path, typer.Option(metavar="FILE", help="Its ending picks .onnx, .safetensors or .txt.")],
    any_size: AnySize = False,
    server: Server = None,
    as_json: Json = False,
) -> None:
    """Write a model as ONNX, safetensors or text.

    Example: fusefleet export run/best.h5 --to model.onnx
    """
    from fusefleet.checkpoints import export as formats
    from fusefleet.system.atomic import replacing

    if (kind := formats.SUFFIXES.get(to.suffix.lower())) is None:
        raise InputError(f"--to: {to} must end in one of {', '.join(formats.SUFFIXES)}")
    if any_size and kind != "onnx":
        raise InputError(f"--any-size goes only with an ONNX file, but {to} does not end in .onnx")
    kind = "onnx_any_size" if any_size else kind
    model = load_checkpoint(checkpoint, server)
    try:
        to.parent.mkdir(parents=True, exist_ok=True)
        with open_meter("exporting"), replacing(to) as file:
            formats.export(model, kind, file)
    except OSError as error:
        raise InputError(f"cannot write {to}: {error.strerror}") from None
    size = to.stat().st_size
    facts = {"path": str(to), "format": kind, "size": size}
    print(json.dumps(facts) if as_json else f"Wrote {printable(str(to))} ({size / 1e6:,.1f} MB)")
