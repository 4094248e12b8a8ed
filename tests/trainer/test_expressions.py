"""Each activation and its derivative by rule, over float32's range and at its kinks; and what the guard sees."""

import math

import numpy as np
import pytest

from fusefleet.configs import expressions as e
from fusefleet.configs.expressions import ACTIVATIONS, X, Y
from fusefleet.kernels.elementwise import Copy
from fusefleet.kernels.sinks import Sink
from fusefleet.kernels.sources import Constant, apply
from fusefleet.trainer.engine import BlowUp, Engine
from fusefleet.trainer.plan.derivatives import derivative, for_backward
from tests.kernels.harness import rig
from tests.trainer.nets import Net, assert_follows_float64
from tests.trainer.plain import fill, random_state, settings

erf = np.vectorize(math.erf)

# Each as its paper or PyTorch's manual defines it.
DEFINITIONS = {
    "relu": lambda x: np.maximum(x, 0),
    "relu6": lambda x: np.clip(x, 0, 6),
    "leaky_relu": lambda x: np.maximum(x, 0.01 * x),
    "elu": lambda x: np.where(x > 0, x, np.expm1(np.minimum(x, 0))),
    "sigmoid": lambda x: np.exp(-np.logaddexp(0, -x)),
    "tanh": np.tanh,
    "silu": lambda x: x * np.exp(-np.logaddexp(0, -x)),
    "gelu": lambda x: x / 2 * (1 + erf(x / math.sqrt(2))),
    "gelu_tanh": lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "softplus": lambda x: np.logaddexp(0, x),
    "mish": lambda x: x * np.tanh(np.logaddexp(0, x)),
    "hardsigmoid": lambda x: np.clip(x / 6 + 0.5, 0, 1),
    "hardswish": lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
}


def run(expression, *operands, isa="avx2"):
    """Its values, its derivative by the first operand, and the two kernels' alarms."""
    with rig(isa) as r:
        tensors = [r.tensor(np.reshape(values, (1, 1, 1, -1))) for values in operands]
        y, slope = (r.empty(1, 1, 1, len(operands[0])) for _ in range(2))

        def source(term):
            if term.args:
                return apply(term.op, *map(source, term.args))
            return Constant(term.value) if term.op == "constant" else tensors[term.value]

        gradient = for_backward(derivative(source(expression), tensors[0], Constant(1.0)))
        alarms = r.run([Copy(source(expression), Sink(y)), Copy(gradient, Sink(slope))], 1)
    return y.buffer.array.ravel(), slope.buffer.array.ravel(), alarms


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_an_activation_and_its_derivative_are_right_and_finite_everywhere(name):
    far = [30, 87.5, 88.5, 100, 1e4, 1e10]
    x = np.float32([*np.linspace(-12, 12, 4001) + 1e-3, *far, *np.negative(far)]).astype(np.float64)
    y, slope, alarms = run(ACTIVATIONS[name](X), x)
    right, step = DEFINITIONS[name], 1e-6 * np.maximum(abs(x), 1)
    assert not alarms.any()
    np.testing.assert_allclose(y, right(x), rtol=1e-6, atol=1e-6)
    np.testing.assert_allclose(slope, (right(x + step) - right(x - step)) / (2 * step), atol=5e-6)


@pytest.mark.parametrize(
    ("expression", "at", "slopes"),
    [
        (e.relu(X), [0], [0]),
        (ACTIVATIONS["relu6"](X), [0, 6], [0, 0]),
        (ACTIVATIONS["leaky_relu"](X, 0.25), [0], [0.25]),
        (ACTIVATIONS["elu"](X, 2.0), [0], [2]),
        (ACTIVATIONS["hardswish"](X), [-3, 3], [0, 1]),
        (ACTIVATIONS["hardsigmoid"](X), [-3, 3], [0, 0]),
        (e.clamp(X, -1, 2), [-1, 2], [1, 1]),
        (e.absolute(X), [0], [0]),
        (e.maximum(X, Y), [1], [0.5]),
        (e.minimum(X, Y), [1], [0.5]),
        (e.select(X > 0, e.sqrt(X), 0), [-1, 4], [0, 0.25]),  # the branch that is not taken is a NaN
    ],
)
def test_a_derivative_at_a_kink_is_pytorch_s(expression, at, slopes):
    assert run(expression, at, at)[1].tolist() == slopes


@pytest.mark.parametrize("isa", ["avx512", "neon"])
@pytest.mark.parametrize(
    ("op", "right", "x"),
    [
        ("exp", np.exp, np.linspace(-87, 88, 999)),
        ("log", np.log, np.geomspace(1e-37, 3e38, 999)),
        ("log", np.log, np.linspace(0.5, 2, 999)),
        ("erf", erf, np.geomspace(1e-20, 1e20, 999)),
        ("tanh", np.tanh, -np.geomspace(1e-20, 1e20, 999)),
    ],
)
def test_a_primitive_is_right_to_its_last_few_bits(op, right, x, isa):
    x = np.float32(x).astype(np.float64)
    y, _, alarms = run(e.apply(op, X), x, isa=isa)
    np.testing.assert_allclose(y, right(x), rtol=6e-7)
    assert not alarms[0]  # nor from the lanes past the last channel


def test_primitives_keep_a_nan_and_reach_their_limits():
    edges = [np.nan, np.inf, -np.inf, 0]
    limits = {"exp": [np.inf, 0, 1], "log": [np.inf, np.nan, -np.inf], "erf": [1, -1, 0], "sigmoid": [1, 0, 0.5]}
    for op, values in (limits | {"tanh": [1, -1, 0]}).items():
        np.testing.assert_array_equal(run(e.apply(op, X), edges)[0], [np.nan, *values], op)


@pytest.mark.parametrize("maker", ["conv", "product"])
@pytest.mark.parametrize("function", ["sigmoid", "tanh", "hardsigmoid", "relu6"])
def test_an_inf_that_an_activation_hides_is_reported_at_the_layer_that_made_it(function, maker):
    n = Net((3, 2, 2))
    made = n.conv(n.input) if maker == "conv" else n.map(X * X, n.conv(n.input))
    graph = n.classifier(n.conv(n.act(made, function)))
    state = random_state(graph, rng := np.random.default_rng(0))
    state["n1.weight"] = np.full((3, 3, 1, 1), 1e30 if maker == "conv" else 1e10, np.float32)
    with Engine(graph, settings()) as engine:
        engine.load(state)
        fill(engine, rng, 4)
        engine.images[3, 1, 1] = 1e10
        with pytest.raises(BlowUp) as raised:
            engine.step(1, 4, 4, 0.1)
    found = raised.value
    assert (found.layer, found.phase, found.kind, found.count) == (made.name, "forward", "inf", 3)


@pytest.mark.parametrize("groups", [2, 6])
@pytest.mark.parametrize(("size", "spread"), [((6, 7), 1), ((6, 7), 0), ((1, 1), 1)])
def test_a_group_norm_survives_a_large_mean_a_constant_image_and_one_pixel(size, spread, groups):
    n = Net((6, *size))
    shifted = n.map(X + e.parameter("offset"), n.input)
    n.freeze(*["offset"] * (groups == 6))  # whose gradient would be rounding alone
    graph = n.classifier(n.norm(shifted, "sample", groups=groups))
    # Whole sixty-fourths, so that the sum with the offset is exact in float32.
    images = spread * np.random.default_rng(0).integers(-100, 100, (5, *size, 6)) / 64
    assert_follows_float64(graph, state={"offset": np.full(6, 10_000, np.float32)}, images=images, threads=2)
