"""Masks as coloured layers to lay over their image, with a legend."""

import base64
import colorsys
import io
from typing import Any

import numpy as np
from PIL import Image

from fusefleet.trainer.data.masks.legend import IGNORED, Legend

SIDE = 512  # the maximum side of an overlay

_COLOURS = ("#ff8c1a", "#1ab2ff", "#2ee65c", "#ff4dd2", "#ffe61a", "#9966ff", "#00e6cc", "#b36b00")
_IGNORED_COLOUR, _WRONG_COLOUR = "#ffffff", "#ff1a1a"


def thumbnail(pixels: np.ndarray, side: int) -> Image.Image:
    """The image in 8 bits, shrunk to at most `side`."""
    pixels = pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., 0]
    if pixels.dtype != np.uint8:  # floats have no white, and 12 bits of 16 would look black
        values = np.nan_to_num(pixels.astype(np.float64), posinf=0, neginf=0)
        pixels = np.rint((values - values.min()) * (255 / (np.ptp(values) or 1))).astype(np.uint8)
    image = Image.fromarray(np.ascontiguousarray(pixels))
    image.thumbnail((side, side))
    return image


def data_url(image: Image.Image, kind: str = "png") -> str:
    image.save(file := io.BytesIO(), kind, quality=90)
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"


def overlay(pixels: np.ndarray, legend: Legend, predicted: np.ndarray, truth: np.ndarray | None) -> dict[str, Any]:
    """The `image`, its `masks` by kind, and a `legend` with each class's colour and its share of each mask.

    The masks hold class numbers, at any size. The background is left clear.
    """
    image = thumbnail(pixels, SIDE)
    whole = {"predicted": predicted} if truth is None else {"truth": np.maximum(truth, IGNORED), "predicted": predicted}
    entries = legend_entries(legend, whole)
    kind = "jpeg" if max(image.size) > SIDE // 4 else "png"  # as PNG, 25 photographs would take 10 MB
    return {"image": data_url(image, kind), "masks": layers_of(whole, image, entries), "legend": entries}


def legend_entries(legend: Legend, masks: dict[str, np.ndarray]) -> list[dict[str, Any]]:
    counts = {kind: dict(zip(*np.unique(mask, return_counts=True), strict=True)) for kind, mask in masks.items()}
    return [
        {"index": index, "name": legend.names[index] if index >= 0 else "ignored", "colour": colour_of(index, legend)}
        | {kind: counts[kind].get(index, 0) / mask.size for kind, mask in masks.items()}
        for index in sorted({int(index) for own in counts.values() for index in own})
    ]


def layers_of(masks: dict[str, np.ndarray], image: Image.Image, entries: list[dict[str, Any]]) -> dict[str, str]:
    """Each mask as a coloured layer of the image's size, in a data URL. With a `truth`, a `wrong` layer is added."""
    small = {kind: _resized(mask, image.height, image.width) for kind, mask in masks.items()}
    layers = {kind: _painted(mask, {one["index"]: one["colour"] for one in entries}) for kind, mask in small.items()}
    if "truth" in small:
        layers["wrong"] = _painted((small["truth"] != small["predicted"]) & (small["truth"] >= 0), {1: _WRONG_COLOUR})
    return layers


def colour_of(index: int, legend: Legend) -> str | None:
    """A class's colour, which is the same in every picture. The background has none."""
    if index in (IGNORED, legend.background):
        return _IGNORED_COLOUR if index == IGNORED else None
    if (place := index - (index > legend.background)) < len(_COLOURS):
        return _COLOURS[place]
    hue, lightness = place * 0.618 % 1, (0.35, 0.55, 0.75)[place % 3]  # the golden ratio keeps neighbours apart
    return "#" + bytes(round(255 * part) for part in colorsys.hls_to_rgb(hue, lightness, 0.9)).hex()


def _resized(mask: np.ndarray, height: int, width: int) -> np.ndarray:
    return np.asarray(Image.fromarray(mask.astype(np.int32)).resize((width, height), Image.Resampling.NEAREST))


def _painted(mask: np.ndarray, colours: dict[int, str | None]) -> str:
    layer = np.zeros((*mask.shape, 4), np.uint8)
    for index, colour in colours.items():
        if colour:
            layer[mask == index] = [*bytes.fromhex(colour[1:]), 255]
    return data_url(Image.fromarray(layer))
