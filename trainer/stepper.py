"""Takes a global batch through this rank's engine."""

from collections.abc import Sequence

import numpy as np

from fusefleet.comms.fleet import Fleet
from fusefleet.trainer.data.loader import fill
from fusefleet.trainer.data.sampling import Batch, share
from fusefleet.trainer.engine import Engine, Outcome
from fusefleet.trainer.job import Job


class Stepper:
    def __init__(self, job: Job, engine: Engine, fleet: Fleet) -> None:
        self._job, self._engine, self._fleet = job, engine, fleet

    def step(self, batch: Batch, lr: float, signals: Sequence[bool] = ()) -> Outcome:
        """Batches may come in any order, as they do after a rollback."""
        job, engine, mine = self._job, self._engine, self.samples_of(batch, self._fleet.rank)
        fill(
            job.data,
            job.data.train,
            mine,
            engine.images,
            engine.labels,
            epoch=batch.epoch,
            augment=job.spec.data.augment,
        )
        engine.samples[: len(mine)] = mine
        return engine.step(batch.step, len(mine), len(batch.samples), lr, signals)

    def samples_of(self, batch: Batch, rank: int) -> np.ndarray:
        return share(batch.samples, rank, self._fleet.size)
