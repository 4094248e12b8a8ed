"""A mask for each image. `data/masks/` finds what the masks' values mean."""

from __future__ import annotations

from collections import Counter, defaultdict
from typing import TYPE_CHECKING, Any

import numpy as np

from fusefleet.trainer.scoring.confusion import ConfusionCounts
from fusefleet.trainer.scoring.tally import EvalResult, Tally, mean_of, named, worst_first
from fusefleet.trainer.tasks.base import Answer, Names, Outputs, Task, highest, ranked_row

if TYPE_CHECKING:
    from fusefleet.comms.fleet import Fleet
    from fusefleet.trainer.data.dataset import JobData, Split
    from fusefleet.trainer.data.files.entries import Entry, Listing
    from fusefleet.trainer.data.masks.legend import Legend
    from fusefleet.trainer.engine import Scores


class Segmentation(Task):
    name = "segmentation"

    def claims_array(self, labels: np.ndarray) -> bool:
        return labels.ndim > 2

    def names_in(self, entries: list[Entry], listing: Listing) -> Names:
        """Empty, since the classes are known only once the masks have been read."""
        return ()

    def from_entries(self, entries: list[Entry], listing: Listing, names: Names) -> np.ndarray:
        return np.zeros(len(entries), np.int32)

    def counts(self, split: Split, classes: int, repeats: np.ndarray | None = None) -> np.ndarray:
        """Counts pixels, at the masks' own size."""
        assert split.masks
        present = split.masks.counts(split.rows, classes)[:-1]
        return np.stack([present, present.sum() - present])

    def tally(self, data: JobData, split: Split, outputs: Outputs, tuning: bool) -> Tally:
        assert data.legend
        return MaskTally(split, data.legend)

    def answer(self, result: np.ndarray, outputs: Outputs, top: int | None = None) -> Answer:
        planes = result.reshape(-1, *result.shape[-2:])  # bincount makes a copy of eight bytes a pixel
        counts = np.sum([np.bincount(plane.ravel(), minlength=len(outputs.names)) for plane in planes], axis=0)
        scores = highest(counts / result.size, outputs.names, top)
        return {"label": next(iter(scores)), "scores": scores, "mask": result}

    def as_row(self, answer: Answer, names: Names, top: int | None) -> list[tuple[str, str | float]]:
        row = ranked_row(answer, "share", top)
        return [*row[:2], ("mask", answer["mask"]), *row[2:]]


class MaskTally:
    """One rank's counts of pixels. Nothing here grows as the square of the classes."""

    def __init__(self, split: Split, legend: Legend) -> None:
        self._split, self._legend, self._classes, self._ignored = split, legend, len(legend.names), 0
        self._losses: dict[int, np.ndarray] = defaultdict(lambda: np.zeros(2))  # the sum, and its pixels
        self._cells: dict[int, Counter[int]] = defaultdict(Counter)  # by sample, then label × classes + prediction

    def add(self, samples: np.ndarray, labels: np.ndarray, scores: Scores) -> None:
        """Adds up the loss only. A sample that is cut into tiles comes once for each tile."""
        counted = (labels >= 0).reshape(len(samples), -1).sum(axis=1)
        for sample, row in zip(samples.tolist(), np.stack([scores.losses, counted], axis=1), strict=True):
            self._losses[sample] += row

    def add_pixels(self, sample: int, labels: np.ndarray, predictions: np.ndarray) -> None:
        """Counts any part of a sample's mask against its prediction, by runs, of which masks have few."""
        labels, predictions = labels.ravel(), predictions.ravel()
        starts = np.flatnonzero(np.r_[True, (labels[1:] != labels[:-1]) | (predictions[1:] != predictions[:-1])])
        lengths, is_counted = np.diff(starts, append=len(labels)), labels[starts] >= 0
        cells = labels[starts].astype(np.int64) * self._classes + predictions[starts]
        keys, which = np.unique(cells[is_counted], return_inverse=True)
        counts = np.bincount(which, lengths[is_counted]).astype(int)
        self._ignored += int(lengths[~is_counted].sum())
        self._cells[sample].update(dict(zip(keys.tolist(), counts.tolist(), strict=True)))

    def result(self, fleet: Fleet | None) -> EvalResult:
        pooled: Counter[int] = Counter()
        for own in self._cells.values():
            pooled.update(own)
        sums = [*sum(self._losses.values(), np.zeros(2)).tolist(), self._ignored]
        mine = sums, list(pooled.items()), [self._case(sample, own) for sample, own in self._cells.items()]
        everyone, cells = fleet.all_gather(mine) if fleet else [mine], Counter[int]()
        for _, own_cells, _ in everyone:
            cells.update(dict(own_cells))
        loss, pixels, ignored = np.sum([sums for sums, _, _ in everyone], axis=0).tolist()
        cases = sorted((case for _, _, own_cases in everyone for case in own_cases), key=lambda case: case[0]["sample"])

        legend, confusion = self._legend, ConfusionCounts(cells, self._legend.names)
        right, sizes, seen = confusion.right, confusion.labelled + confusion.predicted, confusion.seen
        # The number of the ignored label may be predicted, but is no class.
        seen = seen[np.isin(seen, [*legend.classes.values(), legend.other]) | ~np.isin(seen, list(legend.classes))]
        objects = seen[seen != legend.background]
        means = {
            "mean_iou": (right[seen] / (sizes - right)[seen]).tolist(),
            "dice": (2 * right[seen] / sizes[seen]).tolist(),
            "foreground_dice": (2 * right[objects] / sizes[objects]).tolist(),
            "case_dice": [value for _, dice in cases for value in dice],
        }
        metrics = {"loss": loss / max(pixels, 1), "accuracy": confusion.accuracy}
        metrics |= {name: mean_of(values) or 0.0 for name, values in means.items()}
        metrics["ignored"] = ignored / max(ignored + cells.total(), 1)

        details = confusion.details(seen, iou=(right, sizes - right), dice=(2 * right, sizes))
        details["worst"] = named(worst_first([case for case, _ in cases if case["accuracy"] < 1]), self._split)
        details["cases"] = named([{key: case[key] for key in ("sample", "dice")} for case, _ in cases], self._split)
        return EvalResult(metrics, details)

    def _case(self, sample: int, cells: Counter[int]) -> tuple[dict[str, Any], list[float]]:
        """A mask's scores, and its Dice for each class but the background that it or its prediction has."""
        sizes: Counter[int] = Counter()
        for cell, count in cells.items():
            for side in divmod(cell, self._classes):
                sizes[side] += count
        right = {side: cells[side * self._classes + side] for side in sizes}
        dice = [2 * right[side] / size for side, size in sorted(sizes.items()) if side != self._legend.background]
        loss, pixels = self._losses[sample]
        accuracy = sum(right.values()) / cells.total() if cells else 1.0
        scores = {"loss": float(loss / max(pixels, 1)), "accuracy": accuracy, "dice": mean_of(dice)}
        return {"sample": sample, **scores}, dice
