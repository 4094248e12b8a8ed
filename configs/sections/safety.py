"""The `guard` and `checkpoint` sections: what keeps a run from being lost."""

from typing import Literal

from fusefleet.configs.fields import (
    Count,
    Positive,
    Section,
)


class GuardSpec(Section):
    on_blowup: Literal["fail"] = "fail"


class CheckpointSpec(Section):
    every_minutes: Positive = 15.0
    every_steps: Count | None = None
    keep_last: Count = 3
    best_by: Literal["accuracy", "loss"] = "accuracy"
