"""Takes a global batch through this rank's engine."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Self

import numpy as np

from fusefleet.comms.fleet import Fleet
from fusefleet.trainer.data.feeder import Feeder
from fusefleet.trainer.data.sampling import Batch, share, train_batches
from fusefleet.trainer.engine import Engine, Outcome
from fusefleet.trainer.job import Job


class Stepper:
    def __init__(self, job: Job, engine: Engine, fleet: Fleet) -> None:
        self._job, self._engine, self._fleet = job, engine, fleet
        data, inputs = job.spec.data, [engine.images, engine.labels]
        if data.augments("mixup"):
            inputs += [engine.mixed_labels, engine.mixed_shares]
        self._feeder = Feeder(job.data, job.samples, inputs, data.augment, engine.pool.threads, engine.pool.cpus)
        self._upcoming: Iterator[Batch] = iter(())
        self._last_step = -1

    def step(self, batch: Batch, lr: float, signals: Sequence[bool] = ()) -> Outcome:
        """Batches may come in any order, as they do after a rollback."""
        engine, total, every = self._engine, len(batch.samples), self._job.spec.train.stats_every
        shares = self._shares(batch, self._fleet.rank)
        for mine, following in pairwise(shares):
            self._load(mine, batch.epoch)
            self._feeder.expect(following, batch.epoch)
            engine.accumulate(batch.step, len(mine), total)
        self._load(shares[-1], batch.epoch)
        if upcoming := self._after(batch):
            self._feeder.expect(self._shares(upcoming, self._fleet.rank)[0], upcoming.epoch)
        statistics = bool(every and batch.step % every == 0)
        return engine.step(batch.step, len(shares[-1]), total, lr, signals, statistics=statistics)

    def samples_of(self, batch: Batch, rank: int) -> np.ndarray:
        return np.concatenate(self._shares(batch, rank))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._feeder.close()

    def _shares(self, batch: Batch, rank: int) -> list[np.ndarray]:
        """The rank's share of each part of the batch. A share may be empty, but no part is."""
        parts = min(self._job.spec.train.accumulate, len(batch.samples))
        return [share(share(batch.samples, part, parts), rank, self._fleet.size) for part in range(parts)]

    def _load(self, samples: np.ndarray, epoch: int) -> None:
        self._feeder.load(samples, epoch)
        self._engine.samples[: len(samples)] = samples

    def _after(self, batch: Batch) -> Batch | None:
        if batch.step != self._last_step + 1:
            self._upcoming = train_batches(self._job.spec, len(self._job.samples), batch.step + 1)
        self._last_step = batch.step
        return next(self._upcoming, None)
