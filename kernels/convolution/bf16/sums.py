"""The buffer in which a bf16 weight gradient accumulates, and the kernel that adds its pieces up in a fixed order."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from fusefleet.kernels.codegen.buffer import Buffer
from fusefleet.kernels.codegen.emitter import Emitter
from fusefleet.kernels.codegen.values import Index, Pointer, Value, ceil_div, round_up
from fusefleet.kernels.convolution.bf16.layout import Run, Terms
from fusefleet.kernels.convolution.geometry import Gather
from fusefleet.kernels.convolution.shape import Choice, ConvShape
from fusefleet.kernels.microkernels.base import GROUP


@dataclass(frozen=True)
class Sums:
    """[split, part, chunk of the source, target channel, term]. A work item owns some chunks of one (split, part).

    The gradient is that of a gather's weights. Usually it is the input gradient's gather: `dy` is the source that the
    taps shift, and `x` is the target. But an image's few channels fill a tile only as a source, so they swap roles.
    """

    shape: ConvShape
    backward: bool
    choice: Choice

    @cached_property
    def terms(self) -> Terms:
        return Terms(Gather.of(self.shape, self.backward), self.choice.chunk)

    @property
    def rows(self) -> int:
        """The target channels of a part."""
        return self.choice.part * self.choice.rows * GROUP

    @property
    def parts(self) -> int:
        return ceil_div(self.terms.gather.width, self.rows)

    @property
    def chunks(self) -> int:
        return ceil_div(self.terms.gather.depth, self.choice.chunk)

    @property
    def owners(self) -> int:
        """Work items in each split."""
        return self.parts * ceil_div(self.chunks, self.choice.chunks)

    @property
    def is_final(self) -> bool:
        """Whether a work item's sums are complete, so that it can keep them in cache and write the gradient itself."""
        return self.backward and self.choice.splits == 1

    @property
    def busy(self) -> list[int]:
        """The phases that have taps."""
        return [index for index, runs in enumerate(self.terms.runs) if runs]

    def busy_phases(self, k: Emitter) -> Iterator[Value]:
        for number in k.range(len(self.busy)):
            yield k.scalar(k.table(self.busy) + number)

    @cached_property
    def columns(self) -> list[tuple[int, Run, int]]:
        """(phase, run, piece of the run) for each group of columns. A phase repeats its last to fill its tiles."""
        found = []
        for phase, runs in enumerate(self.terms.runs):
            own = [(phase, run, piece) for run in runs for piece in range(self.terms.pieces(runs, GROUP))]
            if self.choice.chunk > GROUP:  # the taps of one group of channels share their cache lines
                own.sort(key=lambda column: column[2])
            found += own + own[-1:] * (-len(own) % self.choice.vectors)
        return found

    @property
    def pitch(self) -> int:
        """Elements from one row to the next: an odd number of cache lines."""
        return (len(self.columns) | 1) * GROUP

    @property
    def item_size(self) -> int:
        return self.choice.chunks * self.rows * self.pitch

    def buffer(self) -> Buffer:
        return Buffer(self.choice.splits * self.owners * self.item_size + GROUP)

    @cached_property
    def taps(self) -> list[tuple[int, int]]:
        """For each tap: the column of its first channel, or −1 if it has none, and the step to its next group."""
        found = [(-1, 0)] * self.shape.taps
        for index, (phase, run, piece) in reversed(list(enumerate(self.columns))):
            for j, tap in enumerate(run.taps if piece == 0 else ()):
                place = index * GROUP + j * self.terms.pitch
                found[tap] = place, len(self.terms.runs[phase]) * GROUP
        return found

    def collect(
        self, k: Emitter, sums: Pointer, gradient: Pointer, channel: Value, filters: tuple[Index, Index]
    ) -> None:
        """Adds the splits for one channel and a range of filters, and writes them in the weights' layout."""
        shape, (places, steps) = self.shape, (k.table(column) for column in zip(*self.taps, strict=True))
        for tap in k.range(shape.taps):
            place, step = k.scalar(places + tap), k.scalar(steps + tap)
            row = gradient + (tap * shape.channels + channel) * shape.filters
            for first in k.range(*filters, k.lanes):
                mask, total = k.channels(first, 1, shape.filters)[0].mask, k.variable(k.vector())
                for split in k.range((place >= 0).choose(self.choice.splits, 0)):
                    start = sums + split * (self.owners * self.item_size) + place
                    total.value += self._load(k, start, step, channel, first, mask)
                k.check(total.value)
                k.prefetch(row + first + 2 * shape.filters)
                k.store(row + first, total.value, mask)

    def _load(self, k: Emitter, start: Pointer, step: Value, channel: Value, first: Value, mask: Value | None) -> Value:
        """Loads the sums of one channel for a vector of filters."""
        if self.backward:
            at = start + self._offset(channel, first, step)
            k.prefetch(at + 2 * self.pitch)
            return k.load(at, mask)
        value, last = k.vector(), self.shape.filters - 1
        for lane in range(k.lanes):
            row = (first + lane < last).choose(first + lane, last)
            value = value.with_lane(lane, k.scalar(start + self._offset(row, channel, step)))
        return value

    def _offset(self, target: Value, source: Value, step: Value) -> Value:
        choice = self.choice
        chunk = target // self.rows * round_up(self.chunks, choice.chunks) + source // choice.chunk
        column = source % choice.chunk // GROUP * step + source % choice.chunk % GROUP
        return (chunk * self.rows + target % self.rows) * self.pitch + column


@dataclass(frozen=True)
class CollectPairs:
    layout: Sums
    sums: Buffer
    gradient: Buffer

    def emit(self, k: Emitter) -> None:
        for channel in k.share(self.layout.shape.channels):
            self.layout.collect(k, k[self.sums], k[self.gradient], channel, (0, self.layout.shape.filters))
