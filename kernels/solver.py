"""SGD, Nesterov and AdamW by PyTorch's formulas, and the gradient's norm for clipping.

Only plain IEEE operations in a fixed order, so unlike CPUs keep the same weights.
"""

from dataclasses import dataclass
from enum import IntEnum
from typing import Literal

from fusefleet.kernels.codegen.emitter import Emitter
from fusefleet.kernels.codegen.kernel import Buffer
from fusefleet.kernels.codegen.values import F64, Value, ceil_div, minimum

Rule = Literal["sgd", "nesterov", "adamw"]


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


@dataclass(frozen=True)
class Update:
    """The update of one tensor: a kernel, or part of the kernel that packs a conv's weights."""

    rule: Rule
    settings: Buffer
    size: Buffer  # one int64, so that all tensors share the code
    multipliers: Buffer  # of the rate and of the decay
    weights: Buffer
    gradient: Buffer
    momentum: Buffer
    variance: Buffer | None = None  # AdamW's

    def emit(self, k: Emitter) -> None:
        size = k.scalar(k[self.size])
        first, last = k.span(ceil_div(size, 16))
        self.apply(k, minimum(first * 16, size), minimum(last * 16, size))

    def apply(self, k: Emitter, first: Value, last: Value) -> None:
        given = {setting: k.scalar(k[self.settings] + setting) for setting in Setting}
        rate = given[Setting.RATE] * k.scalar(k[self.multipliers])
        decay = given[Setting.DECAY] * k.scalar(k[self.multipliers] + 1)
        beta1, beta2 = given[Setting.MOMENTUM], given[Setting.BETA2]

        def update(offset: Value, mask: Value | None) -> None:
            weights, momentum = k.load(k[self.weights] + offset, mask), k.load(k[self.momentum] + offset, mask)
            gradient = k.load(k[self.gradient] + offset, mask) * given[Setting.SCALE]
            if self.variance:
                momentum = momentum * beta1 + gradient * given[Setting.NEW1]
                variance = k.load(k[self.variance] + offset, mask) * beta2 + gradient * given[Setting.NEW2] * gradient
                k.store(k[self.variance] + offset, variance, mask)
                k.check(variance)
                spread = k.math("sqrt", variance) * given[Setting.DEBIAS2] + given[Setting.EPS]
                weights = weights * (1 - rate * decay) - momentum / spread * (rate * given[Setting.DEBIAS1])
            else:
                gradient += weights * decay
                momentum = momentum * beta1 + gradient
                weights -= (gradient + momentum * beta1 if self.rule == "nesterov" else momentum) * rate
            k.store(k[self.momentum] + offset, momentum, mask)
            k.store(k[self.weights] + offset, weights, mask)
            k.check(weights)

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
