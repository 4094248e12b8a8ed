"""`train.time_budget`: the number of steps is fitted to the clock as the run goes."""

import math
import time
from dataclasses import replace

from fusefleet.checkpoints.run_state import RunState
from fusefleet.comms.fleet import Fleet
from fusefleet.trainer.job import TrainingJob

_REFIT_S = 1.0
_OVERHEAD_S = 4.0  # reserved for work outside the ranks: the check, starting them, and saving the results
_FEWEST_STEPS = 10  # a whole schedule takes at least this many, however little time is left


class TimeBudget:
    """The schedule follows the run's `progress`, which rises from 0 at the first step to 1 at the last.

    Rank 0 measures the pace, and says now and then which step will be the last. So a slower host takes larger steps of
    progress, and still ends at the lowest rate. Time in the queue, in a pause, or lost to a crash does not count.
    """

    def __init__(self, job: TrainingJob, fleet: Fleet, launched_at: float) -> None:
        self._job, self._fleet, self._seconds = job, fleet, job.spec.train.time_budget or 0.0
        self._launched_at: float | None = launched_at
        self._pace = self._evaluation_s = 0.0
        self._steps: list[float] = []  # the seconds of each step since the last fit

    def start(self, step: int, run_state: RunState) -> None:
        """Starts timing after `step`, at a launch or rollback. Start-up counts, up to half of the time left."""
        now, spent = time.monotonic(), run_state.seconds
        if self._launched_at is not None:
            spent += min(now - self._launched_at, max(self._seconds - spent, 0) / 2)
        self._launched_at, self._zero = None, now - spent
        self._from_step, self._from_progress = max(step, 1), run_state.progress
        guess = math.ceil(step / run_state.progress) if run_state.progress else self._job.total_steps
        self.last_step = step if run_state.progress >= 1 else max(guess, step + _FEWEST_STEPS)
        self._due = step + 2

    def progress(self, step: int) -> float:
        share = (step - self._from_step) / (self.last_step - self._from_step)
        return 1.0 if step >= self.last_step else self._from_progress + (1 - self._from_progress) * share

    def total_steps(self, step: int) -> float:
        """The length of the run in which this step would have its progress."""
        return 1 + (step - 1) / progress if (progress := self.progress(step)) else self.last_step

    def after(self, step: int, seconds: float, run_state: RunState) -> RunState:
        """Collective. Records that `step` took `seconds`, and refits the last step when that is due."""
        run_state = replace(run_state, progress=self.progress(step), seconds=time.monotonic() - self._zero)
        self._steps.append(seconds)
        if self._due <= step < self.last_step:
            remaining, until_due = self._fleet.all_gather(self._fit(run_state))[0]
            self._from_step, self._from_progress = step, run_state.progress
            self.last_step, self._due = step + remaining, step + until_due
        return run_state

    def record_evaluation(self, seconds: float) -> None:
        """Records how long an evaluation took. That much time is reserved for the final evaluation."""
        self._evaluation_s = seconds

    def _fit(self, run_state: RunState) -> tuple[int, int]:
        """The steps to the end, and to the next fit. The first fit ignores the launch's slow first step."""
        mean, train = sum(self._steps) / len(self._steps), self._job.spec.train
        self._pace, self._steps = (self._pace + mean) / 2 if self._pace else self._steps[-1], []
        batches = len(self._job.data.val or ()) / train.batch_size * (1 + train.tta)
        kept = min((self._evaluation_s or batches * self._pace / 2) + _OVERHEAD_S, self._seconds / 5)
        left = self._seconds - kept - run_state.seconds
        remaining = max(int(left / self._pace), math.ceil(_FEWEST_STEPS * (1 - run_state.progress)), 1)
        return min(remaining, 2**30), max(int(min(_REFIT_S, left / 4) / self._pace), 1)
