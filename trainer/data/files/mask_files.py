"""Turns a mask file into a table of its distinct values, and for each pixel an index into that table."""

import numpy as np

from fusefleet.trainer.data.files.raw import Raw, UnreadableError, as_array
from fusefleet.trainer.data.masks.values import colour_values, count_values, whole_numbers

_MAX_COLOURS = 256  # more colours than this are taken for blur, and similar ones are merged
_MAX_VALUES = 1 << 17
_BLOCK_PIXELS = 1 << 20


def index_mask(raw: Raw) -> tuple[np.ndarray, np.ndarray]:
    """Unsigned integers [H, W], and the entries that they index."""
    pixels = as_array(raw.pixels)
    channels = pixels.shape[2] - raw.has_alpha
    if channels not in (1, 3):
        raise UnreadableError(f"it has {channels} channels, but a mask has one value or one colour for each pixel")
    lines = max(_BLOCK_PIXELS // pixels.shape[1], 1)
    tables, blocks = [], []
    for top in range(0, len(pixels), lines):
        table, which, lengths = count_values(_packed(pixels[top : top + lines], raw.has_alpha)[None])
        tables.append(table)
        blocks.append(np.repeat(which.astype(np.min_scalar_type(len(table) - 1)), lengths))
        if sum(map(len, tables)) > 32 * _MAX_VALUES:
            raise UnreadableError("it has as many values as a photograph, and so is no mask")
    entries = np.concatenate(tables)
    is_packed = pixels.shape[2] > 1
    keys, places = np.unique(_similar(entries["value"]) if channels == 3 else entries["value"], return_inverse=True)
    if len(keys) > _MAX_VALUES:
        raise UnreadableError(f"it has {len(keys):,} different values, and so is no mask")
    by_size = np.argsort(entries["pixels"], kind="stable")
    merged = np.empty(len(keys), entries.dtype)
    merged[places[by_size]] = entries[by_size]  # where entries merge, the commonest is written last and wins
    for field in ("pixels", "solid"):
        merged[field] = np.bincount(places, entries[field])
    merged["is_lossy"] = raw.is_lossy
    if is_packed:
        _unpack(merged, channels)
    elif raw.palette is not None:
        merged["colour"], merged["in_palette"] = colour_values(raw.palette[merged["value"], :3]), True

    result, start = np.empty(pixels.shape[:2], np.min_scalar_type(len(keys) - 1)), 0
    for top, table, block in zip(range(0, len(pixels), lines), tables, blocks, strict=True):
        own = places[start : (start := start + len(table))].astype(result.dtype)
        is_same = (own == np.arange(len(own))).all()
        result[top : top + lines] = (block if is_same else own[block]).reshape(-1, pixels.shape[1])
    return result, merged


def _packed(pixels: np.ndarray, has_alpha: bool) -> np.ndarray:
    """One integer for each pixel, [H, W]: a single channel as it is, or 16 bits for each colour above 8 for alpha."""
    if (whole := whole_numbers(pixels)) is None:
        raise UnreadableError("a mask must hold whole numbers")
    if pixels.shape[2] == 1:
        return whole[..., 0]
    if whole.min() < 0 or whole.max() > 65535:
        raise UnreadableError("a mask in colour must have 8 or 16 bits")
    packed = np.zeros(pixels.shape[:2], np.int64)
    for plane in np.moveaxis(whole[..., : pixels.shape[2] - has_alpha], 2, 0):
        packed <<= 16
        packed |= plane.astype(np.uint16, copy=False)
    packed <<= 8
    packed |= (whole[..., -1] >> 8 * (pixels.dtype.itemsize == 2)).astype(np.uint8) if has_alpha else 255
    return packed


def _similar(packed: np.ndarray) -> np.ndarray:
    """Drops the colours' low bits until few are left. Greys are never merged, since they may be class numbers."""
    red, green, blue = (packed >> shift & 0xFFFF for shift in (40, 24, 8))
    is_grey, keys = (red == green) & (green == blue), packed
    for bits in range(1, 16):
        if len(np.unique(keys[~is_grey])) <= _MAX_COLOURS:
            break
        keys = np.where(is_grey, packed, packed & ~(((1 << bits) - 1) * 0x100010001 << 8) | 1 << 62)
    return keys


def _unpack(entries: np.ndarray, channels: int) -> None:
    packed = entries["value"].copy()
    rgb = packed[:, None] >> np.array([40, 24, 8] if channels == 3 else [8] * 3) & 0xFFFF
    is_deep_colour = (rgb.max(axis=1) > 255) & (np.ptp(rgb, axis=1) > 0)
    entries["value"] = entries["colour"] = colour_values(np.where(is_deep_colour[:, None], rgb >> 8, rgb))
    entries["alpha"] = packed & 255
