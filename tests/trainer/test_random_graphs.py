"""The rules of fusion hold for layers in any order, with any branches."""

import numpy as np
import pytest

from fusefleet.configs import expressions as e
from fusefleet.trainer.engine import Engine
from tests.kernels.harness import WIDTHS, error
from tests.trainer.fleets import momentum
from tests.trainer.nets import Net, assert_follows_float64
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


def random_expression(rng, leaves, depth=3):
    """Its values and slopes stay moderate, so that float32 can follow it."""
    if not depth:
        return leaves[rng.integers(len(leaves))]
    a, b = (random_expression(rng, leaves, rng.integers(depth)) for _ in range(2))
    name = str(rng.choice(list(e.ACTIVATIONS)))
    forms = [a + b, a - b * 0.5, a * e.tanh(b), a / (b * b + 1), e.maximum(a, b + 0.1), e.ACTIVATIONS[name](a + b)]
    forms += [e.sqrt(a * a + 1) - b, e.log(a * a + 0.5) + b, e.exp(e.clamp(a, -2, 1)) - b]
    return forms[rng.integers(len(forms))]


def random_net(rng):
    """Every map has one shape, so any can meet in an expression; those that nothing reads are added at the end."""
    channels = int(rng.choice([6, 18, 32]))
    n = Net((3, 5, 4))
    maps = [n.conv(n.input, channels)]

    def recent():
        return maps[-min(len(maps), rng.geometric(0.6))]

    def expression(x):
        pooled = [n.mean, lambda y: n.conv(y, 1), lambda y: n.conv(n.mean(y), 1), lambda y: y, lambda y: y]
        y = pooled[rng.integers(len(pooled))](recent())
        weight = e.parameter(n.scalar() if rng.random() < 0.3 else f"shared{rng.integers(2)}")
        formula = random_expression(rng, [e.X, e.Y, weight]) + e.X * e.sigmoid(e.Y)
        return n.map(formula, x, y, stop_gradient=bool(rng.random() < 0.1))

    def halves(x):
        cut = int(rng.integers(1, channels))
        return n.concat(n.slice(x, cut, channels - cut), n.slice(recent(), 0, cut))

    ways = [{"kernel": 1}, {"kernel": 3, "algorithm": "winograd"}, {"kernel": 3, "groups": channels}, {"groups": 2}]
    steps = [
        *[expression] * 3,
        *[lambda x: n.conv(x, **ways[rng.integers(4)])] * 3,
        *[lambda x: n.act(x, str(rng.choice(list(e.ACTIVATIONS))))] * 2,
        lambda x: n.map(e.X + e.Y, x, recent()),
        lambda x: n.map(e.drop(e.X, 0.3, str(rng.choice(["value", "channel", "sample"]))), x),
        lambda x: n.norm(x, use_global_stats=bool(rng.random() < 0.3)),
        lambda x: n.norm(x, "sample", groups=int(rng.choice([1, 2, channels]))),
        lambda x: n.norm(x, "pixel"),
        halves,
        n.shuffle,
    ]
    for _ in range(9):
        maps.append(steps[rng.integers(len(steps))](recent()))
    n.freeze(*(name for name in n.rows if rng.random() < 0.1))
    unread = [x for x in maps if not any(x.name in node.inputs for node in n.nodes)]
    return n.classifier(n.map(e.total(len(unread)), *unread))


@pytest.mark.parametrize("seed", [*range(4), *(pytest.param(seed, marks=pytest.mark.long) for seed in range(4, 60))])
def test_a_random_graph_of_expressions_follows_float64(seed):
    graph = random_net(np.random.default_rng(seed))
    assert_follows_float64(graph, seed, isa=WIDTHS[seed % 3], threads=1 + seed % 2, bounds=seed % 4 == 3)
