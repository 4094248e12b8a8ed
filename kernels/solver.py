"""SGD with momentum and weight decay, by PyTorch's formulas.

Only plain IEEE multiplications and additions, element by element, so unlike CPUs keep the same weights.
"""

from dataclasses import dataclass
from enum import IntEnum

from fusefleet.kernels.codegen.emitter import Emitter
from fusefleet.kernels.codegen.kernel import Buffer
from fusefleet.kernels.codegen.values import Value, ceil_div, minimum


class Setting(IntEnum):
    """The float32 numbers that an update reads as it runs."""

    DUE = 0  # 0 when there is no gradient to apply
    RATE = 1
    MOMENTUM = 2
    DECAY = 3


@dataclass(frozen=True)
class Sgd:
    """The update of one tensor: a kernel, or part of the kernel that packs a conv's weights."""

    size: int
    weights: Buffer
    gradient: Buffer
    velocity: Buffer
    settings: Buffer
    nesterov: bool

    def emit(self, k: Emitter) -> None:
        first, last = k.span(ceil_div(self.size, 16))
        self.apply(k, minimum(first * 16, self.size), minimum(last * 16, self.size))

    def apply(self, k: Emitter, first: Value, last: Value) -> None:
        due, rate, momentum, decay = (k.scalar(k[self.settings] + setting) for setting in Setting)

        def update(offset: Value, mask: Value | None) -> None:
            weights = k.load(k[self.weights] + offset, mask)
            gradient = k.load(k[self.gradient] + offset, mask) + weights * decay
            velocity = k.load(k[self.velocity] + offset, mask) * momentum + gradient
            weights -= (gradient + velocity * momentum if self.nesterov else velocity) * rate
            k.store(k[self.velocity] + offset, velocity, mask)
            k.store(k[self.weights] + offset, weights, mask)
            k.check(weights)

        with k.when(due > 0):
            k.along(first, last, update)
