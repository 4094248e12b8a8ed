"""Sinks: what happens to a kernel's results on their way to memory. This is the kernels' epilogue."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from fusefleet.kernels.codegen.bf16 import rounded
from fusefleet.kernels.codegen.buffer import Buffer
from fusefleet.kernels.codegen.emitter import Emitter, Lanes
from fusefleet.kernels.codegen.values import F64, Index, Pointer, Value
from fusefleet.kernels.sources import Apply, Constant, Evaluator, Place, Reader, Source, Tensor, padded, values_at

MOMENT_ROWS = 3  # count, Σ v, Σ v²


@dataclass(frozen=True)
class KernelResult(Source):
    """In a sink's expressions, the value that its kernel has made."""

    def reader(self, k: Emitter, lanes: Lanes) -> Reader:
        return lambda _: k.vector()  # never emitted, since the `Column` supplies the value


RESULT = KernelResult()


@dataclass(frozen=True)
class Partials:
    """Each thread's own float64 sums by channel: [threads, rows, padded(channels)], or a `slice` of those channels.

    With `by_sample`, the shape is [threads, batch, rows, padded(channels)].
    """

    buffer: Buffer
    channels: int
    moments: bool = False  # its rows are the count, Σ v and Σ v²; else there is only Σ v
    by_sample: bool = False
    others: int = 0
    first: int = 0

    @classmethod
    def new(cls, threads: int, channels: int, moments: bool = False, samples: int = 0) -> Partials:
        size = threads * max(samples, 1) * (MOMENT_ROWS if moments else 1) * padded(channels)
        return cls(Buffer(size, "f64"), channels, moments, samples > 0)

    @property
    def rows(self) -> int:
        return MOMENT_ROWS if self.moments else 1

    def slice(self, first: int, channels: int) -> Partials:
        others = self.channels + self.others - channels
        return replace(self, channels=channels, others=others, first=self.first + first)

    def at(self, k: Emitter, thread: Index, sample: Index, row: Index, channel: Index) -> Pointer:
        owner = thread * k.batch + sample if self.by_sample else thread
        return k[self.buffer] + self.first + (owner * self.rows + row) * padded(self.channels + self.others) + channel

    def merged(self, k: Emitter, sample: Index, row: int, lanes: Lanes) -> Value:
        """The sum over the threads, in their order."""
        total = k.variable(k.vector(0, F64))
        for thread in k.range(k.threads):
            total.value += k.load(self.at(k, thread, sample, row, lanes.channel), lanes.mask)
        return total.value


@dataclass(frozen=True)
class Total:
    """Asks for the sum of a source over the pixels."""

    source: Source
    partials: Partials


Store = tuple[Tensor, Source]


@dataclass(frozen=True)
class Sink:
    """At each pixel, `value` goes to `target`, then each of the `others` to its tensor, and then the sums are taken.

    An expression may read a tensor that is stored before it. It gets the value from a register, rounded as stored.
    """

    target: Tensor
    value: Source | None = RESULT  # with None, only the sums are wanted, and `target` just gives the shape
    sums: tuple[Total, ...] = ()
    others: tuple[Store, ...] = ()
    bundle: int = 0  # for a grouped conv: the channels that it takes at a time

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.target.height, self.target.width, self.bundle or self.target.channels

    @property
    def stores(self) -> tuple[Store, ...]:
        return () if self.value is None else ((self.target, self.value), *self.others)

    @property
    def expressions(self) -> tuple[Source, ...]:
        return *(value for _, value in self.stores), *(total.source for total in self.sums)

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        """All the tensors that the sink reads or writes at a pixel."""
        read = (tensor for source in self.expressions for tensor in source.tensors)
        tensors = dict.fromkeys([*(target for target, _ in self.stores), *read])
        return tuple(tensor.slice(0, self.bundle, self.bundle) if self.bundle else tensor for tensor in tensors)


