"""Dice and the 95th-percentile surface distance of each class in one volume."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree

from fusefleet.trainer.data.masks.legend import Legend


def class_scores(
    truth: np.ndarray, predicted: np.ndarray, spacing: Sequence[float], legend: Legend
) -> list[dict[str, Any]]:
    """Scores for each class but the background, or None where undefined. Ignored voxels belong to no class."""
    count = len(legend.names)
    kind = np.min_scalar_type(count)
    masks = [np.add(mask, 1, dtype=kind, casting="unsafe") * (truth >= 0) for mask in (truth, predicted)]
    boxes, rows = [ndimage.find_objects(mask, count) for mask in masks], []
    for index in (index for index in range(count) if index != legend.background):
        found = [own[index] for own in boxes if own[index]]
        dice, distance = 0.0 if found else None, None
        if len(found) == 2:
            box = tuple(slice(min(a.start, b.start), max(a.stop, b.stop)) for a, b in zip(*found, strict=True))
            one, other = (mask[box] == index + 1 for mask in masks)
            dice, distance = float(2 * (one & other).sum() / (one.sum() + other.sum())), hd95(one, other, spacing)
        rows.append({"name": legend.names[index], "dice": dice, "hd95": distance})
    return rows


def hd95(one: np.ndarray, other: np.ndarray, spacing: Sequence[float]) -> float:
    """As MONAI's: the larger of the 95th percentiles of the distances from each surface's voxels to the other's."""
    first, second = (np.argwhere(mask & ~ndimage.binary_erosion(mask)) * spacing for mask in (one, other))
    return max(float(np.percentile(KDTree(to).query(of)[0], 95)) for of, to in ((first, second), (second, first)))
