"""Moves a block of tiles between a map and Winograd's planes, [point, tile, channel], in a thread's cache."""

from dataclasses import dataclass

import numpy as np

from fusefleet.kernels.codegen.emitter import Emitter
from fusefleet.kernels.codegen.values import F32, I32, Index, Pointer, Value, ceil_div, round_up
from fusefleet.kernels.convolution.staging import pitch_for
from fusefleet.kernels.convolution.transforms import from_points, matrices, to_points
from fusefleet.kernels.prefetch import Region, pixels_of
from fusefleet.kernels.sinks import Writer
from fusefleet.kernels.sources import Source, Tensor


@dataclass(frozen=True)
class Planes:
    start: Pointer
    pitch: int  # from one tile to the next
    size: int  # from one point to the next

    @classmethod
    def allocate(cls, k: Emitter, count: int, tiles: int, channels: int) -> "Planes":
        pitch = pitch_for(round_up(channels, k.lanes), k.lanes)
        size = (ceil_div(tiles * pitch, 16) | 1) * 16  # an odd number of lines, or the planes share their cache sets
        return cls(k.scratch(count * size + 16), pitch, size)

    def shifted(self, planes: int) -> "Planes":
        return Planes(self.start + planes * self.size, self.pitch, self.size)

    def at(self, point: Index, tile: Index = 0, channel: Index = 0) -> Pointer:
        return self.start + tile * self.pitch + channel + point * self.size


@dataclass(frozen=True)
class Tiling:
    """A batch of maps of this size in m×m tiles, numbered row by row through the batch."""

    k: Emitter
    m: int
    height: int
    width: int

    @property
    def across(self) -> int:
        return ceil_div(self.width, self.m)

    @property
    def per_image(self) -> int:
        return ceil_div(self.height, self.m) * self.across

    @property
    def points(self) -> int:
        return (self.m + 2) ** 2

    def locate(self, tile: Value) -> tuple[Value, Value, Value]:
        """The image, row and column of a tile's corner."""
        place = tile % self.per_image
        return tile // self.per_image, place // self.across * self.m, place % self.across * self.m

    def load(
        self,
        source: Source,
        matrix: np.ndarray,
        padding: tuple[int, int],
        tiles: tuple[Value, Value],
        channels: tuple[Index, int],
        planes: Planes,
    ) -> None:
        """Transforms the patches of (first, count) `tiles` and `channels`. A patch starts `padding` before its tile."""
        k, (height, width, total) = self.k, source.shape
        transform, size = to_points(k, matrix), matrix.shape[1]
        for tile in k.range(tiles[1]):
            image, top, left = self.locate(tiles[0] + tile)
            rows = self._edges(top, padding[0], size, self.height, height)
            columns = self._edges(left, padding[1], size, self.width, width)
            for channel in k.range(0, channels[1], k.lanes):
                read = source.reader(k, k.channels(channels[0] + channel, 1, total, round_up(channels[1], k.lanes))[0])
                transformed = []
                for column, column_step, column_weight in columns:
                    values = [
                        read((image * height + row) * width + column + (row_step * width + column_step)) * row_weight
                        for row, row_step, row_weight in rows
                    ]
                    transformed.append([value * column_weight for value in transform(values)])
                for i, line in enumerate(zip(*transformed, strict=True)):
                    for j, value in enumerate(transform(line)):
                        k.store(planes.at(i * (self.m + 2) + j, tile, channel), value)

    def _edges(
        self, corner: Value, padding: int, count: int, tiled: int, size: int
    ) -> list[tuple[Value, int, Value | float]]:
        """(base, step, weight) for each line of a patch. One that falls outside reads line 0, and weighs nothing."""
        last_corner = (ceil_div(tiled, self.m) - 1) * self.m
        lines: list[tuple[Value, int, Value | float]] = []
        for step in range(-padding, count - padding):
            if step >= 0 and last_corner + step < size:
                lines.append((corner, step, 1))
            else:
                inside = (corner + step >= 0) & (corner + step < size)
                lines.append((inside.choose(corner + step, 0), 0, inside.to(I32).to(F32).splat(self.k.lanes)))
        return lines

    def store(self, planes: Planes, tiles: tuple[Value, Value], channels: tuple[Value, Value], writer: Writer) -> None:
        """Transforms (first, count) `tiles` and `channels` back, into a sink."""
        k, m = self.k, self.m
        transform = from_points(k, matrices(m).outputs)
        for tile in k.range(tiles[1]):
            image, top, left = self.locate(tiles[0] + tile)
            corner = (image * self.height + top) * self.width + left
            for channel in k.range(0, channels[1], k.lanes):
                columns = [
                    transform([k.load(planes.at(i * (m + 2) + j, tile, channel)) for i in range(m + 2)])
                    for j in range(m + 2)
                ]
                with writer.columns(k.channels(channels[0] + channel, 1, writer.sink.shape[2])) as (column,):
                    for i, line in enumerate(zip(*columns, strict=True)):
                        with k.when(i <= (self.height - 1) % m or top + i < self.height):
                            for j, value in enumerate(transform(line)):
                                with k.when(j <= (self.width - 1) % m or left + j < self.width):
                                    column.put(corner + (i * self.width + j), value, may_be_first=i == j == 0)

    def regions(
        self, tensors: tuple[Tensor, ...], tiles: tuple[Value, int], channels: tuple[Index, int], halo: int = 0
    ) -> list[Region]:
        """The pixels that (first, count) `tiles` need, taking those of earlier tiles as fetched already."""
        area = tensors[0].height * tensors[0].width
        lead = 0 if tiles[1] % self.across == 0 else self.across  # a tile needs whole rows, ahead of its own place
        first = (tiles[0] + lead) * area // self.per_image + halo * tensors[0].width
        return pixels_of(self.k, tensors, first, ceil_div(tiles[1] * area, self.per_image), *channels)
