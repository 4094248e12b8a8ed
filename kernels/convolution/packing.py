"""Packs weights into the panels that the tiles read, just before the pass that needs them.

No packed copy outlives its pass. The forward pass's packing also applies the solver's pending update, so that each
weight makes one trip from memory for both.
"""

import itertools
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass

from fusefleet.kernels.codegen.bf16 import paired_halves, rounded
from fusefleet.kernels.codegen.buffer import Buffer
from fusefleet.kernels.codegen.emitter import Emitter
from fusefleet.kernels.codegen.values import I32, Pointer, Value, ceil_div, minimum, round_up
from fusefleet.kernels.convolution.geometry import Gather
from fusefleet.kernels.convolution.scheme import Scheme
from fusefleet.kernels.convolution.shape import Choice, ConvShape
from fusefleet.kernels.convolution.transforms import to_points
from fusefleet.kernels.solver import Update
from fusefleet.kernels.transpose import transposed

_CHANNELS = 4  # in a work item of the forward packing, if there are enough for all the threads
_SMALL = 256 * 256  # channels × filters


def packed_buffer(shape: ConvShape, backward: bool, choice: Choice, lanes: int) -> Buffer:
    gather, scheme = Gather.of(shape, backward), Scheme.of(shape, choice, backward)
    planes = len(scheme.products) * scheme.terms if choice.winograd else gather.taps
    steps = round_up(gather.depth, choice.chunk) // (1 + choice.paired)
    size = planes * (steps * round_up(gather.width, choice.vectors * lanes) + plane_gap(choice))
    return Buffer(size, "bf16x2" if choice.paired else "f32")


def plane_gap(choice: Choice) -> int:
    """One cache line of padding between Winograd's planes, which are written together and would share cache sets."""
    return 16 if choice.winograd else 0


