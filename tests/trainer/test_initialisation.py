import numpy as np
import pytest

from fusefleet.configs.layers import build_graph
from fusefleet.configs.spec import validate_spec
from fusefleet.trainer.weights.initialisation import random_state

HEAD = {"name": "fc", "op": "linear", "features": "classes"}
CONV = {"name": "c", "op": "conv", "filters": 128, "kernel": 3}  # over 32 channels: fans of 288 and 1152


def state_of(per_pixel=False, seed=0, **model):
    spec = validate_spec({"seed": seed, "model": model, "data": {"builtin": "synthetic"}})
    return random_state(build_graph(spec.model, (32, 4, 4), 10, per_pixel=per_pixel), spec)


@pytest.mark.parametrize(
    ("keys", "variance", "bounded"),
    [
        ({}, 2 / 1152, False),
        ({"init": "he"}, 2 / 288, False),
        ({"init": {"name": "he", "fan": "mean"}}, 2 / 720, False),
        ({"init": "xavier"}, 1 / 720, True),
        ({"init": {"name": "xavier", "fan": "out"}}, 1 / 1152, True),
        ({"init": "gaussian"}, 1 / 288, False),
        ({"init": {"name": "gaussian", "std": 0.5}}, 0.25, False),
        ({"init": "uniform"}, 1 / (3 * 288), True),
        ({"init": {"name": "uniform", "std": 0.5}}, 0.25, True),
        ({"groups": 4}, 2 / 1152, False),
        ({"groups": 4, "init": "he"}, 2 / 72, False),
        ({"op": "conv_transpose", "kernel": 2, "stride": 2}, 2 / 512, False),
        ({"op": "conv_transpose", "kernel": 2, "stride": 2, "init": "he"}, 2 / 32, False),
    ],
)
def test_distributions(keys, variance, bounded):
    state = state_of(layers=[CONV | keys, HEAD])
    weight = state["c.weight"]
    assert weight.var() == pytest.approx(variance, rel=0.05)
    assert abs(weight.mean()) < 0.05 * weight.std()
    assert (np.abs(weight).max() <= 1.001 * np.sqrt(3 * variance)) == bounded
    assert state["c.bias"].any() == ("init" not in keys)


def test_a_layers_init_wins_over_the_models():
    layers = [
        CONV | {"op": "conv_bn", "init": {"name": "constant", "value": 2}},
        {"name": "b", "op": "batch_norm", "init": {"name": "gaussian", "value": 1, "std": 0.02}},
        HEAD,
    ]
    state = state_of(layers=layers, init={"name": "constant", "value": -3})
    assert [set(state[f"{name}.weight"].flat) for name in ("c.conv", "c.bn", "fc")] == [{2}, {1}, {-3}]
    assert (state["b.weight"].mean(), state["b.weight"].std()) == pytest.approx((1, 0.02), abs=0.005)


def test_a_conv_that_gives_the_logits_starts_as_small_as_a_linear_layer():
    head = {"name": "head", "op": "conv", "filters": "classes", "kernel": 1}
    assert np.abs(state_of(per_pixel=True, layers=[head])["head.weight"]).max() <= 32**-0.5


@pytest.mark.parametrize(
    ("model", "silent"),
    [
        ({"arch": "resnet20"}, {f"layer{stage}.{block}.bn2" for stage in (1, 2, 3) for block in range(3)}),
        ({"arch": "mobilenet_v2"}, {f"features.{n}.conv.3" for n in (3, 5, 6, 8, 9, 10, 12, 13, 15, 16)}),
        (
            {
                "layers": [
                    CONV | {"op": "conv_bn", "filters": 32, "padding": 3, "bn_stride": 2, "residual": "input"},
                    HEAD,
                ]
            },
            {"c.bn"},
        ),
    ],
)
def test_zero_gamma_silences_the_main_branch_of_each_block(model, silent):
    plain, zeroed = state_of(**model), state_of(**model, zero_gamma=True)
    assert {name for name in plain if (plain[name] != zeroed[name]).any()} == {f"{name}.weight" for name in silent}
    assert not any(zeroed[f"{name}.weight"].any() for name in silent)
