"""The arithmetic of PowerSGD. A matrix is [rows, filters]; its factors are `p` [rank, filters] and `q` [rank, rows].

Results that all ranks must agree on use only strictly rounded operations in a fixed order. Tiny values count as 0, so
no product is a denormal, and flushing denormals changes no result. A NaN or an Inf stays non-finite.
"""

import contextlib
import math

import numba
import numpy as np

_TINY, _TINY_UNIT = np.float32(2.0**-60), np.float32(2.0**-40)  # in a gradient, and in a unit vector
_DEPENDENT = 1e-7  # a vector is linearly dependent on those before it if less than this share of its length is left


@numba.njit(inline="always")
def _significant(value: np.float32, least: np.float32) -> np.float32:
    return np.float32(0) if abs(value) < least else value


@numba.njit
def left_factor(gradient: np.ndarray, error: np.ndarray, q: np.ndarray, matrix: np.ndarray, p: np.ndarray) -> None:
    """matrix = gradient + error, and p = q × matrix."""
    p[:] = 0
    for row in range(len(matrix)):
        values, new, old = matrix[row], gradient[row], error[row]
        for i in range(len(values)):
            values[i] = _significant(new[i] + old[i], _TINY)
        for r in range(len(p)):
            sums, factor = p[r], q[r, row]
            for i in range(len(values)):
                sums[i] += values[i] * factor


@numba.njit(fastmath={"reassoc"})  # ranks need not agree on these sums, so their order is free
def right_factor(matrix: np.ndarray, p: np.ndarray, q: np.ndarray) -> None:
    """q = p × matrixᵀ for an orthonormal p. It overwrites `matrix` with the error of the approximation."""
    for row in range(len(matrix)):
        values = matrix[row]
        for r in range(len(p)):
            unit, total = p[r], np.float32(0)
            for i in range(len(values)):
                total += values[i] * unit[i]
            q[r, row] = total = _significant(total, _TINY)
            for i in range(len(values)):
                values[i] -= total * unit[i]


@numba.njit
def multiply(p: np.ndarray, q: np.ndarray, matrix: np.ndarray) -> None:
    """matrix = qᵀ × p"""
    for row in range(len(matrix)):
        values = matrix[row]
        for i in range(len(values)):
            values[i] = 0
        for r in range(len(p)):
            unit, factor = p[r], _significant(q[r, row], _TINY)
            for i in range(len(values)):
                values[i] += unit[i] * factor


@numba.njit(error_model="numpy")
def orthonormalise(vectors: np.ndarray) -> None:
    """By Gram-Schmidt in float64. A vector that adds no direction becomes zeros."""
    wide = vectors.astype(np.float64)
    for r in range(len(wide)):
        own = wide[r]
        before = math.sqrt(_dot(own, own))
        for earlier in wide[:r]:
            share = _dot(own, earlier)
            for i in range(len(own)):
                own[i] -= share * earlier[i]
        length = math.sqrt(_dot(own, own))
        factor = 0.0 if length == 0 or length < _DEPENDENT * before else 1 / length
        for i in range(len(own)):
            own[i] *= factor
            vectors[r, i] = _significant(np.float32(own[i]), _TINY_UNIT)


@numba.njit(inline="always")
def _dot(a: np.ndarray, b: np.ndarray) -> float:
    total = 0.0
    for i in range(len(a)):
        total += a[i] * b[i]
    return total


with contextlib.suppress(RuntimeError):  # no folder can be written: compile in each process
    for _function in (left_factor, right_factor, multiply, orthonormalise):
        _function.enable_caching()
