"""Winograd convolution, in blocks of tiles that stay in cache: transform, one product for each point, transform back.

The input gradient is the same conv, of `dy` with the taps reversed. The weight gradient is that conv's own weight
gradient, with `x` in the place of its output: so both use one transform of `dy`.
"""

from dataclasses import dataclass

from fusefleet.kernels.codegen.emitter import Emitter
from fusefleet.kernels.codegen.kernel import Buffer
from fusefleet.kernels.codegen.values import Index, Value, ceil_div, minimum, round_up
from fusefleet.kernels.convolution.accumulators import Accumulators
from fusefleet.kernels.convolution.packing import plane_gap
from fusefleet.kernels.convolution.shape import Choice
from fusefleet.kernels.convolution.transforms import matrices
from fusefleet.kernels.convolution.winograd_tiles import Planes, Tiling
from fusefleet.kernels.prefetch import Region, spread
from fusefleet.kernels.sinks import Sink, Writer
from fusefleet.kernels.sources import Source
from fusefleet.kernels.tile import Depth, multiply, put


@dataclass(frozen=True)
class Correlation:
    """The weight gradient's side of a kernel: the input, and where its products with `dy` gather."""

    layout: Accumulators
    x: Source
    sums: Buffer

    def multiply(
        self,
        k: Emitter,
        x: Planes,
        dy: Planes,
        item: Value,
        point: Value,
        count: Value,
        add: Value,
        ahead: list[Region],
    ) -> None:
        """Adds one point's xᵀ × dy over `count` tiles to an item's sums."""
        layout, choice = self.layout, self.layout.choice
        # In fours: `zero_tail` has filled the last four up.
        depths = [
            Depth(ceil_div(choice.tiles, 4), 4 * x.pitch, 4 * dy.pitch, ceil_div(count, 4)),
            Depth(4, x.pitch, dy.pitch),
        ]
        resident = (layout.item_size + layout.planes * (x.size + dy.size)) * 4 <= k.target.l2_bytes * 3 // 4
        turns = choice.part * layout.tiles
        for panel in k.range(choice.part):
            for tile in k.range(layout.tiles):
                sums = k[self.sums] + layout.offset(item, panel, tile, point)
                turn = panel * layout.tiles + tile
                regions = spread(ahead, point * turns + turn, layout.planes * turns)
                if not resident:
                    regions.append(Region(sums, layout.tile_size))
                if layout.planes * (x.size + dy.size) * 4 > k.target.l2_bytes // 2:
                    regions += spread([Region(side.at(point + 1), side.size) for side in (x, dy)], turn, turns)
                a, b = x.at(point, 0, tile * choice.rows), dy.at(point, 0, panel * layout.width)
                result = multiply(k, a, range(choice.rows), b, choice.vectors, depths, regions)
                put(k, result, sums, layout.width, add)

    def zero_tail(self, k: Emitter, sides: tuple[Planes, Planes], count: Value) -> None:
        for tile in k.range(count, ceil_div(count, 4) * 4):
            for point in k.range(self.layout.planes):
                for side in sides:
                    k.clear(side.at(point, tile), side.pitch)

    def clear(self, k: Emitter, item: Value) -> None:
        k.clear(k[self.sums] + self.layout.offset(item, 0, 0, 0), self.layout.item_size)


