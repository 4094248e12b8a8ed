"""From a scan's own voxels to those that a model takes: at the model's spacing, and normalised."""

import math

import numpy as np

from fusefleet.checkpoints.format import Preprocessing
from fusefleet.trainer.data.volumes.formats import naming
from fusefleet.trainer.data.volumes.scan import Scan, require_room, slabs

Taps = tuple[np.ndarray, np.ndarray]  # for each output index, the input indices that it reads and their weights


def prepared_shape(scan: Scan, rule: Preprocessing) -> tuple[int, ...]:
    """A scan that states no spacing is taken to have the model's."""
    if rule.resize == "whole":
        return tuple(rule.input_shape[1:])
    if not (rule.spacing and scan.spacing):
        return scan.shape
    sides = (side * own / wanted for side, own, wanted in zip(scan.shape, scan.spacing, rule.spacing, strict=True))
    shape = tuple(max(round(side), 1) for side in sides)
    own, wanted = ("×".join(f"{step:.4g}" for step in steps) for steps in (scan.spacing, rule.spacing))
    with naming(scan.name):
        require_room(math.prod(shape) * scan.channels, 4, f"resampling it from {own} mm to {wanted} mm")
    return shape


def moments(voxels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each channel's mean and deviation."""
    pivot, (sums, squares) = voxels[0, 0, 0].astype(np.float64), np.zeros((2, voxels.shape[3]))
    for slab in slabs(voxels.shape):  # subtracting one of the values first keeps a large mean from costing precision
        offsets = np.subtract(np.moveaxis(voxels[slab], 3, 0), pivot[:, None, None, None], order="C")
        sums += offsets.sum(axis=(1, 2, 3))
        squares += np.square(offsets, out=offsets).sum(axis=(1, 2, 3))
    count = math.prod(voxels.shape[:3])
    return pivot + sums / count, np.sqrt(np.maximum(squares / count - (sums / count) ** 2, 0))


def prepare(voxels: np.ndarray, shape: tuple[int, ...], rule: Preprocessing) -> np.ndarray:
    """Resamples to float32 [*shape, C], and applies z-scoring or clipping. The loader applies `mean` and `std`."""
    out, taps = np.empty((*shape, voxels.shape[3]), np.float32), list(map(_taps, voxels.shape, shape))
    mean, std = moments(voxels) if "zscore" in rule.normalise else ((), ())
    for slab in slabs((shape[0], *np.maximum(voxels.shape[1:3], shape[1:]))):
        block = voxels[slab] if taps[0] is None else _along(voxels, 0, (taps[0][0][slab], taps[0][1][slab]))
        for axis in (1, 2):
            block = block if (own := taps[axis]) is None else _along(block, axis, own)
        out[slab] = block
        for channel, way in enumerate(rule.normalise):
            plane = out[slab, ..., channel]
            if way == "zscore":
                plane -= np.float32(mean[channel])
                plane /= np.float32(std[channel] or 1)
            elif way == "ct":
                np.clip(plane, *rule.clip[channel], out=plane)
    return out


def prepare_labels(mask: np.ndarray, shape: tuple[int, ...], values: list[int]) -> np.ndarray:
    """Resamples a mask to indices into `values`, by nearest neighbour, so that no label appears between two others."""
    out = np.empty(shape, np.uint8 if len(values) <= 256 else np.uint16)
    down, *across = ((2 * np.arange(new) + 1) * old // (2 * new) for old, new in zip(mask.shape, shape, strict=True))
    for slab in slabs(shape):
        block = mask[slab] if mask.shape == shape else mask[np.ix_(down[slab], *across)]
        out[slab] = np.searchsorted(np.array(values, mask.dtype), block)
    return out


def _taps(old: int, new: int) -> Taps | None:
    """The taps of linear interpolation. The filter widens when downsampling, so that no voxel is skipped."""
    if old == new:
        return None
    reach, middles = max(old / new, 1), (np.arange(new)[:, None] + 0.5) * old / new - 0.5
    places = np.floor(middles - reach).astype(np.int64) + 1 + np.arange(math.ceil(2 * reach))
    weights = np.maximum(1 - np.abs(places - middles) / reach, 0) * ((places >= 0) & (places < old))
    return places.clip(0, old - 1), (weights / weights.sum(axis=1, keepdims=True)).astype(np.float32)


def _along(block: np.ndarray, axis: int, taps: Taps) -> np.ndarray:
    terms = (
        block[(slice(None),) * axis + (places,)].astype(np.float32, copy=False) * weights.reshape(-1, *[1] * (3 - axis))
        for places, weights in zip(taps[0].T, taps[1].T, strict=True)
    )
    total = next(terms)
    for term in terms:
        total += term
    return total
