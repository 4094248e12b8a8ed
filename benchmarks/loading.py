"""What loading costs with each augmentation, as a share of a `resnet18` step: `python -m benchmarks.loading`.

A batch of 32 cached JPEGs is loaded at 224×224 on one thread, in turn with a step on all cores. The share is of the
step's time on all of its cores. It exits with 1 if any one augmentation takes it over a tenth.
"""

import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.photos import write_jpegs
from fusefleet.cli.bench.contestant import BenchConfig, Workload
from fusefleet.cli.bench.trainers import ours
from fusefleet.configs.spec import validate_spec
from fusefleet.system.topology import read_topology

BATCH, SIDE, ROUNDS, MOST = 32, 224, 7, 0.1
BASE = ["flip", "random_resized_crop"]
ALONE = ["rot90", "affine", "elastic", "trivial_augment", "color_jitter", "gamma", "gaussian_blur", "gaussian_noise"]
ALONE += ["random_erasing", "cutmix", "mixup"]


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def main() -> None:
    cores, shares = read_topology().usable_cores, {}
    case = Workload(model="resnet18", size=SIDE, batch=BATCH, classes=1000)
    with tempfile.TemporaryDirectory() as folder, ours(case, BenchConfig("ours", cores)) as trainer:
        from fusefleet.trainer.data.loader import fill
        from fusefleet.trainer.job import open_job

        write_jpegs(Path(folder), 4 * BATCH, (500, 375), 4)
        images, labels = np.zeros((BATCH, SIDE, SIDE, 3), np.float32), np.zeros(BATCH, np.int32)
        for more in ([], *([name] for name in ALONE), ALONE):
            data = {"path": folder, "image_size": SIDE, "val_fraction": 0, "augment": BASE + more}
            job = open_job(validate_spec({"model": {"arch": "resnet18"}, "data": data}), progress=lambda *_: None)
            load = partial(fill, job.data, job.samples, np.arange(BATCH), images, labels, augment=job.spec.data.augment)
            rounds = [seconds(partial(load, epoch=n)) / seconds(trainer.step) / cores for n in range(1 + ROUNDS)]
            name = "all at once" if more[1:] else " ".join(more) or "flip and crop alone"
            shares[name] = statistics.median(rounds[1:])
            print(f"{name:20} {shares[name]:.1%}", flush=True)
    sys.exit(0 if max(shares[name] for name in ALONE) <= MOST else 1)


if __name__ == "__main__":
    main()
