"""Each loss as an expression for one class at one pixel. Its gradient follows by rule."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from fusefleet.configs.sections.losses import AnyLoss, CrossEntropy, Dice, Distance, Focal, Huber
from fusefleet.kernels.loss import COUNTED, HIT, MISS, NEGATIVE, POSITIVE, SCORE, TARGET, LossRow
from fusefleet.kernels.sources import ZERO, Constant, Source, apply, select
from fusefleet.trainer.plan.derivatives import derivative


@dataclass(frozen=True)
class Objective:
    """What a job minimises."""

    loss: AnyLoss = field(default_factory=CrossEntropy)
    has_targets: bool = False  # a label is a number for each logit, and not one class
    class_weights: Sequence[float] | None = field(default=None, repr=False)
    positive_weights: Sequence[float] | None = field(default=None, repr=False)  # for each logit
    smoothing: float = 0
    mixing: bool = False  # a sample may have a share of a second class

    @property
    def plain(self) -> "Objective":
        """The objective that evaluation measures: without weights, smoothing or mixing."""
        return replace(self, class_weights=None, positive_weights=None, smoothing=0, mixing=False)


@dataclass(frozen=True)
class LossFormula:
    """An objective's expressions, for an output with `logits` channels."""

    objective: Objective
    logits: int
    sigmoid: bool

    @property
    def softmax(self) -> bool:
        return not (self.sigmoid or self.objective.has_targets)

    @property
    def has_dice(self) -> bool:
        return isinstance(self.objective.loss, Dice)

    @property
    def probability(self) -> Source:
        return apply("exp" if self.softmax else "sigmoid", SCORE)

    @property
    def value(self) -> Source:
        """The loss of one class at one pixel, without the Dice term."""
        loss, mean = self.objective.loss, 1 / self.logits
        if isinstance(loss, Distance | Huber):
            return POSITIVE * COUNTED * _distance(loss, (self.probability if self.sigmoid else SCORE) - TARGET) * mean
        if loss.name == "dice":
            return ZERO
        if self.softmax:
            entropy = POSITIVE * self._smoothed * -1 * SCORE
            if not isinstance(loss, Focal):
                return entropy
            return entropy * apply("exp", apply("log", apply("max", 1 - self.probability, 1e-30)) * loss.gamma) * mean
        hit, miss = _softplus(SCORE * -1), _softplus(SCORE)  # −log p and −log(1 − p)
        if isinstance(loss, Focal):
            hit, miss = hit * apply("exp", miss * -loss.gamma), miss * apply("exp", hit * -loss.gamma)
        return (POSITIVE * self._smoothed * hit + NEGATIVE * (COUNTED - self._smoothed) * miss) * mean

    @property
    def slope(self) -> Source:
        dice = (HIT * TARGET + MISS * COUNTED) * self.probability if self.has_dice else ZERO
        return derivative(self.value + dice, SCORE, Constant(1.0))

    @property
    def weight(self) -> Source:
        """A term of the mean's divisor. As in PyTorch, only cross-entropy divides by its labels' class weights."""
        if self.objective.loss.name == "dice":
            return Constant(1 / self.logits)
        if not self._weighs_labels:
            return COUNTED * (1 / self.logits)
        return POSITIVE * TARGET if self.softmax else POSITIVE * TARGET + NEGATIVE * (COUNTED - TARGET)

    def weight_of(self, labels: np.ndarray) -> np.ndarray:
        """`weight`, summed for each sample of the class labels [samples, pixels]."""
        if self.objective.loss.name == "dice":
            return np.full(len(labels), labels.shape[1])
        if not self._weighs_labels or self.objective.class_weights is None:
            return np.array([np.count_nonzero(own >= 0) for own in labels])
        by_label = np.array([*self.objective.class_weights, 0], np.float32)  # the last is for −1
        return by_label.take(labels, mode="wrap").sum(1, dtype=np.float64)

    @property
    def factors(self) -> np.ndarray:
        """float32 [Row, logits]"""
        objective, loss, rows = self.objective, self.objective.loss, np.ones((len(LossRow), self.logits), np.float32)
        if objective.class_weights is not None and self._is_binary:
            rows[LossRow.NEGATIVE], rows[LossRow.POSITIVE] = objective.class_weights
        elif objective.class_weights is not None:
            rows[:] = objective.class_weights
        if objective.positive_weights is not None:
            rows[LossRow.POSITIVE] *= objective.positive_weights
        if isinstance(loss, Focal) and loss.alpha is not None:
            is_first = self.softmax * (np.arange(self.logits) == 0)
            rows[LossRow.POSITIVE] *= np.where(is_first, 1 - loss.alpha, loss.alpha)
            rows[LossRow.NEGATIVE] *= 1 - loss.alpha
        if isinstance(loss, Dice):
            left_out = int(not loss.background and self.logits > 1)
            rows[LossRow.DICE, :left_out] = 0
            rows[LossRow.DICE] /= self.logits - left_out
        return rows

    @property
    def _is_binary(self) -> bool:
        return self.sigmoid and self.logits == 1 and not self.objective.has_targets

    @property
    def _weighs_labels(self) -> bool:
        return self.objective.loss.name in ("cross_entropy", "dice_ce") and (self.softmax or self._is_binary)

    @property
    def _smoothed(self) -> Source:
        smoothing, choices = (
            self.objective.smoothing,
            2 if self.objective.has_targets or self._is_binary else self.logits,
        )
        return TARGET * (1 - smoothing) + COUNTED * (smoothing / choices) if smoothing else TARGET


def _softplus(x: Source) -> Source:
    """Softplus, written so that no branch overflows and its derivative at 0 is a half."""
    return select(x < 0, 0, x) + apply("log", apply("exp", select(x < 0, x, x * -1)) + 1)


def _distance(loss: Distance | Huber, error: Source) -> Source:
    size = select(error < 0, error * -1, select(error > 0, error, 0))
    if isinstance(loss, Huber):
        return select(size < loss.delta, error * error * 0.5, (size - loss.delta / 2) * loss.delta)
    return error * error if loss.name == "mse" else size