@dataclass(frozen=True)
class Pack:
    shape: ConvShape
    backward: bool  # for the input gradient: channels and filters change places
    choice: Choice
    weights: Buffer
    packed: Buffer
    to_bf16: bool = False
    update: Update | None = None

    @property
    def gather(self) -> Gather:
        return Gather.of(self.shape, self.backward)

    @property
    def scheme(self) -> Scheme:
        return Scheme.of(self.shape, self.choice, self.backward)

    def emit(self, k: Emitter) -> None:
        (self._transposed if self.backward else self._straight)(k)

    def _straight(self, k: Emitter) -> None:
        shape, width = self.shape, self.choice.vectors * k.lanes
        each = (k.threads * (4 * _CHANNELS) > self._depth).choose(1, k.constant(_CHANNELS))
        for item in k.share((each + (self._depth - 1)) // each):
            first, last = item * each, minimum(item * each + each, self._depth)
            if self.update:
                for tap in k.range(shape.taps):
                    rows = (tap * shape.channels + minimum(channel, shape.channels) for channel in (first, last))
                    self.update.apply(k, *(row * shape.filters for row in rows))
            for term, taps in self._tap_sets(k):
                for channel in k.range(first, last):
                    for column in k.range(0, round_up(shape.filters, width), k.lanes):
                        values = [self._weights(k, term, tap, channel, column) for tap in taps]
                        self._store(k, term, channel, column, values)

    def _transposed(self, k: Emitter) -> None:
        width = self.choice.vectors * k.lanes
        squares = k.scratch(self.shape.plane_taps * k.lanes * k.lanes)
        across = ceil_div(self._depth, k.lanes)
        each = k.lanes if self.shape.channels * self.shape.filters < _SMALL else width  # columns in a work item
        for item in k.share(round_up(self.shape.channels, width) // each * across):
            left, first = item // across * each, item % across * k.lanes
            for term, taps in self._tap_sets(k):
                for column in k.range(left, left + each, k.lanes):
                    for slot in k.range(len(taps)):
                        tap = taps[0] + slot
                        rows = [self._weights(k, term, tap, column + i, first, prefetch=True) for i in range(k.lanes)]
                        for i, row in enumerate(transposed(rows)):
                            k.store(squares + (slot * k.lanes + i) * k.lanes, row)
                    for line in k.range(0, minimum(self._depth - first, k.lanes), 1 + self.choice.paired):
                        starts = [squares + (line + slot * k.lanes) * k.lanes for slot in range(len(taps))]
                        with k.widened(32) if self.choice.paired else nullcontext():  # this line and the next
                            values = [k.load(start) for start in starts]
                        self._store(k, term, first + line, column, values)

    @property
    def _depth(self) -> int:
        return round_up(self.gather.depth, self.choice.chunk)

    def _tap_sets(self, k: Emitter) -> Iterator[tuple[Value, list[Value]]]:
        """Loops over (term, taps). A Winograd term takes all of a plane's taps, and a direct term is a single tap."""
        if self.choice.winograd:
            for term in k.range(self.scheme.terms):
                yield term, [k.constant(tap) for tap in range(self.shape.plane_taps)]
        else:
            yield from ((tap, [tap]) for tap in k.range(self.shape.taps))

    def _weights(
        self, k: Emitter, term: Value, tap: Value, channel: Value, column: Value, prefetch: bool = False
    ) -> Value:
        """As `_load`, for one of a term's taps."""
        if not (self.choice.winograd and self.shape.is_volume):
            return self._load(k, tap, channel, column, prefetch)
        firsts = [plane * self.shape.plane_taps for plane in self.scheme.depth_taps]
        if not self.scheme.depth_m:
            return self._load(k, k.scalar(k.table(firsts) + term) + tap, channel, column, prefetch)
        total = k.vector()
        for first, factors in zip(firsts, self.scheme.depth_matrices.weights.T, strict=True):
            total = k.fma(k.factor(factors, term), self._load(k, tap + first, channel, column, prefetch), total)
        return total

    def _load(self, k: Emitter, tap: Value, channel: Value, column: Value, prefetch: bool) -> Value:
        """A vector of filters, which is zero past the last filter and past the last channel."""
        shape, choice = self.shape, self.choice
        channel_step, column_step = choice.chunk, choice.vectors * k.lanes
        if self.backward:
            channel_step, column_step = column_step, round_up(choice.chunk, k.lanes)
        mask = k.channels(column, 1, shape.filters, column_step)[0].mask
        if shape.channels % channel_step:
            # One comparison, as LLVM miscompiles a load that it must split if the mask is a flag AND a constant.
            mask = k.lane_numbers() < (channel < shape.channels).choose(shape.filters - column, 0).to(I32)
        at = k[self.weights] + (tap * shape.channels + channel) * shape.filters + column
        if prefetch:
            k.prefetch(at + 32)
        value = k.load(at, mask)
        return rounded(k, value) if self.to_bf16 else value

    def _store(self, k: Emitter, term: Value, depth: Value, column: Value, values: list[Value]) -> None:
        choice, gather = self.choice, self.gather
        width = choice.vectors * k.lanes
        panels, panel = ceil_div(gather.width, width), column // width
        at = k[self.packed] + column % width
        if choice.winograd:  # [product, term, panel, depth, width]
            line = width // (1 + choice.paired)  # when `paired`, two lines share one line of words
            plane = panels * gather.depth * line + plane_gap(choice)
            self._transform(
                k, at + (panel * gather.depth + depth) * line + term * plane, self.scheme.terms * plane, values
            )
            return
        starts, counts = [0] * self.shape.taps, [0] * self.shape.taps  # of each tap's place, in chunks
        done = 0
        for phases in gather.phases:
            members = [gather.tap(*tap) for tap in itertools.product(*(phase.taps for phase in phases))]
            for index, tap in enumerate(members):
                starts[tap], counts[tap] = done + index, len(members)
            done += panels * len(members)
        start, count = (k.scalar(k.table(table) + term) for table in (starts, counts))
        run = depth // choice.chunk * done + start + panel * count
        with k.when(count > 0):  # on a tiny map, a tap may reach no pixel
            k.store(at + (run * choice.chunk + depth % choice.chunk) * width, values[0])

    def _transform(self, k: Emitter, at: Pointer, plane: int, taps: list[Value]) -> None:
        for piece in self.scheme.split:
            down, across = to_points(k, piece.down.weights), to_points(k, piece.across.weights)
            columns = [down([taps[tap] for tap in column]) for column in zip(*piece.taps, strict=True)]
            for row, places in zip(zip(*columns, strict=True), piece.planes, strict=True):
                for value, place in zip(across(row), places, strict=True):
                    k.store(at + place * plane, paired_halves(k, value) if self.choice.paired else value)
