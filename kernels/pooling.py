"""Max and average pooling. Padding counts in an average and never wins a max."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product

from fusefleet.kernels.codegen.emitter import Emitter, Lanes
from fusefleet.kernels.codegen.values import I32, ITEM_BYTES, LINE, Value, ceil_div, maximum, minimum
from fusefleet.kernels.elementwise import sweep
from fusefleet.kernels.grid import Grid
from fusefleet.kernels.sinks import Sink
from fusefleet.kernels.sources import Source, Tensor

_AHEAD = 32  # pixels


@dataclass(frozen=True)
class Window:
    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]  # at the start of each axis; the number of outputs says how far the windows go

    @property
    def area(self) -> int:
        return math.prod(self.kernel)

    @property
    def winner_dtype(self) -> str:
        return "u8" if self.area <= 256 else "i32"

    def corner(self, axis: int, output: Value) -> Value:
        return output * self.stride[axis] - self.padding[axis]

    def tiles(self, inputs: Grid, outputs: Grid) -> bool:
        """Whether the window is small and tiles the input exactly, so that a kernel can unroll its loop over it."""
        whole = tuple(side * kernel for side, kernel in zip(outputs.size, self.kernel, strict=True))
        return self.area <= 16 and self.kernel == self.stride and not any(self.padding) and whole == tuple(inputs.size)

    def tile(self, output: Sequence[Value]) -> Iterable[tuple[Value, ...]]:
        corners = [self.corner(axis, at) for axis, at in enumerate(output)]
        return product(*([at + n for n in range(side)] for at, side in zip(corners, self.kernel, strict=True)))

    def owner(self, inside: Sequence[Value]) -> tuple[Value, ...]:
        return tuple(at // step for at, step in zip(inside, self.stride, strict=True))

    def inputs(self, axis: int, output: Value, size: int) -> tuple[Value, Value]:
        """The range of inputs that an output reads."""
        corner = self.corner(axis, output)
        return maximum(corner, 0), minimum(corner + self.kernel[axis], size)

    def outputs(self, axis: int, position: Value, size: int) -> tuple[Value, Value]:
        """The range of outputs that read an input."""
        position += self.padding[axis]
        first = ceil_div(maximum(position - (self.kernel[axis] - 1), 0), self.stride[axis])
        return first, minimum(position // self.stride[axis] + 1, size)

    def tap(self, inside: Sequence[Value], output: Sequence[Value]) -> Value:
        """The index of the input `inside` within the window of `output`."""
        first, *others = (at - self.corner(axis, output[axis]) for axis, at in enumerate(inside))
        return Grid(self.kernel[1:]).pixel(first, others).to(I32)


@dataclass(frozen=True)
class AdaptiveWindow(Window):
    """Output i reads the inputs from ⌊i × ratio⌋ to ⌈(i + 1) × ratio⌉. `kernel` is the most that any reads."""

    sizes: tuple[tuple[int, int], ...]  # (inputs, outputs) for each axis

    @classmethod
    def between(cls, inputs: tuple[int, ...], outputs: tuple[int, ...]) -> "AdaptiveWindow":
        kernel = tuple(min(n, ceil_div(n, m) + 1) for n, m in zip(inputs, outputs, strict=True))
        return cls(kernel, (1,) * len(kernel), (0,) * len(kernel), tuple(zip(inputs, outputs, strict=True)))

    def corner(self, axis: int, output: Value) -> Value:
        return output * self.sizes[axis][0] // self.sizes[axis][1]

    def inputs(self, axis: int, output: Value, size: int) -> tuple[Value, Value]:
        return self.corner(axis, output), ceil_div((output + 1) * size, self.sizes[axis][1])

    def outputs(self, axis: int, position: Value, size: int) -> tuple[Value, Value]:
        return position * size // self.sizes[axis][0], ceil_div((position + 1) * size, self.sizes[axis][0])


def _places(
    k: Emitter, span: Callable[[int, Value, int], tuple[Value, Value]], place: Sequence[Value], grid: Grid
) -> Iterator[tuple[Value, ...]]:
    """Loops over the box of `grid` that `span` gives for `place`: an output's inputs, or an input's outputs."""

    def from_axis(axis: int, outer: tuple[Value, ...]) -> Iterator[tuple[Value, ...]]:
        for at in k.range(*span(axis, place[axis], grid.size[axis])):
            yield from from_axis(axis + 1, (*outer, at)) if axis + 1 < len(place) else [(*outer, at)]

    return from_axis(0, ())


def _prefetch(k: Emitter, source: Source, pixel: Value, group: Sequence[Lanes]) -> None:
    """A group of channels is read in strides, along several rows at once, which the hardware does not foresee."""
    for tensor in source.tensors:
        for lanes in group[:: max(LINE // (ITEM_BYTES[tensor.buffer.dtype] * k.lanes), 1)]:
            k.prefetch(tensor.at(k, pixel, lanes.channel))


@dataclass(frozen=True)
class PoolForward:
    window: Window
    x: Source
    sink: Sink
    winners: Tensor | None  # for a max, the index in each window of its first largest value; None for an average
    depths: tuple[int, ...] = ()  # for a volume: of the source, and of the sink

    def emit(self, k: Emitter) -> None:
        window, winners = self.window, self.winners
        inputs, outputs = Grid.both(self.x, self.sink.target, self.depths)
        tiles = window.tiles(inputs, outputs)

        def maker(group: Sequence[Lanes]) -> Callable[[Value], Sequence[Value]]:
            readers = [self.x.reader(k, lanes) for lanes in group]

            def make(pixel: Value) -> Sequence[Value]:
                image, output = outputs.locate(pixel)
                results = [k.variable(k.vector(-math.inf if winners else 0)) for _ in group]
                places = [k.variable(k.vector(0, I32)) for _ in group]
                for inside in window.tile(output) if tiles else _places(k, window.inputs, output, inputs):
                    source = inputs.pixel(image, inside)
                    _prefetch(k, self.x, source + _AHEAD, group)
                    for read, result, place in zip(readers, results, places, strict=True):
                        value = read(source)
                        if winners:
                            wins = value > result.value
                            place.value = wins.choose(window.tap(inside, output), place.value)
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
    depths: tuple[int, ...] = ()

    def emit(self, k: Emitter) -> None:
        window, winners = self.window, self.winners
        outputs, inputs = Grid.both(self.dy, self.sink.target, self.depths)
        tiles = window.tiles(inputs, outputs)

        def maker(group: Sequence[Lanes]) -> Callable[[Value], Sequence[Value]]:
            readers = [self.dy.reader(k, lanes) for lanes in group]

            def make(pixel: Value) -> Sequence[Value]:
                image, inside = inputs.locate(pixel)
                totals = [k.variable(k.vector()) for _ in group]
                for output in [window.owner(inside)] if tiles else _places(k, window.outputs, inside, outputs):
                    source = outputs.pixel(image, output)
                    for lanes, read, total in zip(group, readers, totals, strict=True):
                        value = read(source)
                        if winners:
                            winner = winners.reader(k, lanes)(source).to(I32)
                            value = winner.equals(window.tap(inside, output)).choose(value, 0)
                        total.value += value
                return [total.value * (1 if winners else 1 / window.area) for total in totals]

            return make

        sweep(k, self.sink, maker)
