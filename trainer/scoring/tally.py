"""What an evaluation keeps, and the metrics that follow from it. Nothing here grows as the square of the classes."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fusefleet.trainer.data import Split
from fusefleet.trainer.engine import Scores

MAX_MATRIX_CLASSES = 256
MAX_CONFUSIONS = 100
MAX_MISTAKES = 25


@dataclass(frozen=True)
class Evaluation:
    metrics: dict[str, float]  # `loss` and `accuracy`, with `top5`, or for masks `mean_iou` and `dice`
    details: dict[str, Any]  # as JSON: `classes`, `confusion_matrix`, `confusions` and `worst`


class Tally:
    """One rank's counts. With masks, they are of pixels."""

    def __init__(self, classes: int) -> None:
        self._classes = classes
        self._loss, self._top5 = 0.0, 0
        self._cells: Counter[int] = Counter()  # by label × classes + prediction
        self._mistakes: list[dict[str, Any]] = []
        self._masks: dict[int, np.ndarray] = defaultdict(lambda: np.zeros(3))  # loss, pixels, right pixels

    def add(self, samples: np.ndarray, labels: np.ndarray, scores: Scores) -> None:
        """A sample comes more than once if it is cut into tiles."""
        counted, is_right = labels >= 0, labels == scores.predictions
        cells = labels[counted].astype(np.int64) * self._classes + scores.predictions[counted]
        self._cells.update(dict(zip(*(part.tolist() for part in np.unique(cells, return_counts=True)), strict=True)))
        self._loss += float(scores.losses.sum())
        if labels.ndim > 1:
            sums = np.stack([scores.losses, counted.sum(axis=(1, 2)), is_right.sum(axis=(1, 2))], axis=1)
            for sample, row in zip(samples.tolist(), sums, strict=True):
                self._masks[sample] += row
            return
        logits = scores.logits.reshape(len(samples), -1)
        own = np.take_along_axis(logits, labels[:, None], axis=1)
        ahead = (logits > own) | ((logits == own) & (np.arange(self._classes) < labels[:, None]))  # as argmax ties
        self._top5 += int(np.count_nonzero((ahead.sum(axis=1) < 5) & ~np.isnan(own[:, 0])))
        for n in np.flatnonzero(~is_right):
            with np.errstate(all="ignore"):
                probability = float(1 / np.exp(logits[n] - logits[n].max()).sum())
            facts = {"label": int(labels[n]), "predicted": int(scores.predictions[n]), "probability": probability}
            self._mistakes.append({"sample": int(samples[n]), "loss": float(scores.losses[n]), **facts})
        self._mistakes = _worst(self._mistakes)

    def summary(self) -> dict[str, Any]:
        masks = [
            {"sample": sample, "loss": float(loss / pixels), "accuracy": float(right / pixels)}
            for sample, (loss, pixels, right) in self._masks.items()
            if right < pixels
        ]
        worst = _worst(self._mistakes + masks)
        return {"loss": self._loss, "top5": self._top5, "cells": list(self._cells.items()), "worst": worst}


def conclude(
    summaries: Sequence[dict[str, Any]], classes: Sequence[str], split: Split, ignore_label: int = -1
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
    seen = seen[seen != ignore_label] if split.masks else seen  # it may be predicted, but is no class
    ratios = {"precision": (right, predicted), "recall": (right, labelled)}
    metrics = {"loss": sum(summary["loss"] for summary in summaries) / total, "accuracy": float(right.sum()) / total}
    if split.masks:
        ratios |= {"iou": (right, labelled + predicted - right), "dice": (2 * right, labelled + predicted)}
        for name, (above, below) in {"mean_iou": ratios["iou"], "dice": ratios["dice"]}.items():
            metrics[name] = float((above[seen] / below[seen]).sum()) / max(len(seen), 1)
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
    return Evaluation(metrics, details)


def _worst(mistakes: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The highest losses first, and NaN before all."""
    return sorted(mistakes, key=lambda one: (-math.inf if math.isnan(one["loss"]) else -one["loss"], one["sample"]))[
        :MAX_MISTAKES
    ]


def _named(mistake: dict[str, Any], classes: Sequence[str], split: Split) -> dict[str, Any]:
    named = {key: classes[mistake[key]] for key in ("label", "predicted") if key in mistake}
    finite = {key: value if math.isfinite(value) else None for key, value in mistake.items()}
    return finite | named | {"sample": split.names(np.array([mistake["sample"]]))[0]}
