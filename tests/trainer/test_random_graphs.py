"""The rules of fusion hold for layers in any order, with any branches."""

import numpy as np
import pytest

from fusefleet.trainer.engine import Engine
from tests.kernels.harness import error
from tests.trainer.fleets import momentum
from tests.trainer.plain import conv, fill, joined, layer, make_graph, plain_step, random_state, settings

OPS = ["conv", "conv", "conv_transpose", "batch_norm", "batch_norm", "relu", "relu6", "add", "add", "concat", "pool"]


def random_model(rng):
    """Every map has one shape, so any two can be added; those that nothing reads are added at the end."""
    layers, names, unread, frozen = [], ["input"], {"input"}, []
    for number in range(12):
        name, op = f"l{number}", str(rng.choice(OPS))
        inputs = [names[-min(len(names), rng.geometric(0.6))] for _ in range(2 if op in ("add", "concat") else 1)]
        if op in ("conv", "conv_transpose"):
            way = [{"algorithm": "direct"}, {"algorithm": "winograd"}, {"groups": 4}][rng.integers(3)]
            layers.append(conv(name, op, filters=4, inputs=inputs, **way))
        elif op == "concat":
            layers += [layer(f"{name}c", op, *inputs), conv(name, filters=4, kernel=1, padding=0)]
        elif op == "pool":
            layers.append(layer(name, "avg_pool", *inputs, kernel=3, stride=1, padding=1))
        else:
            layers.append(layer(name, op, *inputs))
        if op == "batch_norm" and rng.random() < 0.3:
            layers[-1]["use_global_stats"] = True
        if op in ("conv", "conv_transpose", "batch_norm") and rng.random() < 0.2:
            frozen.append(name)
        layers[-1]["stop_gradient"] = bool(rng.random() < 0.1)
        names.append(name)
        unread = unread - set(inputs) | {name}
    joining = [layer("rest", "add", *sorted(unread))] if len(unread) > 1 else []
    return {"layers": [*layers, *joining, layer("fc", "linear", features="classes")], "freeze": frozen}


@pytest.mark.parametrize("seed", range(8))
def test_a_step_equals_the_unfused_graph(seed):
    rng = np.random.default_rng(seed)
    graph = make_graph(random_model(rng), (4, 5, 5))
    state = random_state(graph, rng)
    with Engine(graph, settings(bounds=seed < 3)) as engine:
        engine.load(state)
        batch = fill(engine, rng, 6)
        assert engine.evaluate(6).losses.sum() == pytest.approx(
            6 * plain_step(graph, state, *batch, training=False)[0], rel=1e-5
        )
        loss, gradients, _ = plain_step(graph, state, *batch)
        assert engine.step(1, 6, 6, 0.1).loss == pytest.approx(loss, rel=1e-5)
        engine.settle()
        assert set(momentum(engine)) == set(gradients)
        assert error(joined(momentum(engine), gradients), joined(gradients, gradients)) < 2e-5
