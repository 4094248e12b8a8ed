"""A stem has a large kernel, a stride of 2, and too few channels to fill a vector.

With each 2×2 pixels stacked as one of four times the channels, it is a stride-1 conv that Winograd's algorithm can run.
"""

from dataclasses import dataclass

from fusefleet.kernels.codegen.buffer import Buffer
from fusefleet.kernels.codegen.emitter import Emitter
from fusefleet.kernels.codegen.values import ceil_div
from fusefleet.kernels.convolution.shape import ConvShape
from fusefleet.kernels.sources import Source, Tensor


def is_stem(shape: ConvShape) -> bool:
    plain = (shape.stride, shape.dilation, shape.groups) == ((2, 2), (1, 1), 1) and not shape.is_volume
    return plain and shape.channels <= 4 and shape.kernel[0] == shape.kernel[1] and 5 <= shape.kernel[0] <= 8


def stacked(shape: ConvShape) -> ConvShape:
    """The equivalent stride-1 conv on stacked pixels. Its input already includes the padding."""
    side, (height, width) = ceil_div(shape.kernel[0], 2), shape.output
    return ConvShape((height + side - 1, width + side - 1), 4 * shape.channels, shape.filters, (side, side))


@dataclass(frozen=True)
class StackPixels:
    shape: ConvShape
    x: Source
    target: Tensor

    def emit(self, k: Emitter) -> None:
        (height, width, channels), ((top, _), (left, _)), target = self.x.shape, self.shape.padding, self.target
        (lanes,) = k.channels(0, 1, channels)
        read = self.x.reader(k, lanes)
        for line in k.share(k.batch * target.height):
            image, row = line // target.height, line % target.height * 2 - top
            for column in k.range(target.width):
                for corner in range(4):
                    y, x = row + corner // 2, column * 2 + (corner % 2 - left)
                    inside = (y >= 0) & (y < height) & (x >= 0) & (x < width)
                    value = inside.choose(read(inside.choose((image * height + y) * width + x, 0)), 0)
                    k.store(target.at(k, line * target.width + column, corner * channels), value, lanes.mask)


@dataclass(frozen=True)
class StackWeights:
    """Copies weights into the stacked conv's layout, with zeros in the other places, or copies their gradient back."""

    shape: ConvShape
    plain: Buffer
    stacked: Buffer
    to_stacked: bool

    def emit(self, k: Emitter) -> None:
        kernel, side = self.shape.kernel[0], stacked(self.shape).kernel[0]
        run = self.shape.channels * self.shape.filters
        for place in k.share(4 * side * side):
            row, column = place // (4 * side) * 2 + place // 2 % 2, place // 4 % side * 2 + place % 2
            exists = (row < kernel) & (column < kernel)
            plain = k[self.plain] + exists.choose(row * kernel + column, 0) * run
            other = k[self.stacked] + place * run
            for offset in k.range(0, run, k.lanes):
                mask = k.channels(offset, 1, run)[0].mask
                if self.to_stacked:
                    k.store(other + offset, exists.choose(k.load(plain + offset, mask), 0), mask)
                else:
                    with k.when(exists):
                        k.store(plain + offset, k.load(other + offset, mask), mask)
