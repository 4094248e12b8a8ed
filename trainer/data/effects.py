"""The compiled passes that change rendered images in place. `augmenting` and `volumes.loader` call them.

`images` is float32 [N, H, W, C], and `chosen` lists the samples that get the change, each with one row of the settings.
"""

import math

import numba
import numpy as np
from numpy import float32, ndarray, uint64

from fusefleet.trainer.data.pixels import LUMA, compiled

BRIGHTNESS, COLOUR, CONTRAST, SHARPNESS, POSTERISE, SOLARISE, AUTOCONTRAST, EQUALISE = range(8)
_STEPS = 1024  # entries in the lookup table of a gamma curve


@compiled
def warp(images: ndarray, masks: ndarray, chosen: ndarray, matrices: ndarray, grids: ndarray, black: ndarray) -> None:
    """Each pixel is read from its matrix [2, 3] times (y, x, 1), plus a shift from its grid [G, G, 2].

    Images are interpolated, and masks [N or 0, H, W] take the nearest label. What comes from outside is black, or −1.
    """
    _, height, width, channels = images.shape
    cells, step, line = grids.shape[1] - 1, uint64(channels), uint64(width * channels)
    flat, labels = images.reshape(len(images), -1), np.empty((height, width), np.int32)
    source = np.zeros((height + 1) * (width + 1) * channels, float32)  # a neighbour with no weight may lie past the end
    places, row = np.empty((width, 2), float32), np.empty((cells + 1, 2), float32)
    columns, blends = np.empty(width, np.int64), np.empty(width, float32)
    for x in range(width):
        columns[x], blends[x] = _cell(x, width, cells)
    for number, n in enumerate(chosen):
        for i in range(flat.shape[1]):
            source[i] = flat[n, i]
        for y in range(height if len(masks) else 0):
            for x in range(width):
                labels[y, x] = masks[n, y, x]
        for y in range(height):
            cell, blend = _cell(y, height, cells)
            for axis in range(2):
                for i in range(cells + 1):
                    row[i, axis] = grids[number, cell, i, axis] * (1 - blend) + grids[number, cell + 1, i, axis] * blend
                start, slope = matrices[number, axis, 0] * y + matrices[number, axis, 2], matrices[number, axis, 1]
                for x in range(width):
                    left = row[columns[x], axis]
                    places[x, axis] = start + slope * x + left + (row[columns[x] + 1, axis] - left) * blends[x]
            for x in range(width):
                v, u, to = places[x, 0], places[x, 1], uint64(y) * line + uint64(x) * step
                is_inside = -0.5 <= v < height - 0.5 and -0.5 <= u < width - 0.5
                if len(masks):
                    masks[n, y, x] = (
                        labels[min(int(v + 0.5), height - 1), min(int(u + 0.5), width - 1)] if is_inside else -1
                    )
                if not is_inside:
                    for c in range(step):
                        flat[n, to + c] = black[c]
                    continue
                v, u = min(max(v, float32(0)), float32(height - 1)), min(max(u, float32(0)), float32(width - 1))
                at, down, across = uint64(v) * line + uint64(u) * step, v - float32(int(v)), u - float32(int(u))
                for c in range(step):
                    upper = source[at + c] + (source[at + step + c] - source[at + c]) * across
                    lower = source[at + line + c] + (source[at + line + step + c] - source[at + line + c]) * across
                    flat[n, to + c] = upper + (lower - upper) * down


@numba.njit(error_model="numpy")
def _cell(place: int, size: int, cells: int) -> tuple[int, float]:
    """The grid cell that holds a pixel, and the weight of the cell's far side, smoothed so that no crease shows."""
    along = (place + 0.5) * cells / size
    share = along - int(along)
    return int(along), share * share * (3 - 2 * share)


@compiled
def retouch(images: ndarray, chosen: ndarray, kinds: ndarray, amounts: ndarray, black: ndarray, span: ndarray) -> None:
    """TrivialAugment's changes of colour. A channel's values run from `black` to `black + span`."""
    _, height, width, channels = images.shape
    pixels = images.reshape(len(images), height * width, channels)
    values, curve = np.empty((height * width, channels), float32), np.empty((channels, 256), float32)
    weights = np.empty(channels, float32)
    for c in range(channels):
        weights[c] = LUMA[c] if channels == 3 else 1 / channels
    for number, n in enumerate(chosen):
        kind, amount, grey = kinds[number], float32(amounts[number]), 0.0
        for p in range(len(values)):
            for c in range(channels):
                values[p, c] = _clipped((pixels[n, p, c] - black[c]) / span[c])
                grey += values[p, c] * weights[c]
        if kind >= AUTOCONTRAST:
            _contrast_curves(values, kind == EQUALISE, curve)
        mean, levels = float32(grey / len(values)), float32(2 ** (8 - int(amount)) if kind == POSTERISE else 1)
        for p in range(len(values)):
            base = mean if kind == CONTRAST else float32(0)
            for c in range(channels if kind == COLOUR else 0):
                base += values[p, c] * weights[c]
            is_inner = kind == SHARPNESS and width <= p < len(values) - width and 0 < p % width < width - 1
            for c in range(channels):
                value = values[p, c]
                if kind == SHARPNESS:
                    base = value
                    if is_inner:
                        base = 4 * value
                        for q in (p - width, p, p + width):
                            base += values[q - 1, c] + values[q, c] + values[q + 1, c]
                        base /= float32(13)
                if kind <= SHARPNESS:
                    value = _clipped(base + (value - base) * amount)
                elif kind == POSTERISE:
                    value = float32(int((value * 255 + 0.5) / levels)) * levels / float32(255)
                elif kind == SOLARISE:
                    value = float32(1) - value if value >= amount else value
                else:
                    value = curve[c, int(value * 255 + 0.5)]
                pixels[n, p, c] = (
                    value * span[c] + black[c] + pixels[n, p, c] * float32(0)
                )  # a NaN stays, for the guard


