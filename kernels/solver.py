"""The solvers' updates, and the norms that clipping, LARS and LAMB need. LAMB is AdamW with a rate for each tensor.

They use only plain IEEE operations in a fixed order, so ranks on different CPUs keep the same weights.
"""

from dataclasses import dataclass
from enum import IntEnum
from typing import Literal

from fusefleet.kernels.codegen.buffer import Buffer
from fusefleet.kernels.codegen.emitter import Emitter
from fusefleet.kernels.codegen.values import F64, Value, ceil_div, minimum

Rule = Literal["sgd", "nesterov", "adam", "adamw", "lars", "muon"]


class Setting(IntEnum):
    """The float32 numbers that an update reads as it runs."""

    DUE = 0  # 0 when there is no gradient to apply
    RATE = 1
    SCALE = 2  # of the gradient
    DECAY = 3
    MOMENTUM = 4  # β1
    BETA2 = 5
    NEW1 = 6  # 1 − β1, rounded only once
    NEW2 = 7
    DEBIAS1 = 8  # 1 / (1 − β1^t)
    DEBIAS2 = 9  # 1 / √(1 − β2^t)
    EPS = 10
    AVERAGED = 11  # the new weights' share in their moving average


def _adam(
    k: Emitter, given: dict[Setting, Value], gradient: Value, momentum: Value, variance: Value
) -> tuple[Value, Value, Value]:
    """The new moving averages of the gradient and of its square, and the denominator of Adam's step."""
    momentum = momentum * given[Setting.MOMENTUM] + gradient * given[Setting.NEW1]
    variance = variance * given[Setting.BETA2] + gradient * given[Setting.NEW2] * gradient
    return momentum, variance, k.math("sqrt", variance) * given[Setting.DEBIAS2] + given[Setting.EPS]


@dataclass(frozen=True)
class Update:
    """The update of one tensor: a kernel, or part of the kernel that packs a conv's weights."""

    rule: Rule
    settings: Buffer
    size: Buffer  # one int64, so that all tensors share the code
    multipliers: Buffer  # of the rate and of the decay
    weights: Buffer
    gradient: Buffer  # for Muon, the orthogonalised direction
    momentum: Buffer | None = None
    variance: Buffer | None = None  # Adam's and AdamW's
    average: Buffer | None = None  # of the weights

    def emit(self, k: Emitter) -> None:
        size = k.scalar(k[self.size])
        first, last = k.span(ceil_div(size, 16))
        self.apply(k, minimum(first * 16, size), minimum(last * 16, size))

    def apply(self, k: Emitter, first: Value, last: Value) -> None:
        given = {setting: k.scalar(k[self.settings] + setting) for setting in Setting}
        rate = given[Setting.RATE] * k.scalar(k[self.multipliers])
        decay = given[Setting.DECAY] * k.scalar(k[self.multipliers] + 1)
        beta1 = given[Setting.MOMENTUM]

        def moved(weights: Value, offset: Value, mask: Value | None) -> Value:
            if not self.momentum:
                return weights * (1 - rate * decay) - k.load(k[self.gradient] + offset, mask) * rate
            momentum = k.load(k[self.momentum] + offset, mask)
            gradient = k.load(k[self.gradient] + offset, mask) * given[Setting.SCALE]
            if self.variance:
                variance = k.load(k[self.variance] + offset, mask)
                if self.rule == "adam":
                    gradient += weights * decay
                else:
                    weights *= 1 - rate * decay
                momentum, variance, spread = _adam(k, given, gradient, momentum, variance)
                k.store(k[self.variance] + offset, variance, mask)
                k.check(variance)
                weights -= momentum / spread * (rate * given[Setting.DEBIAS1])
            elif self.rule == "lars":  # the rate goes into the momentum
                momentum = momentum * beta1 + (gradient + weights * decay) * rate
                weights -= momentum
            else:
                gradient += weights * decay
                momentum = momentum * beta1 + gradient
                weights -= (gradient + momentum * beta1 if self.rule == "nesterov" else momentum) * rate
            k.store(k[self.momentum] + offset, momentum, mask)
            return weights

        def update(offset: Value, mask: Value | None) -> None:
            weights = moved(k.load(k[self.weights] + offset, mask), offset, mask)
            k.store(k[self.weights] + offset, weights, mask)
            k.check(weights)
            if self.average:
                average = k.load(k[self.average] + offset, mask)
                k.store(k[self.average] + offset, average + (weights - average) * given[Setting.AVERAGED], mask)

        with k.when(given[Setting.DUE] > 0):
            k.along(first, last, update)


@dataclass(frozen=True)
class Squares:
    """Sums of squares that depend on neither the vector width nor the threads: 16 for each block of the values."""

    size: int  # a multiple of 16
    values: Buffer
    sums: Buffer  # float64

    BLOCK = 1 << 16

    def emit(self, k: Emitter) -> None:
        for block in k.share(ceil_div(self.size, self.BLOCK)):
            totals = {lane: k.variable(k.vector(0, F64)) for lane in range(0, 16, k.lanes)}
            for offset in k.range(block * self.BLOCK, minimum((block + 1) * self.BLOCK, self.size), 16):
                for lane, total in totals.items():
                    value = k.load(k[self.values] + offset + lane).to(F64)
                    total.value += value * value
            for lane, total in totals.items():
                k.store(k[self.sums] + block * 16 + lane, total.value)


@dataclass(frozen=True)
class UpdateSquares:
    """For each block, the sum of the squares of its weights, and of its gradient or else of LAMB's pending update.

    It changes no state, and its sums depend on neither the vector width nor the threads.
    """

    settings: Buffer
    multipliers: Buffer  # [tensors, 2]
    count: Buffer  # one int64
    blocks: Buffer  # int64 [count, 3]: the tensor, and the start and the stop, which are multiples of 16
    sums: Buffer  # float64 [count, 2]
    weights: Buffer
    gradient: Buffer
    momentum: Buffer | None = None  # LAMB's
    variance: Buffer | None = None

    def emit(self, k: Emitter) -> None:
        given = {setting: k.scalar(k[self.settings] + setting) for setting in Setting}
        for block in k.share(k.scalar(k[self.count])):
            tensor, start, stop = (k.scalar(k[self.blocks] + block * 3 + column) for column in range(3))
            decay = given[Setting.DECAY] * k.scalar(k[self.multipliers] + tensor * 2 + 1)
            totals = [[k.variable(k.vector(0, F64)) for _ in range(0, 16, k.lanes)] for _ in range(2)]
            for offset in k.range(start, stop, 16):
                for number, pair in enumerate(zip(*totals, strict=True)):
                    values = self._values(k, given, decay, offset + number * k.lanes)
                    for total, value in zip(pair, values, strict=True):
                        total.value += value.to(F64) * value.to(F64)
            for column, own in enumerate(totals):
                first, *others = (total.value.lane(lane) for total in own for lane in range(k.lanes))
                k.store(k[self.sums] + block * 2 + column, sum(others, first))

    def _values(self, k: Emitter, given: dict[Setting, Value], decay: Value, offset: Value) -> tuple[Value, Value]:
        weights, gradient = k.load(k[self.weights] + offset), k.load(k[self.gradient] + offset) * given[Setting.SCALE]
        if not (self.momentum and self.variance):
            return weights, gradient
        before = k.load(k[self.momentum] + offset), k.load(k[self.variance] + offset)
        momentum, _, spread = _adam(k, given, gradient, *before)
        return weights, momentum / spread * given[Setting.DEBIAS1] + weights * decay
