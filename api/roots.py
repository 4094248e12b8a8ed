"""Keeps a spec's paths inside the data roots."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from fusefleet.configs.errors import InputError
from fusefleet.configs.spec import JobSpec, with_paths


def confine(spec: JobSpec, roots: Sequence[Path]) -> JobSpec:
    """`spec` with absolute paths that hold no links. A relative path is taken from the first root that has it."""
    roots = [_real(root) for root in roots]
    data, weights = spec.data.path, spec.model.weights
    return with_paths(
        spec,
        data=data and _resolve("data.path", data, roots),
        weights=weights and _resolve("model.weights", weights, roots),
    )


def _resolve(key: str, given: str, roots: Sequence[Path]) -> str:
    if not roots:
        raise InputError(f"{key}: this coordinator has no data root to find {given} in; start it with --data-root DIR")
    # Outside the roots, the answer must not depend on whether the file exists.
    allowed = [real for root in roots if _is_inside(real := _real(root / given), roots)]
    if not allowed:
        raise InputError(f"{key}: {given} is outside the coordinator's data roots")
    path = next((path for path in allowed if os.path.exists(path)), None)
    if path is None:
        where = "" if os.path.isabs(given) else " in the coordinator's data roots"
        raise InputError(f"{key}: {given} does not exist{where}")
    if not (path.is_file() or path.is_dir()):  # reading a pipe would wait for ever
        raise InputError(f"{key}: {given} is neither a file nor a folder")
    for link in _links_below(path):
        if not _is_inside(_real(link), roots):
            raise InputError(f"{key}: {link} is a link that leaves the coordinator's data roots")
    return str(path)


def _links_below(top: Path) -> Iterator[Path]:
    """Every link that a reader of `top` could meet, those in linked folders too."""
    pending, seen = [top], {top}
    while pending:
        for folder, folders, files in os.walk(pending.pop()):
            for link in filter(os.path.islink, (Path(folder, name) for name in folders + files)):
                yield link
                if (target := _real(link)) not in seen:
                    seen.add(target)
                    pending.append(target)


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))


def _is_inside(path: Path, roots: Sequence[Path]) -> bool:
    # At a loop of links realpath gives up and tidies the rest as text, so `loop/../link` comes back still a link.
    return path == _real(path) and any(path.is_relative_to(root) for root in roots)
