"""Images that we write: predicted masks, and sheets of samples to look at."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont, PngImagePlugin

from fusefleet.checkpoints.format import Calibration
from fusefleet.configs.errors import InputError
from fusefleet.configs.sections.augment import Augmentation
from fusefleet.system.atomic import replacing
from fusefleet.trainer.data.dataset import JobData
from fusefleet.trainer.data.draws import permutation
from fusefleet.trainer.data.loader import fill
from fusefleet.trainer.data.masks.legend import Legend

_SOFTWARE = "fusefleet"
_SAMPLES, _COLUMNS, _CELL, _CAPTION, _GAP = 32, 8, 160, 16, 4


def _palette() -> np.ndarray:
    """uint8 [256, 3]: PASCAL VOC's palette, which spreads a label's bits over the channels' highest bits."""
    bits = np.arange(256)[:, None, None] >> (3 * np.arange(3) + np.arange(3)[:, None]) & 1  # [label, channel, place]
    return (bits << (7 - np.arange(3))).sum(axis=2).astype(np.uint8)


def write_mask(path: Path, mask: np.ndarray, legend: Legend) -> None:
    """A PNG with the values or colours that the training masks had. Class numbers get a palette to show them."""
    values, form, pixels = legend.predicted_values(), legend.format, legend.pixels(mask)
    if pixels.dtype not in (np.uint8, np.uint16):
        raise InputError(f"a PNG cannot hold values from {values.min()} to {values.max()}; export the model and run it")
    image = Image.fromarray(pixels)
    if image.mode == "L" and (form.palette or (values == np.arange(len(values))).all()):
        own = bytes.fromhex("".join(form.palette or ()).replace("#", ""))
        image.putpalette(own + _palette().tobytes()[len(own) :])
    save_png(image, path)


def require_replaceable(path: Path) -> None:
    """Only a PNG that fusefleet wrote may be overwritten: never a photograph, or a mask that someone drew."""
    if not path.exists():
        return
    if path.is_file():
        with suppress(OSError, Image.DecompressionBombError), Image.open(path, formats=["PNG"]) as image:
            if image.info.get("Software") == _SOFTWARE:
                return
    raise InputError(f"{path} exists, and fusefleet did not write it; choose another place")


def write_sheet(path: Path, data: JobData, augment: Sequence[Augmentation]) -> None:
    """Training samples as the first epoch shows them to the model, with their classes or beside their masks."""
    rule, split, (channels, height, width) = data.preprocessing, data.train, data.input_shape
    samples = permutation(data.seed, "order", 1, len(split))[: _SAMPLES // (2 if split.masks else 1)]
    images, shares = np.empty((len(samples), height, width, channels), np.float32), np.zeros(len(samples), np.float32)
    shape, kind = (height, width) if split.masks else split.labels.shape[1:], split.labels.dtype
    labels, others = np.zeros((2, len(samples), *shape), kind)
    fill(
        replace(data, rule=rule, calibration=Calibration()),
        split,
        samples,
        images,
        labels,
        others,
        shares,
        epoch=1,
        augment=augment,
    )
    images = np.nan_to_num(images * rule.std + rule.mean, posinf=0, neginf=0)[..., : 3 if channels >= 3 else 1]
    if split.images.dtype != np.uint8:  # 12 bits of 16 would look black
        images = (images - images.min()) / (np.ptp(images) or 1)
    images = np.broadcast_to(np.rint(images.clip(0, 1) * 255).astype(np.uint8), (len(samples), height, width, 3))

    cells = []
    for image, name, label, other, share in zip(images, split.names(samples), labels, others, shares, strict=True):
        if split.masks:
            colours = np.where(label[..., None] < 0, np.uint8(255), _palette()[label % 256])
            cells += [(image, name.rpartition("/")[2]), (colours, "mask; white is ignored")]
        else:
            own, second = (data.task.caption(one, data.classes) for one in (label, other))
            cells.append((image, own + (f" + {share:.0%} {second}" if share >= 0.005 and not shape else "")))
    wide, high = (max(round(side * _CELL / max(height, width)), 1) for side in (width, height))
    save_sheet(path, cells, (wide, high), _COLUMNS)


def save_sheet(path: Path, cells: Sequence[tuple[np.ndarray, str]], size: tuple[int, int], columns: int) -> None:
    """Each cell has its pixels, which are shown at `size` (width, height), and its caption."""
    across, down = _CELL + _GAP, size[1] + _CAPTION + _GAP
    sheet = Image.new("RGB", (columns * across, math.ceil(len(cells) / columns) * down), (224, 224, 224))
    font = None
    with suppress(OSError, ImportError):  # Pillow's default font has no accents
        font = ImageFont.truetype("DejaVuSans.ttf", 11)
    for number, (pixels, caption) in enumerate(cells):
        cell = Image.new("RGB", (_CELL, size[1] + _CAPTION), (224, 224, 224))
        cell.paste(Image.fromarray(np.ascontiguousarray(pixels)).resize(size, Image.Resampling.BOX))
        ImageDraw.Draw(cell).text((1, size[1] + 1), " ".join(caption.split()), "black", font)
        sheet.paste(cell, (number % columns * across + _GAP // 2, number // columns * down + _GAP // 2))
    save_png(sheet, path)


def save_png(image: Image.Image, path: Path) -> None:
    text = PngImagePlugin.PngInfo()
    text.add_text("Software", _SOFTWARE)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path, durable=False) as file:
            image.save(file, "PNG", pnginfo=text)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}") from None
