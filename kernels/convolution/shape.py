"""A convolution's geometry, and the choice of how to run one of its passes."""

from collections.abc import Sequence
from dataclasses import dataclass

Pair = tuple[int, int]


@dataclass(frozen=True)
class Extent:
    """A convolution along one axis."""

    size: int = 1  # of the input
    kernel: int = 1
    stride: int = 1
    padding: Pair = (0, 0)  # (low, high)
    dilation: int = 1

    @property
    def reach(self) -> int:
        return self.dilation * (self.kernel - 1) + 1

    @property
    def output(self) -> int:
        return (self.size + sum(self.padding) - self.reach) // self.stride + 1

    @property
    def is_pointwise(self) -> bool:
        return (self.kernel, self.stride, self.padding) == (1, 1, (0, 0))


@dataclass(frozen=True)
class ConvShape:
    """The pairs describe a plane, and an image is a volume of one plane. In a tensor, planes lie one below the other.

    Its weights lie as [kernel depth, kernel height, kernel width, channels / groups, filters].
    """

    size: Pair  # of the input
    channels: int
    filters: int
    kernel: Pair
    stride: Pair = (1, 1)
    padding: tuple[Pair, Pair] = ((0, 0), (0, 0))  # (low, high) for each axis
    dilation: Pair = (1, 1)
    groups: int = 1
    depth: Extent = Extent()

    @classmethod
    def over(cls, axes: Sequence[Extent], channels: int, filters: int, groups: int = 1) -> "ConvShape":
        """Builds the shape from one, two or three axes."""
        depth, a, b = (Extent(), Extent(), *axes)[-3:]
        if depth.is_pointwise and a.is_pointwise:  # the planes are then one tall image
            depth, a = Extent(), Extent(depth.size * a.size)
        window = (a.kernel, b.kernel), (a.stride, b.stride), (a.padding, b.padding), (a.dilation, b.dilation)
        return cls((a.size, b.size), channels, filters, *window, groups, depth)

    @property
    def axes(self) -> tuple[Extent, Extent, Extent]:
        down, across = map(Extent, self.size, self.kernel, self.stride, self.padding, self.dilation)
        return self.depth, down, across

    @property
    def is_volume(self) -> bool:
        return self.depth != Extent()

    @property
    def output(self) -> Pair:
        _, down, across = self.axes
        return down.output, across.output

    @property
    def plane_taps(self) -> int:
        return self.kernel[0] * self.kernel[1]

    @property
    def taps(self) -> int:
        return self.depth.kernel * self.plane_taps

    @property
    def weights(self) -> int:
        return self.taps * self.channels // self.groups * self.filters

    @property
    def flops(self) -> int:
        """The flops of one pass over one sample, by the direct algorithm."""
        return 2 * self.depth.output * self.output[0] * self.output[1] * self.weights

    @property
    def is_depthwise(self) -> bool:
        return 1 < self.groups == self.channels == self.filters

    @property
    def is_pointwise(self) -> bool:
        return all(axis.is_pointwise for axis in self.axes)

    @property
    def suits_winograd(self) -> bool:
        return (self.kernel, self.stride, self.dilation) == ((3, 3), (1, 1), (1, 1))


@dataclass(frozen=True)
class Choice:
    """One way to run a pass, as a matrix product [pixels, depth] × [depth, width].

    A weight gradient is [depth, pixels] × [pixels, width], with the channels as depth and the filters as width.
    """

    winograd: int  # m of F(m×m, r×r), or 0 for the direct algorithm
    rows: int  # the register tile
    vectors: int
    chunk: int  # channels of the depth that are taken at a time
    part: int  # panels (one tile wide) in a work item
    images: int = 1  # direct: a block is whole images or planes, or a band of the rows of one
    band: int = 1
    tiles: int = 0  # Winograd: tiles in a block, or in each of its `images` planes
    splits: int = 1  # weight gradient: pieces of the batch that are summed apart
    unit: str = ""  # the bf16 microkernel, if one is used; `rows` and `vectors` then count groups of 16
    chunks: int = 1  # for a weight gradient on a bf16 unit: the chunks in a work item
    bundle: int = 0  # a grouped conv: the groups that run together as one dense conv
    depthwise: bool = False
    stacked: bool = False  # a stem, with its pixels stacked
    shared: bool = False  # Winograd: the whole batch is one block, which the threads share
    paired: bool = False  # Winograd: the planes are rounded to bf16, and multiplied by the dot product
    winograd_depth: int = 0  # m of F(m, 3) along a volume's depth, or 0 to take those taps one by one

    @property
    def plane_dtype(self) -> str:
        return "bf16" if self.paired else "f32"

    @property
    def algorithm(self) -> str:
        if self.depthwise:
            return "depthwise"
        if self.unit:
            return f"bf16-{self.unit} {16 * self.rows}×{16 * self.vectors}"
        name = f"winograd{self.winograd}" if self.winograd else "direct"
        name += f"-depth{self.winograd_depth}" if self.winograd_depth else ""
        return f"{name}{'-shared' * self.shared}{'-bf16' * self.paired} {self.rows}×{self.vectors}"
