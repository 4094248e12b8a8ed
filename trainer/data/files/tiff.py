"""TIFF files, through tifffile."""

import logging
import math
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, TiffFile

from fusefleet.configs.sections.data import MAX_CHANNELS
from fusefleet.trainer.data.files.form import Form
from fusefleet.trainer.data.files.raw import MAX_PIXELS, Raw, Reserve, UnreadableError, stack_error, upright
from fusefleet.trainer.data.source import white

MAX_BYTES = 2 << 30
# An OME or Micro-Manager file can name other files, which may lie outside a server's data roots.
ALONE: dict[str, Any] = {"_multifile": False, "is_mmstack": False, "is_ndtiff": False}
_JPEG = (COMPRESSION.JPEG, COMPRESSION.OJPEG, COMPRESSION.ALT_JPEG, COMPRESSION.JPEG_LOSSY)
_STACKS = {"Z": "slices", "T": "frames in time"}
_FEW = 32  # an array's last axis is taken for channels below this length

logging.getLogger("tifffile").setLevel(logging.CRITICAL)  # what cannot be read raises, and is reported


def read_tiff(path: Path, form: Form, reserve: Reserve) -> Raw:
    with TiffFile(path, **ALONE) as file:
        page = file.pages.first
        parts, axes = _parts(file, form)
        shape = (len(parts), *parts[0].shape)
        sizes = dict(zip(axes, shape, strict=True))
        height, width, size = sizes["Y"], sizes["X"], math.prod(shape) * parts[0].dtype.itemsize
        if height * width > MAX_PIXELS or size > MAX_BYTES or math.prod(shape) > height * width * MAX_CHANNELS:
            raise UnreadableError(f"its size of {'×'.join(map(str, shape[1:]))} exceeds the limit for one image")
        for one in (one for part in parts for one in ([part] if form.pages == "first" else part.pages)):
            if (
                one is None
                or max(map(sum, zip(one.dataoffsets, one.databytecounts, strict=True))) > file.filehandle.size
            ):
                raise UnreadableError("it is cut short, or a part of it lies in another file")
        reserve(3 * size + 8 * height * width)
        arrays = [part.asarray(maxworkers=1) for part in parts]
        pixels = (np.stack(arrays) if arrays[1:] else arrays[0]).reshape(shape)
        pixels = np.moveaxis(pixels, (axes.index("Y"), axes.index("X")), (0, 1)).reshape(height, width, -1)
        turn = int(page.tags.valueof("Orientation", 1))
        # tifffile itself writes an array of truth values as white-is-zero, and they are meant as they are.
        is_inverted = page.photometric == PHOTOMETRIC.MINISWHITE and not (file.is_shaped and pixels.dtype == bool)
        pixels, palette = _colours(upright(pixels, turn), page, form, is_inverted)
        if form.transparency == "drop" and page.extrasamples and page.photometric == PHOTOMETRIC.RGB:
            pixels = pixels[..., :3]
        return Raw(
            pixels=pixels,
            own_size=(pixels.shape[0], pixels.shape[1]),
            has_alpha=_has_alpha(pixels, page, form),
            palette=palette,
            is_turned=turn in range(2, 9),
            is_lossy=page.compression in _JPEG,
        )


def _parts(file: TiffFile, form: Form) -> tuple[list[Any], str]:
    """The pages or series to read, and the axes of their stack, whose first axis counts them."""
    if form.pages == "first":
        return [file.pages.first], "Q" + file.pages.first.axes
    first, *others = file.series
    # Previews and a pyramid's lower levels are left out by their smaller size.
    parts = [first, *(one for one in others if 4 * one.keyframe.size > first.keyframe.size)]
    axes, shape = "Q" + first.axes, (len(parts), *first.shape)
    if any(one.shape != first.shape or one.dtype != first.dtype for one in parts):
        raise UnreadableError(f"it holds {len(parts)} images of different sizes; to take one, set `data.pages: first`")
    # tifffile writes a plain H×W×5 array as H pages. Only the shape that it records shows that the 5 are channels.
    most = MAX_CHANNELS if form.pages == "channels" else _FEW
    if first.kind == "shaped" and first.axes == "QYX" and first.shape[2] < min(most, *first.shape[:2]):
        axes = "QYXS"
    for axis, size in zip(axes, shape, strict=True):
        if axis not in "YXSC" and size > 1 and form.pages != "channels":
            raise stack_error(size, _STACKS.get(axis, "pages"))
    return parts, axes


