"""Rounds weights to bf16 and packs them as a microkernel's B: [panel, step, group of columns, word, column].

The forward pass's packing also applies the solver's pending update, so each weight makes one trip from memory for both.
"""

from dataclasses import dataclass
from functools import cached_property

from fusefleet.kernels.codegen.bf16 import narrowed, pairs, words
from fusefleet.kernels.codegen.buffer import Buffer
from fusefleet.kernels.codegen.emitter import Emitter
from fusefleet.kernels.codegen.values import I32, Pointer, Value, ceil_div, minimum
from fusefleet.kernels.convolution.bf16.layout import Terms
from fusefleet.kernels.convolution.geometry import Gather
from fusefleet.kernels.convolution.shape import Choice, ConvShape
from fusefleet.kernels.microkernels import UNITS
from fusefleet.kernels.microkernels.base import GROUP
from fusefleet.kernels.solver import Update
from fusefleet.kernels.transpose import transposed

_CHANNELS = 16  # in a work item


@dataclass(frozen=True)
class Panels:
    shape: ConvShape
    backward: bool  # for the input gradient: channels and filters change places
    choice: Choice

    @cached_property
    def terms(self) -> Terms:
        gather = Gather.of(self.shape, self.backward)
        return Terms(gather, gather.depth)

    @property
    def depth(self) -> int:
        return UNITS[self.choice.unit].depth

    @property
    def width(self) -> int:
        return self.choice.vectors * GROUP

    @property
    def count(self) -> int:
        return ceil_div(self.terms.gather.width, self.width)

    @property
    def step_size(self) -> int:
        return self.depth // 2 * self.width

    @property
    def size(self) -> int:
        """The size of one panel, in words."""
        return sum(self.terms.steps(self.depth)) * self.step_size

    def buffer(self) -> Buffer:
        return Buffer(self.count * self.size, "bf16x2")

    @cached_property
    def taps(self) -> list[tuple[int, int, int, int]]:
        """For each tap: its run's first step, the steps between that run's pieces, and its own range of the run.

        The range includes the zero padding after the tap's channels. On a tiny map, a tap's range may be empty.
        """
        terms, found, done = self.terms, [(0, 0, 0, 0)] * self.shape.taps, 0
        for runs, steps in zip(terms.runs, terms.steps(self.depth), strict=True):
            for index, run in enumerate(runs):
                ends = [j * terms.pitch for j in range(len(run.taps))] + [terms.pieces(runs, self.depth) * self.depth]
                for j, tap in enumerate(run.taps):
                    found[tap] = done + index, len(runs), ends[j], ends[j + 1]
            done += steps
        return found


@dataclass(frozen=True)
class PackPairs:
    panels: Panels
    weights: Buffer
    packed: Buffer
    update: Update | None = None

    def emit(self, k: Emitter) -> None:
        panels = self.panels
        longest = max(end - start for *_, start, end in panels.taps)
        pieces = ceil_div(panels.count * panels.width if panels.backward else longest, _CHANNELS)
        for item in k.share(panels.shape.taps * pieces):
            tap = item // pieces
            tap_layout = [k.scalar(k.table(column) + tap) for column in zip(*panels.taps, strict=True)]
            (self._transposed if panels.backward else self._straight)(k, tap, item % pieces * _CHANNELS, tap_layout)

    def _straight(self, k: Emitter, tap: Value, first: Value, tap_layout: list[Value]) -> None:
        panels, shape, (*_, start, end) = self.panels, self.panels.shape, tap_layout
        if self.update:
            rows = (tap * shape.channels + minimum(channel, shape.channels) for channel in (first, first + _CHANNELS))
            self.update.apply(k, *(row * shape.filters for row in rows))
        for column in k.range(0, panels.count * panels.width, k.lanes):
            for channel in k.range(first, minimum(first + _CHANNELS, end - start), 2):
                word = pairs(*(self._load(k, tap, channel + i, column) for i in (0, 1)))
                k.store(self._place(k, tap_layout, channel, column), word)

    def _transposed(self, k: Emitter, tap: Value, first: Value, tap_layout: list[Value]) -> None:
        *_, start, end = tap_layout
        whole = all((end - start) % (2 * k.lanes) == 0 for *_, start, end in self.panels.taps)
        for channel in k.range(first, first + _CHANNELS, k.lanes):
            for column in k.range(0, end - start, 2 * k.lanes):
                rows = []
                for i in range(k.lanes):
                    low, high = (self._load(k, tap, channel + i, column + half * k.lanes) for half in (0, 1))
                    rows.append(words(low.shuffle(high, list(range(2 * k.lanes)))))
                # The next item's weights follow this one's in memory, and are fetched in order.
                following = (tap * self.panels.shape.channels + channel + _CHANNELS) * self.panels.shape.filters
                for offset in range(0, 2 * k.lanes * k.lanes, 16):
                    k.prefetch(k[self.weights] + following + column * k.lanes + offset)
                for i, row in enumerate(transposed(rows)):
                    with k.when(whole or column + 2 * i < end - start):
                        k.store(self._place(k, tap_layout, column + 2 * i, channel), row)

    def _load(self, k: Emitter, tap: Value, channel: Value, column: Value) -> Value:
        """A vector of filters as bf16, which is zero past the last filter and past the last channel."""
        shape = self.panels.shape
        mask = None
        if shape.channels % 64 or shape.filters % 64 or 64 % self.panels.width:
            # One comparison, as LLVM miscompiles a load that it must split if the mask is a flag AND a constant.
            mask = k.lane_numbers() < (channel < shape.channels).choose(shape.filters - column, 0).to(I32)
        return narrowed(k, k.load(k[self.weights] + (tap * shape.channels + channel) * shape.filters + column, mask))

    def _place(self, k: Emitter, tap_layout: list[Value], depth: Value, column: Value) -> Pointer:
        panels, (first_step, runs, start, _) = self.panels, tap_layout
        step, word = first_step + (start + depth) // panels.depth * runs, (start + depth) % panels.depth // 2
        group = column % panels.width // GROUP * (panels.depth // 2)
        return (
            k[self.packed]
            + column // panels.width * panels.size
            + step * panels.step_size
            + (group + word) * GROUP
            + column % GROUP
        )
