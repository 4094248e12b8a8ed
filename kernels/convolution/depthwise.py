"""Depthwise convolution. It has no matrix product, and memory is what it waits for.

So one nest makes both gradients: the `dy` vectors that an input's gradient gathers are the very ones that the input
multiplies for the weights' gradient.
"""

from dataclasses import dataclass

from fusefleet.kernels.codegen.emitter import Emitter, Lanes
from fusefleet.kernels.codegen.kernel import Buffer
from fusefleet.kernels.codegen.values import F32, F64, Pointer, Value, Variable, bf16_bits, ceil_div, minimum
from fusefleet.kernels.convolution.geometry import Block, Blocks, Gather, Phase
from fusefleet.kernels.convolution.shape import Choice, ConvShape
from fusefleet.kernels.convolution.staging import Stage, pitch_for
from fusefleet.kernels.prefetch import Region, pixels_of
from fusefleet.kernels.sinks import Column, Sink, Writer
from fusefleet.kernels.sources import Reader, Source, padded

MOST_TAPS = 81  # they are unrolled
_GAP = 4  # points between prefetches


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
    """for block and chunk of channels → vector of channels → point → phase, with the taps in registers"""

    def __init__(self, k: Emitter, kernel: Depthwise) -> None:
        self.k, self.shape, self.choice = k, kernel.shape, kernel.choice
        self.filtering, self.correlating = kernel.filtering, kernel.correlating
        self.gather = gather = Gather.of(kernel.shape, kernel.backward)
        self.height, self.width, chunk = gather.down.target_size, gather.across.target_size, self.choice.chunk
        self.blocks = Blocks(k, k.batch, gather.down.points, self.choice.images, self.choice.band)
        self.chunks, pitch = ceil_div(self.shape.channels, chunk), pitch_for(chunk, k.lanes)
        block = self.choice.images, self.choice.band
        self.stage = Stage(k, kernel.source, gather.down, gather.across, *block, chunk, pitch)
        self.staged = self.stage.allocate("f32")
        self.writer = Writer(k, self.filtering.sink) if self.filtering else None
        if self.correlating:
            size = self.shape.taps * padded(self.shape.channels)
            self.sums = k[self.correlating.sums] + k.thread * size
            k.clear(self.sums, size)

    def emit(self) -> None:
        k, chunk = self.k, self.choice.chunk
        for item in k.share(self.blocks.count * self.chunks):
            block, first = self.blocks[item // self.chunks], item % self.chunks * chunk
            self.stage.fill(self.staged, block, first)
            ahead = self._regions(self.blocks[(item + 1) // self.chunks], (item + 1) % self.chunks * chunk)
            clock = k.variable(k.constant(0))
            for channel in k.range(0, minimum(self.shape.channels - first, chunk), k.lanes):
                sample = block.image if self.choice.images == 1 else None
                lanes = k.channels(first + channel, 1, self.shape.channels, None, sample)[0]
                if self.writer:
                    with self.writer.columns([lanes]) as (column,):
                        self._vector(block, self.staged + channel, lanes, column, ahead, clock)
                else:
                    self._vector(block, self.staged + channel, lanes, None, ahead, clock)
            if self.writer:
                self.writer.flush()

    def _vector(
        self, block: Block, staged: Pointer, lanes: Lanes, column: Column | None, ahead: list[Region], clock: Variable
    ) -> None:
        k, down, across, stage = self.k, self.gather.down, self.gather.across, self.stage
        weights = [self._weight(tap, lanes) for tap in range(self.shape.taps)] if column else []
        x = self.correlating.x.reader(k, lanes) if self.correlating else None
        sums = [k.variable(k.vector()) for _ in range(self.shape.taps if x else 0)]
        points = self.choice.images * self.choice.band * across.points * ceil_div(self.choice.chunk, k.lanes)
        for image in k.range(block.images):
            for row in k.range(block.rows):
                line = staged + image * stage.area + row * (down.staged_stride * stage.line)
                for point in k.range(across.points):
                    with k.when((clock.value % _GAP).equals(0)):
                        for region in ahead:
                            region.fetch(k, clock.value // _GAP, ceil_div(points, _GAP))
                    clock.value += 1
                    at = line + point * (across.staged_stride * stage.pitch)
                    place = block.image + image, (block.row + row) * down.target_stride, point * across.target_stride
                    self._point(at, lanes.mask, place, weights, column, x, sums)
        for tap, total in enumerate(sums):
            at = self.sums + tap * padded(self.shape.channels) + lanes.channel
            k.store(at, k.load(at) + total.value.to(F64))

    def _point(
        self,
        at: Pointer,
        mask: Value | None,
        place: tuple[Value, Value, Value],
        weights: list[Value],
        column: Column | None,
        x: Reader | None,
        sums: list[Variable],
    ) -> None:
        k, (image, top, left) = self.k, place
        phases = [(down, across, self._taps(down, across)) for down, across in self.gather.phases]
        values = {
            offset: k.load(at + offset, mask) for offset in sorted({o for *_, taps in phases for o in taps.values()})
        }
        for down, across, taps in phases:
            is_row = (
                down.offset <= (self.height - 1) % self.gather.down.target_stride or top + down.offset < self.height
            )
            is_column = (
                across.offset <= (self.width - 1) % self.gather.across.target_stride
                or left + across.offset < self.width
            )
            with k.when(is_row), k.when(is_column):
                pixel = (image * self.height + top) * self.width + left + (down.offset * self.width + across.offset)
                if x and taps:
                    value = x(pixel)
                    for tap, offset in taps.items():
                        sums[tap].value = k.fma(value, values[offset], sums[tap].value)
                if column:
                    total = k.vector()
                    for tap, offset in taps.items():
                        total = k.fma(weights[tap], values[offset], total)
                    column.put(pixel, total)

    def _taps(self, down: Phase, across: Phase) -> dict[int, int]:
        """Where each of a phase's taps reads, from its point's place in the stage."""
        rows, columns = self.gather.down, self.gather.across
        return {
            row * self.shape.kernel[1] + column: (down.first - rows.low + i * rows.tap_step) * self.stage.line
            + (across.first - columns.low + j * columns.tap_step) * self.stage.pitch
            for i, row in enumerate(down.taps)
            for j, column in enumerate(across.taps)
        }

    def _weight(self, tap: int, lanes: Lanes) -> Value:
        assert self.filtering is not None
        weight = self.k.load(self.k[self.filtering.weights] + tap * self.shape.channels + lanes.channel, lanes.mask)
        return bf16_bits(weight).bits(F32) if self.filtering.to_bf16 else weight

    def _regions(self, block: Block, channel: Value) -> list[Region]:
        """All that a block reads and writes."""
        tensors = self.filtering.sink.tensors if self.filtering else ()
        tensors += self.correlating.x.tensors if self.correlating else ()
        stride = self.gather.down.target_stride
        rows = (self.choice.images - 1) * self.height + min(self.height, self.choice.band * stride)
        first = (block.image * self.height + block.row * stride) * self.width
        own = pixels_of(self.k, dict.fromkeys(tensors), first, rows * self.width, channel, self.choice.chunk)
        return self.stage.regions(block, channel) + own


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