def _colours(pixels: np.ndarray, page: Any, form: Form, is_inverted: bool) -> tuple[np.ndarray, np.ndarray | None]:
    """The pixels as a viewer would show them, and the palette if this is a mask of indices."""
    kind, bits = page.photometric, page.bitspersample
    if pixels.dtype.kind == "c" or not isinstance(bits, int):
        raise UnreadableError("its values are not real numbers of one size")
    pixels = pixels.view(np.uint8) if pixels.dtype == bool else pixels
    if kind == PHOTOMETRIC.PALETTE and pixels.shape[2] == 1 and pixels.dtype == np.uint8:
        colours = page.colormap.T >> (8 if page.colormap.max() > 255 else 0)
        palette = np.column_stack([colours, np.full(len(colours), 255)]).astype(np.uint8)
        return (pixels, palette) if form.is_mask else (palette[pixels[..., 0], :3], None)
    if kind == PHOTOMETRIC.SEPARATED and pixels.shape[2] == 4:
        top = white(pixels.dtype)
        light = (top - pixels[..., :3]) * ((top - pixels[..., 3:]).astype(np.float32) / top)
        return (light if pixels.dtype.kind == "f" else np.rint(light)).astype(pixels.dtype), None
    if (
        kind == PHOTOMETRIC.YCBCR
        and page.compression not in _JPEG
        and pixels.dtype == np.uint8
        and pixels.shape[2] == 3
    ):
        height, width, _ = pixels.shape
        return np.asarray(Image.frombytes("YCbCr", (width, height), pixels.tobytes()).convert("RGB")), None
    is_plain = kind in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.RGB, PHOTOMETRIC.PALETTE)
    if not is_plain and not (kind == PHOTOMETRIC.YCBCR and page.compression in _JPEG):  # JPEG is decoded to RGB
        raise UnreadableError(f"its colours are {getattr(kind, 'name', kind)}; save it as RGB")
    if is_inverted:
        pixels = ((1 << bits) - 1 if pixels.dtype.kind == "u" else 1 if pixels.dtype.kind == "f" else -1) - pixels
    if form.is_mask:
        return pixels, np.array([[0, 0, 0, 255], [255] * 4], np.uint8) if bits == 1 else None
    if bits < 8:
        return pixels * np.uint8(255 // ((1 << bits) - 1)), None
    with np.errstate(over="ignore"):  # an overflow gives Inf, which is reported later
        return pixels.astype(np.float32, copy=False) if pixels.dtype.kind == "f" else pixels, None


def _has_alpha(pixels: np.ndarray, page: Any, form: Form) -> bool:
    """Whether the last band is really alpha, since many programs tag any fourth band so.

    Real alpha is mostly clear or opaque, or is the only band that varies.
    """
    is_marked = tuple(page.extrasamples) in ((EXTRASAMPLE.UNASSALPHA,), (EXTRASAMPLE.ASSOCALPHA,))
    if not is_marked or pixels.shape[2] not in (2, 4):
        return False
    if form.is_mask or form.transparency != "auto":
        return True
    some = pixels[:: len(pixels) // 256 + 1]
    alpha = some[..., -1]
    is_sharp = np.mean((alpha == 0) | (alpha == white(pixels.dtype))) > 0.5 and alpha.max() == white(pixels.dtype)
    return bool(is_sharp or (np.ptp(alpha) and not np.ptp(some[..., :-1], axis=(0, 1)).any()))
