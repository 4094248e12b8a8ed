"""What an engine needs to know of its job and its place in the fleet."""

import math

from fusefleet.configs.topology import MIN_SAMPLES_PER_RANK, Placement
from fusefleet.trainer.engine import Settings
from fusefleet.trainer.job import Job


def settings_for(job: Job, ranks: int, placement: Placement) -> Settings:
    spec, sync = job.spec, job.spec.model.batch_norm.sync
    return Settings(
        capacity=math.ceil(min(spec.train.batch_size, len(job.data.train)) / ranks),
        threads=placement.threads,
        cpus=placement.cpus,
        precision=spec.train.precision,
        sync_bn=spec.train.batch_size // ranks < MIN_SAMPLES_PER_RANK if sync == "auto" else sync,
        reproducible=spec.train.reproducible,
        momentum=spec.train.optimizer.momentum,
        nesterov=spec.train.optimizer.nesterov,
        weight_decay=spec.train.optimizer.weight_decay,
    )
