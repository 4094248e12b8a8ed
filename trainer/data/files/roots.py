"""Keeps the files that a folder or a manifest names inside a server's data roots."""

import os
from pathlib import Path

from fusefleet.configs.errors import InputError

VARIABLE = "FUSEFLEET_DATA_ROOTS"  # a coordinator sets it for the processes that it starts


def require_inside_roots(path: str | Path, name: str) -> None:
    """The answer does not depend on whether a file outside the roots exists."""
    if (roots := os.environ.get(VARIABLE)) is None:
        return
    real = os.path.realpath(path)
    # At a loop of links realpath gives up and tidies the rest as text, which can leave a link in its result.
    if real != os.path.realpath(real) or not any(
        Path(real).is_relative_to(root) for root in roots.split(os.pathsep) if root
    ):
        raise InputError(f"{name} leads outside the coordinator's data roots; copy the file into them")
