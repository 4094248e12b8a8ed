import math
import re

import pytest

from fusefleet.configs.errors import InputError
from fusefleet.configs.graph import Add, BatchNorm, Conv, Relu, tensor_shapes
from fusefleet.configs.layers import build_graph
from fusefleet.configs.sections.model import ModelSpec

HEAD = {"name": "fc", "op": "linear", "features": "classes"}


def graph_of(*layers, shape=(3, 13, 8), **model):
    return build_graph(ModelSpec.model_validate({"layers": layers, **model}), shape, 5)


def conv(name="c", **keys):
    return {"name": name, "op": "conv", "filters": 4, "kernel": 3} | keys


@pytest.mark.parametrize(
    ("arch", "classes", "parameters", "tensors"),
    [
        ("resnet20", 10, 272_474, 128),
        ("resnet18", 1000, 11_689_512, 122),
        ("resnet34", 1000, 21_797_672, 218),
        ("resnet50", 1000, 25_557_032, 320),
    ],
)
def test_builtins_have_their_published_sizes(arch, classes, parameters, tensors):
    shapes = tensor_shapes(build_graph(ModelSpec(arch=arch), (3, 224, 224), classes))
    assert sum(math.prod(shape) for name, shape in shapes.items() if name.endswith(("weight", "bias"))) == parameters
    assert len(shapes) == tensors


def test_resnet50_has_torchvisions_names_and_strides():
    graph = build_graph(ModelSpec(arch="resnet50"), (3, 224, 224), 1000)
    shapes = tensor_shapes(graph)
    assert shapes["layer1.0.downsample.0.weight"] == (256, 64, 1, 1)
    assert shapes["layer4.2.bn3.running_var"] == (2048,)
    assert shapes["bn1.num_batches_tracked"] == ()
    assert shapes["fc.weight"] == (1000, 2048)
    assert (graph["layer2.0.conv1"].stride, graph["layer2.0.conv2"].stride) == ((1, 1), (2, 2))
    assert graph["layer2.0.downsample.0"].inputs == graph["layer2.0.conv1"].inputs
    assert graph["avgpool"].kernel == (7, 7)


@pytest.mark.parametrize("arch", ["resnet20", "resnet18", "resnet50"])
@pytest.mark.parametrize("shape", [(1, 1, 1), (17, 13, 5)])
def test_builtins_take_any_image(arch, shape):
    assert build_graph(ModelSpec(arch=arch), shape, 3).nodes[-1].shape == (3, 1, 1)


def test_conv_bn_lowers_to_primitives():
    block = conv("b", op="conv_bn", filters=3, padding=1, residual="input", relu=True, momentum=0.0)
    graph = graph_of(block, {"name": "twice", "op": "add", "inputs": ["b", "b"]}, HEAD, batch_norm={"eps": 1e-3})
    assert [(type(node), node.name, node.inputs) for node in graph.nodes[1:-1]] == [
        (Conv, "b.conv", ("input",)),
        (BatchNorm, "b.bn", ("b.conv",)),
        (Add, "b.add", ("b.bn", "input")),
        (Relu, "b.relu", ("b.add",)),
        (Add, "twice", ("b.relu", "b.relu")),
    ]
    assert (graph["b.bn"].eps, graph["b.bn"].momentum, graph["b.conv"].bias) == (1e-3, 0.0, False)
    assert tensor_shapes(graph)["fc.weight"] == (5, 3 * 13 * 8)


@pytest.mark.parametrize(
    ("keys", "padding", "size"),
    [
        ({}, ((0, 0), (0, 0)), (11, 6)),
        ({"padding": [1, 2], "stride": 2}, ((1, 1), (2, 2)), (7, 5)),
        ({"padding": [[0, 1], [2, 0]], "dilation": 2}, ((0, 1), (2, 0)), (10, 6)),
        ({"padding": "same", "stride": 2}, ((1, 1), (0, 1)), (7, 4)),
        ({"padding": "same", "kernel": 1, "stride": 3}, ((0, 0), (0, 0)), (5, 3)),
        ({"padding": 2, "algorithm": "winograd"}, ((2, 2), (2, 2)), (15, 10)),
    ],
)
def test_conv_shapes(keys, padding, size):
    node = graph_of(conv(**keys), HEAD)["c"]
    assert (node.padding, node.shape) == (padding, (4, *size))


def test_pool_shapes_round_down():
    pool = {"name": "p", "op": "avg_pool", "kernel": 2}
    assert graph_of(pool, HEAD)["p"].shape == (3, 6, 4)
    assert graph_of(pool | {"kernel": 3, "stride": 2, "padding": 1}, HEAD)["p"].shape == (3, 7, 4)


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ([conv(kernel=9), HEAD], "layer `c` (conv): its 9×9 window is larger than its input"),
        ([conv(), conv(), HEAD], "layer `c` (conv): this name is taken"),
        ([conv("input"), HEAD], "this name is taken"),
        ([conv("c.bn"), conv(op="conv_bn"), HEAD], "`c.bn` is also the name"),
        ([conv("stem"), conv(inputs="steam"), HEAD], "did you mean `stem`?"),
        ([conv(inputs="c"), HEAD], "no layer above it is called `c`"),
        ([conv(inputs=["input", "input"]), HEAD], "it takes one input, not 2"),
        ([{"name": "a", "op": "add"}, HEAD], "layer `a` (add): it needs two or more"),
        ([conv(op="conv_bn", residual="input"), HEAD], "`c.bn` is 4×11×6, `input` is 3×13×8"),
        ([conv(), HEAD | {"inputs": "input"}], "layer `c` feeds no later layer"),
        ([conv()], "the last layer, `c`, gives 4×11×6, but 5 classes need 5×1×1"),
        ([conv(algorithm="winograd", stride=2), HEAD], "winograd needs"),
        ([conv(algorithm="winograd", padding=3), HEAD], "winograd needs"),
        ([conv(filters=2**30), HEAD], "layer `c` (conv): its output"),
        ([HEAD | {"name": "wide", "features": 2**30}, HEAD], "its largest tensor is `wide.weight`"),
    ],
)
def test_a_mistake_names_its_layer(layers, message):
    with pytest.raises(InputError, match=re.escape(message)):
        graph_of(*layers)


def test_a_model_needs_weights():
    with pytest.raises(InputError, match="nothing to learn"):
        graph_of({"name": "p", "op": "global_avg_pool"}, shape=(5, 4, 4))
