"""JPEG, PNG, BMP, WebP, GIF and PNM files."""

import contextlib
import logging
import warnings
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageFile

from fusefleet.trainer.data.files.form import Form
from fusefleet.trainer.data.files.raw import Raw, Reserve, UnreadableError, as_array, upright

# Pillow detects a format by content, and some of its formats run external programs. So only these are allowed.
_FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "GIF", "PPM")
_TURNS = dict(
    enumerate(
        ("FLIP_LEFT_RIGHT", "ROTATE_180", "FLIP_TOP_BOTTOM", "TRANSPOSE", "ROTATE_270", "TRANSVERSE", "ROTATE_90"), 2
    )
)

# Odd metadata and large sizes are no concern of the user's. What cannot be read raises, and is reported.
warnings.filterwarnings("ignore", module=r"PIL\.")
# malloc keeps freed blocks of up to 32 MiB for the thread that had them, so each thread would hold on to an image.
Image.core.set_block_size(128 << 20)
logging.getLogger("imagecodecs").setLevel(logging.CRITICAL)


def read_with_pillow(path: Path, form: Form, reserve: Reserve) -> Raw:
    with Image.open(path, formats=_FORMATS) as file:
        (width, height), packing = file.size, _packing(file)
        is_lossy = file.format in ("JPEG", "MPO") or (form.is_mask and file.format == "WEBP" and _is_lossy_webp(path))
        if form.pages != "first" and file.format != "MPO" and getattr(file, "is_animated", False):
            raise UnreadableError("it is an animation; to take its first frame, set `data.pages: first`")
        if form.resize != "none" and not form.is_mask:
            # A JPEG decodes several times faster at a half, a quarter or an eighth of its size.
            file.draft(None, (int(2 * max(form.size) / form.crop_fraction),) * 2)
        is_deep_colour = file.mode.startswith("RGB") and ";16" in packing and file.format == "PNG"
        reserve(file.width * file.height * _bytes_for_each_pixel(file, form, is_deep_colour))
        file.load()
    turn = _orientation(file)
    facts = {"own_size": (width, height) if turn > 4 else (height, width), "is_turned": turn > 1, "is_lossy": is_lossy}
    if is_deep_colour:  # Pillow would keep only the high byte of 16-bit colour
        from imagecodecs import png_decode

        pixels = upright(png_decode(path.read_bytes()), turn)
        return Raw(pixels=pixels, has_alpha=pixels.shape[2] in (2, 4), **facts)  # type: ignore[arg-type]
    image = file.transpose(Image.Transpose[_TURNS[turn]]) if turn > 1 else file
    content, has_alpha, palette = _mask(image, packing) if form.is_mask else (*_image(image, form), None)
    return Raw(pixels=content, has_alpha=has_alpha, palette=palette, **facts)  # type: ignore[arg-type]


def _bytes_for_each_pixel(file: Image.Image, form: Form, is_deep_colour: bool) -> int:
    """Pillow keeps 4 bytes for a pixel in colour. Most other files are copied once or twice on the way."""
    if is_deep_colour:
        return 28
    if form.is_mask or file.mode not in ("L", "RGB") or file.has_transparency_data:
        return 4 if form.is_mask and file.mode in ("1", "L", "P") else 14
    own = 1 if file.mode == "L" else 4
    is_turned = file.format != "PNG" and _orientation(file) > 1  # asking a PNG would decode it
    return own * (1 + is_turned) + len(file.mode) * (form.resize == "none")


def _image(image: Image.Image, form: Form) -> tuple[np.ndarray | Image.Image, bool]:
    if image.mode in ("I", "F") or image.mode.startswith("I;16"):
        return as_array(image).astype(np.float32 if image.mode == "F" else np.uint16, copy=False), False
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    if image.has_transparency_data and form.transparency != "drop":
        image = image if image.mode == f"{mode}A" else image.convert(f"{mode}A")
        if form.transparency == "channel" or image.getchannel("A").getextrema() != (255, 255):
            return as_array(image), True
    return image if image.mode == mode else image.convert(mode), False


def _mask(image: Image.Image, packing: str) -> tuple[np.ndarray, bool, np.ndarray | None]:
    """A palette's indices, or the values as they are stored."""
    if image.mode == "1":
        return (as_array(image) != 0).view(np.uint8), False, np.array([[0, 0, 0, 255], [255] * 4], np.uint8)
    if image.mode == "P":
        palette, colours = np.full((256, 4), 255, np.uint8), np.reshape(image.getpalette("RGB") or (), (-1, 3))
        palette[: len(colours), :3] = colours
        return as_array(image), False, palette
    values = as_array(image.convert("RGB") if image.mode == "CMYK" else image)
    stretch = {"L;2": 85, "L;4": 17}.get(packing)  # Pillow spreads 2 and 4 bits over 8
    return values // stretch if stretch else values, image.mode in ("LA", "RGBA"), None


def _packing(file: ImageFile.ImageFile) -> str:
    """How the file lays out a pixel: Pillow's raw mode, such as `RGB;16B`."""
    arguments = file.tile[0].args if file.tile else ""
    return str(arguments[0] if isinstance(arguments, tuple) else arguments)


def _orientation(file: Image.Image) -> int:
    with contextlib.suppress(Exception):  # damaged metadata leaves good pixels
        if (orientation := file.getexif().get(ExifTags.Base.Orientation, 1)) in _TURNS:
            return int(orientation)
    return 1


def _is_lossy_webp(path: Path) -> bool:
    with path.open("rb") as file:
        return b"VP8L" not in file.read(1 << 12)
