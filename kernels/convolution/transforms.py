"""The matrices of Winograd's F(m, r), which makes m outputs of r taps, and code that applies them.

y = Aᵀ[(G w Gᵀ) ⊙ (Bᵀ x B)]A, by Toom-Cook interpolation at pairs ±p, at infinity, and at 0 if one more is needed.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from fusefleet.kernels.codegen.emitter import Emitter
from fusefleet.kernels.codegen.values import Value

# The values of p, by the number of points. They round far better than the usual 1 and 2, and with FMA cost no more.
# Seven points have twice the rounding error of six. Eight would have six times as much, which exceeds 1e-5.
_PAIRS = {4: (1.0,), 5: (0.375, 1.25), 6: (0.625, 1.5), 7: (0.375, 0.875, 1.625)}

Transform = Callable[[Sequence[Value]], list[Value]]


@dataclass(frozen=True)
class Matrices:
    """Each has one row for each point."""

    inputs: np.ndarray  # Bᵀ: [points, m + r - 1]
    weights: np.ndarray  # G: [points, r]
    outputs: np.ndarray  # A: [points, m]

    def shortened(self) -> "Matrices":
        """The matrices for one tap fewer. The point at infinity is dropped, since only the last tap uses it."""
        return Matrices(self.inputs[:-1, :-1], self.weights[:-1, :-1], self.outputs[:-1])


@functools.cache
def matrices(m: int, taps: int) -> Matrices:
    count = m + taps - 1
    points = np.array([0.0] * (1 - count % 2) + [sign * p for p in _PAIRS[count] for sign in (1, -1)])
    # Each finite point has a polynomial that is zero at the others. The polynomial of −p mirrors that of p.
    rows = [np.poly(points[points != abs(p)])[::-1] * np.copysign(1, p) ** np.arange(count - 1) for p in points]
    scales = [1 / np.polyval(row[::-1], p) for row, p in zip(rows, points, strict=True)] + [1]
    inputs = [[*row, 0] for row in rows] + [np.poly(points)[::-1]]

    def powers(count: int) -> np.ndarray:
        return np.vstack([np.vander(points, count, increasing=True), np.eye(count)[-1]])

    return Matrices(np.array(inputs), powers(taps) * np.array(scales)[:, None], powers(m))


def to_points(k: Emitter, matrix: np.ndarray) -> Transform:
    """matrix × values. The rows for p and −p share their even and their odd terms."""
    points = _points(matrix)

    def apply(values: Sequence[Value]) -> list[Value]:
        result = []
        for first, is_pair in points:
            row, odd = matrix[first], matrix[first, 1::2]
            if is_pair and odd.any():
                unit = next((f for f in odd if f and np.all((odd / f).astype(np.float32) == odd / f)), odd[0])
                evens, odds = _dot(k, row[::2], values[::2]), _dot(k, odd / unit, values[1::2])
                result += [k.fma(float(unit), odds, evens), k.fma(float(-unit), odds, evens)]
            else:
                result += [_dot(k, row, values)] * (1 + is_pair)
        return result

    return apply


def from_points(k: Emitter, matrix: np.ndarray) -> Transform:
    """matrixᵀ × values, through the sum and the difference of the values at p and −p."""
    points = _points(matrix)

    def apply(values: Sequence[Value]) -> list[Value]:
        sums = [values[i] + values[i + 1] if is_pair else values[i] for i, is_pair in points]
        differences = [values[i] - values[i + 1] if is_pair else values[i] for i, is_pair in points]
        columns = matrix[[i for i, _ in points]].T
        return [_dot(k, column, differences if i % 2 else sums) for i, column in enumerate(columns)]

    return apply


def _points(matrix: np.ndarray) -> list[tuple[int, bool]]:
    """(row, whether the next row is its mirror image), for each row that does not mirror the one before it."""
    mirrored, points, row = matrix * (-1) ** np.arange(matrix.shape[1]), [], 0
    while row < len(matrix):
        is_pair = row + 1 < len(matrix) and np.allclose(mirrored[row], matrix[row + 1], rtol=1e-12, atol=0)
        points.append((row, is_pair))
        row += 1 + is_pair
    return points


def _dot(k: Emitter, factors: np.ndarray, values: Sequence[Value]) -> Value:
    terms = [(float(factor), value) for factor, value in zip(factors, values, strict=True) if factor]
    (factor, value), *rest = sorted(terms, key=lambda term: term[0] != 1)  # a factor of 1 starts the sum for free
    total = value * factor
    for factor, value in rest:
        total = k.fma(factor, value, total)
    return total
