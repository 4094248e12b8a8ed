"""Direct convolution: forward, and the input gradient."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from fusefleet.kernels.codegen.buffer import Buffer
from fusefleet.kernels.codegen.emitter import Emitter
from fusefleet.kernels.codegen.values import Index, Pointer, Value, ceil_div, even_share, minimum, round_up
from fusefleet.kernels.convolution.direct_weights import correlate
from fusefleet.kernels.convolution.geometry import Block, Blocks, Gather, Phases
from fusefleet.kernels.convolution.shape import Choice
from fusefleet.kernels.convolution.staging import Stage, pitch_for
from fusefleet.kernels.convolution.winograd import Correlation
from fusefleet.kernels.prefetch import Region, pixels_of, spread
from fusefleet.kernels.sinks import Column, Sink, Writer
from fusefleet.kernels.sources import Source
from fusefleet.kernels.tile import Depth, multiply, put

_NO_TARGET = 1 << 40  # a pixel number past any tensor's end, for a point that has no target


@dataclass(frozen=True)
class Direct:
    gather: Gather
    choice: Choice
    source: Source
    weights: Buffer  # packed: [chunk, phase, panel, tap, depth, tile width]
    sink: Sink
    correlation: Correlation | None = None  # a 1×1 conv's weight gradient, from the same staged `dy`

    def emit(self, k: Emitter) -> None:
        _Nest(k, self).emit()


class _Nest:
    """for block and part → chunk of the depth → phase → group of panels → tile of points → panel

    A staged chunk and a group's weights stay in L2, and a tile's own pixels in L1.
    """

    def __init__(self, k: Emitter, kernel: Direct) -> None:
        self.k, self.gather, self.choice, self.sink = k, kernel.gather, kernel.choice, kernel.sink
        gather, choice = self.gather, self.choice
        self.width = choice.vectors * k.lanes
        self.panels, self.chunks = ceil_div(gather.width, self.width), ceil_div(gather.depth, choice.chunk)
        self.blocks = Blocks(k, gather, choice.images, choice.band)
        self.weights = k[kernel.weights]
        self.writer = Writer(k, kernel.sink)

        pitch = pitch_for(choice.chunk, k.lanes)
        self.stage = Stage(k, kernel.source, *gather.axes, choice.images, choice.band, choice.chunk, pitch)
        self.staged, self.correlation = self.stage.allocate(), kernel.correlation

        # (image, row, column) of each of a block's points. A tile is any `choice.rows` consecutive points.
        self.points = [
            (image, row, column)
            for image in range(choice.images)
            for row in range(choice.band)
            for column in range(gather.across.points)
        ]
        self.tiles = ceil_div(len(self.points), choice.rows)
        # Tiles are kept here until the epilogue. With several chunks, all the tiles of a block are.
        held = len(gather.phases) * self.tiles * choice.part if self.chunks > 1 else 1
        self.sums = k.scratch(held * choice.rows * self.width)

    def emit(self) -> None:
        k, choice = self.k, self.choice
        parts = ceil_div(self.panels, choice.part)
        first_item, last_item = k.span(self.blocks.count * parts)
        if self.correlation:
            with k.when(first_item.equals(last_item)):
                self.correlation.clear(k, k.thread)
        for item in k.share(self.blocks.count * parts):
            block, panel = self.blocks[item // parts], item % parts * choice.part
            for chunk in k.range(self.chunks):
                self.stage.fill(self.staged, block, chunk * choice.chunk)
                last = chunk.equals(self.chunks - 1)
                following = self.blocks[last.choose(item + 1, item) // parts]
                ahead = self.stage.regions(following, last.choose(0, (chunk + 1) * choice.chunk))
                if self.correlation:
                    ahead = self._correlate(self.correlation, block, following, item > first_item, ahead)
                weights = self.weights + chunk * (self.panels * self.gather.taps * self.choice.chunk * self.width)
                for index, phases in enumerate(self.gather.phases):
                    self._phase(index, phases, block, chunk, panel, weights, ahead)
                    weights += self.panels * phases.taps * self.choice.chunk * self.width
            self.writer.flush()

    def _correlate(
        self, correlation: Correlation, block: Block, following: Block, add: Value, next_dy: list[Region]
    ) -> list[Region]:
        """Adds a block to this thread's own weight gradient. Gives what is left to fetch for the next block."""
        k, layout, channels = self.k, correlation.layout, self.gather.width
        stage = replace(self.stage, source=correlation.x, channels=channels, pitch=pitch_for(channels, k.lanes))
        stage.fill(x := stage.allocate(), block, 0)
        operands, sums = ((stage, x), (self.stage, self.staged)), k[correlation.sums] + layout.offset(k.thread, 0, 0, 0)
        correlate(k, layout, operands, block, layout.panels, sums, add, next_dy)
        return stage.regions(following, 0)

    def _phase(
        self,
        index: int,
        phases: Phases,
        block: Block,
        chunk: Value,
        first_panel: Value,
        weights: Pointer,
        next_block: list[Region],
    ) -> None:
        k, gather, choice = self.k, self.gather, self.choice
        panel_size = phases.taps * self.choice.chunk * self.width
        group = even_share(choice.part, max(1, k.target.l2_bytes // 8 // max(1, panel_size * 4)))
        resident = (
            choice.part * self.chunks * gather.taps * self.choice.chunk * self.width * 4 <= k.target.l2_bytes // 3
        )
        turns = round_up(choice.part, group) * self.tiles
        busy = [each for each in gather.phases if each.taps]

        origin, end = block.pixels(gather, phases.deep.offset)
        count = ((block.images - 1) * choice.band + block.rows) * gather.across.points
        last_panel = minimum(first_panel + choice.part, self.panels)
        for start in k.range(first_panel, last_panel, group):
            k.poll()
            for tile in k.range(ceil_div(count, choice.rows)):
                point = tile * choice.rows
                for panel in k.range(start, minimum(start + group, last_panel)):
                    sums = self.sums
                    if self.chunks > 1:
                        slot = ((index * choice.part) + panel - first_panel) * self.tiles + tile
                        sums += slot * (choice.rows * self.width)
                    if panel_size:
                        turn = tile * group + panel - start
                        whole = turn + (start - first_panel) * self.tiles + busy.index(phases) * turns
                        ahead = spread(next_block, whole, turns * len(busy))
                        if not resident:
                            following = Region(weights + (start + group) * panel_size, group * panel_size)
                            ahead += spread([following], turn, group * self.tiles)
                        pixel, step = origin + self._target(phases, point), gather.across.target_stride
                        ahead += pixels_of(
                            k, self.sink.tensors, pixel, choice.rows, panel * self.width, self.width, step
                        )
                        result = self._multiply(phases, point, weights + panel * panel_size, ahead)
                    else:
                        result = [[k.vector()] * choice.vectors] * choice.rows
                    put(k, result, sums, self.width, chunk > 0 if self.chunks > 1 else False)

                    with k.when(chunk.equals(self.chunks - 1)):
                        channels = k.channels(panel * self.width, choice.vectors, gather.width, None, block.sample)
                        with self.writer.columns(channels) as columns:
                            for row in k.range(minimum(count - point, choice.rows)):
                                pixel = origin + self._target(phases, point + row)
                                with k.when(pixel < end):
                                    at = sums + row * self.width
                                    results = [k.load(at + v * k.lanes) for v in range(choice.vectors)]
                                    Column.put_each(list(zip(columns, [pixel] * choice.vectors, results, strict=True)))

    def _multiply(self, phases: Phases, point: Value, b: Pointer, ahead: list[Region]) -> list[list[Value]]:
        k, gather, rows, (deep, down, across) = self.k, self.gather, self.choice.rows, phases
        pitch, line, area = self.stage.pitch, self.stage.line, self.stage.area
        a = self.staged + ((down.first - gather.down.low) * line + (across.first - gather.across.low) * pitch)
        a += (deep.first - gather.deep.low) * area
        plane_step, row_step, step = (
            axis.staged_stride * size for axis, size in zip(gather.axes, (area, line, pitch), strict=True)
        )
        offsets = [image * plane_step + row * row_step + column * step for image, row, column in self.points]
        starts: Sequence[Index] = range(0, rows * step, step)
        if all(offset == i * step for i, offset in enumerate(offsets)):
            a += point * step
        elif gather.across.points % rows == 0:
            a += k.scalar(k.table(offsets) + point)
        else:  # a tile may go on from one row of the map to the next
            table = k.table(offsets + [0] * rows) + point
            starts = [k.scalar(table + row) for row in range(rows)]
        tap = self.choice.chunk * self.width
        depths = [
            Depth(len(deep.taps), gather.deep.tap_step * area, len(down.taps) * len(across.taps) * tap),
            Depth(len(down.taps), gather.down.tap_step * line, len(across.taps) * tap),
            Depth(len(across.taps), gather.across.tap_step * pitch, tap),
            Depth(self.choice.chunk, 1, self.width),
        ]
        return multiply(k, a, starts, b, self.choice.vectors, depths, ahead)

    def _target(self, phases: Phases, point: Value) -> Value:
        """The target pixel of a point, counted from the block's first."""
        if len(self.gather.phases) == 1:
            return point
        height, width = self.gather.down.target_size, self.gather.across.target_size
        pixels = []
        for place in self.points:
            image, row, column = (
                at * axis.target_stride + phase.offset
                for at, axis, phase in zip(place, self.gather.axes, phases, strict=True)
            )
            pixels.append((image * height + row) * width + column if row < height and column < width else _NO_TARGET)
        return self.k.scalar(self.k.table(pixels) + point)
