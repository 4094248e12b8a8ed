"""Graphs with three spatial axes, from a spec's layers, beside float64."""

import numpy as np
import pytest

from fusefleet.configs.errors import InputError
from fusefleet.configs.graph_check import dump_graph, parse_graph
from fusefleet.configs.learning import with_output_weights
from fusefleet.trainer.engine import BlowUp, Engine
from fusefleet.trainer.plan.footprint import bare_plan
from tests.trainer.nets import assert_follows_float64
from tests.trainer.plain import HEAD, conv, fill, layer, make_graph, random_state, settings

UNET = [
    layer("pad", "pad", multiple=[2, 4, 2]),
    conv("stem", filters=16, kernel=[1, 3, 3], padding=[0, 1, 1]),
    layer("norm", "instance_norm", affine=True),
    layer("act", "leaky_relu"),
    conv("down", stride=2),
    conv("coarse", filters="classes", kernel=1, padding=0, output=True),
    conv("up", "conv_transpose", inputs=["down"], filters=8, kernel=2, stride=2, padding=0),
    layer("join", "concat", "act", "up"),
    conv("head", filters="classes"),
    layer("crop", "crop", like="input"),
]
POOLS = [
    conv("stem", filters=4, kernel=1, padding=0),
    layer("max", "max_pool", kernel=[2, 3, 2], stride=[1, 2, 2], padding=[1, 1, 0]),
    layer("up", "upsample", scale=[2, 1, 2], mode="trilinear"),
    layer("avg", "avg_pool", kernel=2),
    layer("area", "adaptive_avg_pool", size=[4, 2, 2]),
    layer("fc", "linear", features="classes"),
]


def unet():
    return with_output_weights(make_graph({"layers": UNET}, (2, 5, 7, 6), per_pixel=True), [1, 0.5])


def test_a_unet_with_deep_supervision_follows_float64():
    graph = unet()
    assert [graph[output.node].shape for output in graph.outputs] == [(5, 5, 7, 6), (5, 3, 4, 3)]
    assert graph.table["stem.weight"].shape == (16, 2, 1, 3, 3)
    assert parse_graph(dump_graph(graph).encode()) == graph
    assert_follows_float64(graph, count=2, capacity=2, threads=2)


def skipping(algorithm):
    layers = [
        conv("stem", filters=32, kernel=1, padding=0),
        layer("norm", "instance_norm"),
        layer("act", "leaky_relu"),
        conv("other", filters=64, kernel=1, padding=0),
        layer("join", "concat", "other", "act"),
        conv("mix", algorithm=algorithm),
        layer("after", "instance_norm"),
        conv("head", filters="classes", kernel=1, padding=0),
    ]
    return make_graph({"layers": layers}, (2, 3, 5, 4), per_pixel=True)


@pytest.mark.parametrize(
    ("algorithm", "keys"),
    [
        ("winograd", {"bounds": True}),
        pytest.param("direct", {"isa": "avx2", "bounds": True}, marks=pytest.mark.long),
        pytest.param("direct", {"isa": "amx", "precision": "bf16", "tolerance": 0.03}, marks=pytest.mark.long),
    ],
)
def test_a_conv_reads_a_skip_where_it_lies(algorithm, keys):
    graph = skipping(algorithm)
    assert not [task for task in bare_plan(graph, 2, False).tasks if task.layer == "join"]
    assert_follows_float64(graph, count=2, capacity=2, **keys)


def test_pooling_and_resizing_follow_float64():
    assert_follows_float64(make_graph({"layers": POOLS}, (2, 5, 7, 6)), count=2, capacity=3, bounds=True)


def test_the_guard_names_the_layer_of_a_volume_that_overflows():
    graph, rng = unet(), np.random.default_rng(0)
    state = random_state(graph, rng)
    state["down.weight"][0, 0, 2, 1, 1] = 3e38
    with Engine(graph, settings(capacity=2, threads=2)) as engine:
        engine.load(state)
        assert engine.images.shape == (2, 5, 7, 6, 2) and engine.labels.shape == (2, 5, 7, 6)
        fill(engine, rng, 2)
        with pytest.raises(BlowUp) as caught:
            engine.step(1, 2, 2, 0.1)
    assert (caught.value.layer, caught.value.phase) == ("down", "forward")


def test_a_built_in_model_builds_for_volumes():
    graph = make_graph({"arch": "resnet18"}, (1, 32, 32, 32))
    assert graph.table["conv1.weight"].shape == (64, 1, 7, 7, 7) and graph.logits.shape == (5, 1, 1, 1)


@pytest.mark.parametrize(
    ("first", "shape", "message"),
    [
        (conv("a", kernel=[3, 1]), (1, 4, 4, 4), "`kernel` has two axes, but its input is a volume"),
        (conv("a", stride=[1, 2, 2]), (1, 4, 4), "`stride` has three axes, but its input is an image"),
        (layer("a", "resize", size=8, mode="bicubic"), (1, 4, 4, 4), "for a volume use `trilinear`"),
        (conv("a", output=True), (1, 4, 4), "it must give 5 logits"),
    ],
)
def test_layers_that_do_not_suit_are_refused(first, shape, message):
    with pytest.raises(InputError, match=message):
        make_graph({"layers": [first, *HEAD]}, shape)


def test_a_stored_node_must_have_the_input_s_axes():
    text = dump_graph(unet()).replace('"dilation":[1,1,1]', '"dilation":[1,1]', 1)
    with pytest.raises(InputError, match="3 spatial axes"):
        parse_graph(text.encode())
