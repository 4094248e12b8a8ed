"""An evaluation's metrics and details, on answers that are known."""

import json
from types import SimpleNamespace

import numpy as np
import pytest

from fusefleet.trainer.data.dataset import Split
from fusefleet.trainer.data.masks.legend import Legend
from fusefleet.trainer.data.source import ArraySource
from fusefleet.trainer.tasks import TASKS
from fusefleet.trainer.tasks.base import Outputs


def evaluated(labels, logits, losses=None, ignored=-1):
    """`logits` is [samples, height, width, classes]."""
    labels, samples = np.array(labels), np.arange(len(labels))
    names, predictions = tuple(f"c{n}" for n in range(logits.shape[-1])), logits.argmax(-1).reshape(labels.shape)
    split = Split(ArraySource(np.zeros((len(labels), 1, 1, 1))), samples, labels)
    task = TASKS["segmentation" if labels.ndim > 1 else "classification"]
    tally = task.tally(SimpleNamespace(legend=Legend.numbered(names, ignored)), split, Outputs(names), False)
    losses = samples + 1.0 if losses is None else losses
    tally.add(samples, labels, SimpleNamespace(losses=losses, predictions=predictions, logits=logits))
    for sample in samples.tolist() if labels.ndim > 1 else ():
        tally.add_pixels(sample, labels[sample], predictions[sample])
    result = tally.result(None)
    json.dumps(result.details, allow_nan=False)
    return result


def test_classification():
    logits = -np.abs(np.arange(7) - np.array([0, 0, 1, 1, 0])[:, None, None, None]) * np.log(2)
    result = evaluated([0, 1, 1, 1, 5], logits)
    assert result.metrics.items() >= {"loss": 3, "accuracy": 0.6, "top5": 0.8}.items()
    assert [tuple(one.values()) for one in result.details["classes"]] == [
        ("c0", 0, 1, 1 / 3, 1),
        ("c1", 1, 3, 1, 2 / 3),
        ("c5", 5, 1, None, 0),
    ]
    assert [row[:2] for row in result.details["confusion_matrix"]] == [[1, 0], [1, 2], *[[0, 0]] * 3, [1, 0], [0, 0]]
    first, second = result.details["worst"]
    assert first == {"sample": "4", "loss": 5, "label": "c5", "predicted": "c0", "probability": pytest.approx(64 / 127)}
    assert second["sample"] == "1"


def test_segmentation_counts_pixels_and_only_the_classes_that_occur():
    result = evaluated([[[0, 0, 1, -1]], [[1, 1, -1, -1]]], np.eye(4)[np.array([[[0, 1, 1, 3]], [[1, 1, 0, 0]]])])
    assert result.metrics == pytest.approx(
        {"loss": 3 / 5, "accuracy": 4 / 5, "mean_iou": (1 / 2 + 3 / 4) / 2, "dice": (2 / 3 + 6 / 7) / 2}
        | {"foreground_dice": 6 / 7, "case_dice": (2 / 3 + 1) / 2, "ignored": 3 / 8}
    )
    assert result.details["worst"] == [{"sample": "0", "loss": 1 / 3, "accuracy": 2 / 3, "dice": 2 / 3}]
    assert result.details["cases"] == [{"sample": "0", "dice": 2 / 3}, {"sample": "1", "dice": 1}]
    nothing = evaluated([[[-1]]], np.zeros((1, 1, 1, 2)), losses=np.zeros(1)).metrics
    assert nothing.pop("ignored") == 1 and set(nothing.values()) == {0}


def test_an_ignored_label_that_is_predicted_is_no_class():
    logits = np.eye(3)[[1, 1, 2, 0]].reshape(1, 2, 2, 3)
    assert evaluated([[[1, 1], [2, 2]]], logits, ignored=0).metrics["mean_iou"] == 0.75


def test_a_model_that_gives_nan_or_ties_earns_nothing():
    for value in (np.nan, 0.0):
        result = evaluated([8], np.full((1, 1, 1, 9), value), losses=np.array([value]))
        assert result.metrics["accuracy"] == result.metrics["top5"] == 0


def test_the_details_stay_small_with_100_000_classes():
    logits = np.zeros((170, 1, 1, 100_000), np.float32)
    details = evaluated(99_999 - np.arange(170), logits).details
    assert (details["confusion_matrix"], len(details["confusions"]), len(details["worst"])) == (None, 100, 25)
    assert len(json.dumps(details)) < 30_000
