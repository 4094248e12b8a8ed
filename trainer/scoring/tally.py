"""What an evaluation keeps as it goes, and what it ends with. Each task has a tally of its own."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from fusefleet.checkpoints.format import Calibration
from fusefleet.configs.errors import some

if TYPE_CHECKING:
    from fusefleet.comms.fleet import Fleet
    from fusefleet.trainer.data.dataset import Split
    from fusefleet.trainer.engine import Scores

MAX_MISTAKES = 25
_NEED_SAMPLES = ("map", "auc", "balanced_accuracy", "mae", "rmse", "r2")


@dataclass(frozen=True)
class EvalResult:
    metrics: dict[str, float]  # `loss`, and the task's among `configs.tasks.METRICS`
    details: dict[str, Any]  # as JSON; `api/routes/evaluations.py` describes them
    tuned: Calibration | None = None  # the thresholds that were chosen on these samples

    @property
    def remark(self) -> str | None:
        """A note for the user on the classes that some scores have to leave out, if any."""
        names, scores = self.details.get("left_out"), [key for key in _NEED_SAMPLES if key in self.metrics]
        if not names:
            return None
        return (
            f"no sample that was scored has {some(names)}, so that is left out of {', '.join(scores) or 'the scores'}"
        )


class Tally(Protocol):
    def add(self, samples: np.ndarray, labels: np.ndarray, scores: Scores) -> None: ...

    def result(self, fleet: Fleet | None) -> EvalResult:
        """Collective. Every rank gets the same result."""


class SampleTally:
    """Keeps a row of numbers for each sample, so that scores are taken on all the ranks' samples at once."""

    def __init__(self, split: Split, width: int) -> None:
        self.split, self._table = split, np.zeros((len(split), 1 + width))

    def rows(self, labels: np.ndarray, scores: Scores) -> np.ndarray:
        raise NotImplementedError

    def conclude(self, losses: np.ndarray, rows: np.ndarray) -> EvalResult:
        raise NotImplementedError

    def add(self, samples: np.ndarray, labels: np.ndarray, scores: Scores) -> None:
        self._table[samples, 0], self._table[samples, 1:] = scores.losses, self.rows(labels, scores)

    def result(self, fleet: Fleet | None) -> EvalResult:
        if fleet:
            fleet.sum(self._table)
        with np.errstate(all="ignore"):  # a model that has blown up gives NaN
            return self.conclude(self._table[:, 0], self._table[:, 1:])

    def worst(
        self, losses: np.ndarray, is_wrong: np.ndarray, facts: Callable[[int], dict[str, Any]]
    ) -> list[dict[str, Any]]:
        wrong = np.flatnonzero(is_wrong)
        chosen = wrong[np.argsort(-np.nan_to_num(losses[wrong], nan=np.inf), kind="stable")[:MAX_MISTAKES]].tolist()
        return named([{"sample": n, "loss": float(losses[n]), **facts(n)} for n in chosen], self.split)


def mean_of(values: Sequence[float | None]) -> float | None:
    """The mean of the values that are not None, or None if there are none."""
    given = [value for value in values if value is not None]
    return sum(given) / len(given) if given else None


def worst_first(mistakes: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The mistakes with the highest losses. NaN counts as the highest."""
    return sorted(mistakes, key=lambda one: -math.inf if math.isnan(one["loss"]) else -one["loss"])[:MAX_MISTAKES]


def named(samples: list[dict[str, Any]], split: Split) -> list[dict[str, Any]]:
    """Replaces each `sample` index by the sample's name, and each value that is not finite by None."""
    names = split.names(np.array([one["sample"] for one in samples], np.int64))
    return [
        {key: None if isinstance(value, float) and not math.isfinite(value) else value for key, value in one.items()}
        | {"sample": name}
        for one, name in zip(samples, names, strict=True)
    ]
