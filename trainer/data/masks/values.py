"""The values that masks hold, counted before it is known what they mean.

A value is an integer: a grey level or a palette's index as it is, or a colour as `COLOUR + 0xrrggbb`. A grey colour
counts as its level, so black is 0 and white is 255 however a file stores them.
"""

import numpy as np

COLOUR = 1 << 32
TRANSPARENT = 1 << 33
OPAQUE = 255

# One row for each value in each mask.
ENTRY = np.dtype(
    [
        ("row", "<i4"),  # the mask's, in its source
        ("value", "<i8"),
        ("colour", "<i8"),  # what a palette shows for the value; else the value again
        ("alpha", "u1"),
        ("in_palette", "?"),
        ("is_lossy", "?"),  # the file's format does not keep exact values
        ("pixels", "<i8"),
        ("solid", "<i8"),  # about how many of them lie inside a uniform area, unlike the blur at an edge
    ]
)


def count_values(masks: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For integer masks [N, H, W]: their entries, and for each run of equal values its entry's index and its length.

    A mask has few runs, so after one comparison all the work is on short arrays.
    """
    _, height, width = masks.shape
    flat = masks.reshape(-1)
    is_start = np.empty(flat.size, bool)
    np.not_equal(flat[1:], flat[:-1], out=is_start[1:])
    is_start[::width] = True
    starts = np.flatnonzero(is_start)
    values, lengths = flat[starts], np.diff(starts, append=flat.size)
    middles = starts + lengths // 2
    rows, lines = np.divmod(starts // width, height)
    above, below = flat[middles - width * (lines > 0)], flat[middles + width * (lines < height - 1)]
    solid = np.maximum(lengths - 2, 0) * ((above == values) & (below == values))
    distinct, places = np.unique(values, return_inverse=True)
    keys, which = np.unique(rows * len(distinct) + places, return_inverse=True)
    entries = np.zeros(len(keys), ENTRY)
    entries["row"], entries["alpha"] = keys // len(distinct), OPAQUE
    entries["value"] = entries["colour"] = distinct[keys % len(distinct)]
    entries["pixels"], entries["solid"] = np.bincount(which, lengths), np.bincount(which, solid)
    return entries, which, lengths


def colour_values(rgb: np.ndarray) -> np.ndarray:
    """Converts RGB colours [..., 3] to mask values."""
    red, green, blue = np.moveaxis(rgb.astype(np.int64), -1, 0)
    return np.where((red == green) & (green == blue), red, COLOUR + (red << 16) + (green << 8) + blue)


def colours_of(values: np.ndarray) -> np.ndarray:
    """The RGB colours of mask values, as int64 [..., 3]. A grey level is kept as it is, even above 255."""
    values = np.asarray(values, np.int64)[..., None]
    return np.where(values >= COLOUR, values >> np.array([16, 8, 0]) & 255, values)


def distances(values: np.ndarray, other: int) -> np.ndarray:
    """From each value to `other`, in the channel in which they differ most."""
    return np.abs(colours_of(values) - colours_of(np.array(other))).max(axis=-1)


def read_values(entries: np.ndarray, channel: str) -> np.ndarray:
    """Each entry's value in one of `data.mask_format`'s channels."""
    alpha = entries["alpha"].astype(np.int64)
    if channel == "alpha":
        return alpha
    if channel == "value":
        return entries["value"]
    # A class may be drawn semi-transparent, so a colour's alpha is compared with that colour's highest alpha.
    colours, which = np.unique(entries["colour"], return_inverse=True)
    most = np.zeros(len(colours), np.int64)
    np.maximum.at(most, which, alpha)
    is_clear = (2 * alpha < most[which]) | (8 * alpha < alpha.max())
    return np.where(is_clear, TRANSPARENT, entries["colour"])


def key_of(value: int) -> str:
    """A mask value as a key of `data.mask_values`."""
    return "transparent" if value == TRANSPARENT else f"#{value - COLOUR:06x}" if value >= COLOUR else str(value)


def value_of(key: str) -> int:
    if key.startswith("#"):
        return int(colour_values(np.frombuffer(bytes.fromhex(key[1:]), np.uint8)))
    return TRANSPARENT if key == "transparent" else int(key)


def whole_numbers(masks: np.ndarray) -> np.ndarray | None:
    """The masks as integers, with floats such as 1.0000001 rounded; None if a value is not close to an integer."""
    if masks.dtype.kind != "f":
        return masks
    whole = np.rint(masks)
    with np.errstate(invalid="ignore"):
        return whole.astype(np.int32) if ((np.abs(masks - whole) < 1e-3) & (np.abs(whole) < 2**31)).all() else None
