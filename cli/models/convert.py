"""`fusefleet convert`, and the process in which `fusefleet train` converts a library's model."""

import json
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from fusefleet.cli.terminal.flags import Json
from fusefleet.cli.terminal.printing import printable
from fusefleet.cli.terminal.progress import open_meter
from fusefleet.configs.errors import InputError

Reference = Annotated[
    str, typer.Argument(metavar="MODEL", help="timm:NAME, torchvision:NAME, smp:ARCH/ENCODER or MODULE:FUNCTION.")
]
Pretrained = Annotated[
    bool, typer.Option("--pretrained", help="Take the library's trained weights, and their preprocessing.")
]


def convert(
    reference: Reference,
    to: Annotated[Path, typer.Option(metavar="FILE", help="The model file to write, such as net.safetensors.")],
    classes: Annotated[int | None, typer.Option(metavar="N", min=1, help="How many classes it tells apart.")] = None,
    image_size: Annotated[
        str | None, typer.Option(metavar="SIZE", help="For colour images: 224, or H,W. By default the model's own.")
    ] = None,
    input_shape: Annotated[
        str | None,
        typer.Option(metavar="C,H,W", help="In place of --image-size: one sample's shape; C,D,H,W for volumes."),
    ] = None,
    pretrained: Pretrained = False,
    as_json: Json = False,
) -> None:
    """Turn a PyTorch model into a file for `model.file`.

    It runs the model's code here, once, and needs `pip install 'fusefleet[torch]'`.

    Examples:
      fusefleet convert timm:efficientnet_b0 --to net.safetensors --classes 5 --image-size 224 --pretrained
      fusefleet convert my_package.models:build --to net.safetensors --input-shape 1,64,64
    """
    if image_size and input_shape:
        raise InputError("give --image-size or --input-shape, not both")
    if to.suffix != ".safetensors":
        raise InputError(f"--to: {to} must end in .safetensors")
    shape = _sizes("--input-shape", input_shape, (3, 4), "1,64,64 or 1,40,56,40") if input_shape else None
    if image_size:
        sides = _sizes("--image-size", image_size, (1, 2), "224 or 240,320")
        shape = (3, sides[0], sides[-1])
    require_torch()
    with _running(reference), open_meter("converting"):
        from fusefleet.checkpoints.model_file import write_model_file
        from fusefleet.pytorch.conversion import to_model_file
        from fusefleet.pytorch.libraries import find_source

        source = find_source(reference, pretrained)
        shape = shape or (3, *source.size)
        model = to_model_file(source.build(shape[0], classes), shape, source.rule, source.origin)
        if classes and classes != model.classes and (classes, model.classes) != (1, 2):
            raise InputError(f"{reference} tells {model.classes} classes apart, whatever --classes says")
        write_model_file(to, model)
    size = to.stat().st_size
    if as_json:
        print(json.dumps({"path": str(to), "input_shape": shape, "classes": model.classes, "size": size}))
    else:
        images, kind = "×".join(map(str, shape)), "volumes" if len(shape) == 4 else "images"
        print(f"Wrote {printable(str(to))} ({size / 1e6:,.1f} MB), for {model.classes} classes and {kind} of {images}")


def _convert(reference: Reference, pretrained: Pretrained = False) -> None:
    """Read a spec from standard input, and write its `model.file` for the channels, size and classes of its data.

    Print the name of the model's head, or else what is wrong.
    """
    from fusefleet.checkpoints.model_file import write_model_file
    from fusefleet.configs.graph import Weighted, pruned
    from fusefleet.configs.spec import parse_spec
    from fusefleet.trainer.weights.own_model import shape_for_data

    try:
        spec = parse_spec(sys.stdin.buffer.read())
        with _running(reference), open_meter("converting") as meter:
            from fusefleet.pytorch.conversion import to_model_file
            from fusefleet.pytorch.libraries import find_source

            source = find_source(reference, pretrained)
            (channels, *size), classes = shape_for_data(spec, source.rule, source.size, meter.show)
            if spec.data.image_size is None:
                size = [side + -side % source.multiple for side in size]
            meter.show("converting")
            model = to_model_file(source.build(channels, classes), (channels, *size), source.rule, source.origin)
        write_model_file(Path(str(spec.model.file)), model)
    except InputError as error:
        print(error)
        raise typer.Exit(2) from None
    nodes = pruned(replace(model.graph, outputs=model.graph.outputs[:1])).nodes
    print([node.name for node in nodes if isinstance(node, Weighted)][-1])


def require_torch() -> None:
    if find_spec("torch") is None:
        raise InputError("converting a model needs PyTorch; install it with: pip install 'fusefleet[torch]'")


@contextmanager
def _running(reference: str) -> Iterator[None]:
    """Wraps the model's own code, which may print, download weights, and fail in any way."""
    try:
        with redirect_stdout(sys.stderr):
            yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"cannot make {reference}: {type(error).__name__}: {error}") from None


def _sizes(flag: str, text: str, counts: tuple[int, ...], example: str) -> tuple[int, ...]:
    parts = re.split("[,x×]", text.replace(" ", ""))
    if len(parts) not in counts or not all(re.fullmatch("[1-9][0-9]{0,5}", part) for part in parts):
        raise InputError(f"{flag} takes whole numbers such as {example}, not {text}")
    return tuple(map(int, parts))
