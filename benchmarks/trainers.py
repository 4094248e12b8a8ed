"""The contestants of `fusefleet bench`, and those that only the benchmarks race."""

import os
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from fusefleet.cli.bench import contestant, trainers
from fusefleet.cli.bench.contestant import BenchConfig, Contestant, Trainer, Workload
from fusefleet.cli.bench.trainers import spec_of


def started(case: Workload, entry: BenchConfig) -> AbstractContextManager[Contestant]:
    path = os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]))
    server = sys.executable, "-m", "benchmarks.trainers"
    return contestant.started(case, entry, {"PYTHONPATH": path}, server)


@contextmanager
def allreduce(case: Workload, entry: BenchConfig) -> Iterator[Trainer]:
    """Of the model's gradient, in one piece and with nothing else to do."""
    from fusefleet.comms.fleet import join
    from fusefleet.trainer.job import open_job
    from fusefleet.trainer.plan.model import ModelState

    fleet, job = join(), open_job(spec_of(case, entry))
    gradient = ModelState(job.graph, job.spec.train.optimizer).parameters.gradient
    yield Trainer(lambda: fleet.sum(gradient), {})


def _untrained(case: Workload, entry: BenchConfig) -> Any:
    from fusefleet.checkpoints.format import CheckpointData
    from fusefleet.trainer.job import open_job
    from fusefleet.trainer.weights.fitting import initial_state

    job = open_job(spec_of(case, entry))
    known = {"classes": job.data.classes, "preprocessing": job.data.preprocessing, "spec": job.spec, "graph": job.graph}
    return CheckpointData(step=0, model=initial_state(job.graph, job.spec), solver={}, data_fingerprint="", **known)


@contextmanager
def inference(case: Workload, entry: BenchConfig) -> Iterator[Trainer]:
    """From float32 images in 0..1 to logits, as the exported model goes."""
    import numpy as np

    from fusefleet.checkpoints.export import graph_of
    from fusefleet.system.topology import place_rank, read_topology
    from fusefleet.trainer.engine import Engine, EngineSettings

    checkpoint, topology = _untrained(case, entry), read_topology()
    place = place_rank(topology, [topology.cpus], 0, entry.threads)
    with Engine(graph_of(checkpoint), EngineSettings(case.batch, place.threads, place.cpus, training=False)) as engine:
        engine.load(checkpoint.model)
        images = np.random.default_rng(0).random(engine.images.shape, np.float32)

        def step() -> None:
            np.multiply(np.subtract(images, 0.5, out=engine.images), 4, out=engine.images)
            engine.evaluate(case.batch)

        yield Trainer(step, {"isa": engine.isa})


@contextmanager
def onnxruntime(case: Workload, entry: BenchConfig) -> Iterator[Trainer]:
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
    images = np.random.default_rng(0).random((case.batch, case.channels, *case.sides), np.float32)
    yield Trainer(lambda: session.run(None, {"image": images}), {"version": onnxruntime.__version__})


def pytorch(case: Workload, entry: BenchConfig) -> AbstractContextManager[Trainer]:
    """Also of a library's model, and as one of two ranks."""
    import torch

    from benchmarks import library_models
    from fusefleet.pytorch import peer_models

    def build() -> torch.nn.Module:
        return (library_models if case.file else peer_models).build(case.model, case.channels, case.classes)

    def wrapped() -> torch.nn.Module:
        model, wrap = build().to(memory_format=torch.channels_last), torch.nn.parallel.DistributedDataParallel
        return wrap(model, bucket_cap_mb=entry.bucket_mib, gradient_as_bucket_view=True, static_graph=True)

    with torch.device("meta"):  # which imports the model's library, before the size after imports is taken
        build()
    if entry.bucket_mib:
        return trainers.pytorch(replace(case, batch=case.batch // 2), entry, wrapped)
    return trainers.pytorch(case, entry, build)


BY_NAME = {"fusefleet": trainers.ours, "eager": pytorch, "compile": pytorch} | {
    trainer.__name__: trainer for trainer in (allreduce, inference, onnxruntime)
}

if __name__ == "__main__":
    contestant.serve(BY_NAME)