@dataclass(frozen=True)
class Winograd:
    """Forward, or the input gradient; with a `correlation` (one split for each thread), the weight gradient too."""

    choice: Choice
    padding: tuple[int, int]
    source: Source
    weights: Buffer  # packed: [point, panel, depth, tile width]
    sink: Sink
    correlation: Correlation | None = None

    def emit(self, k: Emitter) -> None:
        choice, correlation, target = self.choice, self.correlation, self.sink.tensors[0]
        depth, width = self.source.shape[2], choice.vectors * k.lanes
        tiling = Tiling(k, choice.winograd, target.height, target.width)
        parts = ceil_div(ceil_div(target.channels, width), choice.part)
        # A point's product overwrites the plane of the point before it, which is still in L1.
        held = max(round_up(choice.tiles, choice.rows), round_up(choice.tiles, 4) if correlation else 0)
        loaded = correlation.layout.panels * correlation.layout.width if correlation else depth
        products = Planes.allocate(k, tiling.points + 1, held, max(loaded, choice.part * width))
        inputs = products.shifted(1)
        if correlation:
            x = Planes.allocate(k, tiling.points, held, target.channels)
        cached = tiling.points * products.size * 4 <= k.target.l2_bytes  # else what is fetched early would not stay
        writer = Writer(k, self.sink)
        total = k.batch * tiling.per_image
        items = ceil_div(total, choice.tiles) * parts
        first_item, last_item = k.span(items)
        if correlation:
            with k.when(first_item.equals(last_item)):
                correlation.clear(k, k.thread)

        for item in k.share(items):
            first, channel = item // parts * choice.tiles, item % parts * (choice.part * width)
            count, following = minimum(total - first, choice.tiles), (first + choice.tiles, choice.tiles)
            channels = minimum(target.channels - channel, choice.part * width)
            tiling.load(self.source, matrices(tiling.m).inputs, self.padding, (first, count), (0, loaded), inputs)
            ahead = []
            if cached:
                ahead += tiling.regions(self.source.tensors, following, (0, depth), halo=1)
                ahead += tiling.regions(self.sink.tensors, (first, choice.tiles), (channel, choice.part * width))
            if correlation:
                tiling.load(correlation.x, matrices(tiling.m).outputs, (0, 0), (first, count), (0, target.channels), x)
                correlation.zero_tail(k, (x, inputs), count)
                next_x = tiling.regions(correlation.x.tensors, following, (0, target.channels))
            for point in k.range(tiling.points):
                if correlation:
                    correlation.multiply(k, x, inputs, k.thread, point, count, item > first_item, next_x)
                self._multiply(k, inputs, products, point, count, (channel, channels), ahead)
                if not cached:  # such a block takes milliseconds
                    k.poll()
            tiling.store(products, (first, count), (channel, channels), writer)
            writer.flush()

    def _multiply(
        self,
        k: Emitter,
        inputs: Planes,
        products: Planes,
        point: Value,
        count: Value,
        channels: tuple[Value, Value],
        ahead: list[Region],
    ) -> None:
        choice, depth, width = self.choice, self.source.shape[2], self.choice.vectors * k.lanes
        points, tiles = (choice.winograd + 2) ** 2, ceil_div(choice.tiles, choice.rows)
        plane = round_up(self.sink.shape[2], width) * depth + plane_gap(choice)
        turns = choice.part * tiles
        for panel in k.range(ceil_div(channels[1], width)):
            b = k[self.weights] + point * plane + (channels[0] + panel * width) * depth
            for tile in k.range(ceil_div(count, choice.rows)):
                regions = spread(ahead, point * turns + panel * tiles + tile, points * turns)
                if points * (choice.part * width * depth + inputs.size) * 4 > k.target.l2_bytes * 3 // 4:
                    onward: Index = (panel + 1 < choice.part).choose(width * depth, plane - panel * (width * depth))
                    regions += spread([Region(b + onward, width * depth)], tile, tiles)
                if points * inputs.size * 4 > k.target.l2_bytes // 3:
                    regions += spread([Region(inputs.at(point + 1), inputs.size)], panel * tiles + tile, turns)
                a, rows = inputs.at(point, tile * choice.rows), range(0, choice.rows * inputs.pitch, inputs.pitch)
                result = multiply(k, a, rows, b, choice.vectors, [Depth(depth, 1, width)], regions)
                put(k, result, products.at(point, tile * choice.rows, panel * width), products.pitch)


@dataclass(frozen=True)
class WinogradWeights:
    """The weight gradient alone."""

    padding: tuple[int, int]
    dy: Source
    correlation: Correlation

    def emit(self, k: Emitter) -> None:
        correlation, layout, choice = self.correlation, self.correlation.layout, self.correlation.layout.choice
        tiling, filters = Tiling(k, choice.winograd, *layout.shape.size), choice.part * layout.width
        x, dy = (Planes.allocate(k, tiling.points, round_up(choice.tiles, 4), n) for n in (choice.chunk, filters))
        cached = tiling.points * (x.size + dy.size) * 4 <= k.target.l2_bytes
        total = k.batch * tiling.per_image
        for item in k.share(layout.items):
            channel, panel, first_block, last_block = layout.decode(item, ceil_div(total, choice.tiles))
            x_channels, dy_channels = (channel, choice.chunk), (panel * layout.width, filters)
            with k.when(first_block.equals(last_block)):
                correlation.clear(k, item)
            for block in k.range(first_block, last_block):
                first = block * choice.tiles
                count = minimum(total - first, choice.tiles)
                tiling.load(self.dy, matrices(tiling.m).inputs, self.padding, (first, count), dy_channels, dy)
                tiling.load(correlation.x, matrices(tiling.m).outputs, (0, 0), (first, count), x_channels, x)
                correlation.zero_tail(k, (x, dy), count)
                ahead, following = [], (first + choice.tiles, choice.tiles)
                if cached:
                    ahead += tiling.regions(self.dy.tensors, following, dy_channels, halo=1)
                    ahead += tiling.regions(correlation.x.tensors, following, x_channels)
                for point in k.range(tiling.points):
                    correlation.multiply(k, x, dy, item, point, count, block > first_block, ahead)
                    if not cached:
                        k.poll()
                k.poll()
