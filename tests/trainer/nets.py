"""Builds graphs node by node, with all that a converted model may have, and sets the engine beside float64."""

from dataclasses import replace

import numpy as np
import pytest

from fusefleet.configs import graph as g
from fusefleet.configs.expressions import ACTIVATIONS, X, Y
from fusefleet.trainer.data.draws import draw
from fusefleet.trainer.engine import Engine
from tests.kernels.harness import error
from tests.trainer.fleets import momentum
from tests.trainer.plain import fill, joined, plain_step, random_state, settings


class Net:
    """Each method adds a node that reads the given ones, and gives it back."""

    def __init__(self, shape):
        self.input = g.Input(name="input", inputs=(), shape=shape)
        self.nodes, self.rows = [self.input], {}

    @property
    def name(self):
        return f"n{len(self.nodes)}"

    def add(self, kind, /, *inputs, shape=None, **keys):
        node = kind(name=self.name, inputs=tuple(x.name for x in inputs), shape=shape or inputs[0].shape, **keys)
        self.nodes.append(node)
        self.rows = {row.name: row for row in g.rows_for(node, inputs[0].shape)} | self.rows
        return node

    def conv(self, x, filters=None, kernel=1, stride=1, dilation=1, **keys):
        keys = {"weight": f"{self.name}.weight", "bias": f"{self.name}.bias"} | keys
        shape = (filters or x.shape[0], *(-(-size // stride) for size in x.shape[1:]))
        window = {"kernel": (kernel,) * 2, "stride": (stride,) * 2, "dilation": (dilation,) * 2}
        return self.add(g.Conv, x, shape=shape, padding=((kernel // 2 * dilation,) * 2,) * 2, **window, **keys)

    def norm(self, x, over="batch", **keys):
        running = g.RunningTensors(mean=f"{self.name}.running_mean", variance=f"{self.name}.running_var")
        own = {"weight": f"{self.name}.weight", "bias": f"{self.name}.bias", "eps": 1e-5}
        return self.add(g.Norm, x, over=over, **own | {"running": running if over == "batch" else None} | keys)

    def map(self, expression, *inputs, **keys):
        shape = tuple(map(max, zip(*(x.shape for x in inputs), strict=True)))
        return self.add(g.Pointwise, *inputs, shape=shape, function="map", expression=expression, **keys)

    def act(self, x, function):
        return self.map(ACTIVATIONS[function](X), x)

    def mean(self, x):
        return self.add(g.Pool, x, shape=(x.shape[0], 1, 1), kind="avg", kernel=x.shape[1:], stride=x.shape[1:])

    def concat(self, *parts):
        return self.add(g.Concat, *parts, shape=(sum(x.shape[0] for x in parts), *parts[0].shape[1:]))

    def slice(self, x, first, channels):
        return self.add(g.Slice, x, shape=(channels, *x.shape[1:]), first=first)

    def shuffle(self, x):
        return self.add(g.Rearrange, x, view=(2, x.shape[0] // 2, *x.shape[1:]), order=(1, 0, 2, 3))

    def excite(self, x):
        return self.map(
            X * Y, x, self.act(self.conv(self.act(self.conv(self.mean(x), 4), "silu"), x.shape[0]), "sigmoid")
        )

    def scalar(self):
        name = f"{self.name}.gain"
        self.rows[name] = g.Parameter(name=name, shape=())
        return name

    def freeze(self, *names):
        self.rows |= {name: replace(self.rows[name], frozen=True) for name in names}

    def graph(self, *outputs):
        """From (node, the weight of its loss)."""
        named = (g.Output(name=str(i), node=node.name, loss_weight=weight) for i, (node, weight) in enumerate(outputs))
        return g.Graph(tuple(self.nodes), tuple(self.rows.values()), tuple(named))

    def classifier(self, x):
        return self.graph((self.add(g.Linear, x, shape=(5, 1, 1), weight="fc.weight", bias="fc.bias"), 1))


def assert_follows_float64(graph, seed=0, count=5, state=None, images=None, tolerance=5e-5, **keys):
    """Inference, and one step's loss and gradients. With `bounds`, each layer's output too."""
    rng = np.random.default_rng(seed)
    state = random_state(graph, rng) | (state or {})
    with Engine(graph, settings(**keys)) as engine:
        engine.load(state)
        batch = fill(engine, rng, count)
        batch[0][:] = batch[0] if images is None else images
        logits = plain_step(graph, state, *batch, training=False)[2][graph.logits.name]
        assert error(engine.evaluate(count).logits, logits) < tolerance
        engine.samples[:count] = range(count)
        dropout = draw(0, "dropout", 1, engine.samples[:count]).astype(np.int32)
        loss, gradients, values = plain_step(graph, state, *batch, keys=dropout)
        outcome = engine.step(1, count, count, 0.1, statistics=keys.get("bounds", False))
        assert outcome.loss == pytest.approx(loss, rel=tolerance)
        for report in outcome.reports:
            assert report.tensors["output"]["norm"] == pytest.approx(np.linalg.norm(values[report.layer]), rel=1e-4)
        engine.settle()
        got = momentum(engine)
    assert set(got) == set(gradients)
    if keys.get("precision") == "bf16":
        got, right = joined(got, gradients), joined(gradients, gradients)
        assert got @ right / np.linalg.norm(got) / np.linalg.norm(right) > 1 - tolerance
        return
    largest = np.abs(joined(gradients, gradients)).max()
    for name, right in gradients.items():  # a gradient that cancels to nothing is judged by the others' size
        assert np.abs(got[name] - right).max() < tolerance * max(10 * np.abs(right).max(), largest / 10), name
