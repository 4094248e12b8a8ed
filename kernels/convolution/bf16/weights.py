"""The weight gradient. A tile is target channels by the source's taps and channels, and its depth is a block's points.

Each point of the block's first half shares a word with its twin in the second. A tap moves both alike, so it is
still one offset, and a batch of one fills the unit as well as any.
"""

import itertools
from dataclasses import dataclass
from functools import partial

from fusefleet.kernels.codegen.bf16 import pairs
from fusefleet.kernels.codegen.emitter import Emitter
from fusefleet.kernels.codegen.kernel import Buffer
from fusefleet.kernels.codegen.values import Index, Pointer, Value, ceil_div, minimum, round_up
from fusefleet.kernels.convolution.bf16.layout import Flat
from fusefleet.kernels.convolution.bf16.staging import Stage, copy_cycles, copy_pixels
from fusefleet.kernels.convolution.bf16.sums import Sums
from fusefleet.kernels.convolution.geometry import Block, Blocks
from fusefleet.kernels.microkernels import UNITS
from fusefleet.kernels.microkernels.base import GROUP, Product
from fusefleet.kernels.prefetch import Pace, Region, pixels_of, spread
from fusefleet.kernels.sources import Source
from fusefleet.kernels.transpose import transposed

_SQUARE, _PAIR = 130, 3  # cycles to transpose 16 by 16 words, and to pair 16


