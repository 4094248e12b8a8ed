"""Prefetching, spread thinly through the arithmetic, so that memory and the vector units work at once."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from fusefleet.kernels.codegen.emitter import Emitter
from fusefleet.kernels.codegen.values import ITEM_BYTES, LINE, Index, Pointer, Value, ceil_div
from fusefleet.kernels.sources import Tensor


@dataclass(frozen=True)
class Region:
    """`runs` runs of `length` elements, `pitch` apart, fetched over `turns` tiles of which this is number `turn`."""

    start: Pointer
    length: int
    runs: int = 1
    pitch: int = 0
    turn: Index = 0
    turns: int = 1

    def fetch(self, k: Emitter, moment: Value, moments: int) -> None:
        """Fetches the lines that fall to this one of a tile's `moments`."""
        size = ITEM_BYTES[self.start.dtype]
        whole = self.runs == 1 or self.length >= self.pitch
        run = ceil_div((self.length + (self.runs - 1) * self.pitch if whole else self.length) * size, LINE)
        lines = run if whole else run * self.runs
        if self.turns == 1:  # this very tile needs it, so leave time for it to arrive
            moments = ceil_div(moments * 2, 3)
        each = ceil_div(lines, moments * self.turns)
        if not whole:  # whole runs at a time, or equal parts of one
            each = next(n for n in range(each, each + run) if n % run == 0 or run % n == 0)
        first = (moment + self.turn * moments) * each
        with k.when(first < lines):
            at = self.start.view("u8") + (
                first * LINE if whole else first // run * (self.pitch * size) + first % run * LINE
            )
            if whole and each > 8:
                for line in k.range(each):
                    k.prefetch(at + line * LINE)
            else:
                for n in range(each):
                    k.prefetch(at + (n * LINE if whole else n // run * self.pitch * size + n % run * LINE))


class Pace:
    """Spreads the fetching of some regions evenly over several loops, which together tick about `ticks` times."""

    GAP = 4  # ticks between fetches

    def __init__(self, k: Emitter, regions: list[Region], ticks: int) -> None:
        self._k, self._regions, self._moments = k, regions, ceil_div(ticks, self.GAP)
        self._clock, self._moment = k.variable(k.constant(0)), k.variable(k.constant(0))

    def tick(self) -> None:
        self._clock.value += 1
        with self._k.when((self._clock.value % self.GAP).equals(0)):
            self.fetch()

    def fetch(self) -> None:
        """Counts as `GAP` ticks."""
        for region in self._regions:
            region.fetch(self._k, self._moment.value, self._moments)
        self._moment.value += 1


def pixels_of(
    k: Emitter, tensors: Iterable[Tensor], first: Index, count: int, channel: Index, channels: int, step: int = 1
) -> list[Region]:
    """Some channels of `count` pixels, `step` apart, of each tensor."""
    return [Region(t.at(k, first, channel), min(channels, t.channels), count, step * t.pitch) for t in tensors]


def spread(regions: Iterable[Region], turn: Index, turns: int) -> list[Region]:
    return [replace(region, turn=turn, turns=turns) for region in regions]
