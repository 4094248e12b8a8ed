"""The contestants. A training step loads a batch, and runs forward, backward, and SGD with momentum and weight decay.

Imports are local, so that neither side's process holds the other's libraries.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import count
from typing import Any, NamedTuple

from benchmarks.contestant import Case, Entry, peak_mib

SGD = {"lr": 0.005, "momentum": 0.9, "weight_decay": 5e-4}
BATCHES = 2  # of bytes in memory, used in turn


class Trainer(NamedTuple):
    step: Callable[[], object]
    facts: dict[str, Any]  # for the record
    rest: Callable[[], None] = lambda: None  # finishes what is under way, before another takes its turn


def spec_of(case: Case, entry: Entry) -> Any:
    from fusefleet.configs.spec import validate_spec

    data = {"builtin": "synthetic", "classes": case.classes, "samples": BATCHES * case.batch}
    data |= {"channels": case.channels}
    if entry.folder:
        data = {"path": entry.folder, "augment": ["flip", "pad_crop" if case.size < 64 else "random_resized_crop"]}
    task = "segmentation" if case.per_pixel else "classification"
    return validate_spec(
        {
            "model": {"file": case.file} if case.file else {"arch": case.model},
            "data": data | {"task": task, "image_size": case.size, "val_fraction": 0},
            "train": {"steps": 10**9, "batch_size": case.batch, "precision": entry.precision, "optimizer": SGD},
            "fleet": {"threads": entry.threads},
            "comms": {"warmup_steps": 0} | (entry.comms or {}),
        }
    )


@contextmanager
def ours(case: Case, entry: Entry) -> Iterator[Trainer]:
    """The worker's own path and imports, MPI included."""
    import fusefleet.trainer.worker  # first, as in a worker, where it precedes numpy

    # isort: split
    import fusefleet.cli.main  # noqa: F401
    from fusefleet.comms.fleet import join
    from fusefleet.trainer.data.sampling import train_batches
    from fusefleet.trainer.engine import Engine
    from fusefleet.trainer.job import open_job
    from fusefleet.trainer.launch import engine_settings
    from fusefleet.trainer.stepper import Stepper
    from fusefleet.trainer.weights.fitting import initial_state

    imported_mib = peak_mib()
    fleet, job = join(), open_job(spec_of(case, entry), progress=lambda *_: None)
    batches = train_batches(job.spec, len(job.samples))
    settings = replace(engine_settings(job, fleet), guard=entry.guard)
    with Engine(job.graph, settings, fleet) as engine, Stepper(job, engine, fleet) as stepper:
        engine.load(initial_state(job.graph, job.spec))
        facts = {"isa": engine.isa, "precision": engine.precision, "imported_mib": imported_mib}
        yield Trainer(lambda: stepper.step(next(batches), SGD["lr"]), facts, fleet.wait_for_all)


@contextmanager
def allreduce(case: Case, entry: Entry) -> Iterator[Trainer]:
    """Of the model's gradient, in one piece and with nothing else to do."""
    from fusefleet.comms.fleet import join
    from fusefleet.trainer.job import open_job
    from fusefleet.trainer.plan.model import Model

    fleet, job = join(), open_job(spec_of(case, entry))
    gradient = Model(job.graph, job.spec.train.optimizer).parameters.gradient
    yield Trainer(lambda: fleet.sum(gradient), {})


def _untrained(case: Case, entry: Entry) -> Any:
    from fusefleet.checkpoints.format import Checkpoint
    from fusefleet.trainer.job import open_job
    from fusefleet.trainer.weights.fitting import initial_state

    job = open_job(spec_of(case, entry))
    known = {"classes": job.data.classes, "preprocessing": job.data.preprocessing, "spec": job.spec, "graph": job.graph}
    return Checkpoint(step=0, model=initial_state(job.graph, job.spec), solver={}, data_fingerprint="", **known)


@contextmanager
def inference(case: Case, entry: Entry) -> Iterator[Trainer]:
    """From float32 images in 0..1 to logits, as the exported model goes."""
    import numpy as np

    from fusefleet.checkpoints.export import graph_of
    from fusefleet.configs.topology import place_rank, read_topology
    from fusefleet.trainer.engine import Engine, Settings

    checkpoint, topology = _untrained(case, entry), read_topology()
    place = place_rank(topology, [topology.cpus], 0, entry.threads)
    with Engine(graph_of(checkpoint), Settings(case.batch, place.threads, place.cpus, training=False)) as engine:
        engine.load(checkpoint.model)
        images = np.random.default_rng(0).random(engine.images.shape, np.float32)

        def step() -> None:
            np.multiply(np.subtract(images, 0.5, out=engine.images), 4, out=engine.images)
            engine.evaluate(case.batch)

        yield Trainer(step, {"isa": engine.isa})


@contextmanager
def onnxruntime(case: Case, entry: Entry) -> Iterator[Trainer]:
    """Our export, with all of onnxruntime's optimisations."""
    import io

    import numpy as np
    import onnxruntime

    from fusefleet.checkpoints.export import export

    export(_untrained(case, entry), "onnx", model := io.BytesIO())
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = entry.threads
    options.add_session_config_entry("session.set_denormal_as_zero", "1")
    session = onnxruntime.InferenceSession(model.getvalue(), options, ["CPUExecutionProvider"])
    images = np.random.default_rng(0).random((case.batch, case.channels, case.size, case.size), np.float32)
    yield Trainer(lambda: session.run(None, {"image": images}), {"version": onnxruntime.__version__})


@contextmanager
def pytorch(case: Case, entry: Entry) -> Iterator[Trainer]:
    """Channels-last, a fused solver, and a loader that allocates nothing."""
    import torch

    from benchmarks import library_models, peer_models

    torch.manual_seed(0)
    torch.set_num_threads(entry.threads)
    torch.set_flush_denormal(True)  # as ours does
    build = library_models.build if case.file else peer_models.build
    with torch.device("meta"):  # which imports the model's library
        build(case.model, case.channels, case.classes)
    imported_mib = peak_mib()
    model = build(case.model, case.channels, case.classes).to(memory_format=torch.channels_last)
    if entry.bucket_mib:  # each of two ranks takes half of the batch
        case, wrap = replace(case, batch=case.batch // 2), torch.nn.parallel.DistributedDataParallel
        model = wrap(model, bucket_cap_mb=entry.bucket_mib, gradient_as_bucket_view=True, static_graph=True)
    solver = torch.optim.SGD(model.parameters(), **SGD, fused=True)
    pixels = torch.randint(256, (BATCHES, case.batch, case.size, case.size, case.channels), dtype=torch.uint8)
    labels = torch.randint(case.classes, (BATCHES, case.batch, *(case.size,) * (2 * case.per_pixel)))
    images, turns = torch.empty(pixels.shape[1:]), count()

    def loss_of(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        with torch.autocast("cpu", torch.bfloat16, enabled=entry.precision == "bf16"):
            return torch.nn.functional.cross_entropy(model(x), y)

    forward = torch.compile(loss_of) if entry.trainer == "compile" else loss_of

    def step() -> float:
        turn = next(turns) % BATCHES
        images.copy_(pixels[turn]).sub_(127.5).mul_(1 / 74)
        solver.zero_grad()
        loss = forward(images.permute(0, 3, 1, 2), labels[turn])
        loss.backward()
        solver.step()
        return loss.item()

    yield Trainer(step, {"version": torch.__version__, "imported_mib": imported_mib})


BY_NAME = {"fusefleet": ours, "eager": pytorch, "compile": pytorch} | {
    trainer.__name__: trainer for trainer in (allreduce, inference, onnxruntime)
}
