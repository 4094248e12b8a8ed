"""Winograd's blocks: some tiles, in each of some planes of a volume. An image is a volume of one plane.

Each plane of a block is transformed once, however many taps along the depth read it. At each of Winograd's points,
its tiles follow those of the plane before, so such a tap is one offset in the product's rows. With `depth_m`, the
depth is transformed too, a point at a time, just before that point's products.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from fusefleet.kernels.codegen.emitter import Emitter
from fusefleet.kernels.codegen.values import ITEM_BYTES, LINE, Index, N, Pointer, Value, ceil_div, minimum, round_up
from fusefleet.kernels.convolution.geometry import Gather
from fusefleet.kernels.convolution.scheme import Piece, Scheme
from fusefleet.kernels.convolution.shape import Choice
from fusefleet.kernels.convolution.transforms import from_points, to_points
from fusefleet.kernels.convolution.winograd_tiles import Planes, Tiling, look_up, tiling_of
from fusefleet.kernels.prefetch import Region
from fusefleet.kernels.sinks import Writer
from fusefleet.kernels.sources import Source, Tensor

Channels = tuple[Index, int]  # the first, and how many


@dataclass(frozen=True)
class Stack:
    """One block: `count` tiles from `first` on, counted through the batch, at the points of depth from `plane` on."""

    first: Value
    count: Value
    plane: Index


@dataclass(frozen=True)
class Operand:
    """A product's rows at one of Winograd's points in the plane. Each term or group along the depth has an offset."""

    start: Pointer
    pitch: int
    offsets: list[int]

    def at(self, k: Emitter, index: Index) -> Pointer:
        return self.start + (self.offsets[index] if isinstance(index, int) else look_up(k, self.offsets, index))

    def along(self, k: Emitter, first: Index, count: int) -> tuple[Pointer, tuple[int, ...]]:
        """The start of `count` terms from `first` on and, if there are several, each term's offset from that start."""
        if count == 1 or not isinstance(first, int):
            return self.at(k, first), ()
        return self.start, tuple(self.offsets[first : first + count])


