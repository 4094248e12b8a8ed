"""A convolution's geometry, and the choice of how to run one of its passes."""

from dataclasses import dataclass

Pair = tuple[int, int]


@dataclass(frozen=True)
class ConvShape:
    """Its weights lie as [kernel height, kernel width, channels / groups, filters]."""

    size: Pair  # of the input
    channels: int
    filters: int
    kernel: Pair
    stride: Pair = (1, 1)
    padding: tuple[Pair, Pair] = ((0, 0), (0, 0))  # (low, high) for each axis
    dilation: Pair = (1, 1)
    groups: int = 1

    @property
    def output(self) -> Pair:
        height, width = (
            (self.size[a] + sum(self.padding[a]) - self.dilation[a] * (self.kernel[a] - 1) - 1) // self.stride[a] + 1
            for a in (0, 1)
        )
        return height, width

    @property
    def taps(self) -> int:
        return self.kernel[0] * self.kernel[1]

    @property
    def weights(self) -> int:
        return self.taps * self.channels // self.groups * self.filters

    @property
    def flops(self) -> int:
        """Of one pass over one sample, by the direct algorithm."""
        return 2 * self.output[0] * self.output[1] * self.weights

    @property
    def is_depthwise(self) -> bool:
        return 1 < self.groups == self.channels == self.filters

    @property
    def is_pointwise(self) -> bool:
        return (self.kernel, self.stride, self.padding) == ((1, 1), (1, 1), ((0, 0), (0, 0)))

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
    images: int = 1  # direct: a block is whole images, or a band of one image's rows
    band: int = 1
    tiles: int = 0  # Winograd: tiles in a block
    splits: int = 1  # weight gradient: pieces of the batch that are summed apart
    unit: str = ""  # the bf16 microkernel, if one is used; `rows` and `vectors` then count groups of 16
    chunks: int = 1  # its weight gradient: chunks in a work item
    bundle: int = 0  # a grouped conv: the groups that run together as one dense conv
    depthwise: bool = False
    stacked: bool = False  # a stem, with its pixels stacked
    shared: bool = False  # Winograd: the whole batch is one block, which the threads share
    paired: bool = False  # Winograd: the planes are rounded to bf16, and multiplied by the dot product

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
        return f"{name}{'-shared' * self.shared}{'-bf16' * self.paired} {self.rows}×{self.vectors}"
