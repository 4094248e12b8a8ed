"""A conv layer, and the algorithms that are worth trying for it."""

from dataclasses import dataclass

from fusefleet.kernels.codegen.values import ceil_div
from fusefleet.kernels.convolution.scheme import Scheme
from fusefleet.kernels.convolution.shape import Choice, ConvShape

_WORTH_TIMING = 1.3  # a volume's scheme is timed only if its estimated cycles are within this factor of the best


@dataclass(frozen=True)
class ConvProblem:
    shape: ConvShape
    algorithm: str = "auto"  # or direct, or winograd
    bf16: bool = False
    effort: int = 0  # cycles to evaluate a vector of its input, if that is a costly expression
    # Allows the 1% of error in gradients that Winograd's algorithm has with bf16 products.
    rough_gradients: bool = False

    def __post_init__(self) -> None:
        if self.algorithm == "winograd" and not self.shape.suits_winograd:
            raise ValueError("Winograd needs a 3×3 kernel with stride 1 and dilation 1")

    @property
    def winograd_sizes(self) -> list[int]:
        """The values of m worth trying, the likeliest first."""
        shape = self.shape
        fewest, most = sorted((shape.channels, shape.filters))
        if self.algorithm == "direct" or (shape.kernel, shape.dilation) != ((3, 3), (1, 1)):
            return []
        if shape.stride == (2, 2) and shape.padding[0][0] == shape.padding[1][0] == 1 and min(shape.size) > 1:
            best = min(Scheme(shape, 4), Scheme(shape, 5), key=lambda scheme: scheme.share)
            return [best.m] if fewest >= 16 and most >= 32 and best.share <= 0.65 else []
        if shape.stride != (1, 1) or (self.algorithm == "auto" and fewest < 8):  # the transforms would cost more
            return []
        sizes = [2] if max(shape.output) <= 2 else [4, 2] if max(shape.output) <= 10 else [4]
        # Tiles of 5 cover some maps with less waste, but with more channels their rounding error exceeds 1e-5.
        if fewest >= 32 and most <= 256 and Scheme(shape, 5).share <= 0.85 * Scheme(shape, sizes[0]).share:
            return [5, 4]
        return sizes

    def schemes(self, backward: bool, batch: int) -> list[Scheme]:
        """The schemes worth trying, the likeliest first. A scheme whose `m` is 0 is the direct algorithm."""
        sizes = [*self.winograd_sizes, *([] if self.algorithm == "winograd" else [0])]
        schemes = [Scheme(self.shape, m, backward, depth_m) for m in sizes for depth_m in self._depth_sizes(m)]
        if not self.shape.is_volume:
            return schemes
        cycles = {scheme: _cycles(scheme, batch) for scheme in schemes}
        ranked = sorted(schemes, key=cycles.__getitem__)
        return [scheme for scheme in ranked[:2] if cycles[scheme] <= _WORTH_TIMING * cycles[ranked[0]]]

    def shortlist(self, algorithms: list[list[Choice]]) -> list[Choice]:
        """All the variants of the likeliest algorithm, and the first variant of each of the others.

        A volume's passes take long to time, and their variants differ little, so it gets two choices at most.
        """
        first, *others = algorithms or [[]]
        variants = list(dict.fromkeys(first))[: 2 - len(others) if self.shape.is_volume else None]
        return list(dict.fromkeys(variants + [choices[0] for choices in others]))

    def _depth_sizes(self, m: int) -> list[int]:
        depth = self.shape.depth
        if not m or (depth.kernel, depth.stride, depth.dilation, self.shape.stride) != (3, 1, 1, (1, 1)):
            return [0]
        return [0, 2] if m == 5 else [0, 2, 4]  # tiles of 5×5×4 would have too much rounding error


def _cycles(scheme: Scheme, batch: int) -> float:
    """The rough cycles of one pass: its products, its transforms, and packing and fetching its weights."""
    shape = scheme.shape
    channels, filters = ceil_div(shape.channels, 16), ceil_div(shape.filters, 16)  # in vectors
    if not scheme.m:
        return shape.taps * shape.channels * filters * (0.7 * batch * shape.flops / (2 * shape.weights) + 20)
    products, planes = len(scheme.products), shape.depth.output
    rows = batch * scheme.tiles * ceil_div(planes, scheme.depth_m or 1)
    points = batch * scheme.tiles * (shape.depth.size * products * channels + planes * scheme.points * filters)
    return products * scheme.terms * shape.channels * filters * (0.6 * rows + 20) + points * (
        8 + 2 * bool(scheme.depth_m)
    )
