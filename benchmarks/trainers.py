"""The same training step twice: load a batch, forward, backward, SGD with momentum and weight decay.

Imports are local, so that neither side's process holds the other's libraries.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any

from benchmarks.contestant import Case, Entry

SGD = {"lr": 0.005, "momentum": 0.9, "weight_decay": 5e-4}
BATCHES = 2  # of bytes in memory, used in turn

Trainer = tuple[Callable[[], float], dict[str, Any]]  # takes a step and returns its loss; facts for the record


@contextmanager
def ours(case: Case, entry: Entry) -> Iterator[Trainer]:
    """The worker's own path and imports, MPI included."""
    from fusefleet.trainer.worker import engine_settings  # first, as in a worker, where it precedes numpy

    # isort: split
    from dataclasses import replace

    import fusefleet.cli.main  # noqa: F401
    from fusefleet.comms.fleet import join
    from fusefleet.configs.spec import validate_spec
    from fusefleet.trainer.data.loader import fill
    from fusefleet.trainer.data.sampling import train_batches
    from fusefleet.trainer.engine import Engine
    from fusefleet.trainer.job import open_job
    from fusefleet.trainer.weights import initial_state

    data = {"image_size": case.size, "classes": case.classes, "samples": BATCHES * case.batch, "val_fraction": 0}
    spec = validate_spec(
        {
            "model": {"arch": case.model},
            "data": {"builtin": "synthetic", **data},
            "train": {"steps": 10**9, "batch_size": case.batch, "precision": entry.precision, "optimizer": SGD},
            "fleet": {"threads": entry.threads},
        }
    )
    fleet, job = join(), open_job(spec)
    batches = train_batches(spec, len(job.data.train))
    with Engine(job.graph, replace(engine_settings(job, fleet), guard=entry.guard), fleet) as engine:
        engine.load(initial_state(job.graph, spec))

        def step() -> float:
            batch = next(batches)
            fill(job.data, job.data.train, batch.samples, engine.images, engine.labels)
            return engine.step(batch.step, case.batch, case.batch, SGD["lr"]).loss

        yield step, {"isa": engine.isa, "precision": engine.precision}


@contextmanager
def pytorch(case: Case, entry: Entry) -> Iterator[Trainer]:
    """Channels-last, a fused solver, and a loader that allocates nothing."""
    import torch

    from benchmarks.peer_models import build

    torch.manual_seed(0)
    torch.set_num_threads(entry.threads)
    torch.set_flush_denormal(True)  # as ours does
    model = build(case.model, 3, case.classes).to(memory_format=torch.channels_last)
    solver = torch.optim.SGD(model.parameters(), **SGD, fused=True)
    pixels = torch.randint(256, (BATCHES, case.batch, case.size, case.size, 3), dtype=torch.uint8)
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

    yield step, {"version": torch.__version__}
