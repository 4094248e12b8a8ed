"""Arrays from HDF5 files, NPZ files and folders of IDX files.

Whatever is stored plainly is mapped rather than read: the ranks of a host then share one copy, which may be
larger than memory.
"""

import gzip
import io
import math
import struct
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

import h5py
import numpy as np
import psutil
from numpy.lib import format as npy

from fusefleet.checkpoints.hdf5 import open_hdf5
from fusefleet.configs.errors import InputError
from fusefleet.trainer.data.source import Progress

Arrays = dict[str, np.ndarray]  # by name; IDX files get names such as `train/images` and `val/labels`
Choose = Callable[[list[str]], list[str]]  # given the names of a file's arrays, returns those to read

_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_IDX_PREFIXES = {"train": ("train",), "val": ("val", "t10k", "test"), "test": ("t10k", "test")}
_READ_BYTES = 1 << 20
_MAX_NAMES = 1000


def read_arrays(path: Path, choose: Choose) -> Arrays:
    try:
        if path.is_dir():
            return _read_idx_folder(path, choose)
        if not path.is_file():
            raise InputError(f"{path}: no such file or folder; check `data.path`")
        with path.open("rb") as file:
            is_zip = file.read(2) == b"PK"
        if is_zip:
            return _read_npz(path, choose)
        if h5py.is_hdf5(path):
            return _read_hdf5(path, choose)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from None
    raise InputError(f"{path} is not an HDF5 or NPZ file, a folder, or a table that ends in .csv or .xlsx")


def verify_checksums(path: Path, names: Collection[str], progress: Progress) -> None:
    """Checks the CRCs of an NPZ file's uncompressed arrays. They are memory-mapped, so zipfile never checks them."""
    if not zipfile.is_zipfile(path):
        return
    with _npz(path) as archive:
        for member in archive.infolist():
            if member.filename.removesuffix(".npy") in names and member.compress_type == zipfile.ZIP_STORED:
                with archive.open(member) as stream:
                    while stream.read(_READ_BYTES):
                        progress("loading", stream.tell(), member.file_size)


def _read_hdf5(path: Path, choose: Choose) -> Arrays:
    with open_hdf5(path) as file:
        keys = (f"{split}/{kind}" for split in _IDX_PREFIXES for kind in ("images", "labels"))
        present = {key: None for key in keys if isinstance(file.get(key), h5py.Dataset)}  # these may be links

        def note(name: str | bytes, item: object) -> bool | None:
            if isinstance(item, h5py.Dataset) and isinstance(name, str):
                present[name] = None
            return len(present) > _MAX_NAMES or None  # a result other than None ends the visit

        file.visititems(note)
        return {key: _read_hdf5_array(file[key], path, f"{path}: {key}") for key in choose(list(present))}


def _read_hdf5_array(dataset: h5py.Dataset, path: Path, where: str) -> np.ndarray:
    shape, dtype = dataset.shape or (), dataset.dtype
    _check_header(shape, dtype, where)
    is_plain = dataset.id.get_type() == h5py.h5t.py_create(dtype)  # HDF5 also has 12-bit integers and the like
    if is_plain and dataset.id.get_storage_size() and (offset := dataset.id.get_offset()) is not None:
        return _map(path, offset, shape, dtype, where)
    array = allocate(shape, dtype, where)
    dataset.read_direct(array)
    return array


def _read_npz(path: Path, choose: Choose) -> Arrays:
    with _npz(path) as archive:
        members = {member.filename.removesuffix(".npy"): member for member in archive.infolist()}
        return {key: _read_npy(archive, members[key], path, f"{path}: {key}") for key in choose(list(members))}


@contextmanager
def _npz(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError, struct.error) as error:
        raise InputError(f"{path} is damaged or is not an NPZ file: {error}") from None


def _read_npy(archive: zipfile.ZipFile, member: zipfile.ZipInfo, path: Path, where: str) -> np.ndarray:
    with archive.open(member) as stream:
        assert isinstance(stream, io.BufferedIOBase)
        read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
        shape, is_fortran, dtype = read_header(stream)
        _check_header(shape, dtype, where)
        if stream.tell() + math.prod(shape) * dtype.itemsize > member.file_size:
            raise _cut_short(where)
        shape = shape[::-1] if is_fortran else shape
        if member.compress_type == zipfile.ZIP_STORED:
            array = _map(path, _member_offset(path, member) + stream.tell(), shape, dtype, where)
        else:
            array = read_stream(stream, shape, dtype, where)
    return array.T if is_fortran else array


