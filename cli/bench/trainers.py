"""The contestants. A training step loads a batch, and runs forward, backward, and SGD with momentum and weight decay.

Imports are local, so that neither side's process holds the other's libraries.
"""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from fusefleet.cli.bench.contestant import BenchConfig, Trainer, Trainers, Workload, peak_mib, serve

if TYPE_CHECKING:
    from fusefleet.configs.spec import JobSpec

SGD = {"lr": 0.005, "momentum": 0.9, "weight_decay": 5e-4}
BATCHES = 2  # of bytes in memory, used in turn


def spec_of(case: Workload, entry: BenchConfig) -> "JobSpec":
    from fusefleet.configs.spec import validate_spec

    data: dict[str, Any] = {"builtin": "synthetic", "classes": case.classes, "samples": BATCHES * case.batch}
    data |= {"channels": case.channels}
    if entry.folder:
        data = {"path": entry.folder, "augment": ["flip", "pad_crop" if case.sides[0] < 64 else "random_resized_crop"]}
    elif case.arrays:
        data = {"path": case.arrays, "classes": case.classes, "augment": []}
    task = "segmentation" if case.per_pixel else "classification"
    return validate_spec(
        {
            "model": {"file": case.file} if case.file else {"arch": case.model},
            "data": data | {"task": task, "image_size": list(case.sides), "val_fraction": 0},
            "train": {"steps": 10**9, "batch_size": case.batch, "precision": entry.precision, "optimizer": SGD},
            "fleet": {"ranks": entry.ranks, "threads": entry.threads},
            "comms": {"warmup_steps": 0} | (entry.comms or {}),
        }
    )


@contextmanager
def ours(case: Workload, entry: BenchConfig) -> Iterator[Trainer]:
    """The worker's own path and imports, MPI included."""
    import fusefleet.trainer.worker  # first, as in a worker, where it precedes numpy

    # isort: split
    import fusefleet.cli.main  # noqa: F401
    from fusefleet.comms.fleet import join
    from fusefleet.trainer.engine import Engine
    from fusefleet.trainer.job import open_job
    from fusefleet.trainer.launch import engine_settings
    from fusefleet.trainer.plan.footprint import footprint
    from fusefleet.trainer.stepper import Stepper
    from fusefleet.trainer.weights.fitting import initial_state

    gc.set_threshold(50_000)  # as the command does
    imported_mib = peak_mib()
    fleet, job = join(), open_job(spec_of(case, entry), progress=lambda *_: None)
    batches = job.batches()
    settings = replace(engine_settings(job, fleet), guard=entry.guard)
    if entry.memory_share:
        usual = footprint(job.graph, settings.capacity, settings.precision, settings.optimizer)
        settings = replace(settings, memory=int(entry.memory_share * usual))
    with Engine(job.graph, settings, fleet) as engine, Stepper(job, engine, fleet) as stepper:
        engine.load(initial_state(job.graph, job.spec))
        facts = {"isa": engine.isa, "precision": engine.precision, "imported_mib": imported_mib}
        yield Trainer(lambda: stepper.step(next(batches), SGD["lr"]), facts, fleet.wait_for_all)


@contextmanager
def pytorch(case: Workload, entry: BenchConfig, build: Callable[[], Any] | None = None) -> Iterator[Trainer]:
    """`build` makes another model than the built-in one's twin."""
    from fusefleet.pytorch import peer_models, peer_step

    facts = peer_step.prepare(entry.threads) | {"imported_mib": peak_mib()}
    model = build() if build else peer_models.build(case.model, case.channels, case.classes)
    shape = BATCHES, case.batch, *case.sides, case.channels
    kind = {"per_pixel": case.per_pixel, "bf16": entry.precision == "bf16", "compiled": entry.trainer == "compile"}
    step = peer_step.training_step(model, shape, case.classes, SGD, channels_last=entry.channels_last, **kind)
    yield Trainer(step, facts)


TRAINERS: Trainers = {"fusefleet": ours, "eager": pytorch, "compile": pytorch}

if __name__ == "__main__":
    serve(TRAINERS)
