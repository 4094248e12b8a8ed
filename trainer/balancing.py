"""Evens out classes: by how often samples are drawn, or by their weights in the loss."""

import numpy as np

from fusefleet.configs.errors import InputError
from fusefleet.configs.sections.losses import Bce
from fusefleet.configs.spec import JobSpec
from fusefleet.trainer.data.dataset import JobData, Split
from fusefleet.trainer.plan.losses import Objective


def chances_for(data: JobData, samples: Split) -> np.ndarray | None:
    """How often each sample comes in an epoch, on average; None for once each."""
    if data.spec.sampling == "uniform":
        return None
    strata = data.task.strata(samples.labels)
    chances = 1 / np.bincount(strata)[strata]
    return chances * (len(chances) / chances.sum())


def objective_for(spec: JobSpec, data: JobData, samples: Split, chances: np.ndarray | None, logits: int) -> Objective:
    """The job's loss. `balanced` weights count the classes as they are sampled, so nothing is balanced twice."""
    kind, loss, classes = spec.data.kind, spec.loss, len(data.classes)
    weights, positives = spec.train.class_weights, loss.pos_weight if isinstance(loss, Bce) else None
    if isinstance(weights, tuple) and len(weights) != classes:
        raise InputError(f"train.class_weights: give one number for each of the {classes} classes, not {len(weights)}")
    if isinstance(positives, tuple) and len(positives) not in (1, logits):
        raise InputError(f"train.loss.pos_weight: give one number, or one for each of the {logits} outputs")
    if weights == "balanced" and kind.has_targets:  # each label is a problem of its own, with two classes
        weights, positives = None, positives or weights
    if isinstance(weights, str) or isinstance(positives, str):
        present, absent = data.task.counts(samples, classes, chances)
        is_seen, divisor = present > 0, np.where(present > 0, present, 1)
        by_class = np.where(is_seen, present.sum() / max(is_seen.sum(), 1) / divisor, 1)  # as scikit-learn's
        weights = tuple(by_class.tolist()) if isinstance(weights, str) else weights
        by_label = np.where(is_seen & (absent > 0), absent / divisor, 1)[-logits:]
        positives = tuple(by_label.tolist()) if isinstance(positives, str) else positives
    is_mixed = spec.data.augments("mixup") or (spec.data.augments("cutmix") and not kind.per_pixel)
    return Objective(
        loss, kind.has_targets, weights, positives, spec.train.label_smoothing, is_mixed and not kind.has_targets
    )


def warn_of_double_balance(spec: JobSpec) -> list[str]:
    given = {
        "train.class_weights": spec.train.class_weights,
        "train.loss.pos_weight": getattr(spec.loss, "pos_weight", None),
    }
    return [
        f"`data.sampling: balanced` evens out the classes already, so `{key}` "
        + ("corrects only what is left" if value == "balanced" else "corrects their imbalance a second time")
        for key, value in given.items()
        if value is not None and spec.data.sampling == "balanced"
    ]
