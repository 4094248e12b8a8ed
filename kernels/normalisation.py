"""The per-channel half of batch norm. Its passes over the tensor happen in other kernels' sinks and sources.

forward:   y → moments → Merge → Normalise → scale × y + shift
backward:  g → Σ g, Σ g (y − mean) → Merge → ParameterGradients, InputFactors → a × g + b × y + c

All of it is float64, summed in thread order. Ranks that synchronise add their totals after the merge.
"""

from dataclasses import dataclass
from enum import IntEnum

from fusefleet.kernels.batch_norm_formulas import (
    gamma_gradient,
    gradient_shift,
    gradient_slope,
    mean_and_variance,
)
from fusefleet.kernels.codegen.buffer import Buffer
from fusefleet.kernels.codegen.emitter import Emitter
from fusefleet.kernels.codegen.kernel import ByChannel
from fusefleet.kernels.codegen.values import F32, F64, Value, maximum
from fusefleet.kernels.totals import Rows, each_vector


class Factor(IntEnum):
    """The rows of a BN's float32 factors."""

    SCALE = 0
    SHIFT = 1
    MEAN = 2
    MEAN_REST = 3  # the error of rounding the mean to float32
    INV_STD = 4
    INV_COUNT = 5


@dataclass(frozen=True)
class Normalise(ByChannel):
    """Computes the factors in training, from the batch's count, Σ y and Σ y²."""

    channels: int
    eps: float
    totals: Buffer
    gamma: Buffer
    beta: Buffer
    factors: Buffer

    def emit(self, k: Emitter) -> None:
        for rows in each_vector(k, self.channels):
            count, gamma, beta = rows.get(self.totals), rows.get(self.gamma), rows.get(self.beta)
            inverse = 1 / maximum(count, 1)
            mean, variance = mean_and_variance(rows.get(self.totals, 1), rows.get(self.totals, 2), inverse)
            variance = maximum(variance, 0)
            inv_std = 1 / k.math("sqrt", variance + self.eps)
            # A single value is its own mean: the output is beta, exactly.
            scale = (count > 1).choose(gamma * inv_std, 0).to(F32).to(F64)
            rounded = mean.to(F32).to(F64)
            rows.set(self.factors, scale, beta - mean * scale, rounded, mean - rounded, inv_std, inverse)
            # No value is over √count deviations from the mean. If this bound is finite, so is every output.
            k.check((k.math("fabs", gamma) * k.math("sqrt", count) + k.math("fabs", beta)).to(F32))
            k.check(variance.to(F32))


@dataclass(frozen=True)
class Fold(ByChannel):
    """Computes the factors from fixed statistics, through which no gradient flows."""

    channels: int
    eps: float
    mean: Buffer
    variance: Buffer
    gamma: Buffer
    beta: Buffer
    factors: Buffer

    def emit(self, k: Emitter) -> None:
        for rows in each_vector(k, self.channels):
            mean, inv_std = rows.get(self.mean), 1 / k.math("sqrt", rows.get(self.variance) + self.eps)
            scale, zero = (rows.get(self.gamma) * inv_std).to(F32).to(F64), k.vector(0, F64)
            rows.set(self.factors, scale, rows.get(self.beta) - mean * scale, mean, zero, inv_std, zero)


def _gradient_sums(rows: Rows, totals: Buffer, factors: Buffer) -> tuple[Value, Value]:
    """Σ g and Σ g × ŷ, where ŷ is the normalised input."""
    total, rest, inv_std = rows.get(totals), rows.get(factors, Factor.MEAN_REST), rows.get(factors, Factor.INV_STD)
    return total, gamma_gradient(total, rows.get(totals, 1), rest, inv_std)


@dataclass(frozen=True)
class ParameterGradients(ByChannel):
    channels: int
    totals: Buffer
    factors: Buffer
    d_gamma: Buffer
    d_beta: Buffer

    def emit(self, k: Emitter) -> None:
        for rows in each_vector(k, self.channels):
            d_beta, d_gamma = _gradient_sums(rows, self.totals, self.factors)
            rows.set(self.d_beta, d_beta)
            rows.set(self.d_gamma, d_gamma)


@dataclass(frozen=True)
class InputFactors(ByChannel):
    """The a, b and c of the input's gradient, a × g + b × y + c."""

    channels: int
    totals: Buffer
    factors: Buffer
    result: Buffer

    def emit(self, k: Emitter) -> None:
        for rows in each_vector(k, self.channels):
            scale, _, mean, rest, inv_std, inverse = (rows.get(self.factors, row) for row in Factor)
            total, product = _gradient_sums(rows, self.totals, self.factors)
            slope = gradient_slope(scale, inv_std, product, inverse).to(F32).to(F64)
            rows.set(self.result, scale, slope, gradient_shift(scale, total, inverse, slope, mean + rest))
