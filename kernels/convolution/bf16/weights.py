"""The weight gradient on its own, for layers whose sums are too large for each thread to have them all."""

from dataclasses import dataclass

from fusefleet.kernels.codegen.buffer import Buffer
from fusefleet.kernels.codegen.emitter import Emitter
from fusefleet.kernels.codegen.values import Pointer, Value, ceil_div, minimum
from fusefleet.kernels.convolution.bf16.correlator import Correlator
from fusefleet.kernels.convolution.bf16.layout import Flat
from fusefleet.kernels.convolution.bf16.staging import PairedStage, copy_cycles, copy_pixels
from fusefleet.kernels.convolution.bf16.sums import Sums
from fusefleet.kernels.convolution.geometry import Block, Blocks
from fusefleet.kernels.microkernels import UNITS
from fusefleet.kernels.microkernels.base import GROUP
from fusefleet.kernels.prefetch import Pace, Region, pixels_of, spread
from fusefleet.kernels.sources import Source


@dataclass(frozen=True)
class WeightPairs:
    layout: Sums
    source: Source
    target: Source  # the other operand: `x` if the layout is `backward`, and else `dy`
    result: Buffer  # the gradient itself if the layout `is_final`, and else the sums that `CollectPairs` takes

    def emit(self, k: Emitter) -> None:
        with UNITS[self.layout.choice.unit].session(k):
            _Nest(k, self).emit()


class _Nest:
    """for split, part and some chunks → block → chunk → tile"""

    def __init__(self, k: Emitter, kernel: WeightPairs) -> None:
        self.k, self.layout, self.target, self.result = k, kernel.layout, kernel.target, k[kernel.result]
        self.choice, self.gather = self.layout.choice, self.layout.terms.gather
        self.flat = Flat(self.layout.terms, self.choice.images, self.choice.band)
        self.stage, self.correlator = PairedStage(k, kernel.source, self.flat), Correlator(k, self.layout, self.flat)
        self.blocks = Blocks(k, self.gather, self.choice.images, self.choice.band)
        self.width = max(n for n in (16, 32, 48, 64) if self.layout.rows % n == 0)  # target channels staged at a time
        self.plain = k.scratch(2 * self.correlator.half * self.width, "bf16")
        k.clear(self.plain, 2 * self.correlator.half * self.width)

    def emit(self) -> None:
        k, layout, choice = self.k, self.layout, self.choice
        across = layout.owners // layout.parts
        for item in k.share(choice.splits * layout.owners):
            row, first_chunk = item % layout.owners // across * layout.rows, item % across * choice.chunks
            chunks = first_chunk, minimum(first_chunk + choice.chunks, layout.chunks)
            first, last = (self.blocks.count * (item // layout.owners + i) // choice.splits for i in (0, 1))
            sums = k.scratch(layout.item_size + GROUP) if layout.is_final else self.result + item * layout.item_size
            with k.when(first.equals(last)):
                k.clear(sums, layout.item_size)
            for index in k.range(first, last):
                self._block(index, row, chunks, sums, index > first)
            if layout.is_final:
                filters = chunks[0] * choice.chunk, minimum(chunks[1] * choice.chunk, layout.shape.filters)
                origin = sums + item * -layout.item_size  # where a buffer of all the items' sums would start
                for channel in k.range(row, minimum(row + layout.rows, layout.shape.channels)):
                    layout.collect(k, origin, self.result, channel, filters)

    def _block(self, index: Value, row: Value, chunks: tuple[Value, Value], sums: Pointer, add: Value) -> None:
        k, layout, choice, (first, last) = self.k, self.layout, self.choice, chunks
        lines = len(layout.busy) * choice.images * choice.band * layout.rows // self.width
        copying = lines * copy_cycles(k, self.target, self.flat.span, self.width)
        cycles = self.stage.cycles + self.correlator.cycles + copying // choice.chunks
        for chunk in k.range(first, last):
            ends = (chunk + 1).equals(last)
            following = self.blocks[ends.choose(index + 1, index)]
            ahead = self.stage.regions(following, ends.choose(first, chunk + 1) * choice.chunk)
            ahead += spread(self._regions(self.blocks[index + 1], row), chunk - first, choice.chunks)
            pace = Pace(k, ahead, cycles)
            with k.when(chunk.equals(first)):
                self._take_target(self.blocks[index], row, pace)
            self.stage.fill(self.blocks[index], chunk * choice.chunk, pace)
            self.correlator.add(self.stage.memory, sums + (chunk - first) * (layout.rows * layout.pitch), add, pace)

    def _take_target(self, block: Block, first: Value, pace: Pace) -> None:
        k, flat, g = self.k, self.flat, self.gather
        height, width = g.down.target_size, g.across.target_size
        for phase in self.layout.busy_phases(k):
            front, top, left = (k.scalar(k.table([one[axis].offset for one in g.phases]) + phase) for axis in range(3))
            for channel in k.range(0, self.layout.rows, self.width):
                for line in k.range(flat.images * flat.band):
                    image, row, _ = flat.locate(line * flat.span)
                    row = (block.row + row) * g.down.target_stride + top
                    sample, plane, exists = block.target(g.deep, image, front)
                    at, count = self.plain + line * (flat.span * self.width), k.variable(k.constant(0))
                    with k.when((row < height) & (image < block.images) & exists):
                        count.value = ceil_div(width - left, g.across.target_stride)
                        pixels = (plane * height + row) * width + left, count.value, g.across.target_stride
                        channels = first + channel, self.width
                        copy_pixels(k, self.target, sample, pixels, channels, at, self.width, pace, self._overruns)
                    for point in k.range(count.value, flat.span):
                        k.clear(at + point * self.width, self.width)
                self.correlator.transpose(self.plain, self.width, phase, channel // GROUP, self.width // GROUP, pace)

    @property
    def _overruns(self) -> bool:
        return self.gather.width % self.layout.rows > 0

    def _regions(self, block: Block, channel: Value) -> list[Region]:
        """The memory that `_take_target` will read. With a stride, it may cover somewhat more."""
        deep, down, across = self.gather.axes
        height, planes = down.target_size, (self.flat.images - 1) * deep.target_stride
        count = (planes * height + min(height, self.flat.band * down.target_stride)) * across.target_size
        first, _ = block.pixels(self.gather)
        step = self.gather.across.target_stride if len(self.layout.busy) == 1 else 1
        return pixels_of(self.k, self.target.tensors, first, ceil_div(count, step), channel, self.layout.rows, step)