class Stacks:
    """A conv's blocks. The source is what the conv of the `scheme` reads, with a halo. The target is what it writes."""

    def __init__(self, k: Emitter, scheme: Scheme, choice: Choice) -> None:
        self.k, self.scheme, self.deep, self.is_volume = k, scheme, scheme.deep, scheme.shape.is_volume
        self.tiles, self.planes = choice.tiles, choice.images
        self.tiling, self._padding = tiling_of(k, scheme)
        self.rows = scheme.rows(self.tiles, self.planes)
        self._padded_rows = round_up(self.rows, choice.rows)
        self._staged, self._total = self.deep.staged(self.planes), k.batch * self.tiling.per_image
        # With a stride s, planes are sorted into s sets by their index mod s, so that a tap reads consecutive rows.
        self._set_slots = ceil_div(self._staged, self.deep.staged_stride) * self.tiles
        self._phase = self.tiles * self.planes if scheme.depth_m else self._padded_rows
        self.source_slots = self._set_slots * self.deep.staged_stride + self._padded_rows - self.rows
        self.target_slots = self._phase * len(self.deep.phases)

    @property
    def count(self) -> Value:
        return ceil_div(self._total, self.tiles) * ceil_div(self.deep.points, self.planes)

    def __getitem__(self, index: Value) -> Stack:
        plane: Index = 0
        if self.deep.points > self.planes:
            in_plane = ceil_div(self._total, self.tiles)
            index, plane = index % in_plane, index // in_plane * self.planes
        return Stack(index * self.tiles, minimum(self._total - index * self.tiles, self.tiles), plane)

    def rows_in(self, stack: Stack) -> Index:
        """The rows to multiply for a block. In a volume, missing tiles are filled with zeros and multiplied too."""
        return self.rows if self.is_volume else stack.count

    # Between tensors and Winograd's points

    def load_source(self, source: Source, pieces: list[Piece], stack: Stack, channels: Channels, to: Planes) -> None:
        deep = self.deep
        for staged in self.k.range(self._staged):
            plane = staged * deep.sample + stack.plane * deep.stride + deep.low
            own = to.from_tile(self._slot(staged))
            tiling, count = self._at_plane(stack, plane, deep.source_size, own)
            tiling.load(source, pieces, "inputs", self._padding, (stack.first, count), channels, own)

    def load_target(self, source: Source, pieces: list[Piece], stack: Stack, channels: Channels, to: Planes) -> None:
        for plane, slot in self._targets(stack):
            tiling, count = self._at_plane(stack, plane, self.deep.target_size, to.from_tile(slot))
            tiling.load(source, pieces, "outputs", (0, 0), (stack.first, count), channels, to.from_tile(slot))

    def store(
        self, results: Planes, pieces: list[Piece], stack: Stack, channels: tuple[Value, Value], writer: Writer
    ) -> None:
        for plane, slot in self._targets(stack):
            tiling, count = self._at_plane(stack, plane, self.deep.target_size)
            tiling.store(results.from_tile(slot), pieces, (stack.first, count), channels, writer)

    def _targets(self, stack: Stack) -> Iterator[tuple[Value, Value]]:
        """Loops over the target's (plane, first slot)."""
        for point in self.k.range(self.planes):
            for phase in self.k.range(len(self.deep.phases)):
                yield (point + stack.plane) * self.deep.target_stride + phase, phase * self._phase + point * self.tiles

    def _slot(self, staged: N) -> N:
        return staged % self.deep.staged_stride * self._set_slots + staged // self.deep.staged_stride * self.tiles

    def _at_plane(self, stack: Stack, plane: Value, depth: int, cleared: Planes | None = None) -> tuple[Tiling, Value]:
        """The tiling at `plane`, and how many of the block's tiles exist there. The others are zeroed in `cleared`."""
        if not self.is_volume:
            return self.tiling, stack.count
        count = ((plane >= 0) & (plane < depth)).choose(stack.count, 0)
        if cleared:
            cleared.clear(self.k, count, self.tiles)
        return replace(self.tiling, depth=depth, plane=plane), count

    # At one point in the plane

    def groups(self) -> Iterator[tuple[Index, Index, int]]:
        """Loops over the sets of terms that add up to the same rows: (its number, its first term, its terms)."""
        if self.scheme.depth_m:
            yield from ((term, term, 1) for term in self.k.range(self.scheme.terms))
            return
        first = 0
        for number, phase in enumerate(self.deep.phases):
            yield number, first, len(phase.taps)
            first += len(phase.taps)

    @property
    def term_groups(self) -> list[int]:
        """The group of each term."""
        if self.scheme.depth_m:
            return list(range(self.scheme.terms))
        return [number for number, phase in enumerate(self.deep.phases) for _ in phase.taps]

    def source_at(self, planes: Planes, point: Index, channels: int) -> Operand:
        """The source's rows at `point`, with an offset for each term."""
        if self.scheme.depth_m:
            return self._transformed(planes, point, channels, "inputs")
        deep = self.deep
        staged = [one.first - deep.low + i * deep.tap_step for one in deep.phases for i in range(len(one.taps))]
        return Operand(planes.at(point), planes.pitch, [self._slot(one) * planes.pitch for one in staged])

    def target_at(self, planes: Planes, point: Index, channels: int) -> Operand:
        """The target's rows at `point`, with an offset for each group."""
        if self.scheme.depth_m:
            return self._transformed(planes, point, channels, "outputs")
        offsets = [number * self._phase * planes.pitch for number in range(len(self.deep.phases))]
        return Operand(planes.at(point), planes.pitch, offsets)

    @contextmanager
    def results_at(self, planes: Planes, point: Index, channels: int) -> Iterator[Operand]:
        """Yields the rows for the products' results, by group. With `depth_m`, it then transforms the depth back."""
        if not self.scheme.depth_m:
            yield self.target_at(planes, point, channels)
            return
        k, along = self.k, self._along_depth(channels)
        yield along
        transform = from_points(k, self.scheme.depth_matrices.outputs)
        for slot, place, channel in self._depth_tiles(along, channels):
            for step, value in enumerate(transform([k.load(place + offset) for offset in along.offsets])):
                k.store(planes.at(point, slot + step * self.tiles, channel), value)

    def _transformed(self, planes: Planes, point: Index, channels: int, side: str) -> Operand:
        k, along, matrix = self.k, self._along_depth(channels), getattr(self.scheme.depth_matrices, side)
        for slot, place, channel in self._depth_tiles(along, channels):
            values = [k.load(planes.at(point, slot + step * self.tiles, channel)) for step in range(matrix.shape[1])]
            for offset, value in zip(along.offsets, to_points(k, matrix)(values), strict=True):
                k.store(place + offset, value)
        return along

    def _along_depth(self, channels: int) -> Operand:
        planes = Planes.allocate(self.k, self.scheme.terms, self._padded_rows, channels, "f32")
        return Operand(planes.start, planes.pitch, [term * planes.size for term in range(planes.count)])

    def _depth_tiles(self, along: Operand, channels: int) -> Iterator[tuple[Value, Pointer, Value]]:
        """Loops over the vectors of a product's rows: (the slot of its first plane, its place `along`, its channel)."""
        k = self.k
        for row in k.range(0, self.rows, self.tiles):
            for tile in k.range(self.tiles):
                for channel in k.range(0, channels, k.lanes):
                    yield row * self.scheme.depth_m + tile, along.start + (row + tile) * along.pitch + channel, channel


