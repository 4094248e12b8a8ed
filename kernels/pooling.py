"""Max and average pooling. Padding counts in an average and never wins a max."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from fusefleet.kernels.codegen.emitter import Emitter, Lanes
from fusefleet.kernels.codegen.values import I32, Value, ceil_div, maximum, minimum
from fusefleet.kernels.elementwise import sweep
from fusefleet.kernels.sinks import Sink
from fusefleet.kernels.sources import Source, Tensor


@dataclass(frozen=True)
class Window:
    kernel: tuple[int, int]
    stride: tuple[int, int]
    padding: tuple[int, int]  # before the first row and column; the number of outputs says how far the windows go

    @property
    def area(self) -> int:
        return self.kernel[0] * self.kernel[1]

    @property
    def winner_dtype(self) -> str:
        return "u8" if self.area <= 256 else "i32"

    def corner(self, axis: int, output: Value) -> Value:
        return output * self.stride[axis] - self.padding[axis]

    def inputs(self, axis: int, output: Value, size: int) -> tuple[Value, Value]:
        """The range of inputs that an output reads."""
        corner = self.corner(axis, output)
        return maximum(corner, 0), minimum(corner + self.kernel[axis], size)

    def outputs(self, axis: int, position: Value, size: int) -> tuple[Value, Value]:
        """The range of outputs that read an input."""
        position += self.padding[axis]
        first = ceil_div(maximum(position - (self.kernel[axis] - 1), 0), self.stride[axis])
        return first, minimum(position // self.stride[axis] + 1, size)

    def tap(self, inside: tuple[Value, Value], output: tuple[Value, Value]) -> Value:
        """Which place of the output's window an input is."""
        row, column = (inside[axis] - self.corner(axis, output[axis]) for axis in (0, 1))
        return (row * self.kernel[1] + column).to(I32)


@dataclass(frozen=True)
class AdaptiveWindow(Window):
    """Output i reads the inputs from ⌊i × ratio⌋ to ⌈(i + 1) × ratio⌉. `kernel` is the most that any reads."""

    sizes: tuple[tuple[int, int], ...]  # (inputs, outputs) for each axis

    @classmethod
    def between(cls, inputs: tuple[int, int], outputs: tuple[int, int]) -> "AdaptiveWindow":
        height, width = (min(n, ceil_div(n, m) + 1) for n, m in zip(inputs, outputs, strict=True))
        return cls((height, width), (1, 1), (0, 0), tuple(zip(inputs, outputs, strict=True)))

    def corner(self, axis: int, output: Value) -> Value:
        return output * self.sizes[axis][0] // self.sizes[axis][1]

    def inputs(self, axis: int, output: Value, size: int) -> tuple[Value, Value]:
        return self.corner(axis, output), ceil_div((output + 1) * size, self.sizes[axis][1])

    def outputs(self, axis: int, position: Value, size: int) -> tuple[Value, Value]:
        return position * size // self.sizes[axis][0], ceil_div((position + 1) * size, self.sizes[axis][0])


@dataclass(frozen=True)
class PoolForward:
    window: Window
    x: Source
    sink: Sink
    winners: Tensor | None  # for a max, the place in each window of its first largest value; else an average

    def emit(self, k: Emitter) -> None:
        window, winners = self.window, self.winners
        height, width, _ = self.x.shape

        def maker(group: Sequence[Lanes]) -> Callable[[Value], Sequence[Value]]:
            readers = [self.x.reader(k, lanes) for lanes in group]

            def make(pixel: Value) -> Sequence[Value]:
                image, row, column = self.sink.target.locate(pixel)
                results = [k.variable(k.vector(-math.inf if winners else 0)) for _ in group]
                places = [k.variable(k.vector(0, I32)) for _ in group]
                for h in k.range(*window.inputs(0, row, height)):
                    for w in k.range(*window.inputs(1, column, width)):
                        source = (image * height + h) * width + w
                        for read, result, place in zip(readers, results, places, strict=True):
                            value = read(source)
                            if winners:
                                wins = value > result.value
                                place.value = wins.choose(window.tap((h, w), (row, column)), place.value)
                                result.value = wins.choose(value, result.value)
                            else:
                                result.value += value
                if not winners:
                    return [result.value * (1 / window.area) for result in results]
                for lanes, place in zip(group, places, strict=True):
                    k.store(winners.at(k, pixel, lanes.channel), place.value, lanes.mask)
                return [result.value for result in results]

            return make

        sweep(k, self.sink, maker)


@dataclass(frozen=True)
class PoolBackward:
    """Each input gathers from the windows that cover it, so no two threads write to one place."""

    window: Window
    dy: Source
    sink: Sink
    winners: Tensor | None

    def emit(self, k: Emitter) -> None:
        window, winners = self.window, self.winners
        height, width, _ = self.dy.shape

        def maker(group: Sequence[Lanes]) -> Callable[[Value], Sequence[Value]]:
            readers = [self.dy.reader(k, lanes) for lanes in group]

            def make(pixel: Value) -> Sequence[Value]:
                image, row, column = self.sink.target.locate(pixel)
                totals = [k.variable(k.vector()) for _ in group]
                for h in k.range(*window.outputs(0, row, height)):
                    for w in k.range(*window.outputs(1, column, width)):
                        source = (image * height + h) * width + w
                        for lanes, read, total in zip(group, readers, totals, strict=True):
                            value = read(source)
                            if winners:
                                winner = winners.reader(k, lanes)(source).to(I32)
                                value = winner.equals(window.tap((row, column), (h, w))).choose(value, 0)
                            total.value += value
                return [total.value * (1 if winners else 1 / window.area) for total in totals]

            return make

        sweep(k, self.sink, maker)
