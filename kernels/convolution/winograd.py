"""Winograd convolution, in blocks of tiles that stay in cache: transform, one product for each point, transform back.

The input gradient is the same conv, of `dy` with the taps reversed. A weight gradient multiplies the transforms of a
conv's input and of its output. Inside the input gradient's kernel it takes that conv's, so both share the one of `dy`.
"""

from dataclasses import dataclass

from fusefleet.kernels.codegen.emitter import Emitter
from fusefleet.kernels.codegen.kernel import Buffer
from fusefleet.kernels.codegen.values import Index, Value, ceil_div, minimum, round_up
from fusefleet.kernels.convolution.accumulators import Accumulators
from fusefleet.kernels.convolution.geometry import Gather
from fusefleet.kernels.convolution.packing import plane_gap
from fusefleet.kernels.convolution.scheme import Scheme
from fusefleet.kernels.convolution.shape import Choice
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
        product: Value,
        count: Value,
        add: Value,
        ahead: list[Region],
    ) -> None:
        """Adds one product's xᵀ × dy over `count` tiles to an item's sums."""
        layout, choice = self.layout, self.layout.choice
        point, operands = look_up(k, layout.scheme.products, product), x.nbytes + dy.nbytes
        fours = ceil_div(count, 4)  # `zero_tail` has filled the last four up
        left, right, steps = x.at(product), dy.at(point), 4
        if choice.paired:
            left = x.paired(k, product, fours * 4, choice.chunk)
            right, steps = dy.paired(k, point, fours * 4, choice.part * layout.width), 2
        depths = [
            Depth(ceil_div(choice.tiles, 4), steps * x.pitch, steps * dy.pitch, fours),
            Depth(steps, x.pitch, dy.pitch),
        ]
        resident = layout.item_size * 4 + operands <= k.target.l2_bytes * 3 // 4
        turns = choice.part * layout.tiles
        for panel in k.range(choice.part):
            for tile in k.range(layout.tiles):
                sums = k[self.sums] + layout.offset(item, panel, tile, product)
                turn = panel * layout.tiles + tile
                regions = spread(ahead, product * turns + turn, layout.planes * turns)
                if not resident:
                    regions.append(Region(sums, layout.tile_size))
                if operands > k.target.l2_bytes // 2:
                    regions += spread(
                        [Region(x.at(product + 1), x.size), Region(dy.at(point + 1), dy.size)], turn, turns
                    )
                a, b = left + tile * choice.rows, right + panel * layout.width
                result = multiply(k, a, range(choice.rows), b, choice.vectors, depths, regions)
                put(k, result, sums, layout.width, add)

    def zero_tail(self, k: Emitter, sides: tuple[Planes, Planes], count: Value) -> None:
        for tile in k.range(count, ceil_div(count, 4) * 4):
            for side in sides:
                for plane in k.range(side.count):
                    k.clear(side.at(plane, tile), side.pitch)

    def clear(self, k: Emitter, item: Value) -> None:
        k.clear(k[self.sums] + self.layout.offset(item, 0, 0, 0), self.layout.item_size)


