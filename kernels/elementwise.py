"""Kernels that compute each pixel independently, and the loop that they share."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass

from fusefleet.kernels.codegen.emitter import Emitter, Lanes
from fusefleet.kernels.codegen.values import ITEM_BYTES, LINE, Value, ceil_div, even_share, maximum, minimum
from fusefleet.kernels.sinks import Column, Sink, Writer
from fusefleet.kernels.sources import Evaluator, Place, Source, Tensor, values_at

# Takes some vectors of channels, and returns a function that computes their values at a given pixel.
Maker = Callable[[Sequence[Lanes]], Callable[[Value], Sequence[Value]]]

_FLUSH_PIXELS = 256
_SHORTEST_RUN = 8


def sweep(k: Emitter, sink: Sink, maker: Maker, streams: Sequence[Tensor] = ()) -> None:
    """Sends every pixel to the sink. `streams` are the tensors that `maker` reads at that pixel, for prefetching."""
    with k.widened(sink.target.channels) if sink.target.buffer.dtype == "bf16" else nullcontext():
        _sweep(k, sink, maker, streams)


def _sweep(k: Emitter, sink: Sink, maker: Maker, streams: Sequence[Tensor]) -> None:
    height, width, channels = sink.target.shape
    vectors = even_share(ceil_div(channels, k.lanes), k.target.isa.registers // 8 * k.target.isa.lanes // k.lanes)
    run = max(_SHORTEST_RUN, 1024 // channels)  # pixels for which one group of channels keeps its registers
    writer = Writer(k, sink)
    first, last = k.span(k.batch * (height * width))
    for block in k.range(first, last, _FLUSH_PIXELS):
        for sample, start, stop in _runs(k, block, minimum(block + _FLUSH_PIXELS, last), run, height * width):
            for channel in k.range(0, channels, vectors * k.lanes):
                group = k.channels(channel, vectors, channels, None, sample)
                make = maker(group)
                with writer.columns(group) as columns:
                    for pixel in k.range(start, stop):
                        for tensor in dict.fromkeys((*streams, *sink.tensors)):
                            for offset in range(0, vectors * k.lanes, LINE // ITEM_BYTES[tensor.buffer.dtype]):
                                k.prefetch(tensor.at(k, pixel + run, channel + offset))
                        Column.put_each(list(zip(columns, [pixel] * vectors, make(pixel), strict=True)))
        writer.flush()
        k.poll()


def _runs(k: Emitter, first: Value, last: Value, run: int, area: int) -> Iterator[tuple[Value | None, Value, Value]]:
    """Loops over (sample, start, stop). Unless maps are tiny, a run stays in one sample and loads its factors once."""
    if area < _SHORTEST_RUN:
        for start in k.range(first, last, run):
            yield None, start, minimum(start + run, last)
        return
    for sample in k.range(first // area, ceil_div(last, area)):
        end = minimum((sample + 1) * area, last)
        for start in k.range(maximum(sample * area, first), end, run):
            yield sample, start, minimum(start + run, end)


@dataclass(frozen=True)
class Copy:
    """Evaluates a source into a sink."""

    source: Source
    sink: Sink

    def emit(self, k: Emitter) -> None:
        def maker(group: Sequence[Lanes]) -> Callable[[Value], Sequence[Value]]:
            evaluators = [Evaluator(k, lanes, [self.source], k.check) for lanes in group]
            return lambda pixel: values_at(k, self.source, [Place(one, pixel) for one in evaluators])

        sweep(k, self.sink, maker, self.source.tensors)


@dataclass(frozen=True)
class Check:
    """Has the guard check a tensor that no kernel made."""

    tensor: Tensor

    def emit(self, k: Emitter) -> None:
        height, width, channels = self.tensor.shape
        first, last = k.span(k.batch * (height * width * channels))
        k.along(first, last, lambda offset, mask: k.check(k.load(k[self.tensor.buffer] + offset, mask)))