def _is_checked(source: Source) -> bool:
    """Whether the guard has already checked every value that could make this source an Inf or a NaN."""
    if not isinstance(source, Apply):
        return isinstance(source, Constant)
    chosen = source.args[1:] if source.op == "select" else source.args
    return source.op == "check" or (source.op in ("select", "max", "clip") and all(map(_is_checked, chosen)))


def _cells(total: Total) -> int:
    """How many running values a sum needs. Moments are taken about a pivot, which is kept in an extra, last cell."""
    return MOMENT_ROWS + 1 if total.partials.moments else 1


class Writer:
    """Emits a sink inside one kernel. Sums accumulate briefly in float32, and `flush` adds them to float64 totals."""

    def __init__(self, k: Emitter, sink: Sink) -> None:
        self.k, self.sink = k, sink
        self._channels, self.first = sink.shape[2], k.bundle * sink.bundle if sink.bundle else 0
        self._pitch = padded(self._channels) + 4 * k.lanes  # a tile may reach past the last channel
        self._running = [k.scratch(_cells(total) * self._pitch) for total in sink.sums]
        by_sample = any(total.partials.by_sample for total in sink.sums)
        # For each vector of channels, the sample that its running sums belong to.
        self.samples = k.scratch(self._pitch, "i64") if by_sample else None
        if sink.sums:
            self._clear()

    @contextmanager
    def columns(self, channels: Sequence[Lanes], extra: Source | None = None) -> Iterator[list[Column]]:
        """Keeps these channels' sums in registers during the block. Each `put` returns `extra`'s value at its pixel."""
        columns = [Column(self, lanes, extra or RESULT) for lanes in channels]
        yield columns
        for column in columns:
            column.close()

    def flush(self) -> None:
        """Adds the float32 running sums to the float64 partials. Call it every few hundred pixels."""
        if not self.sink.sums:
            return
        k = self.k
        for channel in k.range(0, self._channels, k.lanes):
            lanes = k.channels(channel, 1, self._channels)[0]
            sample = k.scalar(self.samples + channel) if self.samples else 0
            for total, cells in zip(self.sink.sums, self.cells(channel), strict=True):
                self.add(total.partials, sample, lanes, [k.load(cell) for cell in cells])
                for cell in cells:
                    k.store(cell, k.vector())

    def add(self, partials: Partials, sample: Index, lanes: Lanes, running: list[Value]) -> None:
        k, sums = self.k, [value.to(F64) for value in running]
        if partials.moments:
            count, total, squares, pivot = sums
            pivot = (count > 0).choose(pivot, 0)
            sums = [count, total + count * pivot, squares + pivot * (total * 2 + count * pivot)]
        for row, value in enumerate(sums):
            at = partials.at(k, k.thread, sample, row, self.first + lanes.channel)
            k.store(at, k.load(at, lanes.mask) + value, lanes.mask)

    def cells(self, channel: Index) -> list[list[Pointer]]:
        """For each of the sink's sums, the addresses of its running values at this channel."""
        pairs = zip(self.sink.sums, self._running, strict=True)
        return [[start + channel + row * self._pitch for row in range(_cells(total))] for total, start in pairs]

    def _clear(self) -> None:
        k = self.k
        for partials in (total.partials for total in self.sink.sums):
            for sample in k.range(k.batch if partials.by_sample else 1):
                for channel in k.range(0, self._channels, k.lanes):
                    mask = k.channels(channel, 1, self._channels)[0].mask
                    for row in range(partials.rows):
                        k.store(partials.at(k, k.thread, sample, row, self.first + channel), k.vector(), mask)
        for channel in k.range(0, self._pitch, k.lanes):
            for cell in (cell for cells in self.cells(channel) for cell in cells):
                k.store(cell, k.vector())
            if self.samples:
                k.store(self.samples + channel, k.constant(0))