@dataclass(frozen=True)
class Winograd:
    """Forward, or the input gradient; with a `correlation` (one split for each thread), the weight gradient too."""

    scheme: Scheme
    choice: Choice
    source: Source
    weights: Buffer  # packed: [product, panel, depth, tile width]
    sink: Sink
    correlation: Correlation | None = None

    @property
    def _steps(self) -> list[tuple[int, int]]:
        """The plane that each product reads, and the one that it adds to."""
        return [(point, n) if self.scheme.backward else (n, point) for n, point in enumerate(self.scheme.products)]

    def emit(self, k: Emitter) -> None:
        scheme, choice, correlation, target = self.scheme, self.choice, self.correlation, self.sink.tensors[0]
        depth, width = self.source.shape[2], choice.vectors * k.lanes
        tiling, padding = tiling_of(k, scheme)
        read, written = (scheme.whole, scheme.split) if scheme.backward else (scheme.split, scheme.whole)
        parts = ceil_div(ceil_div(target.channels, width), choice.part)
        held = max(round_up(choice.tiles, choice.rows), round_up(choice.tiles, 4) if correlation else 0)
        loaded = correlation.layout.panels * correlation.layout.width if correlation else depth
        inputs, results = Planes.in_place(k, self._steps, held, (loaded, choice.part * width), choice.plane_dtype)
        if correlation:
            x = Planes.allocate(k, scheme.points, held, target.channels, choice.plane_dtype)
        # Else what is fetched early would not stay.
        cached = max(inputs.nbytes, results.nbytes) <= k.target.l2_bytes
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
            tiling.load(self.source, read, "inputs", padding, (first, count), (0, loaded), inputs)
            ahead = []
            if cached:
                ahead += tiling.regions(self.source.tensors, following, (0, depth), halo=1)
                ahead += tiling.regions(self.sink.tensors, (first, choice.tiles), (channel, choice.part * width))
            if correlation:
                tiling.load(correlation.x, written, "outputs", (0, 0), (first, count), (0, target.channels), x)
                correlation.zero_tail(k, (x, inputs), count)
                next_x = tiling.regions(correlation.x.tensors, following, (0, target.channels))
            for product in k.range(len(scheme.products)):
                if correlation:
                    correlation.multiply(k, x, inputs, k.thread, product, count, item > first_item, next_x)
                self._multiply(k, inputs, results, product, count, (channel, channels), ahead)
                if not cached:  # such a block takes milliseconds
                    k.poll()
            tiling.store(results, written, (first, count), (channel, channels), writer)
            writer.flush()

    def _multiply(
        self,
        k: Emitter,
        inputs: Planes,
        results: Planes,
        product: Value,
        count: Value,
        channels: tuple[Value, Value],
        ahead: list[Region],
    ) -> None:
        choice, depth, width = self.choice, self.source.shape[2], self.choice.vectors * k.lanes
        reads, writes = map(list, zip(*self._steps, strict=True))
        read, written = look_up(k, reads, product), look_up(k, writes, product)
        add = results.count < len(writes) and written.equals(look_up(k, [-1, *writes], product))
        tiles = ceil_div(choice.tiles, choice.rows)
        source, pitch = inputs.at(read), inputs.pitch
        if choice.paired:  # from here on in words, each of two neighbouring channels
            source, pitch, depth = source.view("bf16x2"), pitch // 2, depth // 2
        plane = round_up(self.sink.shape[2], width) * depth + plane_gap(choice)
        turns, operands = choice.part * tiles, inputs.nbytes
        for panel in k.range(ceil_div(channels[1], width)):
            b = k[self.weights] + product * plane + (channels[0] + panel * width) * depth
            for tile in k.range(ceil_div(count, choice.rows)):
                regions = spread(ahead, product * turns + panel * tiles + tile, len(reads) * turns)
                if len(reads) * choice.part * width * depth * 4 + operands > k.target.l2_bytes * 3 // 4:
                    onward: Index = (panel + 1 < choice.part).choose(width * depth, plane - panel * (width * depth))
                    regions += spread([Region(b + onward, width * depth)], tile, tiles)
                if operands > k.target.l2_bytes // 3:
                    regions += spread([Region(inputs.at(read + 1), inputs.size)], panel * tiles + tile, turns)
                a, rows = source + tile * (choice.rows * pitch), range(0, choice.rows * pitch, pitch)
                result = multiply(k, a, rows, b, choice.vectors, [Depth(depth, 1, width)], regions)
                put(k, result, results.at(written, tile * choice.rows, panel * width), results.pitch, add)


@dataclass(frozen=True)
class WinogradWeights:
    """The weight gradient alone."""

    dy: Source
    correlation: Correlation

    def emit(self, k: Emitter) -> None:
        correlation, layout, choice = self.correlation, self.correlation.layout, self.correlation.layout.choice
        scheme, filters, held = layout.scheme, choice.part * layout.width, round_up(choice.tiles, 4)
        tiling, padding = tiling_of(k, scheme)
        x = Planes.allocate(k, layout.planes, held, choice.chunk, choice.plane_dtype)
        dy = Planes.allocate(k, scheme.points, held, filters, choice.plane_dtype)
        cached = x.nbytes + dy.nbytes <= k.target.l2_bytes
        total = k.batch * tiling.per_image
        for item in k.share(layout.items):
            channel, panel, first_block, last_block = layout.decode(item, ceil_div(total, choice.tiles))
            x_channels, dy_channels = (channel, choice.chunk), (panel * layout.width, filters)
            with k.when(first_block.equals(last_block)):
                correlation.clear(k, item)
            for block in k.range(first_block, last_block):
                first = block * choice.tiles
                count = minimum(total - first, choice.tiles)
                tiling.load(self.dy, scheme.whole, "outputs", (0, 0), (first, count), dy_channels, dy)
                tiling.load(correlation.x, scheme.split, "inputs", padding, (first, count), x_channels, x)
                correlation.zero_tail(k, (x, dy), count)
                ahead, following = [], (first + choice.tiles, choice.tiles)
                if cached:
                    ahead += tiling.regions(self.dy.tensors, following, dy_channels)
                    ahead += tiling.regions(correlation.x.tensors, following, x_channels, halo=1)
                for product in k.range(layout.planes):
                    correlation.multiply(k, x, dy, item, product, count, block > first_block, ahead)
                    if not cached:
                        k.poll()
                k.poll()


def tiling_of(k: Emitter, scheme: Scheme) -> tuple[Tiling, tuple[int, int]]:
    """And how far before its tile a patch starts."""
    gather = Gather.of(scheme.shape, scheme.backward)
    return Tiling(k, scheme.m, gather.down.points, gather.across.points), (-gather.down.low, -gather.across.low)


def look_up(k: Emitter, numbers: list[int], index: Value) -> Value:
    return index if numbers == list(range(len(numbers))) else k.scalar(k.table(numbers) + index)