@numba.njit(error_model="numpy")
def _clipped(value: float32) -> float32:
    return float32(1) if value > 1 else value if value > 0 else float32(0)


@numba.njit(error_model="numpy")
def _contrast_curves(values: ndarray, evenly: bool, curve: ndarray) -> None:
    """Fills `curve` with each channel's table of 256 levels: for autocontrast, or with `evenly` for equalisation."""
    for c in range(values.shape[1]):
        counts, low, high, below = np.zeros(256, np.int64), 255, 0, 0
        for p in range(len(values)):
            counts[int(values[p, c] * 255 + 0.5)] += 1
        for level in range(256):
            if counts[level]:
                low, high = min(low, level), level
        for level in range(256):
            stretched = below / (len(values) - counts[high]) if evenly else (level - low) / (high - low)
            curve[c, level], below = _clipped(float32(stretched)) if high > low else level / 255, below + counts[level]


@compiled
def apply_gamma(images: ndarray, chosen: ndarray, powers: ndarray) -> None:
    """Gamma correction: raises values to a power, on a scale from each channel's lowest value to its highest."""
    pixels, curve = images.reshape(len(images), -1, images.shape[3]), np.empty(_STEPS + 2, float32)
    for number, n in enumerate(chosen):
        for i in range(len(curve)):
            curve[i] = (i / _STEPS) ** powers[number]
        for c in range(pixels.shape[2]):
            low, high, probe = pixels[n, 0, c], pixels[n, 0, c], float32(0)
            for p in range(pixels.shape[1]):
                low, high = min(low, pixels[n, p, c]), max(high, pixels[n, p, c])
                probe += pixels[n, p, c] * float32(0)
            gain = float32(_STEPS) / (high - low)
            for p in range(pixels.shape[1] if probe == 0 and 0 < gain < np.inf else 0):
                place = (pixels[n, p, c] - low) * gain
                at = uint64(place)
                pixels[n, p, c] = low + (high - low) * (
                    curve[at] + (curve[at + uint64(1)] - curve[at]) * (place - float32(at))
                )


@compiled
def blur(images: ndarray, chosen: ndarray, sigmas: ndarray) -> None:
    """Gaussian blur. Borders are padded by repeating the edge's pixels."""
    _, height, width, channels = images.shape
    lines, length = images.reshape(len(images), height, -1), width * channels
    across = np.empty((height, length), float32)
    for number, n in enumerate(chosen):
        reach = math.ceil(3 * sigmas[number])
        weights, padded, total = np.empty(2 * reach + 1, float32), np.empty(length + 2 * reach * channels, float32), 0.0
        for k in range(len(weights)):
            weights[k] = math.exp(-0.5 * ((k - reach) / sigmas[number]) ** 2)
            total += weights[k]
        for y in range(height):
            for i in range(reach * channels):
                padded[i] = lines[n, y, i % channels]
                padded[length + reach * channels + i] = lines[n, y, length - channels + i % channels]
            for i in range(uint64(length)):
                padded[uint64(reach * channels) + i], across[y, i] = lines[n, y, i], 0
            for k in range(len(weights)):
                weight, first = float32(weights[k] / total), uint64(k * channels)
                for i in range(uint64(length)):
                    across[y, i] += weight * padded[first + i]
        for y in range(height):
            for i in range(uint64(length)):
                lines[n, y, i] = 0
            for k in range(len(weights)):
                weight, other = float32(weights[k] / total), min(max(y + k - reach, 0), height - 1)
                for i in range(uint64(length)):
                    lines[n, y, i] += weight * across[other, i]


@compiled
def add_noise(images: ndarray, chosen: ndarray, keys: ndarray, quantiles: ndarray) -> None:
    """Each value gets one of 4096 `quantiles`, chosen by a hash of its sample's key and its place."""
    flat = images.reshape(len(images), -1)
    for number, n in enumerate(chosen):
        for first in range(0, flat.shape[1], 5):
            bits = keys[number] + uint64(first) * uint64(0x9E3779B97F4A7C15)
            bits = (bits ^ (bits >> uint64(30))) * uint64(0xBF58476D1CE4E5B9)
            bits = (bits ^ (bits >> uint64(27))) * uint64(0x94D049BB133111EB)
            bits ^= bits >> uint64(31)
            for i in range(uint64(first), uint64(min(first + 5, flat.shape[1]))):
                flat[n, i] += quantiles[bits & uint64(4095)]
                bits >>= uint64(12)
