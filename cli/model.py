"""`fusefleet model`."""

from typing import Annotated

import typer


def model(arch: Annotated[str, typer.Argument(metavar="ARCH", help="A built-in model, such as resnet18.")]) -> None:
    """Print a built-in model as the `layers` of a spec, to copy and edit.

    Example: fusefleet model resnet18 > spec.yaml
    """
    from fusefleet.configs.document import to_yaml
    from fusefleet.configs.models import builtin_layers

    print(
        to_yaml(
            {"model": {"layers": [layer.model_dump(mode="json", exclude_none=True) for layer in builtin_layers(arch)]}}
        )
    )
