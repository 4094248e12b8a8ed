"""Forward and the input gradient. A tile is points by target channels, summed over the source's taps and channels."""

import itertools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial

from fusefleet.kernels.codegen.buffer import Buffer
from fusefleet.kernels.codegen.emitter import Emitter
from fusefleet.kernels.codegen.values import I1, I64, Index, Pointer, Value, Variable, ceil_div, minimum
from fusefleet.kernels.convolution.bf16.correlator import Correlator
from fusefleet.kernels.convolution.bf16.layout import Flat
from fusefleet.kernels.convolution.bf16.packing import Panels
from fusefleet.kernels.convolution.bf16.staging import PairedStage
from fusefleet.kernels.convolution.bf16.sums import Sums
from fusefleet.kernels.convolution.geometry import Block, Blocks
from fusefleet.kernels.microkernels import UNITS
from fusefleet.kernels.microkernels.base import GROUP, Product
from fusefleet.kernels.prefetch import Pace, Region
from fusefleet.kernels.sinks import Column, Sink, Writer
from fusefleet.kernels.sources import Source, vector_cycles

_HALF_L1 = 20 << 10  # bytes
_NO_TARGET = 1 << 30  # a pixel number past any block's end, for a point that has no target


@dataclass(frozen=True)
class FusedWeightGradient:
    """Makes the input gradient's kernel sum the weights' gradient too, from the same staged block of `dy`."""

    layout: Sums
    x: Source
    sums: Buffer


@dataclass(frozen=True)
class DirectPairs:
    panels: Panels
    source: Source
    weights: Buffer
    sink: Sink
    fused: FusedWeightGradient | None = None

    def emit(self, k: Emitter) -> None:
        with UNITS[self.panels.choice.unit].session(k):
            _Nest(k, self).emit()


@dataclass(frozen=True)
class _Tile:
    exists: Value
    point: Value
    phase: Value
    panel: Value
    results: Pointer


