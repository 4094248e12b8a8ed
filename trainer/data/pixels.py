"""The loader's compiled passes. They release the GIL and check no bounds: `loader` is their only caller.

Image rows are short, so the loops take no slices, whose reference counting would cost more than the pixels. Indices in
inner loops are unsigned, since numba's test for a negative index would stop them from being vectorised.

    values  flat pixels, of any type        starts  [N]: where each image begins in them
    sizes   [N, 2]: heights and widths      boxes, moves  [N, 4]: see `framing`
    out     float32 [N, H, W * C]           gain, black   [W * C]: a value v becomes v * gain + black
"""

import contextlib
import math
from collections.abc import Callable

import numba
import numpy as np
from numba.core.caching import FunctionCache
from numba.core.runtime import rtsys
from numpy import float32, ndarray, uint64

LUMA = (0.299, 0.587, 0.114)


class _QuickCache(FunctionCache):
    """Loads cached code without first importing numba's whole compiler, which takes a fifth of a rank's start-up."""

    def load_overload(self, signature: object, context: object) -> object:
        try:
            rtsys.initialize(context)  # the allocator, which is all that this code links to
            return self._load_overload(signature, context)
        except (AttributeError, TypeError, OSError):  # another release of numba may work otherwise
            return super().load_overload(signature, context)


def compiled(function: Callable[..., None]) -> Callable[..., None]:
    dispatcher = numba.njit(nogil=True, error_model="numpy")(function)
    with contextlib.suppress(RuntimeError):  # no folder can be written: compile in each process
        dispatcher._cache = _QuickCache(function)  # in place of `enable_caching`
    return dispatcher


