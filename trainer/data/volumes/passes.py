"""The compiled passes over volumes. They release the GIL and check no bounds."""

import numpy as np
from numpy import float32, ndarray

from fusefleet.trainer.data.pixels import compiled


@compiled
def cut_patch(
    voxels: ndarray, labels: ndarray, table: ndarray, matrix: ndarray, grid: ndarray, out: ndarray, classes: ndarray
) -> None:
    """Reads each voxel of `out` [d, h, w, C] at `matrix` [3, 4] times its place, shifted by `grid` [G, G, G, 3].

    Values are interpolated. A voxel's class is that of the label with the most weight among its eight neighbours, by
    `table`. What comes from outside is NaN, of class −1. `labels` and `classes` may be empty.
    """
    size, has_labels, is_elastic = voxels.shape, labels.size > 0, grid.shape[0] > 1
    corners, weights = np.empty((3, 2), np.int64), np.empty((3, 2), float32)
    shares, near, shift = np.empty(8, float32), np.empty(8, np.int64), np.zeros(3)
    for z in range(out.shape[0]):
        for y in range(out.shape[1]):
            for x in range(out.shape[2]):
                if is_elastic:
                    _elastic_shift(
                        grid, (z + 0.5) / out.shape[0], (y + 0.5) / out.shape[1], (x + 0.5) / out.shape[2], shift
                    )
                is_inside = True
                for axis in range(3):
                    at = matrix[axis, 0] * z + matrix[axis, 1] * y + matrix[axis, 2] * x + matrix[axis, 3] + shift[axis]
                    is_inside &= -0.5 <= at < size[axis] - 0.5
                    at = min(max(at, 0.0), size[axis] - 1.0)
                    corners[axis, 0], corners[axis, 1] = int(at), min(int(at) + 1, size[axis] - 1)
                    weights[axis, 0], weights[axis, 1] = 1 - (at - int(at)), at - int(at)
                for c in range(size[3]):
                    out[z, y, x, c] = 0 if is_inside else np.nan
                if not is_inside:
                    if has_labels:
                        classes[z, y, x] = -1
                    continue
                for n in range(8):
                    k, j, i = corners[0, n >> 2], corners[1, n >> 1 & 1], corners[2, n & 1]
                    shares[n] = weights[0, n >> 2] * weights[1, n >> 1 & 1] * weights[2, n & 1]
                    near[n] = labels[k, j, i] if has_labels else 0
                    for c in range(size[3]):
                        out[z, y, x, c] += shares[n] * voxels[k, j, i, c]
                if has_labels:
                    best, most = 0, float32(0)
                    for n in range(8):
                        total = float32(0)
                        for other in range(8):
                            total += shares[other] if near[other] == near[n] else float32(0)
                        if total > most:
                            best, most = n, total
                        if most > 0.5:
                            break
                    classes[z, y, x] = table[near[best]]


@compiled
def copy_patch(
    voxels: ndarray, labels: ndarray, table: ndarray, matrix: ndarray, out: ndarray, classes: ndarray
) -> None:
    """As `cut_patch`, for a `matrix` of integers: shifts, flips and quarter turns need no interpolation."""
    depth, height, width, channels = voxels.shape
    for z in range(out.shape[0]):
        for y in range(out.shape[1]):
            for x in range(out.shape[2]):
                k = matrix[0, 0] * z + matrix[0, 1] * y + matrix[0, 2] * x + matrix[0, 3]
                j = matrix[1, 0] * z + matrix[1, 1] * y + matrix[1, 2] * x + matrix[1, 3]
                i = matrix[2, 0] * z + matrix[2, 1] * y + matrix[2, 2] * x + matrix[2, 3]
                is_inside = 0 <= k < depth and 0 <= j < height and 0 <= i < width
                for c in range(channels):
                    out[z, y, x, c] = voxels[k, j, i, c] if is_inside else np.nan
                if labels.size:
                    classes[z, y, x] = table[labels[k, j, i]] if is_inside else -1


@compiled
def _elastic_shift(grid: ndarray, z: float, y: float, x: float, shift: ndarray) -> None:
    """Writes to `shift` the grid's shift at (z, y, x), each in 0..1, smoothed between points so no crease shows."""
    cells = grid.shape[0] - 1
    k, j, i = int(z * cells), int(y * cells), int(x * cells)
    w, v, u = z * cells - k, y * cells - j, x * cells - i
    w, v, u = w * w * (3 - 2 * w), v * v * (3 - 2 * v), u * u * (3 - 2 * u)
    shift[0] = shift[1] = shift[2] = 0
    for n in range(8):
        share = (w if n >> 2 else 1 - w) * (v if n >> 1 & 1 else 1 - v) * (u if n & 1 else 1 - u)
        for axis in range(3):
            shift[axis] += share * grid[k + (n >> 2), j + (n >> 1 & 1), i + (n & 1), axis]


@compiled
def add_weighted(logits: ndarray, weight: float, rows: ndarray, columns: ndarray, scores: ndarray) -> None:
    """Adds a slice of a window's logits [h, w, K] to `scores`, by the weights of its depth, rows and columns."""
    for y in range(len(rows)):
        for x in range(len(columns)):
            share = float32(weight) * rows[y] * columns[x]
            for c in range(logits.shape[2]):
                scores[y, x, c] += share * logits[y, x, c]


@compiled
def decide(scores: ndarray, best: ndarray, places: tuple, shares: tuple, out: ndarray) -> None:
    """The class with the highest interpolated score at each voxel of `out`, among those that win at a neighbour.

    `best` [D, H, W] has the winners of `scores` [D, H, W, K]. For each axis, `places` [n, 2] has the two neighbours of
    each of `out`'s voxels, and `shares` their weights.
    """
    near, (deep, down, across) = np.empty(8, np.int64), places
    for z in range(out.shape[0]):
        for y in range(out.shape[1]):
            for x in range(out.shape[2]):
                is_plain = True
                for n in range(8):
                    near[n] = best[deep[z, n >> 2], down[y, n >> 1 & 1], across[x, n & 1]]
                    is_plain &= near[n] == near[0]
                winner, highest = near[0], -np.inf
                for c in near[: 0 if is_plain else 8]:
                    total = 0.0
                    for n in range(8):
                        k, j, i = n >> 2, n >> 1 & 1, n & 1
                        share = shares[0][z, k] * shares[1][y, j] * shares[2][x, i]
                        total += share * scores[deep[z, k], down[y, j], across[x, i], c]
                    if total > highest:
                        winner, highest = c, total
                out[z, y, x] = winner