class Correlator:
    """Makes both operands from plain staged pixels, and multiplies them.

    A is [phase, group of target channels, 16 points, channel, point]. B is [group of source channels, pixel, channel].
    """

    def __init__(self, k: Emitter, layout: Sums, flat: Flat) -> None:
        self.k, self.layout, self.flat, self.unit = k, layout, flat, UNITS[layout.choice.unit]
        self.half = round_up(ceil_div(flat.points, 2), GROUP)
        self._pitch, self._groups = min(flat.terms.pitch, GROUP), ceil_div(flat.terms.channels, GROUP)
        self._lines = ceil_div((self.half * flat.stride + flat.halo) * self._pitch, GROUP)  # of B's group, in a plane
        self._turn = int(layout.choice.rows * layout.choice.vectors * self.unit.depth * self.unit.cycles)
        self._group = flat.planes * flat.plane * self._pitch + GROUP
        self._a = k.scratch(len(flat.terms.runs) * layout.rows * self.half, "bf16x2")
        self._b = k.scratch(self._groups * self._group, "bf16x2")
        self._tiles, self._steps = len(layout.columns) // layout.choice.vectors, 2 * self.half // self.unit.depth

    @property
    def cycles(self) -> int:
        """Roughly, of `transpose` and `add` for a block."""
        squares = len(self.layout.busy) * self.layout.rows * self.half // GROUP**2
        pairing = self.flat.planes * self._lines * self._groups * _PAIR * (self._groups >= 4)
        return squares * _SQUARE + pairing + self.layout.choice.part * self._tiles * (self._steps + 1) * self._turn

    def transpose(self, plain: Pointer, pitch: int, phase: Index, first: Index, groups: Index, pace: Pace) -> None:
        """Takes some groups of the target's channels into A, from [point, pitch]."""
        k, plain = self.k, plain.view("u16")
        for point in k.range(0, self.half, k.lanes):
            for channel in k.range(0, groups * GROUP, k.lanes):
                with k.when((point % GROUP + channel % GROUP).equals(0)):
                    pace.spend(_SQUARE)
                start = plain + point * pitch + channel
                rows = [
                    pairs(k.load(start + i * pitch), k.load(start + (i + self.half) * pitch)) for i in range(k.lanes)
                ]
                group = phase * (self.layout.rows // GROUP) + first + channel // GROUP
                at = self._a + (group * self.half + point // GROUP * GROUP + channel % GROUP) * GROUP + point % GROUP
                for i, row in enumerate(transposed(rows)):
                    k.store(at + i * GROUP, row)

    def add(self, staged: Pointer, sums: Pointer, add: Value, pace: Pace) -> None:
        """Multiplies A by this staged chunk of the source, on top of what `sums` hold if `add`."""
        k, layout, flat, choice = self.k, self.layout, self.flat, self.layout.choice
        self._pair(staged.view("u16"), pace)
        step = self._group if self._groups > 1 else GROUP  # from one piece of a run to the next
        offsets = k.table(
            [flat.pixel(0, run.row, run.column) * self._pitch + piece * step for _, run, piece in layout.columns]
        )
        phases, words = k.table([phase for phase, *_ in layout.columns]), self.unit.depth // 2
        for row in k.range(0, layout.rows, choice.rows * GROUP):
            for column in k.range(0, len(layout.columns), choice.vectors):
                product = Product(
                    rows=choice.rows,
                    steps=self._steps,
                    a=self._a + (k.scalar(phases + column) * layout.rows + row) * self.half,
                    a_pitch=GROUP,
                    a_group=GROUP * self.half,
                    a_offset=lambda step: step * words // GROUP * GROUP**2 + step * words % GROUP,
                    b=[self._b + k.scalar(offsets + column + j) for j in range(choice.vectors)],
                    b_pitch=flat.stride * self._pitch,
                    b_step=flat.stride * self._pitch * words,
                    c=sums + row * layout.pitch + column * GROUP,
                    c_pitch=layout.pitch,
                    add=add,
                    passing="a",
                )
                self.unit.multiply(k, product, partial(self._fetch, pace, product.c + choice.vectors * GROUP))
            k.poll()

    def _fetch(self, pace: Pace, sums: Pointer, turn: Value) -> None:
        """One turn's share of the next block, and of the next tile's `sums` if L2 cannot keep them."""
        k, layout, choice = self.k, self.layout, self.layout.choice
        pace.spend(self._turn)
        if layout.item_size * 4 > k.target.l2_bytes // 3:
            rows = ceil_div(choice.rows * GROUP, self._steps + 1)
            with k.when(turn * rows < choice.rows * GROUP):
                for row, group in itertools.product(range(rows), range(choice.vectors)):
                    k.prefetch(sums + turn * (rows * layout.pitch) + (row * layout.pitch + group * GROUP))

    def _pair(self, staged: Pointer, pace: Pace) -> None:
        k, flat, pitch = self.k, self.flat, max(self.flat.terms.pitch, GROUP)
        twin = self.half * flat.stride * flat.terms.pitch
        for plane in k.range(flat.planes):
            source, target = (
                staged + plane * (flat.plane * flat.terms.pitch),
                self._b + plane * (flat.plane * self._pitch),
            )
            for line in k.range(self._lines):
                if self._groups >= 4:
                    pace.spend(self._groups * _PAIR)
                for channel in range(0, self._groups * GROUP, k.lanes):
                    at = source + line * pitch + channel
                    place = line * GROUP + (channel // GROUP * self._group + channel % GROUP)
                    k.store(target + place, pairs(k.load(at), k.load(at + twin)))


@dataclass(frozen=True)
class WeightPairs:
    layout: Sums
    source: Source
    target: Source  # what stands in the place of the gather's target
    result: Buffer  # the gradient itself if the layout `is_final`, and else the sums that `CollectPairs` takes

    def emit(self, k: Emitter) -> None:
        with UNITS[self.layout.choice.unit].session(k):
            _Nest(k, self).emit()


class _Nest:
    """for split, part and some chunks → block → chunk → tile"""

    def __init__(self, k: Emitter, kernel: WeightPairs) -> None:
        self.k, self.layout, self.target, self.result = k, kernel.layout, kernel.target, k[kernel.result]
        self.choice, self.gather = self.layout.choice, self.layout.terms.gather
        self.flat = Flat(self.layout.terms, kernel.source.shape[:2], self.choice.images, self.choice.band)
        self.stage, self.correlator = Stage(k, kernel.source, self.flat), Correlator(k, self.layout, self.flat)
        self.width = max(n for n in (16, 32, 48, 64) if self.layout.rows % n == 0)  # target channels staged at a time
        self.plain = k.scratch(2 * self.correlator.half * self.width, "bf16")
        k.clear(self.plain, 2 * self.correlator.half * self.width)

    def emit(self) -> None:
        k, layout, choice = self.k, self.layout, self.choice
        blocks = Blocks(k, k.batch, self.gather.down.points, choice.images, choice.band)
        across = layout.owners // layout.parts
        copying = (
            len(self.layout.busy)
            * choice.images
            * choice.band
            * layout.rows
            // self.width
            * copy_cycles(k, self.target, self.flat.span, self.width)
        )
        cycles = self.stage.cycles + self.correlator.cycles + copying // choice.chunks
        for item in k.share(choice.splits * layout.owners):
            split, row, first_chunk = (
                item // layout.owners,
                item % layout.owners // across * layout.rows,
                item % across * choice.chunks,
            )
            first, last = (blocks.count * (split + i) // choice.splits for i in (0, 1))
            sums = k.scratch(layout.item_size + GROUP) if layout.is_final else self.result + item * layout.item_size
            chunks = minimum(layout.chunks - first_chunk, choice.chunks)
            with k.when(first.equals(last)):
                k.clear(sums, layout.item_size)
            for index in k.range(first, last):
                for chunk in k.range(chunks):
                    ends = (chunk + 1).equals(chunks)
                    following = (
                        blocks[ends.choose(index + 1, index)],
                        (first_chunk + ends.choose(0, chunk + 1)) * choice.chunk,
                    )
                    ahead = self.stage.regions(*following) + spread(
                        self._regions(blocks[index + 1], row), chunk, choice.chunks
                    )
                    pace = Pace(k, ahead, cycles)
                    with k.when(chunk.equals(0)):
                        self._take_target(blocks[index], row, pace)
                    self.stage.fill(blocks[index], (first_chunk + chunk) * choice.chunk, pace)
                    self.correlator.add(
                        self.stage.memory, sums + chunk * (layout.rows * layout.pitch), index > first, pace
                    )
            if layout.is_final:
                filters = (
                    first_chunk * choice.chunk,
                    minimum((first_chunk + chunks) * choice.chunk, layout.shape.filters),
                )
                for channel in k.range(row, minimum(row + layout.rows, layout.shape.channels)):
                    layout.collect(k, sums + item * -layout.item_size, self.result, channel, filters)

    def _take_target(self, block: Block, first: Value, pace: Pace) -> None:
        k, flat, g, (height, width, _) = self.k, self.flat, self.gather, self.target.shape
        for phase in self.layout.busy_phases(k):
            top, left = (k.scalar(k.table([both[axis].offset for both in g.phases]) + phase) for axis in (0, 1))
            for channel in k.range(0, self.layout.rows, self.width):
                for line in k.range(flat.images * flat.band):
                    image, row, _ = flat.locate(line * flat.span)
                    row, sample = (block.row + row) * g.down.target_stride + top, block.image + image
                    at, count = self.plain + line * (flat.span * self.width), k.variable(k.constant(0))
                    with k.when((row < height) & (image < block.images)):
                        count.value = ceil_div(width - left, g.across.target_stride)
                        pixels = (sample * height + row) * width + left, count.value, g.across.target_stride
                        channels = first + channel, self.width
                        copy_pixels(k, self.target, sample, pixels, channels, at, self.width, pace, self._overruns)
                    for point in k.range(count.value, flat.span):
                        k.clear(at + point * self.width, self.width)
                self.correlator.transpose(self.plain, self.width, phase, channel // GROUP, self.width // GROUP, pace)

    @property
    def _overruns(self) -> bool:
        return self.gather.width % self.layout.rows > 0

    def _regions(self, block: Block, channel: Value) -> list[Region]:
        """What `_take_target` will read, and on a map that is sampled somewhat more."""
        (height, width, _), stride = self.target.shape, self.gather.down.target_stride
        count = ((self.flat.images - 1) * height + min(height, self.flat.band * stride)) * width
        first = (block.image * height + block.row * stride) * width
        step = self.gather.across.target_stride if len(self.layout.busy) == 1 else 1
        return pixels_of(self.k, self.target.tensors, first, ceil_div(count, step), channel, self.layout.rows, step)
