"""Winograd convolution, in blocks of tiles that stay in cache: transform, one product for each point, transform back.

The input gradient is the same conv, of `dy` with the taps reversed. A weight gradient multiplies the transforms of a
conv's input and output. When fused into the input gradient's kernel it uses that conv, so `dy` is transformed once.
"""

from dataclasses import dataclass, replace

from fusefleet.kernels.codegen.buffer import Buffer
from fusefleet.kernels.codegen.emitter import Emitter
from fusefleet.kernels.codegen.values import Value, ceil_div, minimum, round_up
from fusefleet.kernels.convolution.accumulators import Accumulators
from fusefleet.kernels.convolution.packing import plane_gap
from fusefleet.kernels.convolution.scheme import Scheme
from fusefleet.kernels.convolution.shape import Choice
from fusefleet.kernels.convolution.winograd_stacks import Lookahead, Operand, Stack, Stacks
from fusefleet.kernels.convolution.winograd_tiles import Planes, look_up
from fusefleet.kernels.prefetch import Region, spread
from fusefleet.kernels.sinks import Sink, Writer
from fusefleet.kernels.sources import Source
from fusefleet.kernels.tile import Depth, multiply, put


@dataclass(frozen=True)
class Correlation:
    """The weight gradient's part of a kernel: the input `x`, and the sums of its products with `dy`."""

    layout: Accumulators
    x: Source
    sums: Buffer

    @property
    def turns(self) -> int:
        """The number of register tiles in a block."""
        return self.layout.planes * self.layout.choice.part * self.layout.tiles

    def multiply(
        self,
        stacks: Stacks,
        planes: tuple[Planes, Planes],
        source: Operand,
        item: Value,
        product: Value,
        stack: Stack,
        add: Value,
        ahead: Lookahead,
    ) -> None:
        """Adds one product's xᵀ × dy over a block to an item's sums. `source` is whichever of the two has the halo."""
        k, layout, choice, (x, dy) = stacks.k, self.layout, self.layout.choice, planes
        point, operands = look_up(k, layout.scheme.products, product), x.nbytes + dy.nbytes
        filters = choice.part * layout.width
        target = stacks.target_at(*((x, product, choice.chunk) if layout.backward else (dy, point, filters)))
        pitches = (target.pitch, source.pitch) if layout.backward else (source.pitch, target.pitch)
        # `zero_tail` has padded the tiles to a multiple of 4.
        fours, steps = ceil_div(stack.count, 4), 2 if choice.paired else 4
        depths = [Depth(ceil_div(choice.tiles, 4), steps * x.pitch, steps * dy.pitch, fours), Depth(steps, *pitches)]
        if stacks.is_volume:
            depths = [Depth(stacks.rows, *pitches)]
        resident = layout.item_size * 4 + operands <= k.target.l2_bytes * 3 // 4
        turns = self.turns // len(layout.scheme.products)
        for term in k.range(layout.scheme.terms):
            sides = source.at(k, term), target.at(k, look_up(k, stacks.term_groups, term))
            left, right = sides[::-1] if layout.backward else sides
            if choice.paired:
                left, right = x.paired(k, product, fours * 4, choice.chunk), dy.paired(k, point, fours * 4, filters)
            for panel in k.range(choice.part):
                for tile in k.range(layout.tiles):
                    sums = k[self.sums] + layout.offset(item, panel, tile, product * layout.scheme.terms + term)
                    turn = (term * choice.part + panel) * layout.tiles + tile
                    regions = spread(ahead.regions, product * turns + turn, self.turns)
                    # A volume's products may be too short to hide the fetch, so they fetch the next tile's sums.
                    if not resident:
                        regions.append(
                            Region(sums + layout.tile_size * stacks.is_volume, layout.tile_size, to_write=True)
                        )
                    if operands > k.target.l2_bytes // 2:
                        regions += spread(
                            [Region(x.at(product + 1), x.size), Region(dy.at(point + 1), dy.size)], turn, turns
                        )
                    ahead.tick()
                    a, b = left + tile * choice.rows, right + panel * layout.width
                    result = multiply(k, a, range(choice.rows), b, choice.vectors, depths, regions)
                    put(k, result, sums, layout.width, add)

    def zero_tail(self, stacks: Stacks, sides: tuple[Planes, Planes], stack: Stack) -> None:
        for side in () if stacks.is_volume else sides:
            side.clear(stacks.k, stack.count, ceil_div(stack.count, 4) * 4)

    def clear(self, k: Emitter, item: Value) -> None:
        k.clear(k[self.sums] + self.layout.offset(item, 0, 0, 0), self.layout.item_size)


