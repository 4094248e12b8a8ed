"""The `sweep` section, and what the search makes of scores. No job runs here."""

import math
from datetime import UTC, datetime

import pytest

from fusefleet.api.sweeps.record import SweepRecord
from fusefleet.api.sweeps.search import Search
from fusefleet.configs.errors import InputError
from fusefleet.configs.spec import validate_spec
from fusefleet.configs.sweep import FOLD, split_sweep, trial_spec, valid_trials
from tests.api.harness import tiny_spec

LR = "train.optimizer.lr"
RANGE = {"log_uniform": [1e-4, 1]}


@pytest.mark.parametrize(
    ("sweep", "named"),
    [
        (
            {"parameters": {"train.optimizer.lrr": RANGE}, "trials": 2},
            "sweep.parameters.train.optimizer.lrr: unknown key",
        ),
        ({"parameters": {"train.epochs": RANGE}, "trials": 2}, "sweep.parameters.train.epochs: should be"),
        ({"parameters": {"seed.x": RANGE}, "trials": 2}, "sweep.parameters.seed.x: "),
        ({"parameters": {LR: {"log_uniform": [0, 1]}}, "trials": 2}, f"sweep.parameters.{LR}: `log_uniform` needs"),
        ({"parameters": {LR: {"uniform": [1, 0]}}, "trials": 2}, f"sweep.parameters.{LR}: give the smaller"),
        ({"parameters": {LR: RANGE | {"grid": [1]}}}, f"sweep.parameters.{LR}: give one of"),
        ({"parameters": {LR: {"loguniform": [1, 2]}}}, "did you mean `log_uniform`"),
        ({"parameters": {LR: {"grid": []}}}, f"sweep.parameters.{LR}.grid: "),
        ({"parameters": {LR: RANGE}}, "`trials` is needed"),
        ({"parameters": {FOLD: {"grid": [0, 7]}}}, f"sweep.parameters.{FOLD}: `fold` counts from 0"),
        ({"parameters": {FOLD: {"choice": [0, 1]}}, "trials": 2}, "must be a `grid`"),
        ({"parameters": {"seed": {"grid": [1]}}, "metric": "mae"}, "needs `data.task: regression`"),
        ({"parameters": {"train.time_budget": {"int": [5, 9]}}, "trials": 2}, "sweep.stopping: "),
        ({"parameters": {f"k{n}": {"grid": list(range(1000))} for n in range(40)}}, "the limit is 1,000"),
    ],
)
def test_a_bad_search_space_is_refused_with_its_key(sweep, named):
    with pytest.raises(InputError) as refused:
        valid_trials(*split_sweep(tiny_spec(sweep=sweep)))
    assert named in str(refused.value)


def test_a_trial_changes_only_its_parameters_and_never_rolls_back_to_another_rate():
    document = tiny_spec(
        train={"steps": 5}, sweep={"parameters": {LR: RANGE, "train.epochs": {"int": [1, 3]}}, "trials": 2}
    )
    base, search = split_sweep(document)
    plain, trial = trial_spec(base, search, {}), trial_spec(base, search, {LR: 0.25, "train.epochs": 2})
    assert (trial.train.optimizer.lr, trial.train.epochs, trial.train.steps) == (0.25, 2, None)
    assert (trial.train.schedule, trial.guard.max_rollbacks, base["train"]) == (plain.train.schedule, 0, {"steps": 5})


def record_of(**sweep):
    base, search = split_sweep(tiny_spec(sweep=sweep))
    names = dict.fromkeys(("id", "name", "owner", "digest"), "a")
    return SweepRecord(
        **names, base=base, search=search, uploads={}, metric="accuracy", parallel=1, created_at=datetime.now(UTC)
    )


def run(sweep, score_of, count=None):
    """As the runner would. `score_of` gives None for a trial that fails."""
    search = Search(sweep)
    for _ in range(count or sweep.search.total_settings - len(sweep.settings)):
        sweep.settings.append(setting := search.propose())
        for trial in setting.trials:
            trial.score = score_of(sweep.values_of(setting, trial))
            trial.by_share = {} if trial.score is None else dict.fromkeys(range(1, 10), trial.score)
        setting.is_pruned, setting.is_done = search.should_prune(setting), True
        for trial in setting.trials:
            trial.state = "pruned" if setting.is_pruned else "failed" if trial.score is None else "succeeded"
        search.tell(setting)
    return sweep


def test_grids_are_crossed_with_the_samples_and_each_point_is_taken_once():
    grids = {"seed": {"grid": [1, 2, 3]}, "data.augment": {"grid": [[], ["flip"]]}}
    rows = run(record_of(parameters=grids), lambda _: 0.5).reply().trials
    assert sorted((row["seed"], len(row["data.augment"])) for row in rows) == [
        (s, n) for s in (1, 2, 3) for n in (0, 1)
    ]
    rows = run(record_of(parameters=grids | {LR: RANGE}, trials=2), lambda _: 0.5).reply().trials
    assert len({row[LR] for row in rows}) == 12 and [row["seed"] for row in rows].count(2) == 4


def test_a_setting_is_judged_by_its_mean_over_the_folds_and_never_by_its_best_fold():
    scores = {(1, 0): 0.99, (1, 1): 0.5, (2, 0): 0.8, (2, 1): 0.9, (3, 0): 1.0, (3, 1): None}
    sweep = record_of(parameters={"seed": {"grid": [1, 2, 3]}, FOLD: {"grid": [0, 1]}})
    best = run(sweep, lambda values: scores[values["seed"], values[FOLD]]).reply().best
    assert (best["seed"], best["score"], best["spread"]) == (2, pytest.approx(0.85), pytest.approx(0.05 * math.sqrt(2)))


def test_the_sampler_learns_from_failures():
    sweep = run(
        record_of(parameters={LR: RANGE}, trials=60, stopping="none"), lambda values: None if values[LR] > 1e-3 else 0.5
    )
    failed = [setting.score is None for setting in sweep.settings]
    assert sum(failed[:10]) >= 5 and sum(failed[20:]) < 0.5 * 40  # three quarters of the range fail


@pytest.mark.parametrize("sampler", ["tpe", "random"])
def test_a_search_that_is_rebuilt_from_its_record_repeats_no_draw_and_remembers_its_rivals(sampler):
    sweep = run(record_of(parameters={LR: RANGE}, trials=12, sampler=sampler), lambda values: 1 + values[LR], 6)
    sweep = run(SweepRecord.model_validate_json(sweep.model_dump_json()), lambda _: 0.0)
    assert len({setting.values[LR] for setting in sweep.settings}) == 12
    assert sweep.settings[6].is_pruned and not sweep.settings[0].is_pruned


def test_a_search_that_is_given_as_one_job_is_told_where_it_belongs():
    with pytest.raises(InputError, match="run it with `fusefleet sweep`"):
        validate_spec({"model": {"arch": "resnet20"}, "data": {"builtin": "synthetic"}, "sweep": {}})
