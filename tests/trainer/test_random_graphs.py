"""The rules of fusion hold for layers in any order, with any branches."""

import numpy as np
import pytest

from fusefleet.trainer.engine import Engine
from tests.kernels.harness import error
from tests.trainer.fleets import momentum
from tests.trainer.test_engine import conv, fill, joined, layer, make_graph, plain_step, random_state, settings


def random_layers(rng):
    """Every map has one shape, so any two can be added; those that nothing reads are added at the end."""
    layers, names, unread = [], ["input"], {"input"}
    for number in range(12):
        name, op = f"l{number}", str(rng.choice(["conv", "batch_norm", "batch_norm", "relu", "relu", "add", "pool"]))
        inputs = [names[-min(len(names), rng.geometric(0.6))] for _ in range(2 if op == "add" else 1)]
        if op == "conv":
            layers.append(conv(name, filters=4, inputs=inputs, algorithm=str(rng.choice(["direct", "winograd"]))))
        elif op == "pool":
            layers.append(layer(name, "avg_pool", *inputs, kernel=3, stride=1, padding=1))
        else:
            layers.append(layer(name, op, *inputs))
        names.append(name)
        unread = unread - set(inputs) | {name}
    joining = [layer("rest", "add", *sorted(unread))] if len(unread) > 1 else []
    return [*layers, *joining, layer("fc", "linear", features="classes")]


@pytest.mark.parametrize("seed", range(8))
def test_a_step_equals_the_unfused_graph(seed):
    rng = np.random.default_rng(seed)
    graph = make_graph({"layers": random_layers(rng)}, (4, 5, 5))
    state = random_state(graph, rng)
    with Engine(graph, settings()) as engine:
        engine.load(state)
        batch = fill(engine, rng, 6)
        assert engine.evaluate(6)[0] == pytest.approx(6 * plain_step(graph, state, *batch, training=False)[0], rel=1e-5)
        loss, gradients, _ = plain_step(graph, state, *batch)
        assert engine.step(1, 6, 6, 0.1).loss == pytest.approx(loss, rel=1e-5)
        engine.settle()
        assert error(joined(momentum(engine), gradients), joined(gradients, gradients)) < 2e-5
