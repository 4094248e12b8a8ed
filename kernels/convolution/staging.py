"""Copies a block of a source into a thread's cache, with its halo.

The source's expression is evaluated once for each value, and the tiles that follow need no edge code. Tensors in
memory therefore stay dense, with no halo and no padded channels.
"""

from collections.abc import Callable
from dataclasses import dataclass

from fusefleet.kernels.codegen.emitter import Emitter
from fusefleet.kernels.codegen.values import LINE, Index, Pointer, Value, ceil_div, maximum, round_up
from fusefleet.kernels.convolution.geometry import Axis, Block
from fusefleet.kernels.prefetch import Region, pixels_of
from fusefleet.kernels.sources import Source


def pitch_for(channels: int, lanes: int) -> int:
    """Elements from one pixel to the next. Few channels are not padded; many are, to avoid cache set conflicts."""
    if channels < lanes:
        return channels
    pitch = round_up(channels, lanes)
    return pitch + LINE // 4 if pitch % LINE == 0 else pitch


@dataclass(frozen=True)
class Stage:
    """The [planes, rows, columns, pitch] copy of some `channels` that a block of `images` × `band` rows reads."""

    k: Emitter
    source: Source
    deep: Axis
    down: Axis
    across: Axis
    images: int
    band: int
    channels: int
    pitch: int

    @property
    def line(self) -> int:
        return self.across.staged(self.across.points) * self.pitch

    @property
    def area(self) -> int:
        return self.down.staged(self.band) * self.line

    @property
    def size(self) -> int:
        return self.deep.staged(self.images) * self.area

    def allocate(self) -> Pointer:
        spare = 16 * self.across.staged_stride * self.pitch + 4 * LINE  # the last tile and vector may run over
        return self.k.scratch(self.size + spare)

    def fill(self, at: Pointer, block: Block, channel: Index, tick: Callable[[], None] = lambda: None) -> None:
        """`tick` is emitted for each pixel."""
        k, across, height, width = self.k, self.across, self.down.source_size, self.across.source_size
        columns = across.staged(across.points)
        first = min(columns, max(0, ceil_div(-across.low, across.sample)))
        last = max(first, min(columns, ceil_div(width - across.low, across.sample)))
        for image in k.range(self.deep.staged(block.images)):
            sample, plane, exists = block.source(self.deep, image)
            for staged_row in k.range(self.down.staged(self.band)):
                row = block.row * self.down.stride + staged_row * self.down.sample + self.down.low
                line = at + image * self.area + staged_row * self.line
                inside = (row >= 0) & (row < height) & exists
                # Strictly from left to right: with few channels, a vector spills into the next pixels.
                with k.when(inside):
                    k.clear(line, first * self.pitch)
                    self._copy(line, sample, (plane * height + row) * width + across.low, first, last, channel, tick)
                    k.clear(line + last * self.pitch, (columns - last) * self.pitch)
                with k.when(~inside):
                    k.clear(line, self.line)

    def _copy(
        self,
        line: Pointer,
        sample: Value,
        origin: Value,
        first: int,
        last: int,
        channel: Index,
        tick: Callable[[], None],
    ) -> None:
        k, total = self.k, self.source.shape[2]
        vectors = ceil_div(self.channels, k.lanes)
        if vectors <= k.target.isa.registers // 8:  # the source's factors stay in registers
            readers = [self.source.reader(k, lanes) for lanes in k.channels(channel, vectors, total, None, sample)]
            for column in k.range(first, last):
                tick()
                for v, read in enumerate(readers):
                    k.store(line + column * self.pitch + v * k.lanes, read(origin + column * self.across.sample))
            return
        for column in k.range(first, last):
            tick()
            for offset in k.range(0, self.channels, k.lanes):
                read = self.source.reader(k, k.channels(channel + offset, 1, total, vectors * k.lanes, sample)[0])
                k.store(line + column * self.pitch + offset, read(origin + column * self.across.sample))

    def regions(self, block: Block, channel: Index) -> list[Region]:
        """What `fill` will read."""
        size = self.images, self.band, self.channels
        return block_regions(self.k, self.source, (self.deep, self.down, self.across), size, block, channel)


def block_regions(
    k: Emitter, source: Source, axes: tuple[Axis, ...], size: tuple[int, int, int], block: Block, channel: Index
) -> list[Region]:
    """The memory that a block's points read. `size` is its images, its rows of points and its channels.

    Planes that the previous block also read are left out.
    """
    (deep, down, across), (images, band, channels) = axes, size
    height, width, step = down.source_size, across.source_size, across.sample
    rows = min(height, (down.staged(band) - 1) * down.sample + 1)
    count = ((images - 1) * deep.stride * height + rows) * width
    regions = []
    for staged in range(deep.reach)[-deep.stride :]:
        first = (block.source(deep, staged)[1] * height + maximum(block.row * down.stride + down.low, 0)) * width
        regions += pixels_of(k, source.tensors, first, ceil_div(count, step), channel, channels, step)
    return regions
