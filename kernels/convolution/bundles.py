"""Grouped convolution, on the dense kernels.

Groups that are narrower than a tile are taken a few at a time. Such a bundle is a dense conv on its own channels,
whose weights are zero outside the groups' blocks.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from fusefleet.kernels.codegen.buffer import Buffer
from fusefleet.kernels.codegen.emitter import Emitter
from fusefleet.kernels.codegen.kernel import Kernel, describe, with_buffers
from fusefleet.kernels.codegen.values import ceil_div, round_up
from fusefleet.kernels.convolution.shape import ConvShape

_MOVE_CYCLES = 24  # cycles to move a vector to or from a tile, and as many again for each visit to a pixel


def bundle_sizes(shape: ConvShape, lanes: int) -> list[int]:
    """The two most promising numbers of groups for a bundle. More groups multiply more zeros, but waste fewer lanes."""

    def cycles(groups: int) -> float:
        dense = one_bundle(shape, groups)
        channels, filters = ceil_div(dense.channels, lanes), ceil_div(dense.filters, lanes)
        taps = shape.taps / 4 if shape.suits_winograd else shape.taps
        products = taps * (dense.channels * filters + dense.filters * channels) / 4
        return (products + _MOVE_CYCLES * (channels + filters + 2)) / groups

    return sorted((n for n in range(1, shape.groups + 1) if shape.groups % n == 0), key=cycles)[:2]


def one_bundle(shape: ConvShape, groups: int) -> ConvShape:
    count = shape.groups // groups
    return replace(shape, channels=shape.channels // count, filters=shape.filters // count, groups=1)


@dataclass(frozen=True)
class EachBundle:
    kernel: Kernel
    count: int
    strides: tuple[tuple[Buffer, int], ...]  # of the buffers in which each bundle has a part of its own

    def emit(self, k: Emitter) -> None:
        for _ in k.bundles(self.count, self.strides):
            self.kernel.emit(k)


def for_each_bundle(
    kernels: Sequence[Kernel], count: int, shared: Sequence[Buffer], wider: dict[Buffer, Buffer]
) -> list[Kernel]:
    """Repeats one bundle's `kernels` for all. Each buffer not in `shared` gets a `wider` one, a part per bundle."""
    result: list[Kernel] = []
    for kernel in kernels:
        own = [buffer for buffer in describe(kernel)[1] if buffer in wider or buffer not in shared]
        for buffer in own:
            wider.setdefault(buffer, Buffer(count * round_up(buffer.size, 16), buffer.dtype))
        strides = tuple((wider[buffer], wider[buffer].size // count) for buffer in own)
        result.append(EachBundle(with_buffers(kernel, lambda buffer: wider.get(buffer, buffer)), count, strides))
    return result


@dataclass(frozen=True)
class Regroup:
    """Copies weights into the blocks of `dense` [bundle, tap, channels, filters], or a gradient out of them."""

    shape: ConvShape
    groups: int  # in a bundle
    grouped: Buffer
    dense: Buffer
    to_dense: bool

    def emit(self, k: Emitter) -> None:
        shape, bundle = self.shape, one_bundle(self.shape, self.groups)
        channels, filters = shape.channels // shape.groups, shape.filters // shape.groups
        for row in k.share(shape.taps * shape.channels):
            index, tap, channel = (
                row // (shape.taps * bundle.channels),
                row // bundle.channels % shape.taps,
                row % bundle.channels,
            )
            first = channel // channels * filters
            dense = k[self.dense] + row * bundle.filters
            grouped = k[self.grouped] + (tap * channels + channel % channels) * shape.filters + index * bundle.filters
            if self.to_dense:
                for offset in k.range(0, bundle.filters, k.lanes):
                    k.store(dense + offset, k.vector(), k.channels(offset, 1, bundle.filters)[0].mask)
            source, target = (grouped, dense) if self.to_dense else (dense, grouped)
            for offset in k.range(0, filters, k.lanes):
                mask = k.channels(offset, 1, filters)[0].mask
                k.store(target + first + offset, k.load(source + first + offset, mask), mask)
