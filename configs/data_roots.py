"""The folders that jobs may read. The coordinator checks a spec's paths, and workers check the paths in the data."""

import os
from collections.abc import Iterable
from pathlib import Path

from fusefleet.configs.errors import InputError

ROOTS_VARIABLE = "FUSEFLEET_DATA_ROOTS"  # a coordinator sets it for the processes that it starts


def real_path(path: str | Path) -> Path:
    return Path(os.path.realpath(path))


def is_inside(path: str | Path, real_roots: Iterable[str | Path]) -> bool:
    """Follows links. The answer does not depend on whether a file outside the roots exists."""
    real = real_path(path)
    # At a loop of links realpath gives up and tidies the rest as text, so `loop/../link` comes back still a link.
    return any(real.is_relative_to(root) for root in real_roots) and real == real_path(real)


def require_inside_roots(path: str | Path, name: str) -> None:
    """A worker's check of a path. A worker that no coordinator started may read anything."""
    roots = os.environ.get(ROOTS_VARIABLE)
    if roots is not None and not is_inside(path, filter(None, roots.split(os.pathsep))):
        raise InputError(f"{name} leads outside the coordinator's data roots; copy the file into them")
