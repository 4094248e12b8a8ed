"""Upsampling, padding, cropping and striding: each output is a weighted sum of a few inputs, axis by axis."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from fusefleet.kernels.codegen.emitter import Emitter, Lanes
from fusefleet.kernels.codegen.values import F32, Value, ceil_div, maximum, minimum
from fusefleet.kernels.elementwise import sweep
from fusefleet.kernels.sinks import Sink
from fusefleet.kernels.sources import Source

# A `frame` takes every n-th input, and is zero past the edge. The others make n outputs for each input.
Mode = Literal["frame", "nearest", "bilinear"]


@dataclass(frozen=True)
class Resample:
    """`backward`, it takes the outputs' gradient to the inputs'."""

    mode: Mode
    factors: tuple[int, int]
    source: Source
    sink: Sink
    backward: bool = False

    def emit(self, k: Emitter) -> None:
        height, width, _ = self.source.shape

        def maker(group: Sequence[Lanes]) -> Callable[[Value], Sequence[Value]]:
            readers = [self.source.reader(k, lanes) for lanes in group]

            def make(pixel: Value) -> Sequence[Value]:
                image, row, column = self.sink.target.locate(pixel)
                totals = [k.variable(k.vector()) for _ in group]
                for h in k.range(*self._sources(0, row)):
                    for w in k.range(*self._sources(1, column)):
                        weight = self._weight(0, row, h) * self._weight(1, column, w) if self.mode == "bilinear" else 1
                        for read, total in zip(readers, totals, strict=True):
                            total.value = k.fma(weight, read((image * height + h) * width + w), total.value)
                return [total.value for total in totals]

            return make

        sweep(k, self.sink, maker)

    def _sources(self, axis: int, target: Value) -> tuple[Value, Value]:
        """The range of sources that a target sums."""
        n = self.factors[axis]
        if self.mode == "frame":
            first, last = (ceil_div(target, n), target // n + 1) if self.backward else (target * n, target * n + 1)
        elif self.mode == "nearest":
            first, last = (target * n, target * n + n) if self.backward else (target // n, target // n + 1)
        elif self.backward:
            first, last = maximum(target * n - n // 2, 0), target * n + (n + n // 2)
        else:
            first = maximum(target * 2 + (1 - n), 0) // (2 * n)
            last = first + 2
        return first, minimum(last, self.source.shape[axis])

    def _weight(self, axis: int, target: Value, source: Value) -> Value:
        """1 less the distance between the two centres, in inputs. An output past the outermost centre moves to it."""
        n, (inside, outside) = self.factors[axis], (target, source) if self.backward else (source, target)
        inputs = (self.sink.target if self.backward else self.source).shape[axis]
        distance = minimum(maximum(outside * 2 + (1 - n), 0), 2 * n * (inputs - 1)) - inside * (2 * n)
        return maximum(2 * n - maximum(distance, 0 - distance), 0).to(F32) / (2 * n)