@compiled
def copy_boxes(
    values: ndarray,
    starts: ndarray,
    sizes: ndarray,
    boxes: ndarray,
    moves: ndarray,
    channels: int,
    gain: ndarray,
    black: ndarray,
    out: ndarray,
) -> None:
    """For boxes that have the output's size, and lie on whole pixels."""
    _, height, length = out.shape
    width = length // channels
    mirror = np.empty(length, np.uint32)
    for i in range(length):
        mirror[i] = length - channels * (i // channels + 1) + i % channels
    for n in range(len(starts)):
        down, right, flip = moves[n, 0], moves[n, 1], moves[n, 3]
        top, left = int(boxes[n, 0]) + down, int(boxes[n, 1]) + right
        # Before mirroring, the columns from `low` to `high` have pixels, and the rest is padding.
        low, high = max(0, -right, -left), min(width, width - right, sizes[n, 1] - left)
        start, count = uint64((width - high if flip else low) * channels), uint64(max(high - low, 0) * channels)
        for y in range(height):
            line = height - 1 - y if moves[n, 2] else y
            is_inside = 0 <= line + down < height and 0 <= line + top < sizes[n, 0]
            first = uint64(starts[n] + ((top + line) * sizes[n, 1] + left) * channels) + (uint64(0) if flip else start)
            if high - low < width or not is_inside:
                for i in range(length):
                    out[n, y, i] = black[i]
            if is_inside and flip:
                for i in range(count):
                    out[n, y, start + i] = float32(values[first + mirror[start + i]]) * gain[i] + black[i]
            elif is_inside:
                for i in range(count):
                    out[n, y, start + i] = float32(values[first + i]) * gain[i] + black[i]


@compiled
def resample_boxes(
    values: ndarray,
    starts: ndarray,
    sizes: ndarray,
    boxes: ndarray,
    moves: ndarray,
    channels: int,
    gain: ndarray,
    black: ndarray,
    out: ndarray,
) -> None:
    """For any boxes: Pillow's bilinear filter, which widens as it shrinks so that nothing aliases."""
    height, width, step = out.shape[1], out.shape[2] // channels, uint64(channels)
    for n in range(len(starts)):
        reach = int(2 * max(boxes[n, 2] / height, boxes[n, 3] / width, 1.0)) + 2
        rows, down = np.empty((height, 2), uint64), np.empty((height, reach), float32)
        columns, across = np.empty((width, 2), uint64), np.empty((width, reach), float32)
        _filter(boxes[n, 0], boxes[n, 2], sizes[n, 0], moves[n, 0], moves[n, 2], rows, down)
        _filter(boxes[n, 1], boxes[n, 3], sizes[n, 1], moves[n, 1], moves[n, 3], columns, across)
        low = uint64(min(max(int(boxes[n, 1]) - reach, 0), sizes[n, 1]) * channels)
        high = uint64(min(max(int(boxes[n, 1] + boxes[n, 3]) + reach, 0), sizes[n, 1]) * channels)
        length = uint64(sizes[n, 1] * channels)
        line = np.empty(length, float32)
        for y in range(height):
            for i in range(low, high):
                line[i] = 0
            for k in range(rows[y, 1]):
                first, weight = uint64(starts[n]) + (rows[y, 0] + k) * length, down[y, k]
                for i in range(low, high):
                    line[i] += weight * float32(values[first + i])
            for x in range(uint64(width)):
                at, to = columns[x, 0] * step, x * step
                if channels == 3:
                    r = g = b = float32(0)
                    for k in range(columns[x, 1]):
                        i, weight = at + k * step, across[x, k]
                        r, g, b = (
                            r + weight * line[i],
                            g + weight * line[i + uint64(1)],
                            b + weight * line[i + uint64(2)],
                        )
                    out[n, y, to] = r * gain[0] + black[0]
                    out[n, y, to + uint64(1)] = g * gain[1] + black[1]
                    out[n, y, to + uint64(2)] = b * gain[2] + black[2]
                else:
                    for c in range(step):
                        r = float32(0)
                        for k in range(columns[x, 1]):
                            r += across[x, k] * line[at + k * step + c]
                        out[n, y, to + c] = r * gain[c] + black[c]


@numba.njit(error_model="numpy")
def _filter(start: float, extent: float, size: int, shift: int, flip: int, taps: ndarray, weights: ndarray) -> None:
    """Fills `taps` with each output's first source pixel and tap count (0 for padding), and `weights`, on one axis."""
    radius = max(extent / len(taps), 1.0)
    for i in range(len(taps)):
        centre = _centre(i, len(taps), start, extent, size, shift, flip)
        first = max(int(centre - radius + 0.5), 0)
        count = min(int(centre + radius + 0.5), size) - first if centre >= 0 else 0
        taps[i, 0], taps[i, 1], total = first, count, 0.0
        for k in range(count):
            weights[i, k] = max(1 - abs(first + k + 0.5 - centre) / radius, 0.0)
            total += weights[i, k]
        for k in range(count):
            weights[i, k] /= total


@numba.njit(error_model="numpy")
def _centre(i: int, count: int, start: float, extent: float, size: int, shift: int, flip: int) -> float:
    """Where in the source the i-th of `count` outputs lies, or -1 if it is padding."""
    place = (count - 1 - i if flip else i) + shift
    centre = start + (place + 0.5) * (extent / count)
    return centre if 0 <= place < count and 0 <= centre < size else -1.0


@compiled
def pick_labels(
    values: ndarray,
    starts: ndarray,
    sizes: ndarray,
    boxes: ndarray,
    moves: ndarray,
    table: ndarray,
    firsts: ndarray,
    out: ndarray,
) -> None:
    """Masks, by the nearest pixel, into int32 [N, H, W]. A value v becomes `table[firsts[n] + v]`.

    Padding, and any value outside the table, become -1.
    """
    _, height, width = out.shape
    columns = np.empty(width, np.int64)
    for n in range(len(starts)):
        for x in range(width):
            columns[x] = math.floor(_centre(x, width, boxes[n, 1], boxes[n, 3], sizes[n, 1], moves[n, 1], moves[n, 3]))
        for y in range(height):
            row = math.floor(_centre(y, height, boxes[n, 0], boxes[n, 2], sizes[n, 0], moves[n, 0], moves[n, 2]))
            for x in range(width):
                is_inside = row >= 0 and columns[x] >= 0
                place = firsts[n] + np.int64(values[starts[n] + row * sizes[n, 1] + columns[x]]) if is_inside else -1
                out[n, y, x] = table[place] if 0 <= place < len(table) else -1


@compiled
def recolour(images: ndarray, amounts: ndarray, low: float, high: float, gain: ndarray, black: ndarray) -> None:
    """Jitters float32 [N, pixels, C] in place, clips it to `low` and `high`, and then normalises it.

    `amounts` [N, 4] has factors for brightness, contrast and saturation, and an angle about the axis of greys.
    The last two need three channels.
    """
    _, pixels, channels = images.shape
    red, green, blue = float32(LUMA[0]), float32(LUMA[1]), float32(LUMA[2])
    floor, ceiling = float32(low), float32(high)
    for n in range(len(images)):
        total = 0.0
        for p in range(pixels):
            if channels == 3:
                total += red * images[n, p, 0] + green * images[n, p, 1] + blue * images[n, p, 2]
            else:
                for c in range(channels):
                    total += images[n, p, c] / channels
        factor = float32(amounts[n, 0] * amounts[n, 1])
        offset = float32(amounts[n, 0] * (1 - amounts[n, 1]) * total / pixels)
        if channels != 3:
            for p in range(pixels):
                for c in range(channels):
                    images[n, p, c] = min(max(images[n, p, c] * factor + offset, floor), ceiling) * gain[c] + black[c]
            continue
        # The rotation is a circulant matrix, which leaves greys as they are.
        cos, sin, colour = math.cos(amounts[n, 3]), math.sin(amounts[n, 3]) / math.sqrt(3), factor * amounts[n, 2]
        own, grey = float32(colour * (1 + 2 * cos) / 3), float32(factor - colour)
        after, before = float32(colour * ((1 - cos) / 3 - sin)), float32(colour * ((1 - cos) / 3 + sin))
        for p in range(pixels):
            r, g, b = images[n, p, 0], images[n, p, 1], images[n, p, 2]
            base = grey * (red * r + green * g + blue * b) + offset
            images[n, p, 0] = min(max(base + own * r + after * g + before * b, floor), ceiling) * gain[0] + black[0]
            images[n, p, 1] = min(max(base + own * g + after * b + before * r, floor), ceiling) * gain[1] + black[1]
            images[n, p, 2] = min(max(base + own * b + after * r + before * g, floor), ceiling) * gain[2] + black[2]


@compiled
def blank(out: ndarray, holes: ndarray, value: float) -> None:
    """Sets each sample's hole, (top, left, bottom, right) in [N, lines, length], to `value`."""
    for n in range(len(out)):
        for y in range(holes[n, 0], holes[n, 2]):
            for i in range(uint64(holes[n, 1]), uint64(holes[n, 3])):
                out[n, y, i] = value


@compiled
def blend(images: ndarray, others: ndarray, shares: ndarray) -> None:
    """Mixes that share of each of `others` into `images`. Both are [N, values]."""
    for n in range(len(images)):
        share, rest = shares[n], float32(1) - shares[n]
        for i in range(images.shape[1]):
            images[n, i] = rest * images[n, i] + share * others[n, i]