class _Nest:
    """for block and part → group of panels → tile of points → phase → panel

    A staged block and a group's weights stay in L2, and a tile's own pixels in L1. Each tile goes to the sink while
    the next is being multiplied.
    """

    def __init__(self, k: Emitter, kernel: DirectPairs) -> None:
        self.k, self.panels, self.sink, self.fused = k, kernel.panels, kernel.sink, kernel.fused
        self.choice, terms = self.panels.choice, self.panels.terms
        choice, self.gather, self.unit = self.choice, terms.gather, UNITS[self.choice.unit]
        self.flat = flat = Flat(terms, choice.images, choice.band)
        self.stage, self.weights = PairedStage(k, kernel.source, flat), k[kernel.weights]
        with self._widened():
            self.writer = Writer(k, self.sink)
        self.rows, self.steps = choice.rows * GROUP, terms.steps(self.unit.depth)
        self.tiles, self.phases = ceil_div(flat.points, self.rows), len(self.steps)
        self.results = k.scratch(2 * self.rows * self.panels.width)
        self.offsets = [  # of each step's A, in words
            (flat.pixel(0, run.slab, run.row, run.column) * terms.pitch + piece * self.unit.depth) // 2
            for runs in terms.runs
            for piece in range(terms.pieces(runs, self.unit.depth))
            for run in runs
        ]
        fitting = max(1, k.target.l2_bytes // 8 // max(1, 4 * self.panels.size))
        self.is_resident = choice.part * self.panels.size * 4 <= k.target.l2_bytes // 3
        self.group = choice.part if self.is_resident else max(n for n in range(1, fitting + 1) if choice.part % n == 0)
        if self.fused:
            self.correlator = Correlator(k, self.fused.layout, flat)
            self.x_pitch = max(self.panels.count * self.panels.width, self.fused.layout.rows)
            self.x_pitch += 32 * (self.x_pitch % 256 == 0)
            self.x_size = max(self.tiles * self.rows, 2 * self.correlator.half) * self.x_pitch
            self.x = k.scratch(self.phases * self.x_size, "bf16")
            k.clear(self.x, self.phases * self.x_size)
        self._fetched = dict.fromkeys(self.sink.tensors + (self.fused.x.tensors if self.fused else ()))
        in_order = self.phases == 1 and (flat.images == 1 or self.gather.down.reach == 1)
        self._targets = None if in_order and flat.span == self.sink.target.width else self._target_table()

    def emit(self) -> None:
        k, choice = self.k, self.choice
        blocks = Blocks(k, self.gather, choice.images, choice.band)
        parts = ceil_div(self.panels.count, choice.part)
        cycles = self.stage.cycles + self.tiles * choice.part * self._turns * self._turn_cycles
        first, last = k.span(blocks.count * parts)
        if self.fused:
            cycles += self.correlator.cycles
            sums = k[self.fused.sums] + k.thread * self.fused.layout.item_size
            with k.when(first.equals(last)):
                k.clear(sums, self.fused.layout.item_size)
        for item in k.range(first, last):
            block = blocks[item // parts]
            pace = Pace(k, self.stage.regions(blocks[(item + 1) // parts], 0), cycles)
            self.stage.fill(block, 0, pace)
            self._block(block, item % parts * choice.part, pace)
            with self._widened():
                self.writer.flush()
            if self.fused:
                for phase in self.fused.layout.busy_phases(k):
                    groups = self.fused.layout.rows // GROUP
                    self.correlator.transpose(self.x + phase * self.x_size, self.x_pitch, phase, 0, groups, pace)
                self.correlator.add(self.stage.memory, sums, item > first, pace)
            k.poll()

    @property
    def _turns(self) -> int:
        """The microkernel's turns for one tile and panel, over all phases."""
        return sum(self.steps) + self.phases

    @property
    def _turn_cycles(self) -> int:
        vectors = self.rows * self.panels.width // self.k.target.isa.lanes * self.phases
        multiplying = self.choice.rows * self.choice.vectors * sum(self.steps) * self.unit.depth * self.unit.cycles
        return ceil_div(int(multiplying) + vectors * vector_cycles(self.sink.expressions), self._turns)

    def _widened(self) -> AbstractContextManager[None]:
        return self.k.widened(self.panels.width)

    def _by_phase(self, numbers: Sequence[int], phase: Value) -> Index:
        return numbers[0] if len(set(numbers)) == 1 else self.k.scalar(self.k.table(numbers) + phase)

    def _tile(self, number: Value, first_panel: Value) -> _Tile:
        each = self.tiles * self.phases * self.group
        count = each * (self.choice.part // self.group)
        results = self.results + (number & 1) * (self.rows * self.panels.width)
        within = (number >= 0) & (number < count)
        number = within.choose(number, 0)
        panel = first_panel + number // each * self.group + number % self.group
        point, phase = number % each // (self.phases * self.group) * self.rows, number // self.group % self.phases
        return _Tile(within & (panel < self.panels.count), point, phase, minimum(panel, self.panels.count - 1), results)

    def _block(self, block: Block, first_panel: Value, pace: Pace) -> None:
        k, each = self.k, self.tiles * self.phases * self.group
        turns = k.variable(k.constant(0))  # since this group of panels began
        for number in k.range(self.tiles * self.phases * self.choice.part + self.unit.overlaps):
            tile, done = self._tile(number, first_panel), self._tile(number - self.unit.overlaps, first_panel)
            with k.when((number % each).equals(0)):
                turns.value = k.constant(0)
                k.poll()
            following = first_panel + (number // each + 1) * self.group % self.choice.part
            self._multiply(block, tile, done, partial(self._fetch, pace, following, turns))

    def _fetch(self, pace: Pace, panel: Value, turns: Variable) -> None:
        """Prefetches one turn's share of the next block, and of the group of panels that begins at `panel`."""
        pace.spend(self._turn_cycles)
        if not self.is_resident:
            region = Region(self.weights + panel * self.panels.size, self.group * self.panels.size)
            region.fetch(self.k, turns.value, self.tiles * self.group * self._turns)
            turns.value += 1

    def _multiply(self, block: Block, tile: _Tile, done: _Tile, fetch: Callable[[], None]) -> None:
        """Multiplies one tile, and hands the one that is `done` to the sink."""
        k, product = self.k, self._product(tile)
        if not self.unit.overlaps:
            self.unit.multiply(k, product, lambda _: fetch())
        with self._widened(), self._columns(block, done) as columns:
            put = self._row_writer(block, done, columns)
            if not self.unit.overlaps:
                put(k.constant(0), k.constant(self.rows))
                return
            shares = [ceil_div(self.rows, steps + 1) for steps in self.steps]
            rows = tile.exists.choose(self._by_phase(shares, tile.phase), self.rows)

            def meanwhile(turn: Value) -> None:
                fetch()
                put(turn * rows, turn * rows + rows)

            self.unit.multiply(k, product, meanwhile)

    def _columns(self, block: Block, tile: _Tile) -> AbstractContextManager[list[Column]]:
        k, width, sample = self.k, self.panels.width, block.sample
        channels = k.channels(tile.panel * width, width // k.lanes, self.gather.width, None, sample)
        return self.writer.columns(channels, self.fused.x if self.fused else None)

    def _product(self, tile: _Tile) -> Product:
        k, panels, pitch = self.k, self.panels, self.flat.stride * self.flat.terms.pitch // 2
        first = self._by_phase([0, *itertools.accumulate(self.steps[:-1])], tile.phase)
        offsets, b = k.table(self.offsets) + first, self.weights + tile.panel * panels.size + first * panels.step_size
        return Product(
            rows=self.choice.rows,
            steps=tile.exists.choose(self._by_phase(self.steps, tile.phase), 0),
            a=self.stage.memory.view("bf16x2") + tile.point * pitch,
            a_pitch=pitch,
            a_group=GROUP * pitch,
            a_offset=lambda step: k.scalar(offsets + step),
            b=[b + group * (panels.depth // 2 * GROUP) for group in range(self.choice.vectors)],
            b_pitch=GROUP,
            b_step=panels.step_size,
            c=tile.results,
            c_pitch=panels.width,
            streamed=self._streamed,
        )

    @property
    def _streamed(self) -> str:
        """The operands that should not be kept in L1. With several taps, A is always kept: it is reused at once."""
        pixels = self.gather.taps == 1 and self.rows * self.flat.terms.pitch * 2 > 2 * _HALF_L1
        return "a" * pixels + "b" * (self.group * self.panels.size * 4 > _HALF_L1)

    def _row_writer(self, block: Block, tile: _Tile, columns: list[Column]) -> Callable[[Value, Value], None]:
        """Gives the function that hands a range of a tile's rows to the sink."""
        k, width, offsets = self.k, self.panels.width, [phases.deep.offset for phases in self.gather.phases]
        origin, end = block.pixels(self.gather, self._by_phase(offsets, tile.phase))
        count = minimum(end - origin, _NO_TARGET)
        rows, channel = tile.exists.choose(self.rows, 0), tile.panel * width
        if self._targets:
            targets = self._targets + tile.phase * (self.tiles * self.rows) + tile.point
        else:
            origin, count = origin + tile.point, minimum(count, self.flat.points) - tile.point
            rows = rows if self.fused else minimum(rows, count)
        x = self.x + tile.phase * self.x_size + tile.point * self.x_pitch + channel if self.fused else None
        is_first = k.variable(k.constant(True, I1))

        def put(first: Value, last: Value) -> None:
            for row in k.range(first, minimum(last, rows)):
                place = k.scalar(targets + row).to(I64) if self._targets else row
                exists = place < count if self._targets or self.fused else True
                if x and isinstance(exists, Value):
                    with k.when(~exists):
                        k.clear(x + row * self.x_pitch, width)
                with k.when(exists):
                    for tensor, offset in itertools.product(self._fetched, range(0, width, 32)):
                        k.prefetch(tensor.at(k, origin + place, channel) + (self._lead * tensor.pitch + offset))
                    results = tile.results + row * width
                    puts = [(one, origin + place, k.load(results + v * k.lanes)) for v, one in enumerate(columns)]
                    for v, extra in enumerate(Column.put_each(puts, is_first.value)):
                        if x:
                            k.store(x + row * self.x_pitch + v * k.lanes, extra)
                    is_first.value = k.constant(self.writer.samples is not None and block.sample is None, I1)

        return put

    @property
    def _lead(self) -> int:
        """How many target pixels ahead the sink's tensors are fetched: those of the next tile, or a little further."""
        flat, g = self.flat, self.gather
        if self.phases == 1 and (flat.images == 1 or g.down.reach == 1):
            return self.rows * ceil_div(4, self.group * self.choice.vectors)
        return ceil_div(self.rows, flat.line(0, 1) * flat.span) * g.down.target_stride * g.across.target_size

    def _target_table(self) -> Pointer:
        """A table [phase, point] of each point's target pixel, counted from the block's first."""
        k, flat, g = self.k, self.flat, self.gather
        height, width = g.down.target_size, g.across.target_size
        table = k.scratch(self.phases * self.tiles * self.rows, "i32")
        for phase in k.range(self.phases):
            front, top, left = (self._by_phase([each[axis].offset for each in g.phases], phase) for axis in range(3))
            for point in k.range(self.tiles * self.rows):
                image, row, column = flat.locate(point)
                image = image * g.deep.target_stride + front
                row, column = row * g.down.target_stride + top, column * g.across.target_stride + left
                exists = (point < flat.points) & (row < height) & (column < width)
                place = exists.choose((image * height + row) * width + column, _NO_TARGET)
                k.store(table + phase * (self.tiles * self.rows) + point, place)
        return table
