"""Depthwise convolution. It has no matrix product, and is bound by memory.

So one loop nest makes both gradients: the `dy` vectors that an input's gradient sums are the same ones that this
input is multiplied by for the weights' gradient.
"""

import contextlib
import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

from fusefleet.kernels.codegen.bf16 import rounded
from fusefleet.kernels.codegen.buffer import Buffer
from fusefleet.kernels.codegen.emitter import Emitter, Lanes
from fusefleet.kernels.codegen.values import (
    F32,
    F64,
    Index,
    Pointer,
    Value,
    Variable,
    ceil_div,
    minimum,
    round_up,
)
from fusefleet.kernels.convolution.geometry import Axis, Block, Blocks, Gather, Phase, Phases
from fusefleet.kernels.convolution.shape import Choice, ConvShape
from fusefleet.kernels.convolution.staging import Stage
from fusefleet.kernels.prefetch import Pace, Region, pixels_of, prefetch_to_l1
from fusefleet.kernels.sinks import Column, Sink, Writer
from fusefleet.kernels.sources import Evaluator, Place, Source, padded, values_at, vector_cycles

_LINE = 16  # channels in a cache line
_INTERLEAVE = 4  # vectors that are evaluated side by side
_LEAD = 8  # how many pixels ahead a line is prefetched


def can_unroll(shape: ConvShape) -> bool:
    """Whether the window is small enough for the depthwise kernel, which unrolls every tap."""
    return shape.plane_taps <= 9 * 9 and shape.taps <= 7 * 7 * 7


@dataclass(frozen=True)
class Filtering:
    """Forward or the input gradient: `weights` [taps, channels] applied to the source, into `sink`."""

    weights: Buffer
    to_bf16: bool
    sink: Sink


@dataclass(frozen=True)
class Correlating:
    """The weight gradient: `x` times the source, into each thread's float64 `sums` [taps, padded(channels)]."""

    x: Source
    sums: Buffer


@dataclass(frozen=True)
class Depthwise:
    shape: ConvShape
    backward: bool
    choice: Choice
    source: Source
    filtering: Filtering | None
    correlating: Correlating | None = None

    def emit(self, k: Emitter) -> None:
        _Nest(k, self).emit()


