"""NIfTI-1 and NIfTI-2 files, through nibabel."""

import gzip
import io
import logging
import math
from functools import partial
from pathlib import Path
from typing import Any

import nibabel
import numpy as np

from fusefleet.trainer.data.arrays import read_stream
from fusefleet.trainer.data.files.raw import UnreadableError
from fusefleet.trainer.data.volumes.scan import MAX_DEFLATE_RATIO, SOFTWARE, Scan, check_header, reversed_axes

_KINDS: dict[int, Any] = {348: nibabel.Nifti1Image, 540: nibabel.Nifti2Image}  # by the size of the header
_MILLIMETRES = {1: 1e3, 3: 1e-3}  # millimetres in a metre and in a micron, by NIfTI's unit codes

logging.getLogger("nibabel.global").setLevel(logging.CRITICAL)  # what cannot be mended raises, and is reported


def open_nifti(path: Path) -> Scan:
    with _stream(path) as stream:
        start, is_packed = stream.read(max(_KINDS)), isinstance(stream, gzip.GzipFile)
    length = min(int.from_bytes(start[:4], order) for order in ("little", "big"))
    if length not in _KINDS or len(start) < length:
        raise UnreadableError("it is not a NIfTI file")
    header = _KINDS[length].header_class(start[:length])
    sizes, dtype = [int(size) for size in header.get_data_shape()], header.get_data_dtype()
    if len(sizes) < 3 or sum(size > 1 for size in sizes[3:]) > 1:
        raise UnreadableError(f"its size is {'×'.join(map(str, sizes))}, but a volume has three axes and its channels")
    shape, offset = (math.prod(sizes[3:]), *sizes[2::-1]), max(int(header.get_data_offset()), length + 4)
    slope, intercept = header.get_slope_inter()

    def load() -> np.ndarray:
        with _stream(path) as stream:
            stream.seek(offset)
            voxels = read_stream(stream, shape, dtype, str(path))
            while is_packed and stream.read(1 << 20):  # read on to the end, where gzip verifies its checksum
                pass
        if slope is not None and (slope, intercept) != (1, 0):
            voxels = voxels.astype(np.float32, copy=False)
            voxels *= slope
            voxels += intercept
        return np.moveaxis(voxels, 0, 3)

    affine = header.get_best_affine()
    affine[:3] *= _MILLIMETRES.get(int(header["xyzt_units"]) % 8, 1)
    scan = Scan(
        name=str(path),
        files=(path,),
        stored_shape=shape[1:],
        channels=shape[0],
        dtype=dtype,
        load=load,
        save=partial(_save, _KINDS[length], header),
        affine=reversed_axes(affine),
        is_ours=header["descrip"].item() == SOFTWARE.encode(),
    )
    return check_header(scan, path.stat().st_size * (MAX_DEFLATE_RATIO if is_packed else 1) - offset)


def save_with_affine(affine: np.ndarray, mask: np.ndarray, path: Path) -> None:
    """Saves a mask as NIfTI, for a scan whose own format cannot hold masks."""
    header: Any = nibabel.Nifti1Header()
    header.set_data_shape(mask.shape[::-1])
    header.set_qform(reversed_axes(affine), "scanner")
    header.set_sform(reversed_axes(affine), "scanner")
    header.set_xyzt_units("mm")
    _save(nibabel.Nifti1Image, header, mask, path)


def _save(kind: Any, header: Any, mask: np.ndarray, path: Path) -> None:
    """Saves a mask with the scan's affines and units, but without the header's fields on the scan's values."""
    image = kind(mask.T, None, header, dtype=mask.dtype)
    image.header.set_intent("none")
    image.header["cal_min"], image.header["cal_max"], image.header["descrip"] = 0, 0, SOFTWARE
    with gzip.open(path, "wb", compresslevel=1) if path.suffix.lower() == ".gz" else path.open("wb") as file:
        image.to_stream(file)


def _stream(path: Path) -> io.BufferedIOBase:
    """Opens the file, and detects gzip by content, since a browser may unpack a file and keep its name."""
    with path.open("rb") as file:
        is_packed = file.read(2) == b"\x1f\x8b"
    return gzip.GzipFile(path) if is_packed else path.open("rb")
