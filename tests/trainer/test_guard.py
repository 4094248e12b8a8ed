"""NaN and Inf are caught in every phase, and every rank names the same origin."""

from dataclasses import replace

import numpy as np
import pytest

from fusefleet.configs.sections.comms import CommsSpec
from fusefleet.configs.sections.train import Lamb, Lars
from tests.trainer.fleets import SMALL, Run, random_run, scalars, train_on

ONE_BY_ONE = {"op": "conv", "filters": 1, "kernel": 1, "bias": False}
FC = {"name": "fc", "op": "linear", "features": "classes", "bias": False}
CHAIN = {"layers": [{"name": "a", **ONE_BY_ONE}, {"name": "b", **ONE_BY_ONE}, {"name": "r", "op": "relu"}, FC]}
POOLED = {"layers": [{"name": "a", **ONE_BY_ONE}, {"name": "p", "op": "max_pool", "kernel": 2}, FC]}


def weights(fc, **convs):
    state = {f"{name}.weight": np.full((1, 1, 1, 1), value, np.float32) for name, value in convs.items()}
    return state | {"fc.weight": np.array([[fc], [0]], np.float32)}


def chain(ranks, x, a, b, fc, others=0.0, lr=0.0, steps_after=1):
    """Logits of (fc·relu(b·a·x), 0) for the label 1. Only the second step is not zeros: `x` on the last rank.

    Float32 ends at 3.4e38, so the factors decide which product overflows first.
    """
    labels, shares = [1] * ranks, (1,) * ranks
    quiet, loud = scalars([0] * ranks, labels, shares, 0.0), scalars([others] * (ranks - 1) + [x], labels, shares, lr)
    return Run(CHAIN, 2, weights(fc, a=a, b=b), [quiet, loud] + [quiet] * steps_after)


def before_a_max_pool(ranks):
    run = chain(ranks, 0, 0, 0, 0)
    steps = [replace(step, images=np.zeros((ranks, 2, 2, 1), np.float32)) for step in run.steps]
    steps[1].images[-1, -1, -1] = 1e30
    return Run(POOLED, 2, weights(1, a=-1e20), steps)


def spoiled(ranks, places):
    """The small network, with some values of its second batch replaced."""
    run = random_run(SMALL, 8, [(4,) * ranks] * 3)
    for place, value in places.items():
        run.steps[1].images.flat[place] = value
    return run


def in_a_fused_layer(ranks):
    run = spoiled(ranks, {-1: 1e36})
    run.state["c1.weight"] *= 1e6
    return run


def cases(ranks):
    """Each run, and the rank, layer and phase where it first goes wrong."""
    last = ranks - 1
    on_any_fleet = {
        "last pixel": (spoiled(ranks, {-1: np.inf}), last, "input", "forward"),
        "two ranks": (spoiled(ranks, {0: np.inf, 1: np.nan, -1: np.inf}), 0, "input", "forward"),
        "before a relu": (chain(ranks, 1e30, a=1, b=-1e20, fc=1), last, "b", "forward"),
        "before a max pool": (before_a_max_pool(ranks), last, "a", "forward"),
        "fused": (in_a_fused_layer(ranks), last, "c1", "forward"),
        "fused, sync": (replace(in_a_fused_layer(ranks), settings={"sync_bn": True}), last, "c1", "forward"),
        "backward": (chain(ranks, 1e-30, a=1, b=1e25, fc=1e25), last, "b", "backward"),
        "weight gradient": (chain(ranks, 1e30, a=1e-30, b=1, fc=1e20), last, "a", "weight_gradient"),
        "update": (chain(ranks, 1e20, a=1e-20, b=1, fc=1, lr=1e30), 0, "a", "update"),
        "last update": (chain(ranks, 1e20, a=1e-20, b=1, fc=1, lr=1e30, steps_after=0), 0, "a", "update"),
    }
    # Each rank's gradient is 2.5e38.
    in_the_sum = {"reduce": (chain(ranks, 1e30, a=1e-30, b=1, fc=2.5e8 * ranks, others=1e30), 0, "a", "reduce")}
    for name in ("backward", "update", "last update", "reduce"):
        run, *origin = (on_any_fleet | in_the_sum)[name]
        for way, comms in {"sharded": CommsSpec(shard_update=True), "int8": CommsSpec(compression="int8")}.items():
            in_the_sum[f"{name}, {way}"] = replace(run, settings={"comms": comms}), *origin
    for name in ("backward", "update", "last update"):
        run, _, *origin = on_any_fleet[name]
        for steps in (2, 3):  # the update that fails is just before an average, or between two
            settings = {"comms": CommsSpec(local_steps=steps)}
            in_the_sum[f"{name}, {steps} local steps"] = replace(run, settings=settings), last, *origin
    run, *origin = in_the_sum["reduce"]
    settings = {"comms": CommsSpec(local_steps=2), "comms_warmup": 2}
    in_the_sum["reduce, before local steps"] = replace(run, settings=settings), *origin
    for name in ("backward", "reduce"):
        run, *origin = (on_any_fleet | in_the_sum)[name]
        for optimizer in (Lars(), Lamb()):
            group = in_the_sum if name == "reduce" else on_any_fleet
            group[f"{name}, {optimizer.name}"] = replace(run, settings={"optimizer": optimizer}), *origin
    for optimizer in (Lars(trust_coefficient=1), Lamb()):  # a step is `lr` times as large as the weights
        run = chain(ranks, 1e-20, a=1e20, b=1, fc=1, lr=1e30)
        on_any_fleet[f"update, {optimizer.name}"] = replace(run, settings={"optimizer": optimizer}), 0, "a", "update"
    return on_any_fleet | (in_the_sum if ranks > 1 else {})


@pytest.fixture(scope="module")
def results():
    runs = {ranks: {name: case[0] for name, case in cases(ranks).items()} for ranks in (1, 3)}
    runs[1]["large"] = chain(1, 1e30, a=1e8, b=1e-30, fc=1e-8)
    return {ranks: train_on(ranks, named) for ranks, named in runs.items()}


@pytest.mark.parametrize(("ranks", "name"), [(ranks, name) for ranks in (1, 3) for name in cases(ranks)])
def test_every_rank_names_the_origin(results, ranks, name):
    _, *origin = cases(ranks)[name]
    first, *others = (result.blowup for result in results[ranks][name])
    assert first is not None
    assert [first[key] for key in ("step", "rank", "layer", "phase")] == [2, *origin]
    assert others == [first] * (ranks - 1)


@pytest.mark.parametrize(
    ("name", "kind", "count"), [("last pixel", "inf", 1), ("two ranks", "nan", 2), ("before a relu", "inf", 1)]
)
def test_kind_and_count(results, name, kind, count):
    blowup = results[3][name][0].blowup
    assert (blowup["kind"], blowup["count"]) == (kind, count)


def test_large_finite_values_raise_no_alarm(results):
    assert results[1]["large"][0].blowup is None
