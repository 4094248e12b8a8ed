"""Keeps a spec's paths inside the data roots."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from fusefleet.api.storage.home import JobFolder
from fusefleet.configs.errors import InputError
from fusefleet.configs.sections.model import is_reference
from fusefleet.configs.spec import JobSpec, with_model_file, with_paths


def confine(spec: JobSpec, roots: Sequence[Path], *, needs_weights: bool = True) -> JobSpec:
    """`spec` with absolute paths that hold no links. A relative path is taken from the first root that has it."""
    roots = [real_path(root) for root in roots]
    data, weights = spec.data.path, spec.model.weights
    if weights and not is_reference(weights):
        weights = _resolve("model.weights", weights, roots, must_exist=needs_weights)
    if spec.model.file:
        spec = with_model_file(spec, _resolve("model.file", spec.model.file, roots, must_exist=needs_weights))
    return with_paths(spec, data=data and _resolve("data.path", data, roots, must_exist=True), weights=weights)


def for_workers(spec: JobSpec, folder: JobFolder) -> JobSpec:
    """Workers know no other job, so they get the path of this one's link to its weights."""
    if (spec.model.weights or "").startswith("job:"):
        return with_paths(spec, data=spec.data.path, weights=str(folder.weights))
    return spec


def find_path(key: str, given: str, roots: Sequence[Path], *, must_exist: bool = True) -> Path:
    """Where a spec's path leads. Only `confine` also looks at the links below it."""
    roots = [real_path(root) for root in roots]
    # Outside the roots, the answer must not depend on whether the file exists.
    allowed = [real_path(root / given) for root in roots if _is_inside(root / given, roots)]
    path = next((path for path in allowed if os.path.exists(path)), None)
    if path is None and allowed and not must_exist:
        return allowed[0]
    if path is None and len(allowed) < max(len(roots), 1):
        raise InputError(f"{key}: {given} is outside the coordinator's data roots")
    if path is None:
        where = "" if os.path.isabs(given) else " in the coordinator's data roots or uploads"
        raise InputError(f"{key}: {given} does not exist{where}")
    if not (path.is_file() or path.is_dir()):  # reading a pipe would wait for ever
        raise InputError(f"{key}: {given} is neither a file nor a folder")
    return path


def _resolve(key: str, given: str, roots: Sequence[Path], *, must_exist: bool) -> str:
    path = find_path(key, given, roots, must_exist=must_exist)
    for link in () if Path("/") in roots else _links_below(path):
        if not _is_inside(link, roots):
            raise InputError(f"{key}: {link} is a link that leaves the coordinator's data roots")
    return str(path)


def _links_below(top: Path) -> Iterator[str]:
    """Every link that a reader of `top` could meet, those in linked folders too. A plain file costs no system call."""
    pending, seen = [top], {top}
    while pending:
        with suppress(OSError), os.scandir(pending.pop()) as entries:  # what we cannot list, no worker can
            for entry in entries:
                if entry.is_symlink():
                    yield entry.path
                is_folder = os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()
                if is_folder and (folder := real_path(entry.path)) not in seen:
                    seen.add(folder)
                    pending.append(folder)


def real_path(path: str | Path) -> Path:
    return Path(os.path.realpath(path))


def _is_inside(path: str | Path, roots: Sequence[Path]) -> bool:
    real = real_path(path)
    # At a loop of links realpath gives up and tidies the rest as text, so `loop/../link` comes back still a link.
    return any(real.is_relative_to(root) for root in roots) and real == real_path(real)
