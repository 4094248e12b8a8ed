"""`fusefleet export`: a checkpoint's model, for other programs."""

from pathlib import Path
from typing import Annotated

import typer

from fusefleet.cli.printing import find_checkpoint
from fusefleet.configs.errors import InputError


def export(
    checkpoint: Annotated[Path, typer.Argument(metavar="CHECKPOINT", help="A checkpoint, or a `train` folder.")],
    to: Annotated[Path, typer.Option(metavar="FILE", help="Its ending picks .onnx, .safetensors or .txt.")],
) -> None:
    """Write a model as ONNX, as safetensors for PyTorch, or as text.

    Example: fusefleet export run/best.h5 --to model.onnx
    """
    from fusefleet.checkpoints import export as formats
    from fusefleet.checkpoints.atomic import replacing
    from fusefleet.checkpoints.format import read_checkpoint

    if (kind := formats.SUFFIXES.get(to.suffix.lower())) is None:
        raise InputError(f"--to: {to} must end in one of {', '.join(formats.SUFFIXES)}")
    model = read_checkpoint(find_checkpoint(checkpoint))
    try:
        to.parent.mkdir(parents=True, exist_ok=True)
        with replacing(to) as file:
            formats.export(model, kind, file)
    except OSError as error:
        raise InputError(f"cannot write {to}: {error.strerror}") from None
    print(f"wrote {to} ({to.stat().st_size / 1e6:,.1f} MB)")
