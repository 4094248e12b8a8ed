"""All that the coordinator remembers of a sweep.

A *setting* is one value for each parameter. It has one *trial*, which is a job, or one for each fold.
"""

import statistics
from datetime import datetime
from typing import Any

from pydantic import BaseModel

from fusefleet.configs.replies import ACTIVE, JobError, State, Stop, Sweep
from fusefleet.configs.sweep import FOLD, SweepSpec
from fusefleet.configs.tasks import METRICS

PENDING, PRUNED = "pending", "pruned"  # states that only trials have: not yet queued; stopped for a poor score
ENDED = (State.SUCCEEDED, State.FAILED, State.CANCELLED, PRUNED)


class SweepTrial(BaseModel):
    job: str  # chosen and stored before the job is, so that a crash can neither lose it nor run it twice
    fold: int | None = None
    state: str = PENDING
    has_job: bool = False
    steps: int = 0
    score: float | None = None  # of its best evaluation; as in all these records, higher is better
    by_share: dict[int, float] = {}  # its scores at whole ninths of its run
    seq: int = 0  # of the last event that has been read
    error: str | None = None


class SweepSetting(BaseModel):
    values: dict[str, Any]
    drawn: dict[str, Any]  # the values as Optuna drew them, with an index for a choice from a list
    trials: list[SweepTrial]
    reported: int = 0  # the last ninth at which it was compared with the others
    is_pruned: bool = False
    is_done: bool = False
    has_checkpoints: bool = True

    @property
    def score(self) -> float | None:
        """The mean over its folds, if all have run to their end."""
        scores = [trial.score for trial in self.trials if trial.state == State.SUCCEEDED and trial.score is not None]
        return statistics.fmean(scores) if len(scores) == len(self.trials) else None

    def score_at(self, share: int) -> float | None:
        scores = [trial.by_share[share] for trial in self.trials if share in trial.by_share]
        return statistics.fmean(scores) if len(scores) == len(self.trials) else None


class SweepRecord(BaseModel):
    id: str
    name: str
    owner: str
    digest: str  # of the document that was submitted
    base: dict[str, Any]  # the job's spec, with its paths resolved
    search: SweepSpec
    uploads: dict[str, str | None]  # the versions that all trials use
    metric: str
    parallel: int
    created_at: datetime
    finished_at: datetime | None = None
    state: State = State.RUNNING
    stopping: Stop | None = None
    error: JobError | None = None
    settings: list[SweepSetting] = []

    @property
    def trials(self) -> list[tuple[SweepSetting, SweepTrial]]:
        return [(setting, trial) for setting in self.settings for trial in setting.trials]

    @property
    def active_trials(self) -> list[SweepTrial]:
        return [trial for _, trial in self.trials if trial.state in ACTIVE]

    @property
    def trials_to_stop(self) -> list[SweepTrial]:
        states = (*ACTIVE, State.PAUSED) if self.stopping == "cancel" else ACTIVE
        return [trial for _, trial in self.trials if trial.state in states]

    @property
    def best(self) -> SweepSetting | None:
        scored = (setting for setting in self.settings if setting.score is not None)
        return max(scored, key=lambda setting: setting.score or 0, default=None)

    def values_of(self, setting: SweepSetting, trial: SweepTrial) -> dict[str, Any]:
        values = setting.values | {FOLD: trial.fold}
        return {key: values[key] for key in self.search.parameters}

    def reply(self) -> Sweep:
        rows = [
            {"trial": number, "job": trial.job if trial.has_job else None, "state": trial.state, "steps": trial.steps}
            | {"score": self._in_own_units(trial.score)}
            | self.values_of(setting, trial)
            for number, (setting, trial) in enumerate(self.trials)
        ]
        best = None
        if winner := self.best:
            own = [row for row, (setting, _) in zip(rows, self.trials, strict=True) if setting is winner]
            spread = statistics.stdev(trial.score or 0 for trial in winner.trials) if own[1:] else None
            best = own[0] | {
                "score": self._in_own_units(winner.score),
                "spread": spread,
                "jobs": [row["job"] for row in own],
            }
        return Sweep(
            id=self.id,
            name=self.name,
            owner=self.owner,
            state=self.state,
            stopping=self.stopping,
            spec=self.base | {"sweep": self.search.model_dump(mode="json", exclude_none=True)},
            metric=self.metric,
            total_trials=self.search.total_trials,
            trials=rows,
            failures={str(number): trial.error for number, (_, trial) in enumerate(self.trials) if trial.error},
            best=best,
            error=self.error,
            created_at=self.created_at,
            finished_at=self.finished_at,
        )

    def _in_own_units(self, score: float | None) -> float | None:
        return -score if score and (self.metric == "loss" or METRICS[self.metric].is_error) else score
