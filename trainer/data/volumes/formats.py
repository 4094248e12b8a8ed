"""Opens a scan of any format, and writes masks that fit it. Each format's library is imported when it is needed."""

import os
import pkgutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np

from fusefleet.configs.errors import InputError
from fusefleet.trainer.data.files.raw import UnreadableError
from fusefleet.trainer.data.volumes.detached import data_file
from fusefleet.trainer.data.volumes.readers import READERS
from fusefleet.trainer.data.volumes.scan import Scan, check_header
from fusefleet.trainer.data.volumes.tree import FORMATS, channel_files, channel_name

_SAME_PLACE = 0.1  # of a voxel; headers round their numbers


def open_scan(path: Path, pages_are_depth: bool = False) -> Scan:
    """`a.nii.gz` may stand for `a_0000.nii.gz`, `a_0001.nii.gz` and so on. Any error names the file."""
    if os.path.lexists(path) or not (files := channel_files(path)):
        return _open_file(path, pages_are_depth)
    if missing := [number for number in range(max(files)) if number not in files]:
        raise InputError(f"{path}: the channel {channel_name(path, missing[0]).name} is missing")
    first, *others = scans = [_open_file(file, pages_are_depth) for file in files.values()]
    for other in others:
        if problem := grid_mismatch(first, other):
            raise InputError(f"{other.name} does not lie where {first.name} does: {problem}; register the channels")

    def load() -> np.ndarray:
        planes = [first.as_stored(plane) for scan in scans for plane in np.moveaxis(scan.read(), 3, 0)]
        return np.stack(planes, axis=3)

    joined = replace(
        first,
        name=str(path),
        files=tuple(file for scan in scans for file in scan.files),
        channels=sum(scan.channels for scan in scans),
        load=load if others else first.load,
    )
    with naming(path):
        return check_header(joined)


def grid_mismatch(scan: Scan, other: Scan) -> str | None:
    """Why two scans do not lie on the same voxel grid, for a message; None if they do."""

    def show(numbers: tuple[float, ...] | None) -> str:
        return "×".join(f"{number:.5g}" for number in numbers or ())

    if (scan.affine is None) != (other.affine is None):
        return "only one of the two has an orientation"
    if scan.spacing and other.spacing and not np.allclose(scan.spacing, other.spacing, rtol=1e-3, atol=0):
        return f"its spacing is {show(other.spacing)} mm, not {show(scan.spacing)}"
    if scan.shape != other.shape:
        return f"its size is {show(other.shape)}, not {show(scan.shape)}"
    if scan.affine is not None and (corner := place_in(scan, other)) != (0, 0, 0):
        return "its origin differs" if corner else "its origin or its direction differs"
    return None


def place_in(scan: Scan, other: Scan) -> tuple[int, ...] | None:
    """The scan's upright index of the other's first voxel, if all of the other's voxels lie on the scan's grid."""
    corners = np.array([(*corner, 1) for corner in product(*((0, side - 1) for side in other.shape))]).T
    shifts = (np.linalg.solve(scan.upright_affine, other.upright_affine) @ corners - corners)[:3]
    whole = np.rint(shifts[:, :1])
    return tuple(map(int, whole[:, 0])) if np.abs(shifts - whole).max() <= _SAME_PLACE else None


def with_companions(scans: dict[str, Path]) -> dict[str, Path]:
    """All the files that make up these scans, for an upload. Both dicts map a new name to a path."""
    files: dict[str, Path] = {}
    for name, path in scans.items():
        if path.is_dir():
            files |= {f"{name}/{file.name}": file for file in sorted(path.iterdir())}
            continue
        channels = {} if os.path.lexists(path) else channel_files(path)
        for new, file in {str(channel_name(Path(name), n)): own for n, own in channels.items()}.items() or [
            (name, path)
        ]:
            files[new] = file
            if file.suffix.lower() in (".nhdr", ".mhd") and file.is_file():
                with _reading(file):
                    voxels = data_file(file)[0]
                if ".." in (inner := Path(os.path.relpath(voxels, file.parent))).parts:
                    raise InputError(f"{file}: its data file is outside its folder, and cannot be uploaded with it")
                files[str(Path(new).parent / inner)] = voxels
    return files


def require_replaceable(path: Path) -> None:
    """Only a mask that fusefleet wrote may be overwritten: never a scan, or a mask that someone drew."""
    with suppress(InputError):
        if not os.path.lexists(path) or _open_file(path, True).is_ours:
            return
    raise InputError(f"{path} exists, and fusefleet did not write it; choose another place")


def write_mask(path: Path, mask: np.ndarray, scan: Scan) -> None:
    """Writes an upright `mask` in the scan's format. Each file appears atomically, and a header after its data."""
    if scan.save is None:
        raise InputError(f"cannot write {path}: masks cannot be saved in the format of its scan")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".", suffix=".partial", dir=path.parent) as folder:
            scan.save(
                np.ascontiguousarray(scan.as_stored(mask)), whole := Path(folder, path.stem + path.suffix.lower())
            )
            for file in [file for file in Path(folder).iterdir() if file != whole]:
                if not path.exists() and os.path.lexists(path.with_name(file.name)):
                    raise InputError(f"{path.with_name(file.name)} exists, and is in the way; choose another place")
                file.replace(path.with_name(file.name))
            whole.replace(path)
    except (OSError, RuntimeError) as error:
        raise InputError(f"cannot write {path}: {_reason(error)}") from None


@contextmanager
def naming(name: str | Path) -> Iterator[None]:
    """Turns an `UnreadableError` into an `InputError` that names the scan."""
    try:
        yield
    except UnreadableError as error:
        raise InputError(f"{name}: {error}") from None


def _open_file(path: Path, pages_are_depth: bool) -> Scan:
    with _reading(path):
        scan = _by_format(path, pages_are_depth)

    def load() -> np.ndarray:
        with _reading(path):
            return scan.load()

    return replace(scan, load=load)


def _by_format(path: Path, pages_are_depth: bool) -> Scan:
    name = path.name.lower()
    if path.is_dir():
        from fusefleet.trainer.data.volumes.itk import open_series

        return open_series(path)
    if not path.is_file():
        raise UnreadableError("no such file")
    for reader, endings in READERS.items():
        if name.endswith(endings):
            return pkgutil.resolve_name(reader)(path)
    if name.endswith((".tif", ".tiff")):
        from fusefleet.trainer.data.volumes.tiff import open_tiff

        return open_tiff(path, pages_are_depth)
    raise UnreadableError(f"it is not a volume in {FORMATS}")


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    with naming(path):
        try:
            yield
        except (InputError, UnreadableError):
            raise
        except Exception as error:  # the libraries raise all kinds for a damaged file
            raise UnreadableError(f"it cannot be read: {_reason(error)}") from None


def _reason(error: Exception) -> str:
    """The last line of the error's message, since ITK's first lines only give a place in its source code."""
    return getattr(error, "strerror", None) or (str(error).strip() or type(error).__name__).splitlines()[-1][:300]
