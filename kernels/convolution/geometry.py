"""Forward and input gradient as one operation: each target pixel gathers a grid of source pixels.

A strided conv's input gradient splits by the target's parity into phases. Each is a stride-1 conv with some of the
taps, so no zero is ever multiplied.
"""

import itertools
import math
from dataclasses import dataclass

from fusefleet.kernels.codegen.emitter import Emitter
from fusefleet.kernels.codegen.values import Value, ceil_div, minimum
from fusefleet.kernels.convolution.shape import ConvShape


@dataclass(frozen=True)
class Phase:
    """Along one axis: point i makes target i × target_stride + offset, and its first tap reads i × stride + first."""

    offset: int
    taps: tuple[int, ...]  # in the order of the sources that they read
    first: int


@dataclass(frozen=True)
class Axis:
    target_size: int
    target_stride: int
    stride: int
    tap_step: int
    phases: tuple[Phase, ...]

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
        """Where a point reads one source, only every so many are staged."""
        return self.stride if self.reach == 1 else 1

    @property
    def staged_stride(self) -> int:
        return self.stride // self.sample

    def staged(self, points: int) -> int:
        return (points - 1) * self.staged_stride + self.reach


@dataclass(frozen=True)
class Gather:
    down: Axis
    across: Axis
    depth: int  # the source's channels
    width: int  # the target's

    @classmethod
    def of(cls, shape: ConvShape, backward: bool) -> "Gather":
        return cls.backward(shape) if backward else cls.forward(shape)

    @classmethod
    def forward(cls, s: ConvShape) -> "Gather":
        down, across = (
            Axis(s.output[a], 1, s.stride[a], s.dilation[a], (Phase(0, tuple(range(s.kernel[a])), -s.padding[a][0]),))
            for a in (0, 1)
        )
        return cls(down, across, s.channels, s.filters)

    @classmethod
    def backward(cls, s: ConvShape) -> "Gather":
        def axis(size: int, kernel: int, stride: int, padding: int, dilation: int) -> Axis:
            phases = []
            for offset in range(min(stride, size)):
                taps = tuple(t for t in reversed(range(kernel)) if (offset + padding - t * dilation) % stride == 0)
                phases.append(Phase(offset, taps, (offset + padding - taps[0] * dilation) // stride if taps else 0))
            return Axis(size, stride, 1, dilation // math.gcd(stride, dilation), tuple(phases))

        down, across = (axis(s.size[a], s.kernel[a], s.stride[a], s.padding[a][0], s.dilation[a]) for a in (0, 1))
        return cls(down, across, s.filters, s.channels)

    @property
    def phases(self) -> list[tuple[Phase, Phase]]:
        return list(itertools.product(self.down.phases, self.across.phases))

    @property
    def taps(self) -> int:
        return sum(len(down.taps) * len(across.taps) for down, across in self.phases)


@dataclass(frozen=True)
class Block:
    image: Value
    images: Value  # 0 past the end of the batch
    row: Value
    rows: Value


@dataclass(frozen=True)
class Blocks:
    """Cuts [batch, height] into blocks of `images` whole images, or else of `band` rows of one."""

    k: Emitter
    batch: Value
    height: int
    images: int
    band: int

    @property
    def count(self) -> Value:
        return ceil_div(self.batch, self.images) * ceil_div(self.height, self.band)

    def __getitem__(self, index: Value) -> Block:
        bands = ceil_div(self.height, self.band)
        image, row = index // bands * self.images, index % bands * self.band
        images = (image < self.batch).choose(minimum(self.batch - image, self.images), 0)
        return Block(image, images, row, minimum(self.height - row, self.band))
