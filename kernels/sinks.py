"""Sinks: what happens to a kernel's results on their way to memory. This is the kernels' epilogue."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from fusefleet.kernels.codegen.emitter import Emitter, Lanes
from fusefleet.kernels.codegen.kernel import Buffer
from fusefleet.kernels.codegen.values import F32, F64, Index, Pointer, Value, bf16_bits
from fusefleet.kernels.sources import Source, Tensor, padded, per_channel, rectify

MOMENT_ROWS = 3  # count, Σ v, Σ v²
MEAN_ROW = 2  # of a BN's factors, after its scale and shift


@dataclass(frozen=True)
class Product:
    """Asks for Σ v × (y − mean), from which a BN of `y` gets its gradients."""

    y: Tensor
    factors: Buffer


@dataclass(frozen=True)
class Sink:
    """v = result + bias + addend, zeroed where `gate` is outside (0, ceiling); stored in `target`, summed by channel.

    Each thread leaves its own float64 sums, [threads, rows, padded(channels)]: in `moments` the count, Σ v and Σ v²,
    or in `sums` Σ v and then each product.
    """

    target: Tensor
    bias: Buffer | None = None
    addend: Source | None = None
    gate: Source | None = None
    moments: Buffer | None = None
    sums: Buffer | None = None
    products: tuple[Product, ...] = ()
    stored: bool = True  # false: only the sums are wanted, and `target` just gives the shape
    ceiling: float | None = None
    factors: Buffer | None = None  # inference: a BN's scale and shift, applied before the addend
    rectified: bool = False  # inference: then a ReLU
    bundle: int = 0  # for a grouped conv: the channels that it takes at a time

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.tensors[0].shape

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        """All that it reads or writes at a pixel."""
        read = [tensor for source in (self.addend, self.gate) if source for tensor in source.tensors]
        tensors = dict.fromkeys([self.target, *read, *(product.y for product in self.products)])
        return tuple(tensor.slice(0, self.bundle, self.bundle) if self.bundle else tensor for tensor in tensors)


class Writer:
    """A sink inside one kernel. Sums gather in float32 for a short while, and `flush` adds them on in float64."""

    def __init__(self, k: Emitter, sink: Sink) -> None:
        self.k, self.sink = k, sink
        self._length = padded(sink.target.channels)
        self._channels, self._first = sink.shape[2], k.bundle * sink.bundle if sink.bundle else 0
        self._pitch = padded(self._channels) + 4 * k.lanes  # a tile may reach past the last channel
        totals = sink.moments or sink.sums
        rows = MOMENT_ROWS if sink.moments else 1 + len(sink.products) if sink.sums else 0
        self._rows = rows + 1 if sink.moments else rows  # moments are taken about a pivot, kept in a last row
        self._running = k.scratch(self._rows * self._pitch)
        if totals:
            self._totals = k[totals] + k.thread * (rows * self._length)
            with k.when(k.constant(self._first).equals(0)):
                k.clear(self._totals, rows * self._length)
            for channel in k.range(0, self._pitch, k.lanes):
                self._reset(channel)

    @contextmanager
    def columns(self, channels: Sequence[Lanes]) -> Iterator[list[Column]]:
        """Keeps these channels' sums in registers while values are put to them."""
        columns = [
            Column(self.k, self.sink, Lanes(lanes.channel + self._first, lanes.mask), self._cells(lanes.channel))
            for lanes in channels
        ]
        yield columns
        for column in columns:
            column.close()

    def flush(self) -> None:
        """Call it every few hundred pixels."""
        if not self._rows:
            return
        k = self.k
        for channel in k.range(0, self._channels, k.lanes):
            mask = k.channels(channel, 1, self._channels)[0].mask
            sums = [k.load(cell).to(F64) for cell in self._cells(channel)]
            if self.sink.moments:
                count, total, squares, pivot = sums
                pivot = (count > 0).choose(pivot, 0)
                sums = [count, total + count * pivot, squares + pivot * (total * 2 + count * pivot)]
            for row, value in enumerate(sums):
                at = self._totals + row * self._length + self._first + channel
                k.store(at, k.load(at, mask) + value, mask)
            self._reset(channel)

    def _cells(self, channel: Index) -> list[Pointer]:
        return [self._running + channel + row * self._pitch for row in range(self._rows)]

    def _reset(self, channel: Index) -> None:
        for cell in self._cells(channel):
            self.k.store(cell, self.k.vector())


class Column:
    """One vector of channels of a sink."""

    def __init__(self, k: Emitter, sink: Sink, lanes: Lanes, cells: list[Pointer]) -> None:
        self.k, self.sink, self.lanes, self._cells = k, sink, lanes, cells
        channels = sink.target.channels
        self._bias = per_channel(k, sink.bias, 0, channels, lanes) if sink.bias else None
        self._factors = [per_channel(k, sink.factors, row, channels, lanes) for row in (0, 1)] if sink.factors else None
        self._addend = sink.addend.reader(k, lanes) if sink.addend else None
        self._gate = sink.gate.reader(k, lanes) if sink.gate else None
        self._products = [
            (p.y.reader(k, lanes), per_channel(k, p.factors, MEAN_ROW, channels, lanes)) for p in sink.products
        ]
        self._sums = [k.variable(k.load(cell)) for cell in cells]
        self._probe = k.variable(k.vector())

    def put(self, pixel: Index, value: Value, may_be_first: bool = True) -> None:
        k, sink = self.k, self.sink
        if self._bias is not None:
            value += self._bias
        if self._factors:
            value = k.fma(self._factors[0], value, self._factors[1])
        if self._addend:
            value += self._addend(pixel)
        if sink.rectified:
            value = rectify(value, sink.ceiling)
        if sink.target.buffer.dtype == "bf16" and sink.stored:
            value = bf16_bits(value).bits(F32)  # the sums are those of the stored values
        if k.target.guard and not sink.moments:  # moments are non-finite if a term is, and are checked when merged
            self._probe.value = k.fma(0, value, self._probe.value)
        if self._gate:
            gate = self._gate(pixel)
            value = (gate > 0 if sink.ceiling is None else (gate > 0) & (gate < sink.ceiling)).choose(value, 0)
        # Every read comes before the store, so the target may overwrite a tensor that the sink reads.
        centred = [read(pixel) - mean for read, mean in self._products]
        if sink.stored:
            k.store(sink.target.at(k, pixel, self.lanes.channel), value, self.lanes.mask)
        if sink.moments:
            count, total, squares, pivot = self._sums
            if may_be_first:  # any of the values is near enough to their mean to keep the squares small
                pivot.value = count.value.equals(0).choose(value, pivot.value)
            value -= pivot.value
            count.value += 1
            total.value += value
            squares.value = k.fma(value, value, squares.value)
        elif sink.sums:
            self._sums[0].value += value
            for total, y in zip(self._sums[1:], centred, strict=True):
                total.value = k.fma(value, y, total.value)

    def close(self) -> None:
        for cell, total in zip(self._cells, self._sums, strict=True):
            self.k.store(cell, total.value)
        if not self.sink.moments:
            self.k.check(self._probe.value)
