"""Which samples make up each step, and which of those are a rank's."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from fusefleet.configs.sections.train import TrainSpec
from fusefleet.configs.spec import JobSpec
from fusefleet.trainer.data.draws import permutation, uniform


@dataclass(frozen=True, kw_only=True, eq=False)
class Batch:
    step: int  # from 1
    epoch: int  # from 1
    samples: np.ndarray  # the global batch, as indices into an epoch's samples
    ends_epoch: bool


def steps_per_epoch(train: TrainSpec, samples: int) -> int:
    return math.ceil(samples / train.batch_size)


def total_steps(train: TrainSpec, samples: int) -> int:
    return train.steps or (train.epochs or 0) * steps_per_epoch(train, samples)


def warn_of_tiny_batch(train: TrainSpec, samples: int) -> list[str]:
    left = samples % train.batch_size
    if train.last_batch == "even" or samples < train.batch_size or not 0 < 8 * left < train.batch_size:
        return []
    return [
        f"each epoch ends with a batch of {left}, which can upset the weights and BN's statistics just before the "
        "evaluation; `train.last_batch: even` spreads it over the other batches"
    ]


def train_batches(
    spec: JobSpec, samples: int, first_step: int = 1, chances: np.ndarray | None = None
) -> Iterator[Batch]:
    """The job's batches from `first_step` to its end. An epoch holds each sample once, or as often as its chance."""
    size, per_epoch = spec.train.batch_size, steps_per_epoch(spec.train, samples)
    order = np.arange(samples)
    last = total_steps(spec.train, samples)
    for step in itertools.count(first_step) if spec.train.time_budget else range(first_step, last + 1):
        past_epochs, index = divmod(step - 1, per_epoch)
        if index == 0 or step == first_step:
            order = np.arange(samples) if chances is None else _drawn(spec.seed, past_epochs + 1, chances)
            order = order[permutation(spec.seed, "order", past_epochs + 1, samples)] if spec.data.shuffle else order
        if spec.train.last_batch == "even":  # a tiny batch would upset the weights and BN's running statistics
            chosen = order[index * samples // per_epoch : (index + 1) * samples // per_epoch]
        else:
            chosen = order[index * size : (index + 1) * size]
        yield Batch(step=step, epoch=past_epochs + 1, samples=chosen, ends_epoch=index == per_epoch - 1)


def _drawn(seed: int, epoch: int, chances: np.ndarray) -> np.ndarray:
    """One epoch's weighted draw. Each sample comes `chances[i]` times, rounded up or down; see `Split` on repeats."""
    count, order = len(chances), permutation(seed, "sampling", epoch, len(chances))
    marks = np.arange(count) + uniform(seed, "sampling offset", epoch, np.zeros(1, np.int64), 1)[0]
    places = np.minimum(np.searchsorted(np.cumsum(chances[order]), marks, side="right"), count - 1)
    return order[places] + count * (np.arange(count) - np.searchsorted(places, places))


def eval_batches(samples: int, batch_size: int) -> Iterator[np.ndarray]:
    """Global batches that hold each sample once, in order."""
    for start in range(0, samples, batch_size):
        yield np.arange(start, min(start + batch_size, samples))


def share(samples: np.ndarray, rank: int, ranks: int) -> np.ndarray:
    """A rank's part of a global batch, as `numpy.array_split` cuts it. It may be empty."""
    each, extra = divmod(len(samples), ranks)
    start = rank * each + min(rank, extra)
    return samples[start : start + each + (rank < extra)]
