"""What the stepper hands to the engine. The engine's own tests show what it makes of that."""

from types import SimpleNamespace

import numpy as np
import pytest

from fusefleet.configs.spec import validate_spec
from fusefleet.trainer.data.sampling import train_batches
from fusefleet.trainer.job import open_job
from fusefleet.trainer.stepper import Stepper
from tests.trainer.fleets import SMALL
from tests.trainer.photos import loaded


class Recorder:
    needs_weights = False

    def __init__(self):
        self.images, self.mixed_shares = np.zeros((2, 8, 8, 3), np.float32), np.zeros(2, np.float32)
        self.labels, self.mixed_labels = np.zeros((2, 2), np.int32)
        self.samples, self.pool, self.calls = np.zeros(2, np.int64), SimpleNamespace(threads=2, cpus=()), []

    def accumulate(self, step, count, total, statistics=None):
        inputs = [array[:count].copy() for array in (self.images, self.labels, self.mixed_labels, self.mixed_shares)]
        self.calls.append((step, total, statistics, self.samples[:count].copy(), inputs))

    def step(self, step, count, total, lr, signals, statistics):
        self.accumulate(step, count, total, statistics)


@pytest.mark.parametrize("augment", [["flip"], ["flip", "mixup"]])
@pytest.mark.parametrize("rank", [0, 1])
def test_each_part_of_each_batch_arrives_in_any_order_of_steps(rank, augment):
    data = {"builtin": "synthetic", "samples": 12, "val_fraction": 0, "image_size": 8, "augment": augment}
    train = {"epochs": 2, "batch_size": 10, "accumulate": 3, "stats_every": 2}
    job, engine = open_job(validate_spec({"model": SMALL, "data": data, "train": train})), Recorder()
    batches = list(train_batches(job.spec, 12))
    with Stepper(job, engine, SimpleNamespace(rank=rank, size=2)) as stepper:
        for batch in (batches[step - 1] for step in (1, 2, 3, 2, 3, 4, 4, 1)):
            engine.calls.clear()
            stepper.step(batch, 0.1)
            shares = [np.array_split(part, 2)[rank] for part in np.array_split(batch.samples, 3) if len(part)]
            flags = [None] * (len(shares) - 1) + [batch.step % 2 == 0]
            expected = [
                (
                    batch.step,
                    len(batch.samples),
                    flag,
                    mine,
                    loaded(job.data, None, mine, epoch=batch.epoch, augment=augment),
                )
                for mine, flag in zip(shares, flags, strict=True)
            ]
            np.testing.assert_equal(engine.calls, expected)
            np.testing.assert_array_equal(stepper.samples_of(batch, rank), np.concatenate(shares))
