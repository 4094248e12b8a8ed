"""Batch norm's arithmetic on a few numbers for each channel, shared by the trainer and the public operators.

Functions that take a `Number` work on numpy arrays and on values of generated code alike. Below, y is the input, ŷ the
normalised input, g the output's gradient, and `inverse` one over the count of a channel's values.
"""

import math
from typing import Any

import numpy as np

Number = Any


def mean_and_variance(total: Number, squares: Number, inverse: Number) -> tuple[Number, Number]:
    """From Σ y and Σ y². The variance is the biased one, and rounding can take it below zero."""
    mean = total * inverse
    return mean, squares * inverse - mean * mean


def gamma_gradient(d_beta: Number, product: Number, mean_rest: Number, inv_std: Number) -> Number:
    """Σ g ŷ, from `d_beta` = Σ g and `product` = Σ g (y − m), where m is the mean less `mean_rest`."""
    return (product - d_beta * mean_rest) * inv_std


def gradient_slope(scale: Number, inv_std: Number, d_gamma: Number, inverse: Number) -> Number:
    """The input's gradient is scale × (g − mean(g) − ŷ × mean(g ŷ)), or scale × g + slope × y + shift."""
    return scale * inv_std * d_gamma * inverse * -1


def gradient_shift(scale: Number, d_beta: Number, inverse: Number, slope: Number, mean: Number) -> Number:
    return scale * d_beta * inverse * -1 - slope * mean


def batch_share(momentum: float, debiased_batches: int | None = None) -> float:
    """A new batch's weight in the running statistics. When debiased, their initial values get no weight."""
    if debiased_batches is None or momentum == 1:
        return momentum
    return momentum / -math.expm1(debiased_batches * math.log1p(-momentum)) if momentum else 1 / debiased_batches


def updated_running(
    before: np.ndarray, mean: np.ndarray, variance: np.ndarray, count: Number, share: Number, unbiased: bool = True
) -> np.ndarray:
    """The running [mean, variance] after a batch with this mean and biased variance."""
    if unbiased:  # a single value has no unbiased variance, so the old variance is used
        variance = np.where(count > 1, variance * count / np.maximum(count - 1, 1), before[1])
    return (1 - share) * before.astype(np.float64) + share * np.stack([mean, variance])