class Lookahead:
    """Prefetches the pixels that are needed next, spread over `turns` register tiles of a block's products.

    In an image they are a few long runs, which the products fetch as `regions`. In a volume they are many short runs,
    and each `tick` fetches some.
    """

    def __init__(self, stacks: Stacks, turns: int) -> None:
        self._stacks, self._turns = stacks, turns
        self._wanted: list[tuple[tuple[Tensor, ...], Stack, Channels, bool]] = []
        self._clock = stacks.k.variable(stacks.k.constant(0))
        self.regions: list[Region] = []

    def add(self, tensors: tuple[Tensor, ...], stack: Stack, channels: Channels, is_source: bool = False) -> None:
        stacks = self._stacks
        if stacks.is_volume:
            self._wanted.append((tensors, stack, channels, is_source))
        else:
            self.regions += stacks.tiling.regions(tensors, (stack.first, stacks.tiles), channels, int(is_source))

    def tick(self) -> None:
        for wanted in self._wanted:
            self._fetch(*wanted)
        self._clock.value += 1

    def _fetch(self, tensors: tuple[Tensor, ...], stack: Stack, channels: Channels, is_source: bool) -> None:
        """A run is one row of one tile. A source's tile shares its first columns with the tile before."""
        stacks, k, m = self._stacks, self._stacks.k, self._stacks.scheme.m
        axes = Gather.of(stacks.scheme.shape, stacks.scheme.backward).axes
        depth, height, width = (axis.source_size if is_source else axis.target_size for axis in axes)
        deep, down, across = (axis.stride if is_source else axis.target_stride for axis in axes)
        planes, rows = stacks.planes * deep, m * down
        front = top = left = 0
        if is_source:
            planes, rows = (stacks.planes - 1) * deep + axes[0].reach, axes[1].staged(m)
            front, top, left = axes[0].low, axes[1].low, axes[2].low + axes[2].reach - across
        runs = planes * stacks.tiles * rows
        first = self._clock.value * ceil_div(runs, self._turns)
        for run in k.range(first, minimum(first + ceil_div(runs, self._turns), runs)):
            sample, row, column = stacks.tiling.locate(stack.first + run // rows % stacks.tiles)
            plane = sample * depth + stack.plane * deep + front + run // (rows * stacks.tiles)
            pixel = (plane * height + row * down + top + run % rows) * width + column * across + left
            for tensor in tensors:
                start, line = tensor.at(k, pixel, channels[0]), LINE // ITEM_BYTES[tensor.buffer.dtype]
                for channel in k.range(0, min(channels[1], tensor.channels), line):
                    for step in range(0, m * across, max(1, line // tensor.pitch)):
                        k.prefetch(start + channel + step * tensor.pitch)
