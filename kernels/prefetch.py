"""Prefetching, spread thinly through the arithmetic, so that memory and the vector units work at once."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from llvmlite import ir

from fusefleet.kernels.codegen.emitter import Emitter
from fusefleet.kernels.codegen.values import I32, I64, ITEM_BYTES, LINE, Index, Pointer, Value, ceil_div
from fusefleet.kernels.sources import Tensor

_UNROLLED = 8  # more lines than these are fetched in a loop


@dataclass(frozen=True)
class Region:
    """`runs` runs of `length` elements, `pitch` apart, fetched over `turns` tiles of which this is number `turn`."""

    start: Pointer
    length: int
    runs: int = 1
    pitch: int = 0
    turn: Index = 0
    turns: int = 1
    # Prefetch for writing. On AMD, a line that a core with another L3 has read may arrive shared, and stall the store.
    to_write: bool = False

    @property
    def lines(self) -> tuple[int, int]:
        """The cache lines in one run, and in all runs. Runs that touch count as one."""
        size = ITEM_BYTES[self.start.dtype]
        if self.runs == 1 or self.length >= self.pitch:
            run = ceil_div((self.length + (self.runs - 1) * self.pitch) * size, LINE)
            return run, run
        run = ceil_div(self.length * size, LINE)
        return run, run * self.runs

    def fetch(self, k: Emitter, moment: Value, moments: int) -> None:
        """Prefetches the share of lines for `moment`, one of the `moments` in a tile at which prefetches are issued."""
        size, (run, lines) = ITEM_BYTES[self.start.dtype], self.lines
        whole = run == lines
        if self.turns == 1:  # the current tile needs this region, so leave time for it to arrive
            moments = ceil_div(moments * 2, 3)
        each = ceil_div(lines, moments * self.turns)
        if not whole:  # whole runs at a time, or equal parts of one
            each = next(n for n in range(each, each + run) if n % run == 0 or run % n == 0)
        first = (moment + self.turn * moments) * each
        with k.when(first < lines):
            at = self.start.view("u8") + (
                first * LINE if whole else first // run * (self.pitch * size) + first % run * LINE
            )
            if whole and each > _UNROLLED:
                for line in k.range(each):
                    k.prefetch(at + line * LINE, self.to_write)
            else:
                for n in range(each):
                    k.prefetch(
                        at + (n * LINE if whole else n // run * self.pitch * size + n % run * LINE), self.to_write
                    )


class Pace:
    """Spreads the fetching of some regions evenly over several loops, which together take about `cycles`."""

    def __init__(self, k: Emitter, regions: list[Region], cycles: int) -> None:
        self._k, self._regions, self._cycles = k, regions, cycles
        self._clock = k.variable(k.constant(0))

    def spend(self, cycles: int) -> None:
        """Prefetches the share of lines that is due in the next `cycles` cycles."""
        for region in self._regions:
            run, lines = region.lines
            gap = region.pitch * ITEM_BYTES[region.start.dtype] - run * LINE
            share = ceil_div(lines, region.turns)
            first = ((self._clock.value * ((share << 20) // self._cycles)) >> 20) + region.turn * share
            count = ceil_div(share * cycles, self._cycles)
            for more in range(count) if count <= _UNROLLED else self._k.range(count):
                line = first + more
                skipped = (line.to(I32) // run).to(I64) * gap if run < lines else 0
                self._k.prefetch(region.start.view("u8") + line * LINE + skipped)
        self._clock.value += cycles


def pixels_of(
    k: Emitter, tensors: Iterable[Tensor], first: Index, count: int, channel: Index, channels: int, step: int = 1
) -> list[Region]:
    """Some channels of `count` pixels, `step` apart, of each tensor."""
    return [Region(t.at(k, first, channel), min(channels, t.channels), count, step * t.pitch) for t in tensors]


def prefetch_to_l1(k: Emitter, tensors: Iterable[Tensor], pixel: Index, channel: Index) -> None:
    """For a loop that reads one line of each pixel, at a stride that the hardware prefetcher does not predict."""
    for tensor in tensors:
        k.call("llvm.prefetch", ir.VoidType(), tensor.at(k, pixel, channel).raw, I32(0), I32(3), I32(1))


def spread(regions: Iterable[Region], turn: Index, turns: int) -> list[Region]:
    return [replace(region, turn=turn, turns=turns) for region in regions]
