"""Moves a block of tiles between a map and Winograd's planes, [point, tile, channel], in a thread's cache."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from fusefleet.kernels.codegen.bf16 import pairs
from fusefleet.kernels.codegen.emitter import Emitter
from fusefleet.kernels.codegen.values import F32, I32, ITEM_BYTES, LINE, Index, Pointer, Value, ceil_div, round_up
from fusefleet.kernels.convolution.geometry import Gather
from fusefleet.kernels.convolution.scheme import Piece, Scheme
from fusefleet.kernels.convolution.staging import pitch_for
from fusefleet.kernels.convolution.transforms import from_points, to_points
from fusefleet.kernels.prefetch import Region, pixels_of
from fusefleet.kernels.sinks import Writer
from fusefleet.kernels.sources import Source, Tensor


@dataclass(frozen=True)
class Planes:
    start: Pointer
    count: int
    pitch: int  # from one tile to the next
    size: int  # from one plane to the next

    @classmethod
    def allocate(cls, k: Emitter, count: int, tiles: int, channels: int, dtype: str) -> "Planes":
        pitch, size = spacing(k.lanes, tiles, channels, dtype)
        return cls(k.scratch(count * size + 16, dtype), count, pitch, size)

    @classmethod
    def in_place(
        cls, k: Emitter, steps: Sequence[tuple[int, int]], tiles: tuple[int, int], channels: tuple[int, int], dtype: str
    ) -> tuple["Planes", "Planes"]:
        """Inputs of `dtype` and float32 results, for `steps` that each read a plane and write one.

        The results overwrite inputs that have been consumed, and are still in L1.
        """
        pitch, size = spacing(k.lanes, tiles[0], channels[0], dtype)
        result_pitch, result_size = spacing(k.lanes, tiles[1], channels[1])
        inputs, results = (last + 1 for last in steps[-1])
        words = size * ITEM_BYTES[dtype] // 4
        lead = max((written + 1) * result_size - read * words for read, written in steps)
        start = k.scratch(lead + inputs * words + 16)
        return cls((start + lead).view(dtype), inputs, pitch, size), cls(start, results, result_pitch, result_size)

    @property
    def nbytes(self) -> int:
        return self.count * self.size * ITEM_BYTES[self.start.dtype]

    def at(self, point: Index, tile: Index = 0, channel: Index = 0) -> Pointer:
        return self.start + tile * self.pitch + channel + point * self.size

    def from_tile(self, tile: Index) -> "Planes":
        return replace(self, start=self.at(0, tile))

    def clear(self, k: Emitter, first: Index, last: Index) -> None:
        """Zeroes the tiles `first:last` in every plane."""
        for tile in k.range(first, last):
            for plane in k.range(self.count):
                k.clear(self.at(plane, tile), self.pitch)

    def paired(self, k: Emitter, point: Index, tiles: Value, channels: int) -> Pointer:
        """A copy of one bf16 plane at the same pitch, with each two neighbouring tiles in a word."""
        result, plane = k.scratch(self.size // 2 + 16, "bf16x2"), self.at(point).view("u16")
        for pair in k.range(tiles // 2):
            for channel in k.range(0, channels, k.lanes):
                first, second = (k.load(plane + (pair * 2 + i) * self.pitch + channel) for i in (0, 1))
                k.store(result + pair * self.pitch + channel, pairs(first, second))
        return result


def spacing(lanes: int, tiles: int, channels: int, dtype: str = "f32") -> tuple[int, int]:
    """The pitch and the size of planes."""
    pitch, line = pitch_for(round_up(channels, lanes), lanes), LINE // ITEM_BYTES[dtype]
    return pitch, (ceil_div(tiles * pitch, line) | 1) * line  # an odd number of lines, or planes share their cache sets


@dataclass(frozen=True)
class Tiling:
    """A batch of maps of this size in m×m tiles, numbered row by row through the batch."""

    k: Emitter
    m: int
    height: int
    width: int
    depth: int = 1  # the maps are one `plane` of each of a batch of volumes
    plane: Index = 0

    @property
    def across(self) -> int:
        return ceil_div(self.width, self.m)

    @property
    def per_image(self) -> int:
        return ceil_div(self.height, self.m) * self.across

    def locate(self, tile: Value) -> tuple[Value, Value, Value]:
        """The image, row and column of a tile's corner."""
        place = tile % self.per_image
        return tile // self.per_image, place // self.across * self.m, place % self.across * self.m

    def load(
        self,
        source: Source,
        pieces: list[Piece],
        matrix: Literal["inputs", "outputs"],
        padding: tuple[int, int],
        tiles: tuple[Value, Value],
        channels: tuple[Index, int],
        planes: Planes,
        reach: int = 0,
    ) -> None:
        """Transforms the patches of (first, count) `tiles` and `channels`. A patch starts `padding` before its tile.

        If the channels can lie wholly past the source's last, give `reach`: the end of all that any call asks for.
        """
        k, (all_rows, width, total) = self.k, source.shape
        height = all_rows // self.depth
        step = reach or round_up(channels[1], k.lanes)
        for tile in k.range(tiles[1]):
            sample, top, left = self.locate(tiles[0] + tile)
            image = sample * self.depth + self.plane
            for piece in pieces:
                down, across = getattr(piece.down, matrix), getattr(piece.across, matrix)
                by_rows, by_columns = to_points(k, down), to_points(k, across)
                rows = self._edges(top, piece.stride, piece.offset[0] - padding[0], down.shape[1], 0, height)
                columns = self._edges(left, piece.stride, piece.offset[1] - padding[1], across.shape[1], 1, width)
                for channel in k.range(0, channels[1], k.lanes):
                    (lanes,) = k.channels(channels[0] + channel, 1, total, step, sample)
                    read, transformed = source.reader(k, lanes), []
                    for column, column_step, column_weight in columns:
                        values = [
                            read((image * height + row) * width + column + (row_step * width + column_step)) * weight
                            for row, row_step, weight in rows
                        ]
                        transformed.append([value * column_weight for value in by_rows(values)])
                    for line, places in zip(zip(*transformed, strict=True), piece.planes, strict=True):
                        for value, plane in zip(by_columns(line), places, strict=True):
                            k.store(planes.at(plane, tile, channel), value)

    def _edges(
        self, corner: Value, stride: int, first: int, count: int, axis: int, size: int
    ) -> list[tuple[Value, int, Value | float]]:
        """(base, step, weight) for each line of a patch. A line outside the map reads line 0, with a weight of 0."""
        lines: list[tuple[Value, int, Value | float]] = []
        corner *= stride
        for step in range(first, first + count * stride, stride):
            if step >= 0 and self._last_corner(axis) * stride + step < size:
                lines.append((corner, step, 1))
            else:
                inside = (corner + step >= 0) & (corner + step < size)
                lines.append((inside.choose(corner + step, 0), 0, inside.to(I32).to(F32).splat(self.k.lanes)))
        return lines

    def _last_corner(self, axis: int) -> int:
        return ((self.height, self.width)[axis] - 1) // self.m * self.m

    def store(
        self,
        planes: Planes,
        pieces: list[Piece],
        tiles: tuple[Value, Value],
        channels: tuple[Value, Value],
        writer: Writer,
    ) -> None:
        """Transforms (first, count) `tiles` and `channels` back, into a sink."""
        k, (all_rows, width, total) = self.k, writer.sink.shape
        height = all_rows // self.depth
        for tile in k.range(tiles[1]):
            sample, *place = self.locate(tiles[0] + tile)
            image = sample * self.depth + self.plane
            for piece in pieces:
                top, left = (line * piece.stride + offset for line, offset in zip(place, piece.offset, strict=True))
                lowest, rightmost = (self._last_corner(axis) * piece.stride + piece.offset[axis] for axis in (0, 1))
                corner, steps = (image * height + top) * width + left, range(0, self.m * piece.stride, piece.stride)
                down, across = (from_points(k, side.outputs) for side in (piece.down, piece.across))
                for channel in k.range(0, channels[1], k.lanes):
                    columns = [
                        down([k.load(planes.at(plane, tile, channel)) for plane in places])
                        for places in zip(*piece.planes, strict=True)
                    ]
                    with writer.columns(k.channels(channels[0] + channel, 1, total, None, sample)) as (column,):
                        for i, line in zip(steps, zip(*columns, strict=True), strict=True):
                            with k.when(lowest + i < height or top + i < height):
                                for j, value in zip(steps, across(line), strict=True):
                                    with k.when(rightmost + j < width or left + j < width):
                                        column.put(corner + (i * width + j), value, may_be_first=i == j == 0)

    def regions(
        self, tensors: tuple[Tensor, ...], tiles: tuple[Value, int], channels: tuple[Index, int], halo: int = 0
    ) -> list[Region]:
        """The pixels to prefetch for (first, count) `tiles`, assuming that those of earlier tiles are in cache."""
        area = tensors[0].height * tensors[0].width
        lead = 0 if tiles[1] % self.across == 0 else self.across  # a tile needs whole rows, ahead of its own place
        first = (tiles[0] + lead) * area // self.per_image + halo * tensors[0].width
        return pixels_of(self.k, tensors, first, ceil_div(tiles[1] * area, self.per_image), *channels)


def tiling_of(k: Emitter, scheme: Scheme) -> tuple[Tiling, tuple[int, int]]:
    """The scheme's tiling, and how many rows and columns before its tile a patch starts."""
    gather = Gather.of(scheme.shape, scheme.backward)
    return Tiling(k, scheme.m, gather.down.points, gather.across.points), (-gather.down.low, -gather.across.low)


def look_up(k: Emitter, numbers: list[int], index: Value) -> Value:
    return index if numbers == list(range(len(numbers))) else k.scalar(k.table(numbers) + index)
