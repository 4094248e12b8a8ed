"""Takes a global batch through this rank's engine."""

from collections.abc import Iterator, Sequence
from itertools import islice, pairwise
from typing import Self

import numpy as np

from fusefleet.comms.fleet import Fleet
from fusefleet.configs.resizing import stage_at
from fusefleet.trainer.data.feeder import Feeder
from fusefleet.trainer.data.sampling import Batch, share
from fusefleet.trainer.engine import Engine, Outcome
from fusefleet.trainer.job import TrainingJob

_MEASURED_SAMPLES = 1024  # for the BN statistics of averaged weights


class Stepper:
    def __init__(self, job: TrainingJob, engine: Engine, fleet: Fleet) -> None:
        self._job, self._engine, self._fleet = job, engine, fleet
        self._feeders: dict[tuple[int, ...], Feeder] = {}  # by the images' shape
        self.resize(1)
        self._upcoming: Iterator[Batch] = iter(())
        self._last_step = -1

    def resize(self, progress: float) -> None:
        """Switches to the image size that `train.resolution` has at that share of the run."""
        job, engine, resolution = self._job, self._engine, self._job.spec.train.resolution
        if resolution:
            stage = stage_at(resolution, progress)
            is_whole = stage >= len(job.smaller) or job.smaller[stage].nodes[0] == job.graph.nodes[0]
            engine.resize(None if is_whole else job.smaller[stage])
        if (shape := engine.images.shape) not in self._feeders:
            inputs = [engine.images, engine.labels, *[engine.mixed_labels, engine.mixed_shares] * job.objective.mixing]
            pool = engine.pool
            self._feeders[shape] = Feeder(job.data, job.samples, inputs, job.spec.data.augment, pool.threads, pool.cpus)
        self._feeder = self._feeders[shape]

    def step(self, batch: Batch, lr: float, signals: Sequence[bool] = ()) -> Outcome:
        """Batches may come in any order, as they do after a rollback."""
        engine, total, every = self._engine, len(batch.samples), self._job.spec.train.stats_every
        shares = self._shares(batch, self._fleet.rank)
        for mine in shares if shares[1:] and engine.needs_weights else ():
            self._load(mine, batch.epoch)
            engine.weigh(len(mine))
        for mine, following in pairwise(shares):
            self._load(mine, batch.epoch)
            self._feeder.expect(following, batch.epoch)
            engine.accumulate(batch.step, len(mine), total)
        self._load(shares[-1], batch.epoch)
        if upcoming := self._after(batch):
            self._feeder.expect(self._shares(upcoming, self._fleet.rank)[0], upcoming.epoch)
        statistics = bool(every and batch.step % every == 0)
        return engine.step(batch.step, len(shares[-1]), total, lr, signals, statistics=statistics)

    def settle(self, step: int) -> None:
        """Makes the engine ready to be evaluated and saved after that step."""
        self.resize(1)
        self._engine.settle()
        self._engine.show_average(step, self._reload(step))

    def _reload(self, step: int) -> Iterator[int]:
        """Loads this rank's shares of a few batches up to that step, and gives their sizes."""
        count = min(max(_MEASURED_SAMPLES // self._job.spec.train.batch_size, 2), 8, step)
        for batch in islice(self._job.batches(step + 1 - count), count):
            for mine in self._shares(batch, self._fleet.rank):
                self._load(mine, batch.epoch)
                yield len(mine)

    def samples_of(self, batch: Batch, rank: int) -> np.ndarray:
        return np.concatenate(self._shares(batch, rank))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for feeder in self._feeders.values():
            feeder.close()

    def _shares(self, batch: Batch, rank: int) -> list[np.ndarray]:
        """The rank's share of each part of the batch. A share may be empty, but no part is."""
        parts = min(self._job.spec.train.accumulate, len(batch.samples))
        return [share(share(batch.samples, part, parts), rank, self._fleet.size) for part in range(parts)]

    def _load(self, samples: np.ndarray, epoch: int) -> None:
        self._feeder.load(samples, epoch)
        self._engine.samples[: len(samples)] = samples

    def _after(self, batch: Batch) -> Batch | None:
        if batch.step != self._last_step + 1:
            self._upcoming = self._job.batches(batch.step + 1)
        self._last_step = batch.step
        return next(self._upcoming, None)