@dataclass(frozen=True)
class Winograd:
    """Forward, or the input gradient; with a `correlation` (one split for each thread), the weight gradient too."""

    scheme: Scheme
    choice: Choice
    source: Source
    weights: Buffer  # packed: [product, term, panel, depth, tile width]
    sink: Sink
    correlation: Correlation | None = None

    @property
    def _steps(self) -> list[tuple[int, int]]:
        """The plane that each product reads, and the one that it adds to."""
        return [(point, n) if self.scheme.backward else (n, point) for n, point in enumerate(self.scheme.products)]

    def emit(self, k: Emitter) -> None:
        scheme, choice, correlation, target = self.scheme, self.choice, self.correlation, self.sink.tensors[0]
        depth, width = self.source.shape[2], choice.vectors * k.lanes
        stacks = Stacks(k, scheme, choice)
        read, written = (scheme.whole, scheme.split) if scheme.backward else (scheme.split, scheme.whole)
        parts, fours = ceil_div(ceil_div(target.channels, width), choice.part), round_up(choice.tiles, 4)
        held = max(stacks.source_slots, fours * bool(correlation)), max(stacks.target_slots, fours * bool(correlation))
        loaded = correlation.layout.panels * correlation.layout.width if correlation else depth
        inputs, results = Planes.in_place(k, self._steps, held, (loaded, choice.part * width), choice.plane_dtype)
        if correlation:
            x = Planes.allocate(k, scheme.points, held[1], target.channels, choice.plane_dtype)
        # Prefetch only if the planes fit in L2. Otherwise the prefetched lines would be evicted before use.
        cached = max(inputs.nbytes, results.nbytes) <= k.target.l2_bytes
        writer = Writer(k, self.sink)
        first_item, last_item = k.span(stacks.count * parts)
        if correlation:
            with k.when(first_item.equals(last_item)):
                correlation.clear(k, k.thread)

        for item in k.share(stacks.count * parts):
            stack, following = stacks[item // parts], stacks[item // parts + 1]
            channel = item % parts * (choice.part * width)
            channels = channel, minimum(target.channels - channel, choice.part * width)
            stacks.load_source(self.source, read, stack, (0, loaded), inputs)
            ahead = Lookahead(stacks, len(scheme.products) * self._turns(stacks))
            if cached or stacks.is_volume:
                ahead.add(self.source.tensors, following, (0, depth), is_source=True)
                ahead.add(self.sink.tensors, stack, (channel, choice.part * width))
            if correlation:
                stacks.load_target(correlation.x, written, stack, (0, target.channels), x)
                correlation.zero_tail(stacks, (x, inputs), stack)
                next_x = Lookahead(stacks, correlation.turns)
                next_x.add(correlation.x.tensors, following, (0, target.channels))
            for product in k.range(len(scheme.products)):
                source = stacks.source_at(inputs, look_up(k, [read for read, _ in self._steps], product), loaded)
                if correlation:
                    correlation.multiply(
                        stacks, (x, inputs), source, k.thread, product, stack, item > first_item, next_x
                    )
                self._multiply(stacks, (inputs, results), source, product, stack, channels, ahead)
                if not cached:  # such a block takes milliseconds
                    k.poll()
            stacks.store(results, written, stack, channels, writer)
            writer.flush()

    def _turns(self, stacks: Stacks) -> int:
        """The number of register tiles in one product."""
        groups = self.scheme.terms if self.scheme.depth_m else len(self.scheme.deep.phases)
        return groups * self.choice.part * ceil_div(stacks.rows, self.choice.rows)

    def _multiply(
        self,
        stacks: Stacks,
        planes: tuple[Planes, Planes],
        source: Operand,
        product: Value,
        stack: Stack,
        channels: tuple[Value, Value],
        ahead: Lookahead,
    ) -> None:
        k, choice, terms, (inputs, results) = stacks.k, self.choice, self.scheme.terms, planes
        depth, width = self.source.shape[2], choice.vectors * k.lanes
        reads, writes = map(list, zip(*self._steps, strict=True))
        read, written = look_up(k, reads, product), look_up(k, writes, product)
        add = results.count < len(writes) and written.equals(look_up(k, [-1, *writes], product))
        tiles, turns, operands = ceil_div(stacks.rows, choice.rows), self._turns(stacks), inputs.nbytes
        if choice.paired:  # from here on in words, each of two neighbouring channels
            source, depth = Operand(source.start.view("bf16x2"), source.pitch // 2, source.offsets), depth // 2
        plane, size = round_up(self.sink.shape[2], width) * depth + plane_gap(choice), width * depth
        resident = len(reads) * terms * choice.part * size * 4 + operands <= k.target.l2_bytes * 3 // 4
        rows = range(0, choice.rows * source.pitch, source.pitch)
        with stacks.results_at(results, written, choice.part * width) as target:
            for group, first, count in stacks.groups():
                start, places = source.along(k, first, count)
                depths = [Depth(count, 0, plane, a_places=places), Depth(depth, 1, width)]
                for panel in k.range(ceil_div(channels[1], width)):
                    b = k[self.weights] + (product * terms + first) * plane + (channels[0] + panel * width) * depth
                    for tile in k.range(ceil_div(stacks.rows_in(stack), choice.rows)):
                        turn = (group * choice.part + panel) * tiles + tile
                        regions = spread(ahead.regions, product * turns + turn, len(reads) * turns)
                        if not resident:
                            onward = (panel + 1 < choice.part).choose(size, count * plane - panel * size)
                            regions += spread([Region(b + onward, size, count, plane)], tile, tiles)
                        if operands > k.target.l2_bytes // 3:
                            regions += spread([Region(inputs.at(read + 1), inputs.size)], turn, turns)
                        ahead.tick()
                        a, zeros = start + tile * rows.stop, [[k.vector()] * choice.vectors] * choice.rows
                        result = multiply(k, a, rows, b, choice.vectors, depths, regions) if count else zeros
                        at = target.at(k, group) + tile * (choice.rows * target.pitch) + panel * width
                        put(k, result, at, target.pitch, add)


@dataclass(frozen=True)
class WinogradWeights:
    """The weight gradient alone."""

    dy: Source
    correlation: Correlation

    def emit(self, k: Emitter) -> None:
        correlation, layout, choice = self.correlation, self.correlation.layout, self.correlation.layout.choice
        scheme, filters, stacks = (
            layout.scheme,
            choice.part * layout.width,
            Stacks(k, layout.scheme, replace(choice, rows=4)),
        )
        x = Planes.allocate(k, len(scheme.products), stacks.source_slots, choice.chunk, choice.plane_dtype)
        dy = Planes.allocate(k, scheme.points, stacks.target_slots, filters, choice.plane_dtype)
        cached = x.nbytes + dy.nbytes <= k.target.l2_bytes
        for item in k.share(layout.items):
            channel, panel, first_block, last_block = layout.decode(item, stacks.count)
            x_channels, dy_channels = (channel, choice.chunk), (panel * layout.width, filters)
            with k.when(first_block.equals(last_block)):
                correlation.clear(k, item)
            for block in k.range(first_block, last_block):
                stack, following = stacks[block], stacks[block + 1]
                stacks.load_target(self.dy, scheme.whole, stack, dy_channels, dy)
                stacks.load_source(correlation.x, scheme.split, stack, x_channels, x)
                correlation.zero_tail(stacks, (x, dy), stack)
                ahead = Lookahead(stacks, correlation.turns)
                if cached or stacks.is_volume:
                    ahead.add(self.dy.tensors, following, dy_channels)
                    ahead.add(correlation.x.tensors, following, x_channels, is_source=True)
                for product in k.range(len(scheme.products)):
                    source = stacks.source_at(x, product, choice.chunk)
                    correlation.multiply(stacks, (x, dy), source, item, product, stack, block > first_block, ahead)
                    if not cached:
                        k.poll()
                k.poll()
