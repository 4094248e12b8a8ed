"""A volume as its header describes it, whatever its format. No voxel is read until it is asked for."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import permutations
from pathlib import Path

import numpy as np

from fusefleet.system.topology import read_memory
from fusefleet.trainer.data.files.raw import UnreadableError

SOFTWARE = "fusefleet"  # marks the masks that we wrote, since only those may be overwritten
MAX_DEFLATE_RATIO = 1100  # deflate never compresses by a larger factor than this
MAX_VOXELS = 1 << 32
_SLAB_VOXELS = 1 << 21


@dataclass(frozen=True, kw_only=True, eq=False)
class Scan:
    """Stored axes are the file's own, the slowest first. Upright axes run to the head, the front and the right."""

    name: str  # for messages
    files: tuple[Path, ...]  # all that its voxels come from
    stored_shape: tuple[int, ...]
    channels: int
    dtype: np.dtype
    load: Callable[[], np.ndarray]  # [*stored_shape, channels], in the scan's own units
    save: Callable[[np.ndarray, Path], None] | None = None  # writes a mask of `stored_shape` with this scan's header
    affine: np.ndarray | None = None  # [4, 4] from stored indices to (superior, anterior, right) in mm
    stack_spacing: tuple[float, ...] | None = None  # in mm, for a stack that has no place in the world
    is_ct: bool = False
    is_ours: bool = False  # a mask that fusefleet wrote

    @cached_property
    def _turn(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The stored axis of each upright one, and the upright axes that run backwards in the file."""
        if self.affine is None:
            return (0, 1, 2), ()
        cosines = self.affine[:3, :3] / np.linalg.norm(self.affine[:3, :3], axis=0)
        order = max(permutations(range(3)), key=lambda order: np.abs(cosines[range(3), order]).sum())
        return order, tuple(axis for axis in range(3) if cosines[axis, order[axis]] < 0)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.stored_shape[axis] for axis in self._turn[0])

    @property
    def spacing(self) -> tuple[float, ...] | None:
        """Upright, in mm. None if the file does not say."""
        if self.affine is None:
            return self.stack_spacing
        return tuple(np.linalg.norm(self.affine[:3, self._turn[0]], axis=0).tolist())

    @property
    def upright_affine(self) -> np.ndarray:
        assert self.affine is not None
        affine = self.affine[:, [*self._turn[0], 3]]
        for axis in self._turn[1]:
            affine[:, 3] += affine[:, axis] * (self.shape[axis] - 1)
            affine[:, axis] *= -1
        return affine

    def read(self) -> np.ndarray:
        """Upright [D, H, W, C]. It is a view, with whatever strides that takes."""
        return np.flip(self.load().transpose(*self._turn[0], 3), self._turn[1])

    def as_stored(self, mask: np.ndarray) -> np.ndarray:
        """Turns an upright [D, H, W] array back to the file's own axes."""
        return np.flip(mask, self._turn[1]).transpose(np.argsort(self._turn[0]).tolist())


def check_header(scan: Scan, most_bytes: float = math.inf) -> Scan:
    """Refuses an impossible header, or a scan too large for memory. `most_bytes` is the most its files can hold."""
    size, sides = math.prod(scan.stored_shape) * scan.channels, "×".join(map(str, scan.stored_shape[::-1]))
    if scan.dtype.kind not in "biuf" or scan.dtype.itemsize > 8:
        raise UnreadableError(f"its values are of type {scan.dtype}; only integers and floats will do")
    if min(*scan.stored_shape, scan.channels) < 1:
        raise UnreadableError(f"it is empty: its size is {sides}")
    if size * scan.dtype.itemsize > most_bytes:
        raise UnreadableError(f"its header claims {sides} voxels, which is more than the file holds; is it cut short?")
    require_room(size, max(scan.dtype.itemsize, 4), f"its size of {sides}")
    if scan.affine is not None and not (np.isfinite(scan.affine).all() and np.linalg.det(scan.affine[:3, :3])):
        raise UnreadableError("its header gives it no spacing or no orientation that could be true")
    if not all(0 < step < math.inf for step in scan.spacing or ()):
        raise UnreadableError(f"its header gives it the spacing {scan.spacing}, which cannot be true")
    return scan


def require_room(values: int, itemsize: int, what: str) -> None:
    if values > MAX_VOXELS or values * itemsize > read_memory() // 2:
        raise UnreadableError(f"{what} needs {values * itemsize / 2**30:,.1f} GiB, which is too much for one volume")


def slabs(shape: tuple[int, ...]) -> Iterator[slice]:
    """A few slices at a time, so that a pass over a volume makes no copy of all of it."""
    count = max(_SLAB_VOXELS // math.prod(shape[1:]), 1)
    return (slice(start, min(start + count, shape[0])) for start in range(0, shape[0], count))


def reversed_axes(affine: np.ndarray) -> np.ndarray:
    """Converts an affine between our order of axes and NIfTI's, in which x comes first."""
    return affine[np.ix_([2, 1, 0, 3], [2, 1, 0, 3])]


def plane_of(volume: np.ndarray, axis: int, at: int) -> np.ndarray:
    """A slice of an upright volume as it is shown: with the head, or else the front, at the top."""
    return np.moveaxis(volume, axis, 0)[at, ::-1]


def grey_levels(values: np.ndarray, volume: np.ndarray) -> np.ndarray:
    """Scales `values` to uint8, over the range between the 0.5th and 99.5th percentiles of their `volume`."""
    some = volume[tuple(slice(None, None, side // 64 + 1) for side in volume.shape)]
    low, high = np.percentile(some.astype(np.float32), (0.5, 99.5))
    return np.rint(np.clip((values - low) / (high - low or 1), 0, 1) * 255).astype(np.uint8)
