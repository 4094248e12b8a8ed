"""A block's share of a weight gradient. A tile is target channels by source taps and channels, summed over points.

Point i of the block's first half shares a word with point i of its second half. A tap shifts both equally, so it is
still one offset, and a batch of one fills the unit as well as a large batch does.
"""

import itertools
from functools import partial

from fusefleet.kernels.codegen.bf16 import pairs
from fusefleet.kernels.codegen.emitter import Emitter
from fusefleet.kernels.codegen.values import Index, Pointer, Value, ceil_div, round_up
from fusefleet.kernels.convolution.bf16.layout import Flat
from fusefleet.kernels.convolution.bf16.sums import Sums
from fusefleet.kernels.microkernels import UNITS
from fusefleet.kernels.microkernels.base import GROUP, Product
from fusefleet.kernels.prefetch import Pace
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
        """The rough cycles of `transpose` and `add` for one block."""
        squares = len(self.layout.busy) * self.layout.rows * self.half // GROUP**2
        pairing = self.flat.planes * self._lines * self._groups * _PAIR * (self._groups >= 4)
        return squares * _SQUARE + pairing + self.layout.choice.part * self._tiles * (self._steps + 1) * self._turn

    def transpose(self, plain: Pointer, pitch: int, phase: Index, first: Index, groups: Index, pace: Pace) -> None:
        """Transposes some groups of the target's channels from `plain` [point, pitch] into A."""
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
        firsts = [flat.pixel(0, run.slab, run.row, run.column) * self._pitch for _, run, _ in layout.columns]
        offsets = k.table([first + piece * step for first, (*_, piece) in zip(firsts, layout.columns, strict=True)])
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
                    streamed="a",
                )
                self.unit.multiply(k, product, partial(self._fetch, pace, product.c + choice.vectors * GROUP))
            k.poll()

    def _fetch(self, pace: Pace, sums: Pointer, turn: Value) -> None:
        """Prefetches one turn's share of the next block, and of the next tile's `sums` if they do not stay in L2."""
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
            source = staged + plane * (flat.plane * flat.terms.pitch)
            target = self._b + plane * (flat.plane * self._pitch)
            for line in k.range(self._lines):
                if self._groups >= 4:
                    pace.spend(self._groups * _PAIR)
                for channel in range(0, self._groups * GROUP, k.lanes):
                    at = source + line * pitch + channel
                    place = line * GROUP + (channel // GROUP * self._group + channel % GROUP)
                    k.store(target + place, pairs(k.load(at), k.load(at + twin)))
