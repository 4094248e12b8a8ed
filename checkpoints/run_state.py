"""What a run must remember besides its tensors, so that a resumed one makes the same decisions."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Rollbacks:
    total: int = 0  # never falls, so of two records the one with more is the later
    used: int = 0  # of `guard.max_rollbacks`
    lr_factor: float = 1.0
    lr: float | None = None  # the spec's at the time; a resume with another starts `used` and `lr_factor` anew
    target: int = 0  # the step that the last one went back to
    trouble: int = 0  # the furthest step that has caused one


@dataclass(frozen=True, kw_only=True)
class RunState:
    epoch: int | None = None  # the one that this step ends, if any
    skips: int = 0  # in a row, up to and including this step
    best: float | None = None  # the highest score of an evaluation that was due by the schedule
    best_loss: float | None = None  # the validation loss at that time
    stale: int = 0  # such evaluations since then
    floor: int = 0  # the step at which the user last changed the length or the optimizer; no rollback passes it
    rollbacks: Rollbacks = Rollbacks()
    seconds: float = 0  # of a `time_budget`, that have been used
    progress: float = 0  # with a `time_budget`: how far the schedule has come, from 0 to 1

    def last_safe_step(self, step: int) -> int | None:
        """While the run is in trouble at `step`, the latest step that it could go back to."""
        if step < self.rollbacks.trouble:
            return self.rollbacks.target
        return step - self.skips if self.skips else None
