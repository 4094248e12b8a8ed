"""A small network with many messages, and the steps that the tests of the exchange take with it."""

import numpy as np
import pytest

from fusefleet.configs.sections.comms import CommsSpec
from fusefleet.configs.sections.train import Sgd
from fusefleet.trainer.engine import BlowUp, Engine, EngineSettings
from tests.kernels.harness import error
from tests.trainer.plain import HEAD, conv, joined, make_graph, random_state

GRAPH = make_graph({"layers": [*(conv(name, "conv_bn", filters=16, relu=True) for name in "abc"), *HEAD]}, (3, 4, 4))
STATE = random_state(GRAPH, np.random.default_rng(0))
MESSAGES = {"messages": {"bucket": 1024, "chunk": 4096}}  # so that this small network has many
BATCHES = [7, 2, 6, 7, 1]  # the second and the last leave some ranks empty


def engine_for(fleet, comms, graph=GRAPH, state=STATE, **keys):
    keys = {"optimizer": Sgd(weight_decay=0.01), "sync_bn": True, "comms": CommsSpec(**comms, check_every=1)} | keys
    engine = Engine(graph, EngineSettings(7, reproducible=True, plan=MESSAGES, **keys), fleet)
    engine.load(state)
    return engine


def batch_of(number):
    rng, total = np.random.default_rng(number), BATCHES[(number - 1) % len(BATCHES)]
    return rng.standard_normal((total, 4, 4, 3)), rng.integers(5, size=total)


def take(engine, fleet, step, parts=1, lr=0.05, spoiled=False, batch=None, **keys):
    (images, labels), (rank, ranks) = batch_of(batch or step), (fleet.rank, fleet.size) if fleet else (0, 1)
    total = len(labels)
    images[-1, 0, 0, 0] += np.inf if spoiled else 0
    for number, part in enumerate(np.array_split(np.arange(total), parts), 1):
        mine = np.array_split(part, ranks)[rank]
        engine.images[: len(mine)], engine.labels[: len(mine)] = images[mine], labels[mine]
        if number == parts:
            return engine.step(step, len(mine), total, lr, **keys)
        engine.accumulate(step, len(mine), total)


def saved(engine):
    engine.settle()
    return engine.state(), engine.solver_state()


def interrupted(engine, fleet, saves_at=2, steps=4):
    """Saves, goes on, comes back, meets a bad batch, and ends."""
    with engine:
        for step in range(1, saves_at + 1):
            take(engine, fleet, step)
        checkpoint = saved(engine)
        take(engine, fleet, saves_at + 2)
        engine.load(*(checkpoint if fleet is None or fleet.rank == 0 else [None]))
        for step in range(saves_at + 1, steps + 1):
            if step == saves_at + 2:
                with pytest.raises(BlowUp):
                    take(engine, fleet, step, spoiled=True)
            take(engine, fleet, step)
        return saved(engine)


def bits(tensors):
    return {name: tensor.tobytes() for name, tensor in tensors.items()}


def distance(state, other):
    """Beside the distance that training has moved the weights."""
    start = joined(STATE, STATE)
    return error(joined(state, STATE) - start, joined(other, STATE) - start)
