"""Several models, or mirror images, scored as one: the mean of their probabilities or amounts."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Protocol

import numpy as np

from fusefleet.checkpoints.format import Preprocessing
from fusefleet.configs.expressions import X
from fusefleet.configs.graph import Graph, Input, Output, Pointwise
from fusefleet.configs.sections.data import DataSpec
from fusefleet.kernels.runtime.pool import ThreadPool
from fusefleet.trainer.engine import Engine, EngineSettings, Scores
from fusefleet.trainer.job import TrainingJob
from fusefleet.trainer.plan.losses import Objective
from fusefleet.trainer.tasks.base import Outputs, Task

Flip = tuple[int, ...]  # the axes of a batch that are mirrored


class Scorer(Protocol):
    """An engine, as far as evaluation and prediction need one."""

    images: np.ndarray
    labels: np.ndarray
    pool: ThreadPool

    def evaluate(self, count: int) -> Scores: ...


@dataclass(frozen=True)
class Member:
    engine: Engine
    rule: Preprocessing
    outputs: Outputs


def flips_for(data: DataSpec) -> list[Flip]:
    """The flips for `tta`: left to right, and also top to bottom if the model was trained on such images.

    A volume is mirrored only as it was in training, since its classes may be left and right.
    """
    if data.volumes:
        axes = [axis for axis, name in enumerate(("dflip", "vflip", "flip"), start=1) if data.augments(name)]
        return [flip for count in range(len(axes) + 1) for flip in combinations(axes, count)]
    return [(), (2,), *([(1,), (1, 2)] if data.augments("vflip", "rot90") else [])]


class Ensemble:
    """A `Scorer` whose images, labels and logits have the same meaning as its first member's."""

    def __init__(self, members: Sequence[Member], flips: Sequence[Flip], task: Task, objective: Objective) -> None:
        self._members, self._flips, self._task, first = members, flips, task, members[0].engine
        # The mean goes through the same kernel as any logits do, for its loss and its predictions.
        shape = first.model.graph.logits.shape
        copy = Pointwise(name="mean", inputs=("input",), shape=shape, function="copy", expression=X * 1)
        output = Output(name="0", node=copy.name, sigmoid=members[0].outputs.sigmoid)
        graph = Graph((Input(name="input", inputs=(), shape=shape), copy), (), (output,))
        self._loss = Engine(graph, EngineSettings(len(first.images), training=False, objective=objective.plain))
        self.images, self.labels, self.pool = np.empty_like(first.images), self._loss.labels, first.pool

    def evaluate(self, count: int) -> Scores:
        first, total, watched = self._members[0], np.zeros(()), None
        for member in self._members:
            images = _converted(self.images[:count], first.rule, member.rule)
            member.engine.labels[:count] = -1
            for flip in self._flips:
                member.engine.images[:count] = np.flip(images, flip)
                scores = member.engine.evaluate(count)
                watched = watched or {name: values.copy() for name, values in scores.watched.items()}
                total = total + self._task.activated(_by_class(np.flip(scores.logits, flip)), member.outputs)
        self._loss.images[:count] = self._task.logits(total / (len(self._members) * len(self._flips)), first.outputs)
        return replace(self._loss.evaluate(count), watched=watched or {})

    def close(self) -> None:
        self._loss.close()


def _by_class(logits: np.ndarray) -> np.ndarray:
    """The logits in float64, with each class's lying together in memory. numpy is slow along a short last axis."""
    return np.moveaxis(np.moveaxis(logits, -1, 0).astype(np.float64, order="C"), 0, -1)


def _converted(images: np.ndarray, old: Preprocessing, new: Preprocessing) -> np.ndarray:
    """Renormalises images from one preprocessing to another, since folds differ in their mean and deviation."""
    if (old.scale, old.mean, old.std) == (new.scale, new.mean, new.std):
        return images
    ratio = new.scale / old.scale
    gain, shift = np.divide(old.std, new.std) * ratio, (np.multiply(old.mean, ratio) - new.mean) / new.std
    return images * gain.astype(np.float32) + shift.astype(np.float32)


@contextmanager
def with_flips(engine: Engine, job: TrainingJob) -> Iterator[Scorer]:
    """The scorer for the job's evaluations: the engine itself, or with `tta` an ensemble over its flips."""
    if not job.spec.train.tta:
        yield engine
        return
    member = Member(engine, job.data.preprocessing, job.outputs)
    ensemble = Ensemble([member], flips_for(job.spec.data), job.data.task, job.objective)
    try:
        yield ensemble
    finally:
        ensemble.close()
