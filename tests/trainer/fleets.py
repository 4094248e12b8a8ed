"""Drive the engine on a real fleet, with given weights and batches."""

from dataclasses import dataclass, field

import numpy as np

from fusefleet.configs.graph import tensor_shapes
from fusefleet.configs.layers import build_graph
from fusefleet.configs.sections.model import ModelSpec
from tests.comms.ranks import on_ranks

SMALL = {
    "layers": [
        {"name": "c1", "op": "conv", "filters": 6, "kernel": 3, "padding": 1, "bias": False},
        {"name": "b1", "op": "batch_norm"},
        {"name": "r1", "op": "relu"},
        {"name": "pool", "op": "max_pool", "kernel": 2},
        {"name": "c2", "op": "conv", "filters": 6, "kernel": 3, "padding": 1, "bias": False},
        {"name": "b2", "op": "batch_norm"},
        {"name": "sum", "op": "add", "inputs": ["b2", "pool"]},
        {"name": "r2", "op": "relu"},
        {"name": "mean", "op": "global_avg_pool"},
        {"name": "fc", "op": "linear", "features": "classes"},
    ]
}


@dataclass(frozen=True)
class Step:
    images: np.ndarray  # [N, H, W, C]
    labels: np.ndarray
    shares: tuple[int, ...]  # how many samples each rank takes
    lr: float = 0.1

    def share(self, rank):
        mine = slice(sum(self.shares[:rank]), sum(self.shares[: rank + 1]))
        return self.images[mine], self.labels[mine]


@dataclass(frozen=True)
class Run:
    model: dict  # as in a spec
    classes: int
    state: dict
    steps: list[Step]
    settings: dict = field(default_factory=dict)


@dataclass(frozen=True)
class Result:
    losses: list[float]
    state: dict | None = None
    momentum: dict | None = None
    blowup: dict | None = None


def scalars(values, labels, shares, lr=0.1):
    """A step whose images are single numbers."""
    return Step(np.array(values, np.float32).reshape(-1, 1, 1, 1), np.array(labels), shares, lr)


def random_run(model, size, shares, lr=0.1, classes=5, **settings):
    """One step for each entry of `shares`. No tensor starts at a value, such as 0 or 1, that could hide a mistake."""
    random, state = np.random.default_rng(0), {}
    for name, shape in tensor_shapes(build_graph(ModelSpec(**model), (3, size, size), classes)).items():
        if name.endswith("num_batches_tracked"):
            state[name] = np.array(7)
        elif len(shape) > 1:
            state[name] = random.normal(0, np.prod(shape[1:]) ** -0.5, shape).astype(np.float32)
        else:
            centre = 1 if name.endswith(("weight", "running_var")) else 0
            state[name] = random.uniform(centre - 0.3, centre + 0.3, shape).astype(np.float32)
    steps = []
    for each in shares:
        # Images differ in brightness, so that a share's statistics are far from the whole batch's.
        images = random.normal(random.normal(0, 0.5, (sum(each), 1, 1, 3)), 1, (sum(each), size, size, 3))
        steps.append(Step(images.astype(np.float32), random.integers(classes, size=sum(each)), each, lr))
    return Run(model, classes, state, steps, settings)


def train_on(ranks, runs, environment=None):
    """For each named run, each rank's Result. One fleet does them all, since starting it takes longest."""
    by_rank = on_ranks(ranks, _train_all, runs, environment=environment) if ranks > 1 else [_train_all(None, runs)]
    return {name: [results[name] for results in by_rank] for name in runs}


def assert_same_bits(results):
    for other in results[1:]:
        assert other.losses == results[0].losses
        for theirs, first in ((other.state, results[0].state), (other.momentum, results[0].momentum)):
            assert [name for name in first if theirs[name].tobytes() != first[name].tobytes()] == []


def _train_all(fleet, runs):
    return {name: train(fleet, run) for name, run in runs.items()}


def train(fleet, run):
    """On one rank of `fleet`; or, with none, in this process."""
    from fusefleet.trainer.engine import BlowUp, Engine, EngineSettings

    _, height, width, channels = run.steps[0].images.shape
    graph = build_graph(ModelSpec(**run.model), (channels, height, width), run.classes)
    settings = EngineSettings(
        **{"capacity": max(max(step.shares) for step in run.steps), "reproducible": True} | run.settings
    )
    losses, rank = [], fleet.rank if fleet else 0
    with Engine(graph, settings, fleet) as engine:
        engine.load(run.state if rank == 0 else None)
        try:
            for number, step in enumerate(run.steps, 1):
                images, labels = step.share(rank)
                engine.images[:] = np.nan  # rows past the count must never be read
                engine.images[: len(labels)], engine.labels[: len(labels)] = images, labels
                losses.append(engine.step(number, len(labels), len(step.labels), step.lr).loss)
            engine.settle()
        except BlowUp as blowup:
            fields = ("step", "rank", "layer", "phase", "kind", "count")
            return Result(losses, blowup={name: getattr(blowup, name) for name in fields})
        return Result(losses, engine.state(), momentum(engine))


def momentum(engine):
    state = engine.solver_state()
    return {name.removeprefix("momentum/"): state[name] for name in state if name.startswith("momentum/")}
