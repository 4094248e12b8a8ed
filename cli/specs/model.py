"""`fusefleet model`."""

import json
from typing import Annotated, Any

import typer

from fusefleet.cli.terminal.flags import Json
from fusefleet.configs.errors import InputError

_FIRST = ("name", "op", "inputs")


def model(
    arch: Annotated[str, typer.Argument(metavar="ARCH", help="A built-in model, such as resnet18.")],
    as_json: Json = False,
) -> None:
    """Print a built-in model as layers, to copy and edit.

    Example: fusefleet model resnet18 > spec.yaml
    """
    from fusefleet.configs.models import IMAGE_SIZES, builtin_layers
    from fusefleet.configs.sections.model import PLANNED_ARCHS

    if arch in PLANNED_ARCHS:
        raise InputError(f"the levels of {arch} follow from the data; see them with `init --data PATH --arch {arch}`")
    layers = [
        layer.model_dump(mode="json", include=set(_FIRST), exclude_none=True)
        | layer.model_dump(mode="json", exclude_defaults=True)
        for layer in builtin_layers(arch)
    ]
    if as_json:
        print(json.dumps({"model": {"layers": layers}}))
        return
    print(f"# {arch}, designed for `data.image_size: {IMAGE_SIZES[arch]}`. Add a `data` section to make this a spec.")
    print("model:\n  layers:")
    for keys in layers:
        print("    - {" + ", ".join(f"{key}: {_short(value)}" for key, value in keys.items()) + "}")


def _short(value: Any) -> str:
    """A built-in's names need no quotes, and one value stands for a square size or a single input."""
    if isinstance(value, list):
        alone = len(value) == 1 or (isinstance(value[0], int) and value[0] == value[1])
        return _short(value[0]) if alone else f"[{', '.join(map(_short, value))}]"
    return str(value).lower() if isinstance(value, bool) else str(value)
