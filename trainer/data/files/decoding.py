"""One image file as an upright array, at its own bit depth."""

import contextlib
import sys
import warnings
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

from fusefleet.checkpoints.format import Preprocessing
from fusefleet.configs.errors import InputError
from fusefleet.configs.graph import Pair
from fusefleet.trainer.data.framing import plain_boxes
from fusefleet.trainer.data.source import white

# Pillow goes by a file's content. Its other formats include some that run outside programs.
_FORMATS = ("JPEG", "PNG", "TIFF", "BMP", "WEBP")
_TURNS = dict(
    enumerate(
        ("FLIP_LEFT_RIGHT", "ROTATE_180", "FLIP_TOP_BOTTOM", "TRANSPOSE", "ROTATE_270", "TRANSVERSE", "ROTATE_90"), 2
    )
)
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)

# Odd metadata and large sizes are no concern of the user's. What cannot be read raises, and is reported.
warnings.filterwarnings("ignore", module=r"PIL\.")


class UnreadableError(Exception):
    """Its text says why, without the file's name."""


@dataclass(frozen=True, kw_only=True)
class Form:
    """What decoding makes of an image. `shrink` keeps its shape, with a shorter side of at most `size`'s longer."""

    size: Pair = (1, 1)
    resize: Literal["whole", "crop", "none", "shrink"] = "none"
    crop_fraction: float = 1.0
    interpolation: str = "bilinear"
    grey: bool = False  # else an image stays grey or colour, as it is
    is_mask: bool = False
    ignore_label: int = 0


def form_of(rule: Preprocessing, *, grey: bool) -> Form:
    if rule.resize == "none":
        return Form(grey=grey)
    size, fraction = rule.input_shape[1:], rule.crop_fraction
    return Form(size=size, resize=rule.resize, crop_fraction=fraction, interpolation=rule.interpolation, grey=grey)


def require_channels(rule: Preprocessing) -> int:
    if (channels := rule.input_shape[0]) not in (1, 3):
        raise InputError(f"this model takes {channels} channels, but image files give 1 or 3; use arrays")
    return channels


class Picture(NamedTuple):
    pixels: np.ndarray  # [H, W, 1 or 3], C order
    own_size: Pair  # before resizing


def decode(path: Path, form: Form) -> Picture:
    if not path.is_file():  # reading a pipe would wait for ever
        raise UnreadableError("no such file")
    try:
        pixels, own_size = _read(path, form)
    except (UnreadableError, MemoryError):
        raise
    except UnidentifiedImageError:
        reason = "it is not a JPEG, PNG, TIFF, BMP or WebP image" if path.stat().st_size else "it is empty"
        raise UnreadableError(reason) from None
    except Exception as error:  # a damaged file can make Pillow raise almost anything
        raise UnreadableError(getattr(error, "strerror", None) or str(error) or type(error).__name__) from None
    pixels = _resized(pixels, own_size, form)
    return Picture(np.ascontiguousarray(convert(pixels, 1, pixels.dtype) if form.grey else pixels), own_size)


def convert(pixels: np.ndarray, channels: int, dtype: np.dtype) -> np.ndarray:
    """[H, W, 1 or 3] with that many channels and that type. White stays white."""
    values = pixels
    if channels < pixels.shape[2]:
        values = (pixels * _LUMA).sum(axis=2, keepdims=True)
    if dtype != pixels.dtype:
        values = values * (white(dtype) / white(pixels.dtype))
    return np.ascontiguousarray(np.broadcast_to(_rounded(values, dtype), (*pixels.shape[:2], channels)))


def checksum(path: Path) -> int:
    total = 0
    with path.open("rb") as file:
        while piece := file.read(1 << 20):
            total = zlib.crc32(piece, total)
    return total


