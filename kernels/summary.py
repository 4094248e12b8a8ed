"""The extremes and the sums of a source, for layer statistics and the guard."""

import math
from dataclasses import dataclass

from fusefleet.kernels.codegen.buffer import Buffer
from fusefleet.kernels.codegen.emitter import Emitter
from fusefleet.kernels.codegen.values import F64, maximum, minimum
from fusefleet.kernels.sources import Source

FIGURES = 5


@dataclass(frozen=True)
class Summary:
    source: Source
    shape: tuple[int, int, int]  # (height, width, channels)
    results: Buffer  # float64 [threads][min, max, Σ v, Σ v², the count of those that are not finite]

    def emit(self, k: Emitter) -> None:
        height, width, channels = self.shape
        low, high = k.variable(k.vector(math.inf)), k.variable(k.vector(-math.inf))
        total, squares = k.variable(k.vector(0, F64)), k.variable(k.vector(0, F64))
        faults = k.variable(k.vector(0, F64))
        for pixel in k.range(*k.span(k.batch * (height * width))):
            for channel in k.range(0, channels, k.lanes):
                lanes = k.channels(channel, 1, channels)[0]
                value = self.source.reader(k, lanes)(pixel)
                exists = k.constant(1).equals(1).splat(k.lanes) if lanes.mask is None else lanes.mask
                low.value = exists.choose(minimum(low.value, value), low.value)
                high.value = exists.choose(maximum(high.value, value), high.value)
                wide = exists.choose(value, 0).to(F64)
                total.value += wide
                squares.value = k.fma(wide, wide, squares.value)
                faults.value += (wide * 0).equals(0).choose(k.vector(0, F64), 1)
        figures = ("fmin", low), ("fmax", high), ("fadd", total), ("fadd", squares), ("fadd", faults)
        for index, (how, vector) in enumerate(figures):
            k.store(k[self.results] + k.thread * FIGURES + index, k.reduce(how, vector.value))
