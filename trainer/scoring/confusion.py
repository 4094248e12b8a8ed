"""The confusion matrix of samples or of pixels. Nothing here grows as the square of the classes."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

MAX_MATRIX_CLASSES = 256
MAX_CONFUSIONS = 100


class ConfusionCounts:
    def __init__(self, cells: Counter[int], names: Sequence[str]) -> None:
        """`cells` counts each label × classes + prediction."""
        self._names, (self._keys, self._counts) = names, np.array(sorted(cells.items()), np.int64).reshape(-1, 2).T
        self._labels, self._predictions = labels, predictions = np.divmod(self._keys, len(names))
        self.labelled = np.bincount(labels, self._counts, len(names))
        self.predicted = np.bincount(predictions, self._counts, len(names))
        self.right = np.bincount(labels, self._counts * (labels == predictions), len(names))
        self.seen = np.flatnonzero(self.labelled + self.predicted)
        self.accuracy = float(self.right.sum()) / max(cells.total(), 1)

    def details(self, classes: np.ndarray, **more: tuple[np.ndarray, np.ndarray]) -> dict[str, Any]:
        """The evaluation's details as JSON. `more` adds scores by class, each as (numerators, denominators)."""
        names, counts, matrix = self._names, self._counts, None
        ratios = {"precision": (self.right, self.predicted), "recall": (self.right, self.labelled)} | more
        if len(names) <= MAX_MATRIX_CLASSES:
            matrix = np.bincount(self._keys, counts, len(names) ** 2).astype(np.int64).reshape(len(names), -1).tolist()
        wrong = np.flatnonzero(self._labels != self._predictions)
        return {
            "classes": [
                {"name": names[c], "index": c, "count": int(self.labelled[c])}
                | {name: float(above[c] / below[c]) if below[c] else None for name, (above, below) in ratios.items()}
                for c in classes.tolist()
            ],
            "confusion_matrix": matrix,
            "confusions": [
                {"label": names[self._labels[at]], "predicted": names[self._predictions[at]], "count": int(counts[at])}
                for at in wrong[np.argsort(-counts[wrong], kind="stable")[:MAX_CONFUSIONS]]
            ],
        }
