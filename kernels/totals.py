"""The kernels that finish sums: over the threads that took them, over the channels, or over a parameter's uses."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from fusefleet.kernels.codegen.buffer import Buffer
from fusefleet.kernels.codegen.emitter import Emitter, Lanes
from fusefleet.kernels.codegen.kernel import ByChannel
from fusefleet.kernels.codegen.values import F32, F64, Index, Value, maximum
from fusefleet.kernels.elementwise import sweep
from fusefleet.kernels.sinks import RESULT, Partials, Sink
from fusefleet.kernels.sources import Evaluator, Source, Tensor, padded


class Rows:
    """One vector of channels of several [rows, padded(channels)] buffers, as float64."""

    def __init__(self, k: Emitter, channels: int, lanes: Lanes) -> None:
        self.k, self.channels, self.lanes = k, channels, lanes

    def get(self, buffer: Buffer, row: Index = 0) -> Value:
        return self.k.load(self.k[buffer] + row * padded(self.channels) + self.lanes.channel, self.lanes.mask).to(F64)

    def set(self, buffer: Buffer, *values: Value, first: Index = 0) -> None:
        for row, value in enumerate(values):
            at = self.k[buffer] + (first + row) * padded(self.channels) + self.lanes.channel
            self.k.store(at, value, self.lanes.mask)
            self.k.check(value.to(F32) if buffer.dtype == "f32" else (value * 0).to(F32))


def each_vector(k: Emitter, channels: int) -> Iterator[Rows]:
    # Threads get whole cache lines, so that no two write to the same line.
    for line in k.share(padded(channels) // 16):
        for channel in k.range(line * 16, line * 16 + 16, k.lanes):
            yield Rows(k, channels, k.channels(channel, 1, channels, 16)[0])


@dataclass(frozen=True)
class Merge(ByChannel):
    """Adds the threads' sums. `totals` gets the rows of each part in turn; for sums by sample, once for each sample."""

    parts: tuple[Partials, ...]
    totals: Buffer

    @property
    def channels(self) -> int:
        return self.parts[0].channels

    def emit(self, k: Emitter) -> None:
        for rows in each_vector(k, self.channels):
            for sample in k.range(k.batch if self.parts[0].by_sample else 1):
                sums = [part.merged(k, sample, row, rows.lanes) for part in self.parts for row in range(part.rows)]
                rows.set(self.totals, *sums, first=sample * len(sums))


@dataclass(frozen=True)
class MergeSamples:
    """Adds the threads' sums for each sample, and sends the result to a sink as that sample's single pixel."""

    partials: Partials
    sink: Sink

    def emit(self, k: Emitter) -> None:
        def maker(group: Sequence[Lanes]) -> Callable[[Value], Sequence[Value]]:
            return lambda sample: [self.partials.merged(k, sample, 0, lanes).to(F32) for lanes in group]

        sweep(k, self.sink, maker)


@dataclass(frozen=True)
class MergeChannels:
    """Adds the threads' sums and then the channels', to one number."""

    partials: Partials
    total: Buffer

    def emit(self, k: Emitter) -> None:
        with k.when(k.thread.equals(0)):
            total = k.variable(k.constant(0, F64))
            for thread in k.range(k.threads):
                for channel in k.range(self.partials.channels):
                    total.value += k.scalar(self.partials.at(k, thread, 0, 0, channel))
            k.check(total.value.to(F32))
            k.store(k[self.total], total.value)


@dataclass(frozen=True)
class AddUp:
    """The sum of some buffers of `size` values. With none, it writes zeros."""

    size: int
    parts: tuple[Buffer, ...]
    total: Buffer

    def emit(self, k: Emitter) -> None:
        def add(offset: Value, mask: Value | None) -> None:
            total = sum((k.load(k[part] + offset, mask) for part in self.parts), k.vector())
            k.check(total)
            k.store(k[self.total] + offset, total, mask)

        k.along(*k.span(self.size), add)


@dataclass(frozen=True)
class Reduction:
    """`target` is float32 with one channel. It gets `value`, whose `RESULT` is the sum or the largest of `source`."""

    source: Source
    target: Tensor
    value: Source = RESULT
    largest: bool = False


@dataclass(frozen=True)
class AcrossChannels:
    """Reduces each pixel's channels. A reduction may read the targets of those before it, while the pixel is in L1."""

    channels: int
    reductions: tuple[Reduction, ...]

    def emit(self, k: Emitter) -> None:
        height, width, _ = self.reductions[0].target.shape
        for pixel in k.range(*k.span(k.batch * (height * width))):
            for reduction in self.reductions:
                evaluator = Evaluator(k, Lanes(0, None), [reduction.value], k.check)
                total = self._reduced(k, reduction, pixel)
                value = evaluator.value(reduction.value, pixel, {RESULT: total})
                k.check(total)
                k.check(value)
                k.store(reduction.target.at(k, pixel), value.lane(0))

    def _reduced(self, k: Emitter, reduction: Reduction, pixel: Value) -> Value:
        """The sum or the maximum over one pixel's channels, in every lane."""
        neutral = -math.inf if reduction.largest else 0
        join: Callable[[Value, Value], Value] = maximum if reduction.largest else Value.__add__
        totals = [k.variable(k.vector(neutral)) for _ in range(4 if self.channels % (4 * k.lanes) == 0 else 1)]
        for channel in k.range(0, self.channels, len(totals) * k.lanes):
            for total, lanes in zip(totals, k.channels(channel, len(totals), self.channels), strict=True):
                value = reduction.source.reader(k, lanes)(pixel)
                total.value = join(total.value, value if lanes.mask is None else lanes.mask.choose(value, neutral))
        result = totals[0].value
        for total in totals[1:]:
            result = join(result, total.value)
        for bit in range(k.lanes.bit_length() - 1):
            result = join(result, result.shuffle(result, [lane ^ (1 << bit) for lane in range(k.lanes)]))
        return result
