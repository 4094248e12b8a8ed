"""Kernels that make each pixel on its own, and the loop that they share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from fusefleet.kernels.codegen.emitter import Emitter, Lanes
from fusefleet.kernels.codegen.values import ITEM_BYTES, LINE, Value, ceil_div, even_share, minimum
from fusefleet.kernels.sinks import Sink, Writer
from fusefleet.kernels.sources import Source, Tensor

# Given some vectors of channels, gives the function that makes their values at a pixel.
Maker = Callable[[Sequence[Lanes]], Callable[[Value], Sequence[Value]]]

_FLUSH_PIXELS = 256


def sweep(k: Emitter, sink: Sink, maker: Maker, streams: Sequence[Tensor] = ()) -> None:
    """Puts every pixel to the sink. `streams` are the tensors that `maker` reads at that same pixel."""
    height, width, channels = sink.target.shape
    vectors = even_share(ceil_div(channels, k.lanes), k.target.isa.registers // 8)
    run = max(8, 1024 // channels)  # pixels for which one group of channels keeps its registers
    writer = Writer(k, sink)
    first, last = k.span(k.batch * (height * width))
    for block in k.range(first, last, _FLUSH_PIXELS):
        end = minimum(block + _FLUSH_PIXELS, last)
        for start in k.range(block, end, run):
            for channel in k.range(0, channels, vectors * k.lanes):
                group = k.channels(channel, vectors, channels)
                make = maker(group)
                with writer.columns(group) as columns:
                    for pixel in k.range(start, minimum(start + run, end)):
                        for tensor in dict.fromkeys((*streams, *sink.tensors)):
                            for offset in range(0, vectors * k.lanes, LINE // ITEM_BYTES[tensor.buffer.dtype]):
                                k.prefetch(tensor.at(k, pixel + run, channel + offset))
                        for column, value in zip(columns, make(pixel), strict=True):
                            column.put(pixel, value)
        writer.flush()
        k.poll()


@dataclass(frozen=True)
class Copy:
    """Evaluates a source into a sink."""

    source: Source
    sink: Sink

    def emit(self, k: Emitter) -> None:
        def maker(group: Sequence[Lanes]) -> Callable[[Value], Sequence[Value]]:
            readers = [self.source.reader(k, lanes) for lanes in group]
            return lambda pixel: [read(pixel) for read in readers]

        sweep(k, self.sink, maker, self.source.tensors)


@dataclass(frozen=True)
class Check:
    """Shows the guard a tensor that no kernel made."""

    tensor: Tensor

    def emit(self, k: Emitter) -> None:
        height, width, channels = self.tensor.shape
        first, last = k.span(k.batch * (height * width * channels))
        k.along(first, last, lambda offset, mask: k.check(k.load(k[self.tensor.buffer] + offset, mask)))
