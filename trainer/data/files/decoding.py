"""One image file as an upright array, at its own bit depth and of the size that its form asks for."""

import zlib
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import xxhash
from PIL import Image, UnidentifiedImageError

from fusefleet.configs.graph import Pair
from fusefleet.trainer.data.files.form import Form
from fusefleet.trainer.data.files.mask_files import index_mask
from fusefleet.trainer.data.files.pillow import read_with_pillow
from fusefleet.trainer.data.files.raw import DecodeMemory, Raw, Reserve, UnreadableError, as_array, strips
from fusefleet.trainer.data.files.tree import FORMATS
from fusefleet.trainer.data.framing import plain_boxes
from fusefleet.trainer.data.masks.values import ENTRY
from fusefleet.trainer.data.ranges import LARGEST
from fusefleet.trainer.data.source import white

_TIFF = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
_BUDGET = DecodeMemory()


@dataclass(frozen=True, kw_only=True)
class Picture:
    pixels: np.ndarray  # [H, W, C], C order. For a mask, they are indices into `entries`.
    own_size: Pair  # before resizing
    extremes: tuple[float, float] = (0, 255)  # before resizing too; NaN if a value is not finite
    digest: int = 0  # of its pixels before resizing; 0 for a JPEG, whose pixels depend on how it is decoded
    entries: np.ndarray = field(default_factory=lambda: np.zeros(0, ENTRY))  # a mask's values
    is_turned: bool = False
    memory: int = 0  # the bytes that decoding it may take


def decode(path: Path, form: Form) -> Picture:
    if not path.is_file():  # reading a pipe would wait for ever
        raise UnreadableError("no such file")
    with _BUDGET.share() as (reserve, reserved):
        picture = (_mask if form.is_mask else _image)(_read(path, form, reserve), form)
    return replace(picture, memory=sum(reserved))


def convert(pixels: np.ndarray, channels: int, dtype: np.dtype, gain: float = 1.0) -> np.ndarray:
    """Grey to colour or back, and to another type with each value multiplied by `gain`."""
    values = pixels
    if channels < pixels.shape[2]:
        values = (pixels * _LUMA).sum(axis=2, keepdims=True)
    if gain != 1:
        values = values * gain
    return np.ascontiguousarray(np.broadcast_to(_rounded(values, dtype), (*pixels.shape[:2], channels)))


def can_convert(own: int, wanted: int) -> bool:
    return own == wanted or {own, wanted} == {1, 3}


def checksums(path: Path) -> tuple[int, int]:
    """The file's CRC-32, and a hash of 64 bits."""
    crc, digest = 0, xxhash.xxh3_64()
    with path.open("rb") as file:
        while piece := file.read(1 << 20):
            crc = zlib.crc32(piece, crc)
            digest.update(piece)
    return crc, digest.intdigest()


def _read(path: Path, form: Form, reserve: Reserve) -> Raw:
    try:
        with path.open("rb", buffering=0) as file:
            is_tiff = file.read(4) in _TIFF
        if not is_tiff:
            return read_with_pillow(path, form, reserve)
        from fusefleet.trainer.data.files.tiff import read_tiff  # tifffile is slow to import

        return read_tiff(path, form, reserve)
    except (UnreadableError, MemoryError):
        raise
    except UnidentifiedImageError:
        raise UnreadableError(f"it is not a {FORMATS} image" if path.stat().st_size else "it is empty") from None
    except Exception as error:  # a damaged file can make a decoder raise almost anything
        raise UnreadableError(getattr(error, "strerror", None) or str(error) or type(error).__name__) from None


