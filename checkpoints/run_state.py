"""What a run must remember besides its tensors, so that a resumed one makes the same decisions."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Rollbacks:
    total: int = 0  # only grows, so the record with the higher total is the later one
    used: int = 0  # the rollbacks that count towards `guard.max_rollbacks`
    lr_factor: float = 1.0
    lr: float | None = None  # the spec's rate at the last rollback; resuming with another resets `used` and `lr_factor`
    target: int = 0  # the step that the last rollback went back to
    trouble: int = 0  # the highest step whose blow-up has caused a rollback


@dataclass(frozen=True, kw_only=True)
class RunState:
    epoch: int | None = None  # the epoch that this step ends, if any
    skips: int = 0  # steps skipped in a row, up to and including this one
    best: float | None = None  # the highest score of an evaluation that was due by the schedule
    best_loss: float | None = None  # the validation loss at that time
    stale: int = 0  # scheduled evaluations since the best one
    floor: int = 0  # the step at which the user last changed the length or the optimizer; no rollback passes it
    rollbacks: Rollbacks = Rollbacks()
    seconds: float = 0  # how much of the `time_budget` has been used
    progress: float = 0  # with a `time_budget`: how far the schedule has come, from 0 to 1

    def last_safe_step(self, step: int) -> int | None:
        """The latest step to roll back to, if the run is skipping steps or not yet past its last blow-up."""
        if step < self.rollbacks.trouble:
            return self.rollbacks.target
        return step - self.skips if self.skips else None
