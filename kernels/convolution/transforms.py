"""The matrices of Winograd's F(m×m, 3×3), and code that applies them.

y = Aᵀ[(G w Gᵀ) ⊙ (Bᵀ x B)]A, by Toom-Cook interpolation at 0, at pairs ±p, and at infinity.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from fusefleet.kernels.codegen.emitter import Emitter
from fusefleet.kernels.codegen.values import Value

# Pairs near each other's reciprocal lose far less to rounding than the usual 1 and 2. With FMA they cost no more.
_PAIRS = {2: (1.0,), 4: (0.625, 1.5)}

Transform = Callable[[Sequence[Value]], list[Value]]


@dataclass(frozen=True)
class Matrices:
    """Each has one row for each point."""

    inputs: np.ndarray  # Bᵀ: [m + 2, m + 2]
    weights: np.ndarray  # G: [m + 2, 3]
    outputs: np.ndarray  # A: [m + 2, m]


@functools.cache
def matrices(m: int) -> Matrices:
    points = np.array([0.0, *(sign * p for p in _PAIRS[m] for sign in (1, -1))])
    others = [np.delete(points, i) for i in range(len(points))]
    inputs = [[*np.poly(rest)[::-1], 0] for rest in others] + [np.poly(points)[::-1]]
    scales = [1 / np.prod(point - rest) for point, rest in zip(points, others, strict=True)] + [1]

    def powers(count: int) -> np.ndarray:
        return np.vstack([np.vander(points, count, increasing=True), np.eye(count)[-1]])

    return Matrices(np.array(inputs), powers(3) * np.array(scales)[:, None], powers(m))


def to_points(k: Emitter, matrix: np.ndarray) -> Transform:
    """matrix × values. The rows for p and −p share their even and their odd terms."""

    def apply(values: Sequence[Value]) -> list[Value]:
        result = [_dot(k, matrix[0], values)]
        for row in matrix[1:-1:2]:
            odd = row[1::2]
            unit = next((f for f in odd if f and np.all((odd / f).astype(np.float32) == odd / f)), odd[0])
            evens, odds = _dot(k, row[::2], values[::2]), _dot(k, odd / unit, values[1::2])
            result += [k.fma(float(unit), odds, evens), k.fma(float(-unit), odds, evens)]
        return [*result, _dot(k, matrix[-1], values)]

    return apply


def from_points(k: Emitter, matrix: np.ndarray) -> Transform:
    """matrixᵀ × values, through the sum and the difference of the values at p and −p."""

    def apply(values: Sequence[Value]) -> list[Value]:
        pairs = list(zip(values[1:-1:2], values[2:-1:2], strict=True))
        folded = [p + q for p, q in pairs], [p - q for p, q in pairs]
        factors = np.vstack([matrix[0], matrix[1:-1:2], matrix[-1]]).T
        return [_dot(k, column, [values[0], *folded[i % 2], values[-1]]) for i, column in enumerate(factors)]

    return apply


def _dot(k: Emitter, factors: np.ndarray, values: Sequence[Value]) -> Value:
    terms = [(float(factor), value) for factor, value in zip(factors, values, strict=True) if factor]
    (factor, value), *rest = sorted(terms, key=lambda term: term[0] != 1)  # a factor of 1 starts the sum for free
    total = value * factor
    for factor, value in rest:
        total = k.fma(factor, value, total)
    return total