def _image(raw: Raw, form: Form) -> Picture:
    content, extremes, digest = raw.pixels, (0.0, 255.0), xxhash.xxh3_64()
    if isinstance(content, np.ndarray):
        if raw.has_alpha and form.transparency != "channel":
            content = _on_background(content, form.transparency)
        if content.dtype != np.uint8:
            low, high = float(content.min()), float(content.max())
            extremes = (low, high) if low > -LARGEST and high < LARGEST else (np.nan, np.nan)
        content = np.ascontiguousarray(content)
    for strip in () if raw.is_lossy else (content,) if isinstance(content, np.ndarray) else strips(content):
        digest.update(strip.data)
    pixels = _resized(content, raw.own_size, form)
    return Picture(
        pixels=convert(pixels, 1, pixels.dtype) if form.grey and pixels.shape[2] == 3 else np.ascontiguousarray(pixels),
        own_size=raw.own_size,
        extremes=extremes,
        digest=0 if raw.is_lossy else digest.intdigest(),
        is_turned=raw.is_turned,
    )


def _mask(raw: Raw, form: Form) -> Picture:
    places, entries = index_mask(raw)
    if (window := _window(raw.own_size, raw.own_size, form)) is not None:
        size, (top, left, height, width) = window
        rows = top + (np.arange(size[0]) + 0.5) * (height / size[0])
        columns = left + (np.arange(size[1]) + 0.5) * (width / size[1])
        places = places[np.ix_(rows.astype(int), columns.astype(int))]
    return Picture(pixels=places[..., None], own_size=raw.own_size, entries=entries, is_turned=raw.is_turned)


def _on_background(pixels: np.ndarray, transparency: str) -> np.ndarray:
    """Blends onto a white background, as viewers do, or onto black if the content would be too light to see."""
    colours, alpha, top = pixels[..., :-1], pixels[..., -1:], white(pixels.dtype)
    if transparency == "drop" or not alpha.any():  # some programs leave the channel empty
        return colours
    step = len(pixels) // 512 + 1
    is_dark, weights = colours[::step].min(axis=2) < 0.8 * top, alpha[::step, :, 0].astype(np.float32)
    is_light = (weights * is_dark).sum() < 0.02 * weights.sum()
    background = 0 if transparency == "black" or (transparency == "auto" and is_light) else top
    result, lines = np.empty(colours.shape, pixels.dtype), max((1 << 18) // pixels.shape[1], 1)
    for start in range(0, len(pixels), lines):
        cover = alpha[start : start + lines] / np.float32(top)
        result[start : start + lines] = _rounded(
            colours[start : start + lines] * cover + background * (1 - cover), pixels.dtype
        )
    return result


def _rounded(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if values.dtype.kind == "f" and dtype.kind != "f":
        values = np.clip(np.rint(values, dtype=np.float64), np.iinfo(dtype).min, np.iinfo(dtype).max)
    return values.astype(dtype, copy=False)


def _window(own_size: Pair, decoded_size: Pair, form: Form) -> tuple[Pair, np.ndarray] | None:
    """The new size, and the box of the decoded pixels that fills it; None if they stay as they are."""
    size, box = form.size, np.array([0, 0, *own_size], np.float64)
    if form.resize == "shrink":
        factor = min(max(form.size) / min(own_size), 1)
        size = round(own_size[0] * factor), round(own_size[1] * factor)
    if form.resize == "none" or size == own_size:
        return None
    if form.resize == "crop":
        box = plain_boxes(np.array([own_size]), size, form.resize, form.crop_fraction)[0]
    return size, box * np.tile(np.divide(decoded_size, own_size), 2)  # a JPEG may have been decoded smaller


def _resized(content: np.ndarray | Image.Image, own_size: Pair, form: Form) -> np.ndarray:
    decoded = (
        (content.shape[0], content.shape[1]) if isinstance(content, np.ndarray) else (content.height, content.width)
    )
    if (window := _window(own_size, decoded, form)) is None:
        return as_array(content)
    size, (top, left, height, width) = window
    corners = left, top, min(left + width, decoded[1]), min(top + height, decoded[0])

    def resize(image: Image.Image) -> np.ndarray:
        return as_array(image.resize(size[::-1], Image.Resampling[form.interpolation.upper()], corners))

    if isinstance(content, Image.Image):
        return resize(content)
    kind = np.uint8 if content.dtype == np.uint8 else np.float32
    planes = [resize(Image.fromarray(plane.astype(kind))) for plane in np.moveaxis(content, 2, 0)]
    return _rounded(np.dstack(planes), content.dtype)
