"""Winograd for threads that have only a few tiles each: transforms and products are separate calls.

The whole batch's planes are shared, so the products can be divided by point. No tile is transformed twice, each
weight is read by one thread, and no thread needs a copy of the weight gradient. In return, the planes leave L2.
"""

from dataclasses import dataclass
from typing import Literal

from fusefleet.kernels.codegen.buffer import Buffer
from fusefleet.kernels.codegen.emitter import Emitter
from fusefleet.kernels.codegen.kernel import Kernel
from fusefleet.kernels.codegen.values import Value, ceil_div, maximum, minimum, round_up
from fusefleet.kernels.convolution.accumulators import Accumulators
from fusefleet.kernels.convolution.packing import plane_gap
from fusefleet.kernels.convolution.scheme import Piece, Scheme
from fusefleet.kernels.convolution.shape import Choice
from fusefleet.kernels.convolution.winograd_tiles import Planes, look_up, spacing, tiling_of
from fusefleet.kernels.prefetch import Region, spread
from fusefleet.kernels.sinks import Sink, Writer
from fusefleet.kernels.sources import Source
from fusefleet.kernels.tile import Depth, multiply, put

_CHANNELS = 64  # in a work item of a transform
_BLOCK = 128  # tiles whose products are summed in registers
_FLUSH_EVERY = 16  # work items


@dataclass(frozen=True)
class Map:
    """The planes of one of a conv's two maps."""

    scheme: Scheme
    is_larger: bool  # `x` or its gradient
    channels: int
    pitch: int
    size: int
    buffer: Buffer

    @classmethod
    def new(cls, scheme: Scheme, is_larger: bool, batch: int, lanes: int, width: int = 0) -> "Map":
        """Channels are zero-padded to `width`. There is spare room, since a register tile may pass the last tile."""
        channels = max(scheme.shape.channels if is_larger else scheme.shape.filters, width)
        channels = round_up(channels, min(_CHANNELS, round_up(channels, lanes)))
        pitch, size = spacing(lanes, batch * scheme.tiles + 16, channels)
        count = len(scheme.products) if is_larger else scheme.points
        return cls(scheme, is_larger, channels, pitch, size, Buffer(count * size))

    @property
    def pieces(self) -> list[Piece]:
        return self.scheme.split if self.is_larger else self.scheme.whole

    @property
    def chunk(self) -> int:
        return min(_CHANNELS, self.channels)

    def planes(self, k: Emitter, tile: Value | int = 0, channel: Value | int = 0) -> Planes:
        """The planes, starting at this tile and channel."""
        count = len(self.scheme.products) if self.is_larger else self.scheme.points
        return Planes(k[self.buffer] + tile * self.pitch + channel, count, self.pitch, self.size)


@dataclass(frozen=True)
class ToPlanes:
    """Transforms a source into planes. The tiles are zero-padded to a multiple of four, for the weight gradient."""

    source: Source
    matrix: Literal["inputs", "outputs"]
    target: Map

    def emit(self, k: Emitter) -> None:
        target, (tiling, padding) = self.target, tiling_of(k, self.target.scheme)
        total, chunks = k.batch * tiling.per_image, target.channels // target.chunk
        for item in k.share(ceil_div(total, 4) * 4 * chunks):
            tile, channel = item // chunks, item % chunks * target.chunk
            planes, start = target.planes(k, tile, channel), padding if self.matrix == "inputs" else (0, 0)
            with k.when(tile < total):
                one, channels = (tile, k.constant(1)), (channel, target.chunk)
                tiling.load(self.source, target.pieces, self.matrix, start, one, channels, planes, target.channels)
            with k.when(tile >= total):
                for plane in k.range(planes.count):
                    k.clear(planes.at(plane), target.chunk)


@dataclass(frozen=True)
class FromPlanes:
    source: Map
    sink: Sink

    def emit(self, k: Emitter) -> None:
        source, (tiling, _), writer = self.source, tiling_of(k, self.source.scheme), Writer(k, self.sink)
        channels = self.sink.shape[2]
        chunks = ceil_div(channels, source.chunk)
        for item in k.share(k.batch * tiling.per_image * chunks):
            tile, channel = item // chunks, item % chunks * source.chunk
            own = channel, minimum(channels - channel, source.chunk)
            tiling.store(source.planes(k, tile, channel), source.pieces, (tile, k.constant(1)), own, writer)
            with k.when((item % (_FLUSH_EVERY * chunks)).equals(0)):
                writer.flush()
        writer.flush()


