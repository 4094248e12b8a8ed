"""Forward and input gradient as one operation: each target pixel gathers a grid of source pixels.

A strided conv's input gradient splits by the target's parity into phases. Each is a stride-1 conv with some of the
taps, so no zero is ever multiplied.
"""

import itertools
import math
from dataclasses import dataclass
from typing import NamedTuple

from fusefleet.kernels.codegen.emitter import Emitter
from fusefleet.kernels.codegen.values import Index, N, Value, ceil_div, minimum
from fusefleet.kernels.convolution.shape import ConvShape, Extent, Pair


@dataclass(frozen=True)
class Phase:
    """Along one axis: point i makes target i × target_stride + offset, and its first tap reads i × stride + first."""

    offset: int
    taps: tuple[int, ...]  # in the order of the sources that they read
    first: int


@dataclass(frozen=True)
class Axis:
    source_size: int
    target_size: int
    target_stride: int
    stride: int
    tap_step: int
    phases: tuple[Phase, ...]

    @classmethod
    def forward(cls, e: Extent) -> "Axis":
        return cls(e.size, e.output, 1, e.stride, e.dilation, (Phase(0, tuple(range(e.kernel)), -e.padding[0]),))

    @classmethod
    def backward(cls, e: Extent) -> "Axis":
        phases = []
        for offset in range(min(e.stride, e.size)):
            place = offset + e.padding[0]
            taps = tuple(t for t in reversed(range(e.kernel)) if (place - t * e.dilation) % e.stride == 0)
            phases.append(Phase(offset, taps, (place - taps[0] * e.dilation) // e.stride if taps else 0))
        return cls(e.output, e.size, e.stride, 1, e.dilation // math.gcd(e.stride, e.dilation), tuple(phases))

    @property
    def points(self) -> int:
        return ceil_div(self.target_size, self.target_stride)

    @property
    def low(self) -> int:
        """The first source that point 0 reads."""
        return min((phase.first for phase in self.phases if phase.taps), default=0)

    @property
    def reach(self) -> int:
        """How many sources one point spans."""
        ends = (phase.first + (len(phase.taps) - 1) * self.tap_step for phase in self.phases if phase.taps)
        return max(ends, default=0) - self.low + 1

    @property
    def sample(self) -> int:
        """The step between staged sources. If a point reads only one source, those that a stride skips are left out."""
        return self.stride if self.reach == 1 else 1

    @property
    def staged_stride(self) -> int:
        return self.stride // self.sample

    def staged(self, points: N) -> N:
        return (points - 1) * self.staged_stride + self.reach


class Phases(NamedTuple):
    """One phase of each axis."""

    deep: Phase
    down: Phase
    across: Phase

    @property
    def taps(self) -> int:
        return math.prod(len(phase.taps) for phase in self)


@dataclass(frozen=True)
class Gather:
    deep: Axis  # from plane to plane
    down: Axis
    across: Axis
    depth: int  # of the matrix product: the source's channels
    width: int  # the target's channels
    kernel: Pair  # in a plane

    @classmethod
    def of(cls, shape: ConvShape, backward: bool) -> "Gather":
        return cls.backward(shape) if backward else cls.forward(shape)

    @classmethod
    def forward(cls, s: ConvShape) -> "Gather":
        deep, down, across = map(Axis.forward, s.axes)
        return cls(deep, down, across, s.channels, s.filters, s.kernel)

    @classmethod
    def backward(cls, s: ConvShape) -> "Gather":
        deep, down, across = map(Axis.backward, s.axes)
        return cls(deep, down, across, s.filters, s.channels, s.kernel)

    @property
    def axes(self) -> tuple[Axis, Axis, Axis]:
        return self.deep, self.down, self.across

    @property
    def is_volume(self) -> bool:
        return self.deep != Axis.forward(Extent())

    @property
    def phases(self) -> list[Phases]:
        return [Phases(*each) for each in itertools.product(*(axis.phases for axis in self.axes))]

    @property
    def taps(self) -> int:
        return sum(phases.taps for phases in self.phases)

    def tap(self, plane: int, row: int, column: int) -> int:
        """The tap's index in the weights."""
        return (plane * self.kernel[0] + row) * self.kernel[1] + column

    def staged(self, images: int, band: int) -> int:
        """The pixels that a block reads."""
        return self.deep.staged(images) * self.down.staged(band) * self.across.staged(self.across.points)

    def most_images(self, batch: int) -> int:
        """The most images, or planes of a volume, that a block can have."""
        return self.deep.points if self.is_volume else batch

    def blocks(self, batch: N, images: int, band: int) -> N:
        stacks = batch * ceil_div(self.deep.points, images) if self.is_volume else ceil_div(batch, images)
        return stacks * ceil_div(self.down.points, band)


@dataclass(frozen=True)
class Block:
    """Some images of the batch from `image` on, or some planes of that one volume from `plane` on."""

    image: Value
    images: Value  # 0 past the end of the batch
    row: Value
    rows: Value
    plane: Value | None
    sample: Value | None  # set if the whole block lies in one sample

    def source(self, deep: Axis, staged: Index) -> tuple[Value, Value, Value | bool]:
        """For a staged plane: its sample, its number among the batch's planes, and whether it exists or is padding."""
        if self.plane is None:
            return self.image + staged, self.image + staged, True
        plane = self.plane * deep.stride + staged * deep.sample + deep.low
        return self.image, self.image * deep.source_size + plane, (plane >= 0) & (plane < deep.source_size)

    def target(self, deep: Axis, image: Index, offset: Index = 0) -> tuple[Value, Value, Value | bool]:
        """As `source`, for the target plane of the block's `image`, in the phase with this `offset`."""
        if self.plane is None:
            return self.image + image, self.image + image, True
        plane = (self.plane + image) * deep.target_stride + offset
        exists = deep.target_size % deep.target_stride == 0 or plane < deep.target_size
        return self.image, self.image * deep.target_size + plane, exists

    def pixels(self, gather: Gather, offset: Index = 0) -> tuple[Value, Value]:
        """The block's first target pixel, and the end of its last target plane in the phase with this `offset`."""
        deep, height, width = gather.deep, gather.down.target_size, gather.across.target_size
        first = (self.target(deep, 0)[1] * height + self.row * gather.down.target_stride) * width
        end = self.target(deep, self.images - 1, offset)[1] + 1
        if self.plane is not None:
            end = minimum(end, (self.image + 1) * deep.target_size)
        return first, end * (height * width)


@dataclass(frozen=True)
class Blocks:
    """Cuts a gather's points into blocks of `images` whole images or planes, or else of `band` rows of one."""

    k: Emitter
    gather: Gather
    images: int
    band: int

    @property
    def count(self) -> Value:
        return self.gather.blocks(self.k.batch, self.images, self.band)

    def __getitem__(self, index: Value) -> Block:
        batch, depth, height = self.k.batch, self.gather.deep.points, self.gather.down.points
        bands = ceil_div(height, self.band)
        stack, row = index // bands, index % bands * self.band
        if self.gather.is_volume:
            image, plane = stack // ceil_div(depth, self.images), stack % ceil_div(depth, self.images) * self.images
            left = depth - plane
        else:
            image, plane = stack * self.images, None
            left = batch - image
        images = (image < batch).choose(minimum(left, self.images), 0)
        sample = image if self.gather.is_volume or self.images == 1 else None
        return Block(image, images, row, minimum(height - row, self.band), plane, sample)
