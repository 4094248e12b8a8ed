"""A scan together with its mask, which is paired with it by place in the world and never by index."""

from dataclasses import dataclass

import numpy as np

from fusefleet.configs.errors import InputError
from fusefleet.trainer.data.masks.values import whole_numbers
from fusefleet.trainer.data.ranges import LARGEST
from fusefleet.trainer.data.volumes.formats import grid_mismatch, place_in
from fusefleet.trainer.data.volumes.scan import Scan, slabs


@dataclass(frozen=True, eq=False)
class ScanCase:
    name: str  # what the user calls it: its path in the data, or its place in the array
    scan: Scan
    mask: Scan | None = None
    fill_nan: float | None = None

    def __post_init__(self) -> None:
        if self.mask and self.mask.channels > 1:
            raise InputError(f"{self.mask.name} has {self.mask.channels} channels, but a mask has one value a voxel")
        if self.mask and (problem := grid_mismatch(self.scan, self.mask)) and not self._crop():
            raise InputError(
                f"the mask {self.mask.name} does not lie where {self.scan.name} does: {problem}. Resample the mask "
                "to the scan, or if only its header is wrong, give it the scan's"
            )

    def voxels(self) -> np.ndarray:
        """Upright [D, H, W, C], and all finite."""
        voxels = self.scan.read()
        if voxels.dtype.kind != "f":
            return voxels
        broken = sum(int(np.count_nonzero(~_is_finite(voxels[slab]))) for slab in slabs(voxels.shape))
        if broken and self.fill_nan is None:
            raise InputError(
                f"{self.scan.name} holds NaN or Inf in {broken:,} of its {voxels.size:,} values. If they stand for "
                "the background, give them a number, as in `data.fill_nan: 0`"
            )
        return np.where(_is_finite(voxels), voxels, np.float32(self.fill_nan or 0)) if broken else voxels

    def mask_values(self) -> np.ndarray:
        """Whole numbers [D, H, W], on the scan's upright grid."""
        assert self.mask
        stored = self.mask.read()[..., 0]
        values = stored.view(np.uint8) if stored.dtype == bool else stored
        if stored.dtype.kind == "f":
            values = np.empty(stored.shape, np.int32)
            for slab in slabs(stored.shape):
                if (whole := whole_numbers(stored[slab])) is None:
                    raise InputError(f"{self.mask.name} holds fractions or NaN; a mask must hold whole numbers")
                values[slab] = whole
        if crop := self._crop():
            inner, values = values, np.zeros(self.scan.shape, values.dtype)
            values[crop] = inner
        return values

    def _crop(self) -> tuple[slice, ...] | None:
        """The part of the scan that a cropped mask covers, as 3D Slicer saves one; None if the mask is no such crop."""
        scan, mask = self.scan, self.mask
        if not mask or scan.affine is None or mask.affine is None or scan.shape == mask.shape:
            return None
        if (
            (corner := place_in(scan, mask)) is None
            or min(corner) < 0
            or (np.add(corner, mask.shape) > scan.shape).any()
        ):
            return None
        return tuple(slice(start, start + side) for start, side in zip(corner, mask.shape, strict=True))


def _is_finite(values: np.ndarray) -> np.ndarray:
    return np.abs(values) < np.float64(LARGEST)
