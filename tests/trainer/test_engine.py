"""The planner's fusions, against the same graph run layer by layer in float64."""

import dataclasses
import json

import numpy as np
import pytest

from fusefleet.configs import graph as nodes
from fusefleet.configs.layers import build_graph
from fusefleet.configs.spec import parse_spec
from fusefleet.kernels import reference
from fusefleet.kernels.codegen.target import ISAS, host
from fusefleet.kernels.conv.shape import ConvShape
from fusefleet.kernels.elementwise import Copy
from fusefleet.kernels.pooling import Window
from fusefleet.trainer.engine import Engine, Settings
from tests.kernels.harness import error
from tests.trainer.fleets import momentum


def conv(name, op="conv", **keys):
    return {"name": name, "op": op, "filters": 17, "kernel": 3, "padding": 1, **keys}


def layer(name, op, *inputs, **keys):
    return {"name": name, "op": op, **({"inputs": list(inputs)} if inputs else {}), **keys}


HEAD = [layer("gap", "global_avg_pool"), layer("fc", "linear", features="classes")]
MODELS = {
    "residual": [
        conv("stem", "conv_bn", relu=True),
        layer("pool", "max_pool", kernel=3, stride=2, padding=1),
        conv("a", "conv_bn", relu=True),
        conv("b", "conv_bn", residual="pool", relu=True),
        conv("c", "conv_bn", stride=2, filters=32),
        conv("down", "conv_bn", inputs=["b"], kernel=1, padding=0, stride=2, filters=32, residual="c", relu=True),
        *HEAD,
    ],
    # One tensor feeds two BNs, one layer twice, and a conv beside its own residual; nothing is in the usual order.
    "tangled": [
        layer("first", "batch_norm"),
        conv("a"),
        layer("n1", "batch_norm", "a"),
        layer("n2", "batch_norm", "a"),
        layer("twice", "add", "n1", "n1", "n2", "a"),
        layer("r1", "relu"),
        layer("r2", "relu"),
        conv("b", "conv_bn", residual="r2"),
        layer("n3", "batch_norm"),
        layer("avg", "avg_pool", kernel=3, stride=2, padding=1),
        layer("r3", "relu"),
        layer("hidden", "linear", features=20),
        layer("r4", "relu"),
        layer("fc", "linear", features="classes", bias=False),
    ],
    "convolutional_head": [
        layer("shrink", "avg_pool", kernel=2),
        conv("a", filters="classes", dilation=2, padding=2),
        layer("r", "relu"),
        layer("gap", "global_avg_pool"),
        layer("n", "batch_norm"),
    ],
}


def make_graph(model, shape=(3, 9, 11)):
    return build_graph(parse_spec(json.dumps({"model": model, "data": {"builtin": "synthetic"}})).model, shape, 5)


def random_state(graph, rng):
    def values(name, shape):
        if len(shape) > 1:
            return rng.standard_normal(shape) / np.sqrt(np.prod(shape[1:]))
        return rng.uniform(0.5, 1.5, shape) if name.endswith(("weight", "var")) else rng.normal(0, 0.2, shape)

    return {name: np.float32(values(name, shape)) for name, shape in nodes.tensor_shapes(graph).items() if shape}


def plain_layer(node, state, inputs, training):
    """Its output, and the function from dy to (input gradients, parameter gradients)."""
    x, weight, bias = inputs[0], state.get(f"{node.name}.weight"), state.get(f"{node.name}.bias", 0)
    match node:
        case nodes.Relu():
            return np.maximum(x, 0), lambda dy: ([dy * (x > 0)], {})
        case nodes.Add():
            return sum(inputs), lambda dy: ([dy] * len(inputs), {})
        case nodes.Pool():
            pool = Window(node.kernel, node.stride, node.padding), node.kind, x
            return reference.pool(*pool), lambda dy: ([reference.pool_backward(*pool, dy)], {})
        case nodes.BatchNorm() if not training:
            mean, variance = state[f"{node.name}.running_mean"], state[f"{node.name}.running_var"]
            return (x - mean) / np.sqrt(variance + node.eps) * weight + bias, None
        case nodes.BatchNorm():

            def back(dy):
                dx, dgamma, dbeta = reference.batch_norm_backward(x, weight, node.eps, dy)
                return [dx], {"weight": dgamma, "bias": dbeta}

            return reference.batch_norm(x, weight, bias, node.eps), back
    geometry = (node.kernel, node.stride, node.padding, node.dilation) if weight.ndim == 4 else (x.shape[1:3],)
    shape = ConvShape(x.shape[1:3], x.shape[3], len(weight), *geometry)
    inside = weight.reshape(len(weight), x.shape[3], *shape.kernel).transpose(2, 3, 1, 0)

    def back(dy):
        dx, dweight = reference.conv_backward(shape, x, inside, dy)
        biases = {"bias": dy.sum((0, 1, 2))} if node.bias else {}
        return [dx], {"weight": dweight.transpose(3, 2, 0, 1).reshape(weight.shape), **biases}

    return reference.conv(shape, x, inside) + bias, back


