"""The half of group and instance norm that works on a few numbers for each sample and channel, in float64.

forward:   y → moments by sample → Merge → GroupFactors → (y − mean) × scale + shift
backward:  g → Σ g, Σ g (y − mean) by sample → Merge → GroupGradients, GroupInputFactors → a g + b (y − mean) + c

The mean is subtracted first, so that a large mean costs no precision. Each `factors` is a tensor with one pixel, whose
channels are its rows one after another.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum

from fusefleet.kernels.codegen.buffer import Buffer
from fusefleet.kernels.codegen.emitter import Emitter
from fusefleet.kernels.codegen.values import F32, F64, Value, maximum
from fusefleet.kernels.sinks import MOMENT_ROWS
from fusefleet.kernels.sources import padded
from fusefleet.kernels.totals import each_vector


class GroupFactor(IntEnum):
    MEAN = 0
    SCALE = 1
    SHIFT = 2
    MEAN_REST = 3  # the error of rounding the mean to float32
    INV_STD = 4


@dataclass(frozen=True)
class _Group:
    """One sample's group of channels, in buffers of [batch, rows, padded(channels)]."""

    k: Emitter
    sample: Value
    first: Value
    size: int
    length: int

    def channels(self) -> Iterator[Value]:
        return self.k.range(self.first, self.first + self.size)

    def get(self, buffer: Buffer, rows: int, channel: Value) -> list[Value]:
        start = self.k[buffer] + self.sample * (rows * self.length) + channel
        return [self.k.scalar(start + row * self.length).to(F64) for row in range(rows)]

    def set(self, buffer: Buffer, channel: Value, *values: Value) -> None:
        for row, value in enumerate(values):
            self.k.check(value.to(F32))
            self.k.store(self.k[buffer] + (self.sample * len(values) + row) * self.length + channel, value)


def _each_group(k: Emitter, channels: int, groups: int) -> Iterator[_Group]:
    size = channels // groups
    for item in k.range(*k.span(k.batch * groups)):
        yield _Group(k, item // groups, item % groups * size, size, padded(channels))


@dataclass(frozen=True)
class GroupFactors:
    channels: int
    groups: int
    eps: float
    totals: Buffer
    gamma: Buffer
    beta: Buffer
    factors: Buffer

    def emit(self, k: Emitter) -> None:
        for group in _each_group(k, self.channels, self.groups):
            sums = [k.variable(k.constant(0, F64)) for _ in range(MOMENT_ROWS)]
            for channel in group.channels():
                for total, value in zip(sums, group.get(self.totals, MOMENT_ROWS, channel), strict=True):
                    total.value += value
            count, values, squares = (total.value for total in sums)
            mean = values / count
            variance = maximum(squares / count - mean * mean, 0)
            inv_std, rounded = 1 / k.math("sqrt", variance + self.eps), mean.to(F32).to(F64)
            k.check(variance.to(F32))
            for channel in group.channels():
                gamma, beta = (k.scalar(k[buffer] + channel).to(F64) for buffer in (self.gamma, self.beta))
                scale, rest = gamma * inv_std, mean - rounded
                group.set(self.factors, channel, rounded, scale, beta - rest * scale, rest, inv_std)
                # No value is over √count deviations from the mean. If this bound is finite, so is every output.
                k.check((k.math("fabs", gamma) * k.math("sqrt", count) + k.math("fabs", beta)).to(F32))


@dataclass(frozen=True)
class GroupGradients:
    channels: int
    totals: Buffer
    factors: Buffer
    d_gamma: Buffer
    d_beta: Buffer

    def emit(self, k: Emitter) -> None:
        for rows in each_vector(k, self.channels):
            d_gamma, d_beta = k.variable(k.vector(0, F64)), k.variable(k.vector(0, F64))
            for sample in k.range(k.batch):
                total, product = (rows.get(self.totals, sample * 2 + row) for row in (0, 1))
                first = sample * len(GroupFactor)
                rest, inv_std = (
                    rows.get(self.factors, first + f) for f in (GroupFactor.MEAN_REST, GroupFactor.INV_STD)
                )
                d_beta.value += total
                d_gamma.value += (product - total * rest) * inv_std
            rows.set(self.d_beta, d_beta.value)
            rows.set(self.d_gamma, d_gamma.value)


@dataclass(frozen=True)
class GroupInputFactors:
    """Computes b and c of dy = scale × g − mean(scale × g) − ŷ × mean(scale × g × ŷ). ŷ is the normalised input."""

    channels: int
    groups: int
    area: int
    totals: Buffer
    factors: Buffer
    result: Buffer

    def emit(self, k: Emitter) -> None:
        for group in _each_group(k, self.channels, self.groups):
            *_, rest, inv_std = group.get(self.factors, len(GroupFactor), group.first)
            totals, products = k.variable(k.constant(0, F64)), k.variable(k.constant(0, F64))
            for channel in group.channels():
                total, product = group.get(self.totals, 2, channel)
                scale = group.get(self.factors, len(GroupFactor), channel)[GroupFactor.SCALE]
                totals.value += scale * total
                products.value += scale * (product - total * rest)
            share = -1 / (self.area * group.size)
            slope = products.value * inv_std * inv_std * share
            for channel in group.channels():
                group.set(self.result, channel, slope, totals.value * share - slope * rest)