class _Nest:
    """for block and chunk of channels → a cache line of channels → stage, filter, sink, correlate

    Each of the four steps has all the registers, and passes the block on through the thread's cache. Filter and
    correlate take a tile of points along a row, so that each value that they load serves a whole row of taps.
    """

    def __init__(self, k: Emitter, kernel: Depthwise) -> None:
        self.k, self.shape, self.choice = k, kernel.shape, kernel.choice
        self.filtering, self.correlating = kernel.filtering, kernel.correlating
        self.gather = gather = Gather.of(kernel.shape, kernel.backward)
        self.height, self.width = gather.down.target_size, gather.across.target_size
        block, self.tile = (self.choice.images, self.choice.band), self.choice.rows
        self.blocks = Blocks(k, gather, *block)
        self.chunks, self.vectors = ceil_div(self.shape.channels, self.choice.chunk), _LINE // k.lanes
        self.interleave = max(1, _INTERLEAVE // self.vectors)  # pixels whose expressions are evaluated side by side
        self.point_interleave = max(1, self.interleave // len(gather.phases))
        tensors = self.filtering.sink.tensors if self.filtering else ()
        # The tensors that are read or written at each target pixel.
        self.tensors = dict.fromkeys(tensors + (self.correlating.x.tensors if self.correlating else ()))
        # Rough costs in cycles, used to spread the prefetching of the next work item over this one.
        sunk = self.filtering.sink.expressions if self.filtering else ()
        self.fill_cycles = self.vectors * vector_cycles([kernel.source])
        self.put_cycles = self.vectors * vector_cycles([*sunk, *([self.correlating.x] if self.correlating else [])])
        self.point_cycles = ceil_div(self.shape.taps, 2)
        self.stage = Stage(k, kernel.source, *gather.axes, *block, _LINE, _LINE)
        self.staged = self.stage.allocate()
        k.clear(self.staged, self.stage.size)  # the padding beside each row is zeroed only here
        # [image, row, point, phase, channel]: first the filter's results, and then `x` in their place.
        self.step = len(gather.phases) * _LINE
        self.line = round_up(gather.across.points, self.tile) * self.step
        self.held = k.scratch(math.prod(block) * self.line)
        self.weights = k.scratch(self.shape.taps * k.lanes)
        self.writer = Writer(k, self.filtering.sink) if self.filtering else None
        if self.correlating:
            size = self.shape.taps * padded(self.shape.channels)
            self.sums = k[self.correlating.sums] + k.thread * size
            k.clear(self.sums, size)

    def emit(self) -> None:
        k, chunk, channels = self.k, self.choice.chunk, self.shape.channels
        for item in k.share(self.blocks.count * self.chunks):
            block, start = self.blocks[item // self.chunks], item % self.chunks * chunk
            ahead = self._regions(self.blocks[(item + 1) // self.chunks], (item + 1) % self.chunks * chunk)
            self.pace = Pace(k, ahead, self._item_cycles())
            for first in k.range(start, minimum(start + chunk, channels), _LINE):
                self._fill(block, first)
                for offset in k.range(0, minimum(channels - first, _LINE), k.lanes) if self.filtering else ():
                    self._filter(block, offset, k.channels(first + offset, 1, channels)[0])
                self._put(block, k.channels(first, self.vectors, channels, None, block.sample))
                for offset in k.range(0, minimum(channels - first, _LINE), k.lanes) if self.correlating else ():
                    self._correlate(block, offset, first + offset)
            if self.writer:
                self.writer.flush()

    def _item_cycles(self) -> int:
        choice, height, width = self.choice, self.gather.down.source_size, self.gather.across.source_size
        staged = min(self.gather.down.staged(choice.band), height) * ceil_div(width, self.gather.across.sample)
        passes = bool(self.filtering) + bool(self.correlating)
        point = passes * self.point_cycles * self.vectors + len(self.gather.phases) * self.put_cycles
        filling = self.gather.deep.staged(choice.images) * staged * self.fill_cycles
        return (filling + choice.images * choice.band * self.gather.across.points * point) * ceil_div(
            choice.chunk, _LINE
        )

    def _rows(self, block: Block, offset: Index) -> Iterator[tuple[Value, Value, Pointer, Pointer]]:
        """Loops over a block's (image, row), with where the row starts in the stage and among the held values."""
        for image in self.k.range(block.images):
            for row in self.k.range(block.rows):
                staged = self.staged + image * (self.gather.deep.staged_stride * self.stage.area)
                staged += row * (self.gather.down.staged_stride * self.stage.line)
                held = self.held + (image * self.choice.band + row) * self.line
                yield image, block.row + row, staged + offset, held + offset

    def _filter(self, block: Block, offset: Value, lanes: Lanes) -> None:
        k, stride = self.k, self.gather.across.staged_stride * _LINE
        self._load_weights(lanes)
        for _, _, staged, held in self._rows(block, offset):
            for first in k.range(0, self.gather.across.points, self.tile):
                self.pace.spend(self.tile * self.point_cycles)
                for index, phases in enumerate(self.gather.phases):
                    totals = [k.variable(k.vector()) for _ in range(self.tile)]
                    for row in self._tap_rows(phases):
                        at, weight = (
                            staged + first * stride,
                            functools.cache(lambda tap: k.load(self.weights + tap * k.lanes)),
                        )
                        for place, uses in self._uses(row, self.tile).items():
                            value = k.load(at + place)
                            for point, tap in uses:
                                totals[point].value = k.fma(weight(tap), value, totals[point].value)
                    for point, total in enumerate(totals):
                        k.store(held + first * self.step + (point * self.step + index * _LINE), total.value)

    def _groups(self, first: int, last: int, size: int, cycles: int) -> Iterator[list[Value]]:
        """Loops over `first:last` in groups of `size`, then over the remainder. Each element takes about `cycles`."""
        whole = last - (last - first) % size
        for start, stop, count in ((first, whole, size), (whole, last, last - whole)):
            for number in self.k.range(start, stop, count) if count else ():
                self.pace.spend(count * cycles)
                yield [number + more for more in range(count)]

    def _fill(self, block: Block, channel: Value) -> None:
        """Stages a line of channels, a few pixels side by side."""
        k, stage, (deep, down, across) = self.k, self.stage, self.gather.axes
        height, width, channels = down.source_size, across.source_size, self.shape.channels
        columns = across.staged(across.points)
        first = min(columns, max(0, ceil_div(-across.low, across.sample)))
        last = max(first, min(columns, ceil_div(width - across.low, across.sample)))
        for image in k.range(deep.staged(block.images)):
            sample, plane, exists = block.source(deep, image)
            group = k.channels(channel, self.vectors, channels, None, sample)
            evaluators = [Evaluator(k, lanes, [stage.source], k.check) for lanes in group]
            for staged_row in k.range(down.staged(self.choice.band)):
                row = block.row * down.stride + staged_row * down.sample + down.low
                line = self.staged + image * stage.area + staged_row * stage.line
                inside = (row >= 0) & (row < height) & exists
                if self.choice.band < down.points or self.gather.is_volume:  # else every block has the same padding
                    with k.when(~inside):
                        k.clear(line, stage.line)
                with k.when(inside):
                    origin = (plane * height + row) * width + across.low
                    for some in self._groups(first, last, self.interleave, self.fill_cycles):
                        for column in some:
                            prefetch_to_l1(k, stage.source.tensors, origin + (column + _LEAD) * across.sample, channel)
                        places = [Place(one, origin + column * across.sample) for column in some for one in evaluators]
                        for index, value in enumerate(values_at(k, stage.source, places)):
                            k.store(line + some[0] * _LINE + index * k.lanes, value)

    def _put(self, block: Block, group: list[Lanes]) -> None:
        """The sink and `x` are evaluated together, since an activation and its derivative share most of their work."""
        k, (deep, down, across) = self.k, self.gather.axes
        x = self.correlating.x if self.correlating else None
        with self.writer.columns(group, x) if self.writer else contextlib.nullcontext(None) as columns:
            evaluators = [Evaluator(k, lanes, [x], k.check) for lanes in group] if x and not columns else []

            def put(targets: list[tuple[Value, Pointer]]) -> None:
                cells = [(v, pixel, cell + v * k.lanes) for pixel, cell in targets for v in range(self.vectors)]
                for pixel, _ in targets:
                    prefetch_to_l1(k, self.tensors, pixel + _LEAD, group[0].channel)
                if columns:
                    values = Column.put_each([(columns[v], at, self._result(cell, group[v])) for v, at, cell in cells])
                elif x:
                    values = values_at(k, x, [Place(evaluators[v], pixel) for v, pixel, _ in cells])
                for (_, _, cell), value in zip(cells, values, strict=True) if x else ():
                    k.store(cell, value)

            for image, row, _, held in self._rows(block, 0):
                for points in self._groups(
                    0, across.points, self.point_interleave, len(self.gather.phases) * self.put_cycles
                ):
                    waiting: list[tuple[Value, Pointer]] = []
                    for point, (index, phase) in itertools.product(points, enumerate(self.gather.phases)):
                        top, left = row * down.target_stride, point * across.target_stride
                        _, plane, exists = block.target(deep, image, phase.deep.offset)
                        pixel = (plane * self.height + top + phase.down.offset) * self.width + left
                        pixel += phase.across.offset
                        cell = held + point * self.step + index * _LINE
                        inside = _is_inside(down, phase.down, top) & _is_inside(across, phase.across, left) & exists
                        if waiting and (inside is not True or len(waiting) == self.interleave):
                            put(waiting)
                            waiting = []
                        if isinstance(inside, bool):
                            waiting.append((pixel, cell))
                            continue
                        with k.when(inside):
                            put([(pixel, cell)])
                        with k.when(~inside):
                            k.clear(cell, _LINE)
                    if waiting:
                        put(waiting)

    def _result(self, cell: Pointer, lanes: Lanes) -> Value:
        """Loads a filtered vector, with zeros in the lanes past the last channel, which may never have been written."""
        return self.k.load(cell) if lanes.mask is None else lanes.mask.choose(self.k.load(cell), 0)

    def _correlate(self, block: Block, offset: Value, channel: Value) -> None:
        """Adds a block to the weight gradient, as many rows of taps at a time as fit in registers with a row of `x`."""
        k, points, stride = self.k, self.gather.across.points, self.gather.across.staged_stride * _LINE
        rows = [(index, row) for index, phase in enumerate(self.gather.phases) for row in self._tap_rows(phase)]
        widest = max((len(row) for _, row in rows), default=1)
        count = max(1, (k.target.isa.registers - 1) // widest - 1)
        for turn in range(0, len(rows), count):
            sums = {tap: k.variable(k.vector()) for _, row in rows[turn : turn + count] for tap in row}
            for _, _, staged, held in self._rows(block, offset):
                for first in k.range(0, points // self.tile * self.tile, self.tile):
                    self._products(
                        rows[turn : turn + count], self.tile, staged + first * stride, held + first * self.step, sums
                    )
                last = points // self.tile * self.tile
                self._products(
                    rows[turn : turn + count], points - last, staged + last * stride, held + last * self.step, sums
                )
            for tap, total in sums.items():
                at = self.sums + tap * padded(self.shape.channels) + channel
                k.store(at, k.load(at) + total.value.to(F64))

    def _products(
        self,
        rows: list[tuple[int, dict[int, int]]],
        points: int,
        staged: Pointer,
        held: Pointer,
        sums: dict[int, Variable],
    ) -> None:
        """Accumulates from left to right, so that few values of `x` are live, and each tap sums its points in order."""
        k = self.k
        self.pace.spend(ceil_div(points * sum(len(row) for _, row in rows), 2))
        x = functools.cache(lambda index, point: k.load(held + (point * self.step + index * _LINE)))
        loads = [(place, index, uses) for index, row in rows for place, uses in self._uses(row, points).items()]
        for place, index, uses in sorted(loads, key=lambda load: load[0] % self.stage.line):
            value = k.load(staged + place)
            for point, tap in uses:
                sums[tap].value = k.fma(x(index, point), value, sums[tap].value)

    def _tap_rows(self, phases: Phases) -> list[dict[int, int]]:
        """For each row of a phase's taps: {tap: the offset that it reads in the stage, relative to its point}."""
        sizes = self.stage.area, self.stage.line, _LINE
        planes, rows, columns = (
            {tap: (phase.first - axis.low + i * axis.tap_step) * size for i, tap in enumerate(phase.taps)}
            for phase, axis, size in zip(phases, self.gather.axes, sizes, strict=True)
        )
        return [
            {self.gather.tap(plane, row, column): planes[plane] + rows[row] + at for column, at in columns.items()}
            for plane, row in itertools.product(planes, rows if columns else ())
        ]

    def _uses(self, row: dict[int, int], points: int) -> dict[int, list[tuple[int, int]]]:
        """For each offset that a tile reads with a row of taps, from left to right: the (point, tap) that use it."""
        uses = defaultdict(list)
        for point, (tap, place) in itertools.product(range(points), row.items()):
            uses[place + point * self.gather.across.staged_stride * _LINE].append((point, tap))
        return dict(sorted(uses.items()))

    def _load_weights(self, lanes: Lanes) -> None:
        assert self.filtering is not None
        k = self.k
        for tap in k.range(self.shape.taps):
            weight = k.load(k[self.filtering.weights] + tap * self.shape.channels + lanes.channel, lanes.mask)
            k.store(self.weights + tap * k.lanes, rounded(k, weight) if self.filtering.to_bf16 else weight)

    def _regions(self, block: Block, channel: Value) -> list[Region]:
        """All the memory that a block reads and writes, for prefetching."""
        stride = self.gather.down.target_stride
        planes = self.choice.images * self.gather.deep.target_stride if self.choice.images > 1 else 1
        rows = (planes - 1) * self.height + min(self.height, self.choice.band * stride)
        first, _ = block.pixels(self.gather)
        own = pixels_of(self.k, self.tensors, first, rows * self.width, channel, self.choice.chunk)
        return replace(self.stage, channels=self.choice.chunk).regions(block, channel) + own


def _is_inside(axis: Axis, phase: Phase, start: Value) -> Value | bool:
    """Whether a point's target exists. The last point of a map may lack some of its phases."""
    return phase.offset <= (axis.target_size - 1) % axis.target_stride or start + phase.offset < axis.target_size


@dataclass(frozen=True)
class CollectDepthwise:
    """Adds the threads' sums in their order."""

    shape: ConvShape
    sums: Buffer
    gradient: Buffer

    def emit(self, k: Emitter) -> None:
        taps, channels = self.shape.taps, self.shape.channels
        for tap in k.share(taps):
            for channel in k.range(0, channels, k.lanes):
                mask, total = k.channels(channel, 1, channels)[0].mask, k.variable(k.vector(0, F64))
                for thread in k.range(k.threads):
                    total.value += k.load(k[self.sums] + (thread * taps + tap) * padded(channels) + channel, mask)
                k.check(total.value.to(F32))
                k.store(k[self.gradient] + tap * channels + channel, total.value, mask)