def _rounded(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if values.dtype.kind == "f" and dtype.kind != "f":
        values = np.clip(np.rint(values, dtype=np.float64), np.iinfo(dtype).min, np.iinfo(dtype).max)
    return values.astype(dtype, copy=False)


def _read(path: Path, form: Form) -> tuple[np.ndarray, Pair]:
    with Image.open(path, formats=_FORMATS) as file:
        (width, height), packing = file.size, _packing(file)
        if form.resize != "none" and not form.is_mask:
            # A JPEG decodes several times faster at a half, a quarter or an eighth of its size.
            file.draft(None, (int(2 * max(form.size) / form.crop_fraction),) * 2)
        is_draft, image = file.size != (width, height), _upright(file)
        own_size = image.height, image.width
        if is_draft:
            own_size = (width, height) if _orientation(file) > 4 else (height, width)
        if form.is_mask:
            return _labels(image, packing), own_size
        if image.mode.startswith("RGB") and packing[-4:-1] == ";16":
            return _deep(path, image, packing), own_size
        if image.mode in ("I", "F") or image.mode.startswith("I;16"):
            dtype = {"F": np.float32, "I": np.int16 if ";16" in packing else np.int32}.get(image.mode, np.uint16)
            return np.asarray(image).astype(dtype)[..., None], own_size
        mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
        return np.atleast_3d(np.asarray(image if image.mode == mode else image.convert(mode))), own_size


def _packing(file: ImageFile.ImageFile) -> str:
    """How the file lays out a pixel: Pillow's raw mode, such as `RGB;16B`."""
    arguments = file.tile[0].args if file.tile else ""
    return str(arguments[0] if isinstance(arguments, tuple) else arguments)


def _upright(file: ImageFile.ImageFile) -> Image.Image:
    file.load()  # which turns a TIFF itself, and drops its tag
    orientation = _orientation(file)
    return file.transpose(Image.Transpose[_TURNS[orientation]]) if orientation > 1 else file


def _orientation(file: ImageFile.ImageFile) -> int:
    with contextlib.suppress(Exception):  # damaged metadata leaves good pixels
        if (orientation := file.getexif().get(ExifTags.Base.Orientation, 1)) in _TURNS:
            return int(orientation)
    return 1


def _deep(path: Path, high: Image.Image, packing: str) -> np.ndarray:
    """Of 16-bit colour Pillow keeps the high bytes. Told that the byte order is the other, it gives the low ones."""
    is_grey = packing == "LA;16B"
    is_big = packing[-1] == "B" or (packing[-1] == "N" and sys.byteorder == "big")
    other = "RGBA" if is_grey else packing[:-1] + ("L" if is_big else "B")
    with Image.open(path, formats=_FORMATS) as file:
        file.tile = [
            tile._replace(args=(other, *tile.args[1:]) if isinstance(tile.args, tuple) else other) for tile in file.tile
        ]
        low = np.asarray(_upright(file))
    deep = np.asarray(high).astype(np.uint16) << 8
    return deep[..., :1] | low[..., 1:2] if is_grey else deep[..., :3] | low[..., :3]


def _labels(image: Image.Image, packing: str) -> np.ndarray:
    """A palette's indices, or a grey image's values."""
    values = np.atleast_3d(np.asarray(image))
    if image.mode == "1":
        return (values != 0).astype(np.uint8)
    if image.mode == "F" and not (values % 1 == 0).all():
        raise UnreadableError("a mask must hold whole numbers")
    if values.shape[2] >= 3 and (values[..., 1:3] != values[..., :1]).any():
        raise UnreadableError("it is in colour, but a mask must be a grey or palette image of class numbers")
    stretch = {"L;2": 85, "L;4": 17}.get(packing, 1)  # Pillow spreads 2 and 4 bits over 8
    return values[..., :1] // stretch if values.dtype == np.uint8 else values[..., :1].astype(np.int32)


def _resized(pixels: np.ndarray, own_size: Pair, form: Form) -> np.ndarray:
    size, box = form.size, np.array([0, 0, *own_size], np.float64)
    if form.resize == "shrink":
        factor = min(max(form.size) / min(own_size), 1)
        size = round(own_size[0] * factor), round(own_size[1] * factor)
    if form.resize == "none" or size == own_size:
        return pixels
    if form.resize == "crop":
        box = plain_boxes(np.array([own_size]), size, form.resize, form.crop_fraction)[0]
    top, left, height, width = box * np.tile(np.divide(pixels.shape[:2], own_size), 2)  # a draft is smaller
    if form.is_mask:
        rows = top + (np.arange(size[0]) + 0.5) * (height / size[0])
        columns = left + (np.arange(size[1]) + 0.5) * (width / size[1])
        return pixels[np.ix_(rows.astype(int), columns.astype(int))]
    corners = left, top, min(left + width, pixels.shape[1]), min(top + height, pixels.shape[0])

    def resize(plane: np.ndarray) -> np.ndarray:
        image = Image.fromarray(plane[..., 0] if plane.shape[2] == 1 else plane)
        return np.atleast_3d(
            np.asarray(image.resize(size[::-1], Image.Resampling[form.interpolation.upper()], corners))
        )

    if pixels.dtype == np.uint8:
        return resize(pixels)
    planes = [resize(plane.astype(np.float32)) for plane in np.dsplit(pixels, pixels.shape[2])]
    return _rounded(np.dstack(planes), pixels.dtype)
