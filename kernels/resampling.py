"""Resizing, adaptive pooling, padding and cropping: each output is a weighted sum of a few inputs, axis by axis."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from fusefleet.kernels.codegen.buffer import Buffer
from fusefleet.kernels.codegen.emitter import Emitter, Lanes
from fusefleet.kernels.codegen.values import F32, I32, I64, Value
from fusefleet.kernels.elementwise import sweep
from fusefleet.kernels.grid import Grid
from fusefleet.kernels.sinks import Sink
from fusefleet.kernels.sources import Source, Tensor

_UNROLL = 2


@dataclass(frozen=True)
class Taps:
    """A sparse matrix for one axis. Target t sums the entries `starts[t]:starts[t + 1]` of `sources` and `weights`."""

    starts: Buffer
    sources: Buffer
    weights: Buffer | None  # None where all are 1
    each: int  # how many entries each target has, if all have the same small number; else 0

    @classmethod
    def of(cls, targets: np.ndarray, sources: np.ndarray, weights: np.ndarray, size: int) -> Taps:
        """Builds the matrix for `size` targets from entries in any order. Duplicate entries are added."""
        span = int(sources.max(initial=0)) + 1
        places, which = np.unique(targets.astype(np.int64) * span + sources, return_inverse=True)
        summed = np.bincount(which, weights, len(places)).astype(np.float32)
        starts = np.searchsorted(places // span, np.arange(size + 1)).astype(np.int64)
        counts = np.diff(starts)
        each = int(counts[0]) if counts.min() == counts.max() <= _UNROLL else 0
        weighted = None if all(summed == 1) else Buffer.over(summed)
        return cls(Buffer.over(starts), Buffer.over(places % span), weighted, each)

    def entries(self, k: Emitter, target: Value) -> Iterator[tuple[Value, Value | float]]:
        """Loops over a target's (source, weight)."""
        if self.each:
            places = iter([target * self.each + entry for entry in range(self.each)])
        else:
            places = k.range(k.scalar(k[self.starts] + target), k.scalar(k[self.starts] + target + 1))
        for place in places:
            yield k.scalar(k[self.sources] + place), k.scalar(k[self.weights] + place) if self.weights else 1


@dataclass(frozen=True)
class Resample:
    """Applies one sparse matrix along each axis. With the matrices transposed, it is its own backward pass."""

    axes: tuple[Taps, ...]
    source: Source
    sink: Sink
    depths: tuple[int, ...] = ()  # for a volume: of the source, and of the sink

    def emit(self, k: Emitter) -> None:
        sources, targets = Grid.both(self.source, self.sink.target, self.depths)

        def entries(place: list[Value], axis: int, outer: Value) -> Iterator[tuple[Value, Value | float]]:
            """Loops over (pixel, weight), along this axis and those after it."""
            for at, weight in self.axes[axis].entries(k, place[axis]):
                line = outer * sources.size[axis] + at
                for pixel, inner in entries(place, axis + 1, line) if axis + 1 < len(place) else [(line, 1)]:
                    yield pixel, weight * inner

        def maker(group: Sequence[Lanes]) -> Callable[[Value], Sequence[Value]]:
            readers = [self.source.reader(k, lanes) for lanes in group]

            def make(pixel: Value) -> Sequence[Value]:
                image, place = targets.locate(pixel)
                totals = [k.variable(k.vector()) for _ in group]
                for source, weight in entries(place, 0, image):
                    for read, total in zip(readers, totals, strict=True):
                        total.value = k.fma(weight, read(source), total.value)
                return [total.value for total in totals]

            return make

        sweep(k, self.sink, maker)


@dataclass(frozen=True)
class Permute:
    """Moves each sample's values to other places. `offsets` says where each comes from, within its sample.

    With `by_pixel`, values stay within their pixel, and `offsets` covers only one pixel.
    """

    offsets: Buffer  # int32
    by_pixel: bool
    source: Tensor
    sink: Sink

    def emit(self, k: Emitter) -> None:
        (height, width, channels), source = self.sink.shape, self.source

        def places(first: Value, lanes: Lanes) -> list[Value]:
            """Lanes past the last channel read the first value."""
            indices = [first + lanes.channel + lane for lane in range(k.lanes)]
            if lanes.mask is not None:
                indices = [(index < first + channels).choose(index, 0) for index in indices]
            return [k.scalar(k[self.offsets] + index).to(I64) for index in indices]

        def gathered(pixel: Value, offsets: list[Value]) -> Value:
            values = [k.scalar(source.at(k, pixel) + offset) for offset in offsets]
            vector = values[0].splat(k.lanes)
            for lane, value in enumerate(values[1:], 1):
                vector = vector.with_lane(lane, value)
            return vector if vector.is_float else (vector.to(I32) << 16).bits(F32)

        def maker(group: Sequence[Lanes]) -> Callable[[Value], Sequence[Value]]:
            if self.by_pixel:
                fixed = [places(k.constant(0), lanes) for lanes in group]
                return lambda pixel: [gathered(pixel, offsets) for offsets in fixed]
            area, source_area = height * width, source.height * source.width
            return lambda pixel: [
                gathered(pixel // area * source_area, places(pixel % area * channels, lanes)) for lanes in group
            ]

        sweep(k, self.sink, maker)