@dataclass(frozen=True)
class Products:
    """Forward, or for the input gradient. A work item is one register tile of one plane of the results."""

    choice: Choice
    inputs: Map
    weights: Buffer  # packed, as for `Winograd`
    results: Map

    def emit(self, k: Emitter) -> None:
        scheme, choice, width = self.inputs.scheme, self.choice, self.choice.vectors * k.lanes
        inputs, results, shape = self.inputs.planes(k), self.results.planes(k), self.inputs.scheme.shape
        depth, filters = (shape.filters, shape.channels) if scheme.backward else (shape.channels, shape.filters)
        plane, tiles = (
            round_up(filters, width) * depth + plane_gap(choice),
            ceil_div(k.batch * scheme.tiles, choice.rows),
        )
        items = tiles * ceil_div(filters, width)  # of one plane
        # Forward with a stride, several products add up to one plane, so its items count that many times in the split.
        writes = list(range(results.count)) if scheme.backward else scheme.products
        firsts, counts = ([find(n) for n in range(results.count)] for find in (writes.index, writes.count))
        start, stop = k.span(items * len(writes))
        for written in k.range(results.count):
            product, count = look_up(k, firsts, written), look_up(k, counts, written) if max(counts) > 1 else 1
            read = look_up(k, scheme.products, product) if scheme.backward else product
            depths = [Depth(max(counts), inputs.size, plane, count)] if isinstance(count, Value) else []
            ends = (maximum(end - product * items, 0) for end in (start, stop))
            first, last = (minimum((end + count - 1) // count, items) for end in ends)
            for item in k.range(first, last):
                panel, tile = item // tiles, item % tiles
                a, b = inputs.at(read, tile * choice.rows), k[self.weights] + product * plane + panel * (width * depth)
                target = results.at(written, tile * choice.rows, panel * width)
                ahead = [
                    Region(a + choice.rows * inputs.pitch, choice.rows * inputs.pitch),
                    Region(target, width, choice.rows, results.pitch),
                    *spread([Region(b + width * depth, width * depth)], tile, ceil_div(choice.tiles, choice.rows)),
                ]
                rows = range(0, choice.rows * inputs.pitch, inputs.pitch)
                tile_sums = multiply(k, a, rows, b, choice.vectors, [*depths, Depth(depth, 1, width)], ahead)
                put(k, tile_sums, target, results.pitch)
                k.poll()


@dataclass(frozen=True)
class WeightProducts:
    """A work item is one register tile of the sums, which its thread takes over the whole batch."""

    layout: Accumulators
    x: Map
    dy: Map
    sums: Buffer

    def emit(self, k: Emitter) -> None:
        layout, choice, x, dy = self.layout, self.layout.choice, self.x.planes(k), self.dy.planes(k)
        total = k.batch * layout.scheme.tiles
        for first in k.range(0, maximum(total, 1), _BLOCK):
            fours = ceil_div(minimum(total - first, _BLOCK), 4)
            depths = [Depth(_BLOCK // 4, 4 * x.pitch, 4 * dy.pitch, fours), Depth(4, x.pitch, dy.pitch)]
            for item in k.share(layout.planes * layout.panels * layout.tiles):
                turn, product = item % (layout.panels * layout.tiles), item // (layout.panels * layout.tiles)
                panel, tile, point = (
                    turn // layout.tiles,
                    turn % layout.tiles,
                    look_up(k, layout.scheme.products, product),
                )
                a, b = x.at(product, first, tile * choice.rows), dy.at(point, first, panel * layout.width)
                sums = k[self.sums] + layout.offset(0, panel, tile, product)
                ahead = [Region(sums, layout.tile_size, to_write=True), Region(a + 16, 1, _BLOCK, x.pitch)]
                result = multiply(k, a, range(choice.rows), b, choice.vectors, depths, ahead)
                put(k, result, sums, layout.width, first > 0)


def convolution(
    scheme: Scheme, choice: Choice, source: Source, weights: Buffer, sink: Sink, batch: int, lanes: int, width: int = 0
) -> tuple[ToPlanes, Kernel, Kernel]:
    """Forward, or the input gradient. `width` is as in `Map.new`, for the source."""
    inputs = Map.new(scheme, not scheme.backward, batch, lanes, width)
    results = Map.new(scheme, scheme.backward, batch, lanes, round_up(sink.shape[2], choice.vectors * lanes))
    return ToPlanes(source, "inputs", inputs), Products(choice, inputs, weights, results), FromPlanes(results, sink)
