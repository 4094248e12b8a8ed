"""The one way in for users' HDF5 files, which could otherwise make us read any other file on the machine."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import h5py

from fusefleet.configs.errors import InputError

MAX_OBJECTS = 100_000
# h5py maps the library's errors onto all of these, depending on which structure is damaged.
_DAMAGE = (OSError, RuntimeError, KeyError, ValueError, TypeError, OverflowError)


@contextlib.contextmanager
def open_hdf5(path: Path) -> Iterator[h5py.File]:
    """Open a self-contained file for reading. Damage that shows inside the block is an InputError too."""
    if not path.is_file():
        raise InputError(f"{path}: no such file")
    try:
        with h5py.File(path, "r", locking=False) as file:
            _refuse_outside_references(file, path)
            yield file
    except PermissionError:
        raise InputError(f"{path}: permission denied") from None
    except _DAMAGE as error:
        raise InputError(f"{path} is damaged or is not an HDF5 file: {error}") from None


def _refuse_outside_references(file: h5py.File, path: Path) -> None:
    links: list[tuple[bytes, int]] = []

    def note(name: bytes, info: h5py.h5l.LinkInfo) -> bool | None:
        links.append((name, info.type))
        return True if len(links) > MAX_OBJECTS else None

    file.id.links.visit(note, info=True)  # follows hard links only, so it opens no other file
    if len(links) > MAX_OBJECTS:
        raise InputError(f"{path} holds more than {MAX_OBJECTS:,} objects")
    for name, kind in links:
        if problem := _outside_reference(file, name, kind):
            raise InputError(f"{path}: `{name.decode(errors='replace')}` {problem}; copy the data into the file itself")


def _outside_reference(file: h5py.File, name: bytes, kind: int) -> str | None:
    if kind == h5py.h5l.TYPE_SOFT:  # it can lead only to other links of this file, which are all checked
        return None
    if kind != h5py.h5l.TYPE_HARD:
        return "is an external link"
    item = h5py.h5o.open(file.id, name)
    if isinstance(item, h5py.h5d.DatasetID):
        creation = item.get_create_plist()
        if creation.get_layout() == h5py.h5d.VIRTUAL:
            return "is a virtual dataset"
        if creation.get_external_count():
            return "uses external storage"
    return None
