"""Where a pixel lies in an image or a volume. Pixels are counted through the batch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from fusefleet.kernels.codegen.values import Value
from fusefleet.kernels.sources import Source


@dataclass(frozen=True)
class Grid:
    size: tuple[int, ...]  # of one sample, along each axis

    @classmethod
    def both(cls, source: Source, target: Source, depths: tuple[int, ...]) -> tuple["Grid", "Grid"]:
        """The grids of a source and a target. For volumes, `depths` has their numbers of planes, which tensors lack."""
        (rows, columns, _), (height, width, _) = source.shape, target.shape
        if not depths:
            return cls((rows, columns)), cls((height, width))
        return cls((depths[0], rows // depths[0], columns)), cls((depths[1], height // depths[1], width))

    def locate(self, pixel: Value) -> tuple[Value, list[Value]]:
        """The pixel's sample, and its position along each axis."""
        place = [pixel // math.prod(self.size[axis + 1 :]) % side for axis, side in enumerate(self.size)]
        return pixel // math.prod(self.size), place

    def pixel(self, sample: Value, place: Sequence[Value]) -> Value:
        for at, side in zip(place, self.size, strict=True):
            sample = sample * side + at
        return sample
