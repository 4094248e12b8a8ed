"""What an evaluation keeps, and the metrics that follow from it. Nothing here grows as the square of the classes."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fusefleet.trainer.data import Split
from fusefleet.trainer.data.masks.legend import Legend
from fusefleet.trainer.engine import Scores

MAX_MATRIX_CLASSES = 256
MAX_CONFUSIONS = 100
MAX_MISTAKES = 25


@dataclass(frozen=True)
class Evaluation:
    metrics: dict[
        str, float
    ]  # `loss` and `accuracy`, with `top5`, or for masks `mean_iou`, three kinds of Dice and `ignored`
    details: dict[str, Any]  # as JSON: `classes`, `confusion_matrix`, `confusions`, `worst`, and for masks `cases`


class Tally:
    """One rank's counts. With masks, they are of pixels, and `background` is the class that some scores leave out."""

    def __init__(self, classes: int, background: int = 0) -> None:
        self._classes, self._background = classes, background
        self._loss, self._losses, self._top5, self._ignored = 0.0, 0, 0, 0
        self._cells: Counter[int] = Counter()  # by label × classes + prediction
        self._mistakes: list[dict[str, Any]] = []
        self._mask_losses: dict[int, np.ndarray] = defaultdict(lambda: np.zeros(2))  # the sum, and its pixels
        self._mask_cells: dict[int, Counter[int]] = defaultdict(Counter)

    def add(self, samples: np.ndarray, labels: np.ndarray, scores: Scores) -> None:
        """Takes all of a classification, and of masks the loss. A sample that is cut into tiles comes once for each."""
        counted = (labels >= 0).reshape(len(samples), -1).sum(axis=1)
        self._loss, self._losses = self._loss + float(scores.losses.sum()), self._losses + int(counted.sum())
        if labels.ndim > 1:
            for sample, row in zip(samples.tolist(), np.stack([scores.losses, counted], axis=1), strict=True):
                self._mask_losses[sample] += row
            return
        self._cells.update((labels.astype(np.int64) * self._classes + scores.predictions).tolist())
        logits = scores.logits.reshape(len(samples), -1)
        own = np.take_along_axis(logits, labels[:, None], axis=1)
        ahead = (logits > own) | ((logits == own) & (np.arange(self._classes) < labels[:, None]))  # as argmax ties
        self._top5 += int(np.count_nonzero((ahead.sum(axis=1) < 5) & ~np.isnan(own[:, 0])))
        for n in np.flatnonzero(labels != scores.predictions):
            with np.errstate(all="ignore"):
                probability = float(1 / np.exp(logits[n] - logits[n].max()).sum())
            facts = {"label": int(labels[n]), "predicted": int(scores.predictions[n]), "probability": probability}
            self._mistakes.append({"sample": int(samples[n]), "loss": float(scores.losses[n]), **facts})
        self._mistakes = _worst(self._mistakes)

    def add_pixels(self, sample: int, labels: np.ndarray, predictions: np.ndarray) -> None:
        """Any part of a sample's mask, and its prediction. Pixels are counted by runs, of which masks have few."""
        labels, predictions = labels.ravel(), predictions.ravel()
        starts = np.flatnonzero(np.r_[True, (labels[1:] != labels[:-1]) | (predictions[1:] != predictions[:-1])])
        lengths, is_counted = np.diff(starts, append=len(labels)), labels[starts] >= 0
        cells = labels[starts].astype(np.int64) * self._classes + predictions[starts]
        keys, which = np.unique(cells[is_counted], return_inverse=True)
        counts = dict(zip(keys.tolist(), np.bincount(which, lengths[is_counted]).astype(int).tolist(), strict=True))
        self._ignored += int(lengths[~is_counted].sum())
        self._cells.update(counts)
        self._mask_cells[sample].update(counts)

    def summary(self) -> dict[str, Any]:
        cases = [self._case(sample, cells) for sample, cells in self._mask_cells.items()]
        worst = _worst(self._mistakes + [case for case, _ in cases if case["accuracy"] < 1])
        return {
            "loss": self._loss,
            "losses": self._losses,
            "top5": self._top5,
            "ignored": self._ignored,
            "cells": list(self._cells.items()),
            "worst": worst,
            "cases": [(case["sample"], dice) for case, dice in cases],
        }

    def _case(self, sample: int, cells: Counter[int]) -> tuple[dict[str, Any], list[float]]:
        """A mask's scores, and its Dice for each class but the background that it or its prediction has."""
        sizes: Counter[int] = Counter()
        for cell, count in cells.items():
            for side in divmod(cell, self._classes):
                sizes[side] += count
        right = {side: cells[side * self._classes + side] for side in sizes}
        dice = [2 * right[side] / size for side, size in sorted(sizes.items()) if side != self._background]
        loss, pixels = self._mask_losses[sample]
        accuracy = sum(right.values()) / cells.total() if cells else 1.0
        return {"sample": sample, "loss": float(loss / max(pixels, 1)), "accuracy": accuracy, "dice": _mean(dice)}, dice


