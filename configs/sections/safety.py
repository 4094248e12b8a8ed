"""The `guard` and `checkpoint` sections: what keeps a run from being lost."""

import math
from collections.abc import Mapping
from typing import Annotated, Literal

from pydantic import Field

from fusefleet.configs.fields import Count, CountOrAuto, CountOrZero, Positive, Section
from fusefleet.configs.tasks import METRICS, SCORES


class GuardSpec(Section):
    on_blowup: Literal["recover", "fail"] = "recover"
    max_skips: CountOrZero = 3  # this many blow-ups in a row cause a rollback
    max_rollbacks: CountOrZero = 2
    lr_factor: Annotated[float, Field(strict=True, gt=0, le=1)] = 0.5  # for each rollback
    stall_seconds: Annotated[float, Field(strict=True, ge=1, le=1e9)] = 300.0


class CheckpointSpec(Section):
    every_minutes: Positive = 15.0
    every_steps: Count | None = None
    every_epochs: CountOrAuto = "auto"
    keep_last: Count = 3
    keep_every: Count | None = None  # in epochs
    best_by: Literal["loss", *SCORES] = "accuracy"  # type: ignore[valid-type]
    tie_break: Literal["loss", "earlier"] = "loss"

    def score(self, metrics: Mapping[str, float | None]) -> float | None:
        """The `best_by` metric, signed so that higher is better. None if it or the loss is missing or not finite."""
        value, loss = metrics.get(self.best_by), metrics.get("loss", 0.0)
        if value is None or loss is None or not math.isfinite(value + loss):
            return None
        return -value if self.best_by == "loss" or METRICS[self.best_by].is_error else value


def ranking_key(score: float, loss: float | None, tie_break: str) -> tuple[float, float]:
    """Orders evaluations. A later one becomes the best only if its key is strictly higher."""
    return score, -loss if tie_break == "loss" and loss is not None else -math.inf