class Column:
    """One vector of channels of a sink."""

    def __init__(self, writer: Writer, lanes: Lanes, extra: Source) -> None:
        self.k, self.sink, self._writer, self._own = writer.k, writer.sink, writer, lanes
        k, self.lanes = self.k, replace(lanes, channel=lanes.channel + writer.first)
        self._extra, self._evaluator = extra, Evaluator(k, self.lanes, (*self.sink.expressions, extra), self._check)
        self._cells = writer.cells(lanes.channel)
        self._sums = [[k.variable(k.load(cell)) for cell in cells] for cells in self._cells]
        self._probe, self._is_probed = k.variable(k.vector()), False
        self._sample = k.variable(k.scalar(writer.samples + lanes.channel)) if writer.samples else None
        if lanes.sample is not None:
            self._switch_sample(lanes.sample)

    def put(self, pixel: Index, result: Value, may_be_first: Value | bool = True) -> Value:
        return Column.put_each([(self, pixel, result)], may_be_first)[0]

    @staticmethod
    def put_each(puts: Sequence[tuple[Column, Index, Value]], may_be_first: Value | bool = True) -> list[Value]:
        """Puts several (column, pixel, result) of one sink, and evaluates their expressions side by side."""
        columns = [column for column, _, _ in puts]
        k, sink = columns[0].k, columns[0].sink
        places = [Place(column._evaluator, pixel, {RESULT: result}) for column, pixel, result in puts]
        # Moments are not finite if one of their terms is not, and are checked when they are merged.
        measured = [total.source for total in sink.sums if total.partials.moments]
        stored = []
        for target, source in sink.stores:
            for column, place, value in zip(columns, places, values_at(k, source, places), strict=True):
                place.known[target] = rounded(k, value) if target.buffer.dtype == "bf16" else value
                stored.append((target.at(k, place.pixel, column.lanes.channel), place.known[target], column.lanes.mask))
                if target not in measured and not _is_checked(source):
                    column._check(place.known[target])
        for total in sink.sums:
            values_at(k, total.source, places)
        for column, place in zip(columns, places, strict=True):
            column._sum(place, may_be_first)
        extras = values_at(k, columns[0]._extra, places)
        # Every read comes before the stores, so a target may overwrite a tensor that the sink reads.
        for at, value, mask in stored:
            k.store(at, value, mask)
        return extras

    def _sum(self, place: Place, may_be_first: Value | bool) -> None:
        k, sink = self.k, self.sink
        if self._sample and self.lanes.sample is None:
            self._switch_sample(place.pixel // (sink.target.height * sink.target.width))
        for total, sums in zip(sink.sums, self._sums, strict=True):
            if not total.partials.moments:
                sums[0].value = self._evaluator.plus(sums[0].value, total.source, place.pixel, place.known)
                continue
            (count, deviations, squares, pivot), value = sums, place.value(total.source)
            if may_be_first is not False:  # any of the values is near enough to their mean to keep the squares small
                with k.when(may_be_first):
                    pivot.value = count.value.equals(0).choose(value, pivot.value)
            value -= pivot.value
            count.value += 1
            deviations.value += value
            squares.value = k.fma(value, value, squares.value)

    def close(self) -> None:
        for cells, sums in zip(self._cells, self._sums, strict=True):
            for cell, running in zip(cells, sums, strict=True):
                self.k.store(cell, running.value)
        if self._sample and self._writer.samples:
            self.k.store(self._writer.samples + self._own.channel, self._sample.value)
        if self._is_probed:
            self.k.check(self._probe.value)

    def _check(self, value: Value) -> None:
        if self.k.target.guard:
            self._probe.value, self._is_probed = self.k.fma(0, value, self._probe.value), True

    def _switch_sample(self, sample: Index) -> None:
        """If `sample` is a new one, adds the previous sample's sums to its partials, and starts again from zero."""
        if not self._sample:
            return
        k = self.k
        with k.when(~self._sample.value.equals(sample)):
            for total, sums in zip(self.sink.sums, self._sums, strict=True):
                if total.partials.by_sample:
                    self._writer.add(total.partials, self._sample.value, self._own, [one.value for one in sums])
                    for running in sums:
                        running.value = k.vector()
            self._sample.value = k.constant(sample)
