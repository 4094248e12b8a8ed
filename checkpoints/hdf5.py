"""Opens HDF5 files safely: a user's file could link to any other file, and a failed write could crash the process."""

import contextlib
import errno
import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py

from fusefleet.configs.errors import InputError
from fusefleet.system.atomic import replacing

MAX_OBJECTS = 100_000
# From the 1.10 layout on, HDF5 checksums its own headers and chunk indices as well as the data.
_LAYOUT = ("v110", "v110")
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
        if isinstance(error, OSError) and error.errno in (errno.EIO, errno.ESTALE):  # the file may well be whole
            raise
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
    if kind == h5py.h5l.TYPE_SOFT:  # a soft link stays within this file, whose links are all checked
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


@contextlib.contextmanager
def create_hdf5(path: Path) -> Iterator[h5py.File]:
    """A new file that takes the place of `path` if the block succeeds. A full disk is a plain OSError."""
    with replacing(path) as stream, _DeferringFile(stream.fileno(), "r+", closefd=False) as sink:
        try:
            with h5py.File(sink, "w", libver=_LAYOUT) as file:
                yield file
        finally:
            if sink.error:
                raise sink.error


class _DeferringFile(io.FileIO):
    """Keeps a failed write's error for later, since HDF5 crashes the process when it cannot flush what it closes."""

    error: OSError | None = None

    def write(self, data: Any) -> int:
        rest = whole = memoryview(data).cast("B")
        try:
            while rest and not self.error:
                rest = rest[super().write(rest) :]
        except OSError as error:
            self.error = error
        return len(whole)

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self.error = self.error or error
            return 0
