"""Keeps a spec's paths inside the data roots."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from fusefleet.api.storage.home import JobFolder
from fusefleet.configs.data_roots import is_inside, real_path
from fusefleet.configs.document import PATHS
from fusefleet.configs.errors import InputError, Mistake
from fusefleet.configs.spec import JobSpec, paths_of, with_paths
from fusefleet.system.text import encodable


def confine(spec: JobSpec, roots: Sequence[Path], *, needs_weights: bool = True) -> JobSpec:
    """`spec` with absolute paths that hold no links. A relative path is taken from the first root that has it."""
    roots = [real_path(root) for root in roots]
    needed = {key: key == "data.path" or needs_weights for key in PATHS}
    return with_paths(
        spec, {key: _resolve(key, path, roots, must_exist=needed[key]) for key, path in paths_of(spec).items()}
    )


def for_workers(spec: JobSpec, folder: JobFolder) -> JobSpec:
    """Workers cannot look up a `job:` reference, so they get the path of this job's own link to those weights."""
    if (spec.model.weights or "").startswith("job:"):
        return with_paths(spec, {"model.weights": str(folder.weights)})
    return spec


def find_path(key: str, given: str, roots: Sequence[Path], *, must_exist: bool = True) -> Path:
    """Where a spec's path leads. Only `confine` also looks at the links below it."""
    roots = [real_path(root) for root in roots]
    # Outside the roots, the answer must not depend on whether the file exists.
    allowed = [real_path(root / given) for root in roots if is_inside(root / given, roots)]
    path = next((path for path in allowed if os.path.exists(path)), None)
    if path is None and allowed and not must_exist:
        return allowed[0]
    if path is None and len(allowed) < max(len(roots), 1):
        raise outside_the_roots(key, given)
    if path is None:
        where = "" if os.path.isabs(given) else " in the coordinator's data roots or uploads"
        raise _unreachable(key, f"{given} does not exist{where}")
    if not (path.is_file() or path.is_dir()):  # reading a pipe would wait for ever
        raise InputError(f"{key}: {given} is neither a file nor a folder")
    return path


def _resolve(key: str, given: str, roots: Sequence[Path], *, must_exist: bool) -> str:
    path = find_path(key, given, roots, must_exist=must_exist)
    for link in () if Path("/") in roots else _links_below(path):
        if not is_inside(link, roots):
            raise _unreachable(key, f"{link} is a link that leaves the coordinator's data roots")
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


def outside_the_roots(key: str, given: str | Path) -> InputError:
    return _unreachable(key, f"{given} is outside the coordinator's data roots")


def _unreachable(key: str, message: str) -> InputError:
    """The error's code tells the command line that uploading the files would fix it."""
    return InputError(f"{key}: {message}", [Mistake(path=key, message=encodable(message), code="unreachable_path")])
