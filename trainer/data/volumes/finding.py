"""Whether data is made of volumes. It looks at a few names, and at the tags of a TIFF file."""

import os
import zipfile
from contextlib import suppress
from itertools import islice
from pathlib import Path

import h5py
from numpy.lib import format as npy

from fusefleet.checkpoints.hdf5 import open_hdf5
from fusefleet.configs.data_paths import is_table
from fusefleet.configs.data_roots import require_inside_roots
from fusefleet.configs.errors import InputError
from fusefleet.configs.sections.data import DataSpec
from fusefleet.trainer.data.array_layout import find_arrays
from fusefleet.trainer.data.files.tree import ALL_SUFFIXES, SUFFIXES
from fusefleet.trainer.data.volumes.tree import STACKS, ScanTree, is_series

_FOLDERS, _FILES, _ROWS = 12, 4, 25  # the most that are looked at
_FEW = 4  # an axis up to this long may hold channels


def holds_volumes(path: Path, data: DataSpec, *, expected: bool = False) -> bool:
    """Unclear data counts as images, unless volumes are `expected`. The chosen reader then reports what is wrong."""
    if data.volumes is not None:
        return data.volumes
    if len(data.image_size or ()) == 3 or data.spacing or data.pages == "depth":
        return True
    with suppress(InputError, OSError):
        if not (path.is_dir() or is_table(path)):
            return _of_arrays(path, data, expected)
        files = _in_table(path, data) if path.is_file() else _in_folder(path / _fixed_part(data.images))
        scans = [file for file in files if not file.name.lower().endswith(SUFFIXES)]
        stacks = [file for file in files if file.name.lower().endswith(STACKS)]
        if 2 * len(scans) > len(files):
            return True
        if 2 * len(stacks) > len(files):
            return expected or (data.pages == "auto" and _is_stack(stacks[0]))
        return expected and not files
    return expected


def _fixed_part(images: str | None) -> str:
    return os.path.dirname(images.partition("*")[0]) if images and "*" in images else images or ""


def _in_folder(folder: Path) -> list[Path]:
    require_inside_roots(folder, "")
    tree = ScanTree(folder, lenient=True, joins_channels=False, suffixes=ALL_SUFFIXES)
    inner, own, _ = tree.contents(".")
    found = own[:_FILES] + [path for one in inner[:_FOLDERS] for path in islice(tree.images(one), _FILES)]
    return [folder / path for path in found] or [folder] * is_series(folder)


def _in_table(path: Path, data: DataSpec) -> list[Path]:
    """A few of the files that the table names. If its names have no ending, a few of the files around it."""
    from fusefleet.trainer.data.files.lookup import Lookup
    from fusefleet.trainer.data.files.table import read_sheets

    cells = [
        cell for row in next(read_sheets(path), [])[:_ROWS] for cell in row.cells if cell.lower().endswith(ALL_SUFFIXES)
    ]
    if not cells:
        return _in_folder(path.parent / _fixed_part(data.images))
    if not cells[0].lower().endswith(STACKS):
        return list(map(Path, cells))
    lookup = Lookup(ScanTree(path.parent, lenient=True, joins_channels=False), _fixed_part(data.images) or ".")
    return [path.parent / found for found in lookup.candidates(cells[0])[:1]]


def _is_stack(file: Path) -> bool:
    from fusefleet.trainer.data.volumes.tiff import has_depth

    try:
        return has_depth(file)
    except Exception:  # a damaged file, which its reader will name
        return False


def _of_arrays(path: Path, data: DataSpec, expected: bool) -> bool:
    """Arrays are volumes if they have five axes, or four with none short enough to hold channels.

    With four, the masks must also have the same shape, unless volumes are `expected`.
    """
    shapes = _shapes(path)
    for place in find_arrays(path, list(shapes), data)[0].places.values():
        images, labels = shapes.get(place.images, ()), shapes.get(place.labels or "", ())
        return len(images) == 5 or (len(images) == 4 and (expected or images == labels) and min(images[1:]) > _FEW)
    return expected


def _shapes(path: Path) -> dict[str, tuple[int, ...]]:
    """Each array's shape, read from its header alone."""
    shapes: dict[str, tuple[int, ...]] = {}
    if not path.is_file():
        return shapes
    if h5py.is_hdf5(path):
        with open_hdf5(path) as file:

            def note(name: str, item: object) -> bool | None:
                if isinstance(item, h5py.Dataset) and isinstance(name, str):
                    shapes[name] = item.shape or ()
                return len(shapes) > 1000 or None  # a result other than None ends the visit

            file.visititems(note)
        return shapes
    with suppress(Exception), zipfile.ZipFile(path) as archive:  # the reader of arrays names any damage
        for member in archive.infolist()[:1000]:
            with suppress(ValueError), archive.open(member) as stream:
                read = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
                shapes[member.filename.removesuffix(".npy")] = read(stream)[0]
    return shapes
