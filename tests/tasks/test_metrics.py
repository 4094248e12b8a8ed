"""Metrics against scikit-learn's, with ties and missing labels, on one rank and on three."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
from sklearn import metrics as sk

from fusefleet.checkpoints.format import Calibration
from fusefleet.trainer.data.dataset import Split
from fusefleet.trainer.data.source import ArraySource
from fusefleet.trainer.tasks import TASKS
from fusefleet.trainer.tasks.base import Outputs
from tests.comms.ranks import on_ranks

RNG = np.random.default_rng(0)
NAMES, SCALE = ("a", "b", "c", "never"), Calibration(mean=(1e6, 0, 5, 1), std=(1, 3, 1, 1))
LOGITS = RNG.integers(-3, 4, (50, 4)).astype(np.float32)  # with many ties
FLAGS = np.where(RNG.random((50, 4)) < 0.1, np.nan, (LOGITS + RNG.normal(-2, 2, (50, 4)) > 0) * [1, 1, 1, 0])
CLASSES = (LOGITS[:, :3] + RNG.normal(0, 2, (50, 3))).argmax(1).astype(np.int32)
AMOUNTS = np.where(np.isnan(FLAGS), np.nan, (LOGITS + RNG.normal(0, 1, (50, 4))) * [1, 3, 0, 1] + SCALE.mean)
CASES = {
    "classification": (CLASSES, Outputs(NAMES)),
    "multilabel": (FLAGS, Outputs(NAMES, sigmoid=True)),
    "regression": (AMOUNTS, Outputs(NAMES, calibration=SCALE)),
}


def evaluated(fleet, tuning=True):
    mine, results = np.array_split(np.arange(50), fleet.size)[fleet.rank] if fleet else np.arange(50), {}
    for name, (labels, outputs) in CASES.items():
        split = Split(ArraySource(np.zeros((50, 1, 1, 1))), np.arange(50), labels)
        tally = TASKS[name].tally(None, split, outputs, tuning)
        scores = SimpleNamespace(losses=mine + 1.0, predictions=LOGITS[mine].argmax(1), logits=LOGITS[mine, None, None])
        tally.add(mine, labels[mine], scores)
        results[name] = tally.result(fleet)
        json.dumps(results[name].details, allow_nan=False)
    return results


def by_column(score, labels, predictions, columns):
    known = ~np.isnan(labels)
    return np.mean([score(labels[known[:, c], c], predictions[known[:, c], c]) for c in range(columns)])


def test_three_ranks_give_what_one_does():
    assert on_ranks(3, evaluated) == [evaluated(None)] * 3


@pytest.mark.filterwarnings("ignore:y_pred contains classes")
def test_classification():
    result, predicted = evaluated(None)["classification"], LOGITS.argmax(1)
    chances = TASKS["classification"].activated(LOGITS.astype(float), Outputs(NAMES))
    assert result.metrics["f1"] == pytest.approx(sk.f1_score(CLASSES, predicted, average="macro"))
    assert result.metrics["balanced_accuracy"] == pytest.approx(sk.balanced_accuracy_score(CLASSES, predicted))
    assert result.metrics["auc"] == pytest.approx(sk.roc_auc_score(np.eye(3)[CLASSES], chances[:, :3]))
    assert "has never," in result.remark


def test_multilabel_leaves_out_a_label_with_no_sample_and_tunes_the_others():
    result, chances = evaluated(None)["multilabel"], 1 / (1 + np.exp(-LOGITS.astype(float)))

    def f1(labels, predicted):
        return sk.f1_score(labels, predicted, zero_division=0)

    assert result.metrics["map"] == pytest.approx(by_column(sk.average_precision_score, FLAGS, chances, 3))
    assert result.metrics["auc"] == pytest.approx(by_column(sk.roc_auc_score, FLAGS, chances, 3))
    assert result.metrics["f1"] == pytest.approx(by_column(f1, FLAGS, chances >= result.tuned.thresholds, 4))
    assert (result.details["left_out"], result.tuned.thresholds[3]) == (["never"], 0.5)
    best = max(by_column(f1, FLAGS, chances >= threshold, 1) for threshold in np.unique(chances))
    assert result.details["classes"][0]["f1"] == pytest.approx(best)
    untuned = evaluated(None, tuning=False)["multilabel"].metrics["f1"]
    assert untuned == pytest.approx(by_column(f1, FLAGS, chances >= 0.5, 4)) and untuned < result.metrics["f1"]


def test_regression_is_in_the_labels_own_units_and_survives_a_constant():
    result, predicted = evaluated(None)["regression"], LOGITS.astype(float) * SCALE.std + SCALE.mean
    scores = {"mae": sk.mean_absolute_error, "rmse": sk.root_mean_squared_error, "r2": sk.r2_score}
    for name, score in scores.items():
        assert result.metrics[name] == pytest.approx(by_column(score, AMOUNTS, predicted, 4)), name
