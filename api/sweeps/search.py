"""Optuna proposes a sweep's settings, and says which to stop. Its study lives in memory, rebuilt from the record."""

import math
import secrets
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import TrialState

from fusefleet.api.sweeps.record import SweepRecord, SweepSetting, SweepTrial
from fusefleet.configs.replies import State
from fusefleet.configs.sweep import Distribution

SHARES = 9  # a trial is evaluated at each ninth of its run. A third go on after the first, and a ninth after the third

optuna.logging.set_verbosity(optuna.logging.ERROR)


class Search:
    def __init__(self, sweep: SweepRecord) -> None:
        self._sweep, self._spec = sweep, sweep.search
        seed = (sweep.base.get("seed", 0) + len(sweep.settings)) % 2**32  # so that a restart repeats no draw
        sampler: optuna.samplers.BaseSampler = optuna.samplers.RandomSampler(seed)
        if self._spec.sampler == "tpe":
            sampler = optuna.samplers.TPESampler(seed=seed, constant_liar=sweep.parallel > 1)
        pruner = optuna.pruners.SuccessiveHalvingPruner(min_resource=1, reduction_factor=3)
        self._study = optuna.create_study(direction="maximize", sampler=sampler, pruner=pruner)
        self._space = {
            key: _distribution(one) for key, one in (self._spec.parameters.items()) if self._is_searched(key)
        }
        self._trials: dict[int, optuna.Trial] = {}  # by the `id` of their settings
        for setting in sweep.settings:
            self._trials[id(setting)] = self._ask(setting.drawn)
            for share in range(1, setting.reported + 1):
                self._is_behind(setting, share)
            if setting.is_done:
                self.tell(setting)

    def propose(self) -> SweepSetting:
        """The points of the grids take turns, and the other parameters are sampled."""
        fixed, turn = {}, len(self._sweep.settings)
        for key, grid in reversed(self._spec.grids.items()):
            turn, fixed[key] = divmod(turn, len(grid))
        asked = self._ask(fixed)
        values = {key: _value(self._spec.parameters[key], drawn) for key, drawn in asked.params.items()}
        trials = [SweepTrial(job=secrets.token_hex(6), fold=fold) for fold in self._spec.folds or [None]]
        setting = SweepSetting(values=values, drawn=asked.params, trials=trials)
        self._trials[id(setting)] = asked
        return setting

    def should_prune(self, setting: SweepSetting) -> bool:
        """Compares it with the others at each further share that all its folds have reached."""
        while (
            self._spec.stops_early and (share := setting.reported + 1) < SHARES and setting.score_at(share) is not None
        ):
            setting.reported = share
            if self._is_behind(setting, share):
                return True
        return False

    def tell(self, setting: SweepSetting) -> None:
        trial, states = self._trials.pop(id(setting)), {trial.state for trial in setting.trials}
        if setting.is_pruned:
            self._study.tell(trial, state=TrialState.PRUNED)
        elif State.FAILED in states or states == {State.SUCCEEDED}:
            # A failure gets the worst score. Marked as failed, it would be passed over, and be proposed again.
            self._study.tell(trial, -math.inf if setting.score is None else setting.score)
        else:
            self._study.tell(trial, state=TrialState.FAIL)

    def _is_searched(self, key: str) -> bool:
        return key in self._spec.sampled or key in self._spec.grids

    def _ask(self, fixed: dict[str, Any]) -> optuna.Trial:
        self._study.enqueue_trial(fixed)
        return self._study.ask(self._space)

    def _is_behind(self, setting: SweepSetting, share: int) -> bool:
        (trial := self._trials[id(setting)]).report(setting.score_at(share) or 0.0, share)
        return trial.should_prune()


def _distribution(one: Distribution) -> BaseDistribution:
    if bounds := one.uniform or one.log_uniform:
        return FloatDistribution(*bounds, log=bool(one.log_uniform))
    return IntDistribution(*one.int) if one.int else CategoricalDistribution(range(len(one.choice or one.grid or ())))


def _value(one: Distribution, drawn: Any) -> Any:
    if listed := one.choice or one.grid:
        return listed[drawn]
    if bounds := one.uniform or one.log_uniform:  # few digits are easier to read and to copy
        return (
            min(max(float(f"{drawn:.4g}"), bounds[0]), bounds[1]) if bounds[1] - bounds[0] > abs(drawn) / 10 else drawn
        )
    return drawn
