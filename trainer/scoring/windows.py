"""A volume's mask from a window that slides over it, in bounded memory.

Windows overlap by half, and their logits are averaged with Gaussian weights, since a model is surest in the middle.
Scores are kept only for the slices that windows can still reach. If even those are too large, the volume is split
into columns. Finished scores are interpolated at the scan's own voxels, which keeps outlines smooth.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise, product

import numpy as np

from fusefleet.checkpoints.format import Preprocessing
from fusefleet.trainer.data.volumes.passes import add_weighted, decide
from fusefleet.trainer.engine import Scores
from fusefleet.trainer.scoring.ensemble import Scorer

SCORE_BYTES = 1 << 30
_SIGMA = 1 / 8  # of the window's side

Corner = tuple[int, ...]


@dataclass(frozen=True)
class _Axis:
    """The windows along one axis of the prepared volume, and where the scan's own voxels lie on it."""

    side: int
    starts: list[int]  # below 0 if the volume is shorter than the window, in whose middle it then lies
    weights: np.ndarray  # float32 [windows, length]; over the windows they add up to 1
    places: np.ndarray  # [scan's length, 2]: for each voxel of the scan, its two neighbours in the prepared volume
    shares: np.ndarray

    @classmethod
    def of(cls, length: int, side: int, own: int) -> "_Axis":
        starts = window_starts(length, side)
        offsets = np.arange(length) - np.array(starts)[:, None]
        weights = np.exp(-0.5 * ((offsets - (side - 1) / 2) / (_SIGMA * side)) ** 2) * (
            (offsets >= 0) & (offsets < side)
        )
        at = np.clip((np.arange(own) + 0.5) * length / own - 0.5, 0, length - 1)
        places, share = np.stack([np.floor(at), np.ceil(at)], axis=1).astype(np.int64), at % 1
        return cls(
            side, starts, (weights / weights.sum(axis=0)).astype(np.float32), places, np.stack([1 - share, share], 1)
        )

    def reach(self, own: slice) -> range:
        """The prepared voxels from which the scan's voxels in `own` are interpolated."""
        return range(self.places[own.start, 0], self.places[own.stop - 1, 1] + 1)

    def overlaps(self, part: range) -> list[tuple[int, slice, slice, np.ndarray]]:
        """For each window that meets `part`: its start, the overlap in the window and in `part`, and its weights."""
        found = []
        for start, weights in zip(self.starts, self.weights, strict=True):
            if (low := max(start, part.start)) < (high := min(start + self.side, part.stop)):
                within = slice(low - part.start, high - part.start)
                found.append((start, slice(low - start, high - start), within, weights[low:high]))
        return found


def window_starts(length: int, side: int) -> list[int]:
    if length <= side:
        return [(length - side) // 2]
    return np.linspace(0, length - side, math.ceil((length - side) / (side / 2)) + 1).round().astype(int).tolist()


def count_windows(shape: tuple[int, ...], size: tuple[int, ...]) -> int:
    return math.prod(map(len, map(window_starts, shape, size)))


def cut(volume: np.ndarray, corner: Corner, out: np.ndarray) -> np.ndarray:
    """Copies the part of `volume` that a window covers to its place in `out`, and gives that place."""
    inside = [(max(start, 0), min(start + out.shape[axis], volume.shape[axis])) for axis, start in enumerate(corner)]
    place = out[tuple(slice(low - start, high - start) for (low, high), start in zip(inside, corner, strict=True))]
    place[...] = volume[tuple(slice(*bounds) for bounds in inside)]
    return place


def predict_mask(
    scorer: Scorer,
    rule: Preprocessing,
    voxels: np.ndarray,
    own_shape: tuple[int, ...],
    classes: int,
    *,
    label: Callable[[Corner, np.ndarray], None] = lambda corner, labels: None,
    scored: Callable[[np.ndarray, Scores], None] = lambda labels, scores: None,
    score_bytes: int = SCORE_BYTES,
) -> np.ndarray:
    """The class of each voxel of `own_shape`, from the prepared `voxels` [D, H, W, C].

    For a loss, `label` writes a window's labels, and `scored` is shown each batch of windows.
    """
    size, mask = rule.input_shape[1:], np.empty(own_shape, np.min_scalar_type(classes - 1))
    deep, down, across = map(_Axis.of, voxels.shape, size, own_shape)
    ring = min(size[0] + 1, len(voxels))  # slice z has its scores at z % ring

    def logits_at(corners: Sequence[Corner]) -> Iterator[np.ndarray]:
        for first in range(0, len(corners), len(scorer.images)):
            batch = corners[first : first + len(scorer.images)]
            for corner, image, labels in zip(batch, scorer.images, scorer.labels, strict=False):
                image[...], labels[...] = 0, -1
                inside = cut(voxels, corner, image)
                inside -= np.array(rule.mean, np.float32)
                inside /= np.array(rule.std, np.float32)
                label(corner, labels)
            scores = scorer.evaluate(len(batch))
            scored(scorer.labels[: len(batch)], scores)
            yield from scores.logits

    for rows, columns in _columns(down, across, score_bytes // (ring * (4 * classes + 4))):
        high, wide = down.reach(rows), across.reach(columns)
        scores = np.zeros((ring, len(high), len(wide), classes), np.float32)
        best, windows = np.zeros(scores.shape[:3], np.int32), list(product(down.overlaps(high), across.overlaps(wide)))
        done = 0  # how many of the scan's slices are finished
        for (start, end), weights in zip(pairwise([*deep.starts, len(voxels)]), deep.weights, strict=True):
            corners = [(start, y[0], x[0]) for y, x in windows]
            for ((_, y, to_y, by_y), (_, x, to_x, by_x)), logits in zip(windows, logits_at(corners), strict=True):
                for z in range(max(start, 0), min(start + size[0], len(voxels))):
                    # Of two classes that share a logit, the first keeps the score 0.
                    target = scores[z % ring, to_y, to_x, classes - logits.shape[3] :]
                    add_weighted(logits[z - start, y, x], weights[z], by_y, by_x, target)
            for z in range(max(start, 0), end):  # no later window reaches these
                best[z % ring] = scores[z % ring].argmax(axis=2)
            own = slice(done, done := int(np.searchsorted(deep.places[:, 1], end)))
            places = deep.places[own] % ring, down.places[rows] - high.start, across.places[columns] - wide.start
            shares = deep.shares[own], down.shares[rows], across.shares[columns]
            decide(scores, best, places, shares, mask[own, rows, columns])
            for z in range(max(start - 1, 0), end - 1):
                scores[z % ring] = 0
        del scores, best, target  # before the next column's are made
    return mask


def _columns(down: _Axis, across: _Axis, most: int) -> Iterator[tuple[slice, slice]]:
    """Parts of the scan's own plane, each of which needs about `most` prepared voxels of a slice at most."""
    axes, counts = (down, across), [1, 1]
    while math.prod(
        sides := [axis.weights.shape[1] / n + 2 * (n > 1) for axis, n in zip(axes, counts, strict=True)]
    ) > max(most, 16):
        counts[sides.index(max(sides))] += 1
    cuts = (
        np.unique(np.linspace(0, len(axis.places), n + 1).astype(int)) for axis, n in zip(axes, counts, strict=True)
    )
    rows, columns = ([slice(*pair) for pair in pairwise(own.tolist())] for own in cuts)
    return product(rows, columns)
