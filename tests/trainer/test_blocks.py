"""The blocks of today's conv nets, each against float64, and how few passes they take."""

from dataclasses import replace

import numpy as np
import pytest

from fusefleet.configs import graph as g
from fusefleet.configs.errors import InputError
from fusefleet.configs.expressions import X, Y, drop, parameter
from fusefleet.configs.sections.train import Sgd
from fusefleet.kernels.elementwise import Copy
from fusefleet.trainer.engine import Engine
from fusefleet.trainer.plan.batch import BatchBuffers
from fusefleet.trainer.plan.builder import Setup
from fusefleet.trainer.plan.calls import plan_tasks
from fusefleet.trainer.plan.model import ModelState
from tests.kernels.harness import error
from tests.trainer.nets import Net, assert_follows_float64
from tests.trainer.plain import fill, plain_step, random_state, settings


def efficientnet():
    n = Net((3, 7, 6))
    x = n.norm(n.conv(n.input, 12))
    y = n.act(n.norm(n.conv(x, 20)), "silu")
    y = n.excite(n.act(n.norm(n.conv(y, kernel=5, groups=20)), "hardswish"))
    return n.classifier(n.map(X + Y, n.map(drop(X, 0.4, "sample"), n.norm(n.conv(y, 12))), x))


def convnext():
    n = Net((3, 6, 9))
    x = n.norm(n.conv(n.input, 19), "pixel")
    y = n.norm(n.conv(x, kernel=7, groups=19), "pixel")
    y = n.map(X * parameter("scale.weight"), n.conv(n.act(n.conv(y, 32), "gelu"), 19))
    return n.classifier(n.norm(n.mean(n.map(X + Y, y, x)), "pixel"))


def densenet(layers=6):
    n = Net((3, 5, 6))
    parts = [n.conv(n.input, 10)]
    for _ in range(layers):
        x = n.concat(*parts) if len(parts) > 1 else parts[0]
        parts.append(n.conv(n.act(n.norm(x), "relu"), 5))
    return n.classifier(n.mean(n.act(n.norm(n.concat(*parts)), "relu")))


def nnunet():
    n = Net((1, 10, 8))
    skip = n.act(n.norm(n.conv(n.input, 12, 3), "sample", groups=12), "leaky_relu")
    low = n.act(n.norm(n.conv(skip, 18, 3, stride=2), "sample", groups=3), "leaky_relu")
    up = n.add(g.Resize, n.map(drop(X, 0.3, "channel"), low), shape=(18, 10, 8), mode="bilinear", align_corners=True)
    y = n.act(n.norm(n.conv(n.concat(up, skip), 9, 3, algorithm="winograd"), "sample", groups=9), "leaky_relu")
    return n.graph((n.conv(y, 5), 1), (n.conv(low, 5), 0.5), (n.conv(skip, 5), 0))


def shufflenet():
    n = Net((3, 5, 5))
    x = n.act(n.norm(n.conv(n.input, 22)), "relu")
    for _ in range(2):
        x = n.shuffle(n.concat(n.slice(x, 0, 11), n.act(n.norm(n.conv(n.slice(x, 11, 11))), "relu")))
    return n.classifier(n.slice(x, 3, 17))


def attention():
    """CBAM's and ECA's gates, and a pixel shuffle."""
    n = Net((3, 5, 4))
    x = n.conv(n.input, 12)
    pooled = (n.add(g.ChannelPool, x, shape=(1, 5, 4), kind=kind) for kind in ("max", "avg"))
    x = n.map(X * Y, x, n.act(n.conv(n.concat(*pooled), 1, 3), "sigmoid"))
    line = n.conv(n.add(g.Rearrange, n.mean(x), shape=(1, 1, 12), view=(12,), order=(0,)), kernel=3)
    x = n.map(X * Y, x, n.act(n.add(g.Rearrange, line, shape=(12, 1, 1), view=(12,), order=(0,)), "tanh"))
    x = n.map(X / (Y * Y + 1) * parameter(n.scalar()), x, n.conv(n.mean(x), 1))
    return n.classifier(n.add(g.Rearrange, x, shape=(3, 10, 8), view=(3, 2, 2, 5, 4), order=(0, 3, 1, 4, 2)))


