"""Recomputing tensors in backward saves memory, and changes no bit."""

import numpy as np
import pytest

from fusefleet.trainer.engine import BlowUp, Engine
from fusefleet.trainer.plan.footprint import footprint
from tests.trainer.plain import HEAD, conv, fill, layer, make_graph, random_state, settings
from tests.trainer.test_random_graphs import random_net


def bottlenecks(count):
    layers = [conv("b0", "conv_bn", filters=32, relu=True)]
    for n in range(1, count + 1):
        layers += [conv(f"in{n}", "conv_bn", filters=8, kernel=1, padding=0, relu=True), layer(f"d{n}", "dropout")]
        layers += [conv(f"mid{n}", "conv_bn", filters=8, relu=True, algorithm="winograd")]
        layers += [conv(f"b{n}", "conv_bn", filters=32, kernel=1, padding=0, relu=True, residual=f"b{n - 1}")]
    return make_graph({"layers": layers + HEAD}, (3, 24, 24))


def trained(graph, **keys):
    """The state and the layers' statistics after two steps, and how many operations were repeated."""
    rng = np.random.default_rng(0)
    with Engine(graph, settings(**keys)) as engine:
        engine.load(random_state(graph, rng))
        for step, count in enumerate((7, 5), 1):
            fill(engine, rng, count)
            outcome = engine.step(step, count, count, 0.01, statistics=True)
        engine.settle()
        return (engine.state(), outcome.loss, [one.tensors for one in outcome.reports]), engine.repeats


@pytest.mark.parametrize("keys", [{"threads": 2}, {"precision": "bf16", "bounds": True}], ids=["fp32", "bf16"])
def test_the_bits_are_those_of_a_plan_that_keeps_everything(keys):
    (kept, none), (recomputed, repeats) = (trained(bottlenecks(4), memory=limit, **keys) for limit in (None, 0))
    assert none == 0 and repeats >= 4
    np.testing.assert_equal(recomputed, kept)


@pytest.mark.long
def test_so_are_those_of_random_graphs():
    repeats = []
    for seed in range(20):
        graph = random_net(np.random.default_rng(seed))
        (kept, _), (recomputed, count) = (trained(graph, memory=limit) for limit in (None, 0))
        np.testing.assert_equal(recomputed, kept)
        repeats.append(count)
    assert np.count_nonzero(repeats) >= 5


def test_the_guard_names_the_same_layer():
    graph, rng = bottlenecks(4), np.random.default_rng(0)
    state = random_state(graph, rng)
    state["mid2.conv.weight"][0, 0, 0, 0] = np.inf
    with Engine(graph, settings(memory=0, threads=2)) as engine:
        engine.load(state)
        fill(engine, rng, 7)
        with pytest.raises(BlowUp) as caught:
            engine.step(1, 7, 7, 0.01)
    assert (caught.value.layer, caught.value.phase) == ("mid2.conv", "forward")


@pytest.mark.parametrize("arch", ["resnet50", "mobilenet_v2"])
def test_no_more_is_recomputed_than_the_limit_demands(arch):
    graph = make_graph({"arch": arch}, (3, 224, 224))
    whole = footprint(graph, 64, "fp32")
    assert footprint(graph, 64, "fp32", limit=whole) == whole
    assert 0.7 * whole < footprint(graph, 64, "fp32", limit=int(0.8 * whole)) <= 0.8 * whole
    assert footprint(graph, 64, "fp32", limit=0) < 0.6 * whole
