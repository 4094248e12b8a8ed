"""Whether masks tell one side from the other, as those of two lungs do. Mirroring would mix them up."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import combinations

import numpy as np

_SIDE = 64  # masks are subsampled to at most this side
_MOST_CLASSES = 200
_NEARLY_ALWAYS = 0.9


def sided_axes(masks: Iterable[np.ndarray]) -> set[int]:
    """The axes along which two classes of about one size face each other across the middle, each on its own side."""
    pairs = defaultdict(list)
    for mask in masks:
        for (first, one), (second, other) in combinations(_classes(mask).items(), 2):
            pairs[first, second].append((one, other))
    found = set()
    for cases in (np.array(cases) for cases in pairs.values() if cases[1:]):
        sizes, (one, other) = cases[..., 0], cases[..., 1:].swapaxes(0, 1)
        apart = np.median(np.abs(one - other), axis=0)
        axis = int(apart.argmax())
        faces = max(np.mean((way * one[:, axis] < 0) & (way * other[:, axis] > 0)) for way in (1, -1))
        is_alike = 0.5 < np.median(sizes[:, 0] / sizes[:, 1]) < 2 and 2 * np.sort(apart)[-2] < apart[axis]
        found |= {axis} if is_alike and faces >= _NEARLY_ALWAYS else set()
    return found


def _classes(mask: np.ndarray) -> dict[int, list[float]]:
    """For each value but the commonest: its count, and its centre from −0.5 to 0.5 along each axis."""
    small = mask[tuple(slice(None, None, side // _SIDE + 1) for side in mask.shape)]
    values, which, counts = np.unique(small.ravel(), return_inverse=True, return_counts=True)
    places = zip(np.indices(small.shape), small.shape, strict=True)
    centres = [(np.bincount(which, place.ravel()) / counts + 0.5) / side - 0.5 for place, side in places]
    kept = sorted(np.argsort(-counts)[1:_MOST_CLASSES])
    return {int(values[n]): [counts[n], *(own[n] for own in centres)] for n in kept}
