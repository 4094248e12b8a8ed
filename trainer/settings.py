"""What an engine needs to know of its job and its place in the fleet."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from fusefleet.configs.sections.comms import CommsSpec
from fusefleet.configs.sections.train import AnyOptimizer, Sgd
from fusefleet.system.topology import MIN_SAMPLES_PER_RANK, Placement
from fusefleet.trainer.memory import network_limit
from fusefleet.trainer.plan.losses import Objective

if TYPE_CHECKING:
    from fusefleet.kernels.codegen.target import Target
    from fusefleet.trainer.job import TrainingJob


@dataclass(frozen=True)
class EngineSettings:
    capacity: int  # the most samples that a rank takes at a time
    threads: int = 1
    cpus: tuple[int, ...] = ()  # one to pin each thread to, or none
    precision: str = "fp32"  # or bf16, or auto
    training: bool = True  # false: it can only evaluate, and has no gradients and no solver state
    sync_bn: bool = False  # for the layers that say `auto`
    reproducible: bool = False  # choose by fixed rule, not by timing
    seed: int = 0
    optimizer: AnyOptimizer = field(default_factory=Sgd)
    clip_norm: float | None = None
    objective: Objective = field(default_factory=Objective)
    ema: float | None = None
    watched: tuple[str, ...] = ()  # layers whose values an evaluation gives too
    comms: CommsSpec = field(default_factory=CommsSpec)
    comms_warmup: int = 0  # `comms.warmup_steps` as a number
    memory: int | None = None  # the `footprint` to keep within, by recomputing tensors in backward
    guard: bool = True  # off only to measure what it costs
    target: Target | None = None  # by default, this CPU
    # An earlier engine's plan, which is followed if it was made for the same CPU, threads and sizes.
    plan: Mapping[str, Any] | None = field(default=None, repr=False)


def settings_for(job: TrainingJob, ranks: int, placement: Placement, rank_memory: int | None = None) -> EngineSettings:
    spec, train, sync = job.spec, job.spec.train, job.spec.model.batch_norm.sync
    largest = min(train.batch_size, len(job.samples))
    usual = largest if train.last_batch == "even" else train.batch_size
    return EngineSettings(
        capacity=math.ceil(largest / (train.accumulate * ranks)),
        threads=placement.threads,
        cpus=placement.cpus,
        precision=train.precision,
        sync_bn=usual // (train.accumulate * ranks) < MIN_SAMPLES_PER_RANK if sync == "auto" else sync,
        reproducible=train.reproducible,
        seed=spec.seed,
        optimizer=train.optimizer,
        clip_norm=train.clip_norm,
        objective=job.objective,
        ema=train.ema,
        memory=network_limit(job, ranks, placement.threads, rank_memory),
        comms=spec.comms,
        comms_warmup=spec.comms.warmup(job.total_steps),
    )