def plain_step(graph, state, images, labels, training=True):
    """(mean loss, gradients, every layer's output)"""
    values, backs = {"input": images.astype(np.float64)}, {}
    for node in graph.nodes[1:]:
        values[node.name], backs[node.name] = plain_layer(node, state, [values[n] for n in node.inputs], training)
    losses, dlogits = reference.cross_entropy(values[graph.nodes[-1].name][:, 0, 0], labels)
    flowing, gradients = {graph.nodes[-1].name: dlogits[:, None, None] / len(labels)}, {}
    for node in reversed(graph.nodes[1:] if training else ()):
        onward, own = backs[node.name](flowing[node.name])
        gradients |= {f"{node.name}.{kind}": value for kind, value in own.items()}
        for name, value in zip(node.inputs, onward, strict=True):
            flowing[name] = flowing.get(name, 0) + value
    return losses.mean(), gradients, values


def fill(engine, rng, count):
    engine.images[:], engine.labels[:] = np.nan, -1
    engine.images[:count] = rng.standard_normal(engine.images[:count].shape)
    engine.labels[:count] = rng.integers(0, 5, count)
    return engine.images[:count], engine.labels[:count]


def joined(tensors, names):
    return np.concatenate([np.ravel(tensors[name]) for name in names])


def settings(isa="avx512", **keys):
    return Settings(**{"capacity": 7, "reproducible": True, **keys}, target=dataclasses.replace(host(), isa=ISAS[isa]))


@pytest.mark.parametrize(
    ("model", "isa", "threads"),
    [
        ("residual", "avx512", 1),
        ("residual", "avx2", 3),
        ("residual", "neon", 32),
        ("tangled", "avx512", 3),
        ("convolutional_head", "avx2", 1),
    ],
)
def test_steps_equal_the_unfused_graph(model, isa, threads):
    rng, graph = np.random.default_rng(1), make_graph({"layers": MODELS[model]})
    state, velocity = random_state(graph, rng), {}
    with Engine(graph, settings(isa, threads=threads, nesterov=True, weight_decay=0.01)) as engine:
        engine.load(state)
        for step, count in enumerate([7, 4, 7], 1):
            loss, gradients, values = plain_step(graph, state, *fill(engine, rng, count))
            assert engine.step(step, count, count, 0.02).loss == pytest.approx(loss, rel=1e-5)
            for name, gradient in gradients.items():
                state[name], velocity[name] = reference.sgd(
                    state[name], gradient, velocity.get(name, 0 * gradient), 0.02, 0.9, 0.01, True
                )
            for node in graph.nodes:
                if isinstance(node, nodes.BatchNorm):
                    y = values[node.inputs[0]]
                    for name, value in {"mean": y.mean((0, 1, 2)), "var": y.var((0, 1, 2), ddof=1)}.items():
                        state[f"{node.name}.running_{name}"] = 0.9 * state[f"{node.name}.running_{name}"] + 0.1 * value
        engine.settle()
        assert error(joined(momentum(engine), velocity), joined(velocity, velocity)) < 2e-5
        got = engine.state()
        for name, right in state.items():
            assert error(got[name], right) < 2e-5, name

        images, labels = fill(engine, rng, 5)
        loss, _, values = plain_step(graph, state, images, labels, training=False)
        right = (values[graph.nodes[-1].name][:, 0, 0].argmax(1) == labels).sum()
        assert engine.evaluate(5) == (pytest.approx(loss * 5, rel=1e-5), right)


@pytest.mark.parametrize("isa", ["avx512-bf16", "avx2"])
def test_bf16_follows_float64_to_its_own_rounding(isa):
    rng, graph = np.random.default_rng(2), make_graph({"layers": MODELS["residual"]})
    state = random_state(graph, rng)
    with Engine(graph, settings(isa, threads=2, precision="bf16")) as engine:
        engine.load(state)
        loss, gradients, _ = plain_step(graph, state, *fill(engine, rng, 7))
        assert 1e-6 < abs(engine.step(1, 7, 7, 0.1).loss / loss - 1) < 5e-3
        engine.settle()
        got, right = joined(momentum(engine), gradients), joined(gradients, gradients)
        assert got @ right / np.linalg.norm(got) / np.linalg.norm(right) > 0.99
        assert np.linalg.norm(got) == pytest.approx(np.linalg.norm(right), rel=0.03)


def test_bn_and_relu_cost_no_pass_of_their_own():
    with Engine(make_graph({"layers": MODELS["residual"]}), settings()) as engine:
        passes = [(call.task.layer, call.task.phase) for call in engine.calls if isinstance(call.kernel, Copy)]
    # One for each residual sum, and one for the gradient of the linear layer's bias.
    assert passes == [("b.relu", "forward"), ("down.relu", "forward"), ("fc", "backward")]


def test_tuned_choices_are_remembered_and_repeat_bit_for_bit(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSEFLEET_CACHE", str(tmp_path))
    graph = make_graph({"layers": [conv("a", "conv_bn", relu=True), conv("b"), *HEAD]})

    def run():
        rng = np.random.default_rng(3)
        with Engine(graph, Settings(7, threads=3, precision="auto")) as engine:
            engine.load(random_state(graph, rng))
            for step in (1, 2):
                fill(engine, rng, 7)
                engine.step(step, 7, 7, 0.1)
            engine.settle()
            return engine.plan, {name: value.tobytes() for name, value in engine.state().items()}

    first = run()
    monkeypatch.setattr("fusefleet.kernels.tuner.Tuner._best", lambda *_: pytest.fail("tuned again"))
    monkeypatch.setattr("fusefleet.kernels.codegen.compiler.Compiler._object", lambda *_: pytest.fail("compiled again"))
    assert run() == first
    assert first[0]["precision"] in ("fp32", "bf16")
    assert "a.conv/forward" in first[0]["choices"]