def conclude(
    summaries: Sequence[dict[str, Any]], classes: Sequence[str], split: Split, legend: Legend | None = None
) -> Evaluation:
    cells: Counter[int] = Counter()
    for summary in summaries:
        cells.update(dict(summary["cells"]))
    keys, counts = np.array(sorted(cells.items()), np.int64).reshape(-1, 2).T
    labels, predictions = np.divmod(keys, len(classes))
    labelled, predicted, right = (
        np.bincount(values, weights, len(classes))
        for values, weights in ((labels, counts), (predictions, counts), (labels, counts * (labels == predictions)))
    )
    seen, total = np.flatnonzero(labelled + predicted), max(int(counts.sum()), 1)
    if legend:  # the number of the ignored label may be predicted, but is no class
        seen = seen[np.isin(seen, [*legend.classes.values(), legend.other]) | ~np.isin(seen, list(legend.classes))]
    ratios = {"precision": (right, predicted), "recall": (right, labelled)}
    loss, losses, ignored = (sum(summary[key] for summary in summaries) for key in ("loss", "losses", "ignored"))
    metrics, more = {"loss": loss / max(losses, 1), "accuracy": float(right.sum()) / total}, {}
    if legend:
        ratios |= {"iou": (right, labelled + predicted - right), "dice": (2 * right, labelled + predicted)}
        for name, (above, below) in {"mean_iou": ratios["iou"], "dice": ratios["dice"]}.items():
            metrics[name] = float((above[seen] / below[seen]).sum()) / max(len(seen), 1)
        objects, cases = seen[seen != legend.background], sorted(case for one in summaries for case in one["cases"])
        metrics["foreground_dice"] = _mean((2 * right[objects] / (labelled + predicted)[objects]).tolist()) or 0.0
        metrics["case_dice"] = _mean([value for _, dice in cases for value in dice]) or 0.0
        metrics["ignored"] = ignored / max(ignored + int(counts.sum()), 1)
        names = split.names(np.array([sample for sample, _ in cases], np.int64))
        more["cases"] = [{"sample": name, "dice": _mean(dice)} for name, (_, dice) in zip(names, cases, strict=True)]
    else:
        metrics["top5"] = sum(summary["top5"] for summary in summaries) / total

    matrix = None
    if len(classes) <= MAX_MATRIX_CLASSES:
        matrix = np.bincount(keys, counts, len(classes) ** 2).astype(np.int64).reshape(len(classes), -1).tolist()
    wrong = np.flatnonzero(labels != predictions)
    details = {
        "classes": [
            {"name": classes[c], "index": c, "count": int(labelled[c])}
            | {name: float(above[c] / below[c]) if below[c] else None for name, (above, below) in ratios.items()}
            for c in seen.tolist()
        ],
        "confusion_matrix": matrix,
        "confusions": [
            {"label": classes[labels[at]], "predicted": classes[predictions[at]], "count": int(counts[at])}
            for at in wrong[np.argsort(-counts[wrong], kind="stable")[:MAX_CONFUSIONS]]
        ],
        "worst": [_named(one, classes, split) for one in _worst([one for s in summaries for one in s["worst"]])],
    }
    return Evaluation(metrics, details | more)


def _mean(values: list[float]) -> float | None:
    return sum(values) / len(values) if values else None


def _worst(mistakes: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The highest losses first, and NaN before all."""
    return sorted(mistakes, key=lambda one: (-math.inf if math.isnan(one["loss"]) else -one["loss"], one["sample"]))[
        :MAX_MISTAKES
    ]


def _named(mistake: dict[str, Any], classes: Sequence[str], split: Split) -> dict[str, Any]:
    named = {key: classes[mistake[key]] for key in ("label", "predicted") if key in mistake}
    finite = {key: value if value is not None and math.isfinite(value) else None for key, value in mistake.items()}
    return finite | named | {"sample": split.names(np.array([mistake["sample"]]))[0]}