def _member_offset(path: Path, member: zipfile.ZipInfo) -> int:
    """A member's bytes follow its 30-byte local header, which ends with the lengths of two more fields."""
    with path.open("rb") as file:
        file.seek(member.header_offset + 26)
        return member.header_offset + 30 + sum(struct.unpack("<HH", file.read(4)))


def _read_idx_folder(folder: Path, choose: Choose) -> Arrays:
    names = sorted(entry.name for entry in folder.iterdir() if "idx" in entry.name and entry.is_file())
    files = {}
    for split, prefixes in _IDX_PREFIXES.items():
        for kind in ("images", "labels"):
            if found := [name for prefix in prefixes for name in names if name.startswith(f"{prefix}-{kind}")]:
                files[f"{split}/{kind}"] = folder / found[0]
    return {key: _read_idx(files[key]) for key in choose(list(files))}


def _read_idx(path: Path) -> np.ndarray:
    # A link could lead out of the folders that a server lets its users read.
    if not path.resolve().is_relative_to(path.parent.resolve()):
        raise InputError(f"{path} is a link that leads out of its folder; copy the file there")
    with path.open("rb") as file:
        is_gzip = file.peek(2).startswith(b"\x1f\x8b")
        stream: io.BufferedIOBase = gzip.GzipFile(fileobj=file) if is_gzip else file
        try:
            zero, code, axes = struct.unpack(">HBB", stream.read(4))
            if zero or code not in _IDX_TYPES:
                raise InputError(f"{path} is not an IDX file")
            shape, dtype = struct.unpack(f">{axes}I", stream.read(4 * axes)), np.dtype(_IDX_TYPES[code])
            _check_header(shape, dtype, str(path))
            if is_gzip:
                return read_stream(stream, shape, dtype, str(path))
            return _map(path, stream.tell(), shape, dtype, str(path))
        except (struct.error, EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise InputError(f"{path} is damaged or is not an IDX file: {error}") from None


def _check_header(shape: tuple[int, ...], dtype: np.dtype, where: str) -> None:
    is_text = dtype.kind in "US" and dtype.itemsize > 0 and math.prod(shape[1:]) == 1  # the names of classes
    if not is_text and (dtype.kind not in "biuf" or dtype.itemsize > 8):
        raise InputError(f"{where} holds values of type {dtype}; only integers and floats will do")
    if not 1 <= len(shape) <= 5:
        raise InputError(f"{where} has {len(shape)} axes; images are N×H×W×C or N×H×W, and volumes N×D×H×W×C")
    if min(shape) < 1:
        raise InputError(f"{where} is empty: its shape is {shape}")


def _map(path: Path, offset: int, shape: tuple[int, ...], dtype: np.dtype, where: str) -> np.ndarray:
    if offset + math.prod(shape) * dtype.itemsize > path.stat().st_size:
        raise _cut_short(where)
    return np.asarray(np.memmap(path, dtype, "r", offset, shape))


def read_stream(stream: io.BufferedIOBase, shape: tuple[int, ...], dtype: np.dtype, where: str) -> np.ndarray:
    array = allocate(shape, dtype, where)
    space = array.reshape(-1).view(np.uint8).data
    while space:  # in pieces, since a decompressor makes a copy of all that it is asked for
        if not (count := stream.readinto(space[:_READ_BYTES])):
            raise _cut_short(where)
        space = space[count:]
    stream.read(1)  # a decompressor verifies its checksum only on reaching the end
    return array


def allocate(shape: tuple[int, ...], dtype: np.dtype, where: str) -> np.ndarray:
    """Allocates an array whose size comes from a user's file. Refuses one that needs over half the free memory."""
    size = math.prod(shape) * dtype.itemsize
    try:
        if size > psutil.virtual_memory().available // 2:
            raise MemoryError
        return np.empty(shape, dtype)
    except MemoryError:
        raise InputError(
            f"{where} needs {size / 2**30:,.1f} GiB of memory on each rank, which is too much here; "
            "store it without compression or chunks, so that it is read from disk as needed"
        ) from None


def _cut_short(where: str) -> InputError:
    return InputError(f"{where} is cut short: it holds less than its header says; copy it again")
