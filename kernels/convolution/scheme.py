"""Which products Winograd's algorithm takes for a square kernel.

With a stride of 2, the larger map splits by parity into four pieces, each a stride-1 conv with some of the taps. They
share their points, and so the smaller map's transform. A 3×3 kernel then takes 81 products for 4×4 outputs, not 144.

In a volume, each product has several terms: one for each tap along the depth, or for each point of a third transform.
"""

import functools
import itertools
from dataclasses import dataclass

from fusefleet.kernels.codegen.values import ceil_div
from fusefleet.kernels.convolution.geometry import Axis
from fusefleet.kernels.convolution.shape import Choice, ConvShape, Pair
from fusefleet.kernels.convolution.transforms import Matrices, matrices


@dataclass(frozen=True)
class Piece:
    """The pixels of a map that lie `stride` apart, from `offset` on."""

    stride: int
    offset: Pair
    down: Matrices
    across: Matrices
    planes: list[list[int]]  # where each of its points is kept
    taps: list[list[int]]  # the taps that apply to it, in the order of the sources that they read


@dataclass(frozen=True)
class Scheme:
    """A product is one piece at one point. The weights and the larger map each have one plane for each product."""

    shape: ConvShape
    m: int
    backward: bool = False  # the input gradient's conv; with a stride, it needs a 3×3 kernel and a padding of 1
    depth_m: int = 0  # as `m`, along the depth; it needs 3 taps there, and no stride

    @classmethod
    def of(cls, shape: ConvShape, choice: Choice, backward: bool) -> "Scheme":
        return cls(shape, choice.winograd, backward, choice.winograd_depth)

    @property
    def deep(self) -> Axis:
        return (Axis.backward if self.backward else Axis.forward)(self.shape.depth)

    @property
    def depth_taps(self) -> list[int]:
        """The taps along the depth, phase by phase, in the order of the planes that they read."""
        return [tap for phase in self.deep.phases for tap in phase.taps]

    @property
    def depth_matrices(self) -> Matrices:
        return matrices(self.depth_m, 3)

    @property
    def terms(self) -> int:
        return self.depth_m + 2 if self.depth_m else len(self.depth_taps)

    def rows(self, tiles: int, planes: int) -> int:
        """The rows of a product, for a block of `tiles` tiles in each of `planes` planes."""
        return tiles * planes // (self.depth_m or 1)

    @property
    def points(self) -> int:
        return self._side**2

    @functools.cached_property
    def products(self) -> list[int]:
        """The point of each product, in rising order."""
        return [i * self._side + j for i, j, _ in self._order]

    @property
    def tiles(self) -> int:
        """The number of tiles in one image, or in one plane."""
        size = [ceil_div(n, self.shape.stride[0]) for n in self.shape.size] if self.backward else self.shape.output
        return ceil_div(size[0], self.m) * ceil_div(size[1], self.m)

    @property
    def share(self) -> float:
        """Its multiplications within a plane, as a fraction of the direct algorithm's."""
        return self.tiles * len(self.products) / (self.shape.output[0] * self.shape.output[1] * self.shape.plane_taps)

    @functools.cached_property
    def whole(self) -> list[Piece]:
        """The smaller map, `y` or its gradient, as a single piece."""
        side, full = self._side, matrices(self.m, self._side - self.m + 1)
        return [Piece(1, (0, 0), full, full, [list(range(i * side, (i + 1) * side)) for i in range(side)], [])]

    @functools.cached_property
    def split(self) -> list[Piece]:
        """The larger map, `x` or its gradient, in pieces by parity."""
        pieces, kernel, stride = [], self.shape.kernel[0], self.shape.stride[0]
        for a, b in itertools.product(range(stride), repeat=2):
            down, across = self._matrices(a), self._matrices(b)
            rows, columns = range(len(down.inputs)), range(len(across.inputs))
            planes = [[self._order.index((i, j, (a, b))) for j in columns] for i in rows]
            taps = [[row * kernel + column for column in self._taps(b)] for row in self._taps(a)]
            pieces.append(Piece(stride, (a, b), down, across, planes, taps))
        return pieces

    @property
    def _side(self) -> int:
        return self.m + ceil_div(self.shape.kernel[0], self.shape.stride[0]) - 1

    def _taps(self, offset: int) -> range:
        kernel, stride = self.shape.kernel[0], self.shape.stride[0]
        return range(stride - 1 - offset, kernel, stride)[::-1] if self.backward else range(offset, kernel, stride)

    def _matrices(self, offset: int) -> Matrices:
        full = self.whole[0].down
        return full if len(self._taps(offset)) == full.weights.shape[1] else full.shortened()

    @functools.cached_property
    def _order(self) -> list[tuple[int, int, Pair]]:
        counts = [len(self._matrices(offset).inputs) for offset in range(self.shape.stride[0])]
        return sorted(
            (i, j, (a, b))
            for (a, rows), (b, columns) in itertools.product(enumerate(counts), repeat=2)
            for i, j in itertools.product(range(rows), range(columns))
        )
