"""The compiled passes over volumes. They release the GIL and check no bounds."""

import numba
import numpy as np
from numpy import float32, ndarray, uint32

from fusefleet.trainer.data.pixels import compiled


@compiled
def cut_patch(
    voxels: ndarray, labels: ndarray, table: ndarray, matrix: ndarray, grid: ndarray, out: ndarray, classes: ndarray
) -> None:
    """Reads each voxel of `out` [d, h, w, C] at `matrix` [3, 4] times its place, shifted by `grid` [G, G, G, 3].

    Values are interpolated. A voxel's class is that of the label with the most weight among its eight neighbours, by
    `table`. What comes from outside is NaN, of class −1. `labels` and `classes` may be empty.
    """
    length, channels = out.shape[2:]
    line, at = np.zeros((len(grid) + 1, 3)), np.empty((3, length))
    # Where each voxel of a row lies on each axis: whether inside, its two neighbours, and the second one's weight.
    inside, lows, highs = np.empty(length, np.bool_), np.empty((3, length), uint32), np.empty((3, length), uint32)
    shares, cells = np.empty((3, length), float32), [_cell((x + 0.5) / length, len(grid) - 1) for x in range(length)]
    for z in range(out.shape[0]):
        for y in range(out.shape[1]):
            if len(grid) > 1:
                _shifts_along(grid, (z + 0.5) / out.shape[0], (y + 0.5) / out.shape[1], line)
            inside[:] = True
            for axis in range(3):
                start, size = matrix[axis, 0] * z + matrix[axis, 1] * y + matrix[axis, 3], voxels.shape[axis]
                for x in range(length):
                    at[axis, x] = start + matrix[axis, 2] * x
                if len(grid) > 1:
                    for x, (cell, share) in enumerate(cells):
                        at[axis, x] += (1 - share) * line[cell, axis] + share * line[cell + 1, axis]
                for x in range(length):
                    inside[x] &= (at[axis, x] >= -0.5) & (at[axis, x] < size - 0.5)
                    held = min(max(at[axis, x], 0.0), size - 1.0)
                    low = np.floor(held)
                    lows[axis, x], highs[axis, x], shares[axis, x] = low, min(low + 1, size - 1.0), held - low
            for x in range(length):
                if not inside[x]:
                    for c in range(channels):
                        out[z, y, x, c] = np.nan
                    if labels.size:
                        classes[z, y, x] = -1
                    continue
                k0, j0, i0, k1, j1, i1 = lows[0, x], lows[1, x], lows[2, x], highs[0, x], highs[1, x], highs[2, x]
                w, v, u = shares[0, x], shares[1, x], shares[2, x]
                for c in range(channels):
                    a = _mix(voxels[k0, j0, i0, c], voxels[k0, j0, i1, c], u)
                    b = _mix(voxels[k0, j1, i0, c], voxels[k0, j1, i1, c], u)
                    d = _mix(voxels[k1, j0, i0, c], voxels[k1, j0, i1, c], u)
                    e = _mix(voxels[k1, j1, i0, c], voxels[k1, j1, i1, c], u)
                    out[z, y, x, c] = _mix(_mix(a, b, v), _mix(d, e, v), w)
                if labels.size:
                    front = labels[k0, j0, i0], labels[k0, j0, i1], labels[k0, j1, i0], labels[k0, j1, i1]
                    back = labels[k1, j0, i0], labels[k1, j0, i1], labels[k1, j1, i0], labels[k1, j1, i1]
                    classes[z, y, x] = table[_heaviest(front + back, w, v, u)]


@numba.njit
def _mix(first: float32, second: float32, share: float32) -> float32:
    return (float32(1) - share) * first + share * second


@numba.njit
def _heaviest(near: tuple, w: float, v: float, u: float) -> int:
    """The label with the most weight among the eight that are `near`, at the place (w, v, u) between them."""
    best, most, is_plain = near[0], 0.0, True
    for label in near:
        is_plain &= label == best
    if is_plain:
        return best
    for label in near:
        total = 0.0
        for n in range(8):
            if near[n] == label:
                total += (w if n >> 2 else 1 - w) * (v if n >> 1 & 1 else 1 - v) * (u if n & 1 else 1 - u)
        if total > most:
            best, most = label, total
    return best


@numba.njit
def _cell(at: float, cells: int) -> tuple[int, float]:
    """The grid's cell at `at`, in 0..1, and the weight of its far point, smoothed so that no crease shows."""
    share = at * cells - int(at * cells)
    return int(at * cells), share * share * (3 - 2 * share)


@numba.njit
def _shifts_along(grid: ndarray, z: float, y: float, line: ndarray) -> None:
    """Writes to `line` the grid's shifts at the points of the row at (z, y), each in 0..1."""
    (k, w), (j, v) = _cell(z, len(grid) - 1), _cell(y, len(grid) - 1)
    for i in range(len(grid)):
        for axis in range(3):
            near = (1 - v) * grid[k, j, i, axis] + v * grid[k, j + 1, i, axis]
            line[i, axis] = (1 - w) * near + w * ((1 - v) * grid[k + 1, j, i, axis] + v * grid[k + 1, j + 1, i, axis])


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