def pools():
    n = Net((3, 7, 6))
    x = n.add(g.Frame, n.conv(n.input, 9), shape=(9, 10, 9), start=(-2, -1), outside="reflect")
    window = {"kernel": (3, 3), "stride": (2, 2), "padding": ((0, 1), (1, 1)), "shape": (9, 5, 5)}
    x = n.concat(n.add(g.Pool, x, kind="max", **window), n.add(g.Pool, x, kind="avg", count_padding=False, **window))
    return n.classifier(n.add(g.Resize, n.add(g.AdaptiveMaxPool, x, shape=(18, 3, 7)), shape=(18, 2, 3), mode="area"))


def tied():
    """One conv, norm and slope are each used twice, and one norm has nothing of its own."""
    n = Net((6, 4, 5))
    x, running = n.input, g.RunningTensors(mean="bn.running_mean", variance="bn.running_var")
    for _ in range(2):
        x = n.conv(x, kernel=3, dilation=2, groups=6, weight="conv.weight", bias="conv.bias")
        x = n.norm(n.map(X * X * 0.1 + X * parameter("slope"), x), weight="bn.weight", bias="bn.bias", running=running)
    return n.classifier(n.norm(x, weight=None, bias=None, running=None))


BLOCKS = [efficientnet, convnext, densenet, nnunet, shufflenet, attention, pools, tied]


@pytest.mark.parametrize("block", BLOCKS)
def test_a_block_follows_float64(block):
    isa = ("avx2", "avx512", "neon")[BLOCKS.index(block) % 3]
    assert_follows_float64(block(), isa=isa, threads=3, bounds=block in (shufflenet, attention, pools))


@pytest.mark.parametrize(
    "block", [pytest.param(one, marks=[] if one is attention else pytest.mark.long) for one in BLOCKS]
)
@pytest.mark.parametrize("isa", ["amx", pytest.param("avx512-bf16", marks=pytest.mark.long)])
def test_a_block_in_bf16_follows_float64_to_its_own_rounding(block, isa):
    assert_follows_float64(block(), isa=isa, threads=2, precision="bf16", tolerance=0.08 if block is tied else 0.04)


@pytest.mark.parametrize(("block", "most"), [(efficientnet, 4), (convnext, 3), (densenet, 9), (nnunet, 5)])
def test_few_passes_are_left_outside_the_convs(block, most):
    graph = block()
    tasks = plan_tasks(Setup(ModelState(graph, Sgd()), BatchBuffers(graph, 1), 1, 1, False, None, training=True)).tasks
    passes = [task for task in tasks if isinstance(task.work, Copy) and task.sink.shape[:2] != (1, 1)]
    assert len(passes) <= most


def test_a_dense_block_stores_few_of_its_gradients_in_full():
    graph = densenet(12)
    tasks = plan_tasks(Setup(ModelState(graph, Sgd()), BatchBuffers(graph, 1), 1, 1, False, None, training=True)).tasks
    assert sum(isinstance(task.work, Copy) and isinstance(graph[task.layer], g.Concat) for task in tasks) <= 3


def test_a_norm_that_is_called_twice_moves_twice_and_an_unused_tensor_never_moves():
    graph = tied()
    unused = g.Parameter(name="spare.weight", shape=(2, 3)), g.Parameter(name="spare.count", shape=(), dtype="int64")
    graph = replace(graph, parameters=(*graph.parameters, *unused))
    state = random_state(graph, rng := np.random.default_rng(0)) | {"spare.count": np.array(7)}
    with Engine(graph, settings("avx2", threads=3, optimizer=Sgd(weight_decay=0.1))) as engine:
        engine.load(state)
        values = plain_step(graph, state, *fill(engine, rng, 5))[2]
        engine.step(1, 5, 5, 0.1)
        engine.settle()
        after = engine.state()
    first, second = (values[name].mean((0, 1, 2)) for name in ("n2", "n5"))
    assert error(after["bn.running_mean"], 0.81 * state["bn.running_mean"] + 0.09 * first + 0.1 * second) < 1e-5
    assert {name: value.shape for name, value in after.items()} == g.tensor_shapes(graph)
    assert all(np.array_equal(after[row.name], state[row.name]) for row in unused)


def test_a_weight_that_two_layers_read_in_different_shapes_is_refused():
    n = Net((4, 3, 3))
    graph = n.classifier(n.conv(n.conv(n.input, 8, weight="shared"), 4, weight="shared"))
    with pytest.raises(InputError, match="`n1` and `n2` share `shared`"):
        ModelState(graph, Sgd())
