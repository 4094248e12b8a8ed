"""How well one label's probabilities rank the samples, as scikit-learn measures it. Ties share one threshold."""

import numpy as np

_CURVE_POINTS = 60


class Ranking:
    def __init__(self, scores: np.ndarray, is_positive: np.ndarray) -> None:
        values, which = np.unique(-np.nan_to_num(scores), return_inverse=True)
        self._scores = -values  # falling
        # The true positives and the predicted positives, with each of the scores as the threshold.
        self._hits, self._taken = np.bincount(which, is_positive).cumsum(), np.bincount(which).cumsum()
        self.positives = int(is_positive.sum())
        self._negatives = len(scores) - self.positives

    @property
    def average_precision(self) -> float | None:
        if not self.positives:
            return None
        return float((np.diff(self._hits, prepend=0) * self._hits / self._taken).sum() / self.positives)

    @property
    def auc(self) -> float | None:
        if not (self.positives and self._negatives):
            return None
        area = np.trapezoid(np.r_[0, self._hits], np.r_[0, self._taken - self._hits])
        return float(area / (self.positives * self._negatives))

    @property
    def best_threshold(self) -> float:
        """The threshold with the highest F1: 0.5 if that reaches it, and else one midway between two scores."""
        if not (self.positives and self._negatives):
            return 0.5
        f1 = 2 * self._hits / (self._taken + self.positives)
        thresholds = (self._scores + np.r_[self._scores[1:], 0]) / 2
        if (self.at(0.5)["f1"] or 0) >= f1.max():
            return 0.5
        return float(min(thresholds[f1 == f1.max()], key=lambda one: abs(one - 0.5)))

    def at(self, threshold: float) -> dict[str, float | None]:
        place = int((self._scores >= threshold).sum())
        hits, taken = (float(self._hits[place - 1]), int(self._taken[place - 1])) if place else (0.0, 0)
        return {
            "precision": hits / taken if taken else None,
            "recall": hits / self.positives if self.positives else None,
            "f1": 2 * hits / max(taken + self.positives, 1) if len(self._scores) else None,
        }

    @property
    def curve(self) -> list[list[float]] | None:
        """Some points of the precision-recall curve, as [recall, precision]."""
        if not self.positives:
            return None
        places = np.unique(np.searchsorted(self._hits, np.linspace(1, self.positives, _CURVE_POINTS)))
        return np.column_stack([self._hits / self.positives, self._hits / self._taken])[places].round(4).tolist()
