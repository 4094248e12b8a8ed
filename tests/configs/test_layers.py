import math
import re
from typing import get_args

import pytest

from fusefleet.cli.specs.model import model as print_model
from fusefleet.configs.errors import InputError
from fusefleet.configs.graph import Conv, Frame, Norm, Pointwise, tensor_shapes
from fusefleet.configs.layers import build_graph
from fusefleet.configs.models import IMAGE_SIZES
from fusefleet.configs.sections.model import Arch, ModelSpec
from fusefleet.configs.spec import parse_spec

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
        ("resnet101", 1000, 44_549_160, 626),
        ("resnext50_32x4d", 1000, 25_028_904, 320),
        ("mobilenet_v2", 1000, 3_504_872, 314),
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


@pytest.mark.parametrize("arch", ["resnet20", "resnet18", "resnext50_32x4d", "mobilenet_v2"])
@pytest.mark.parametrize("shape", [(1, 1, 1), (17, 13, 5)])
def test_builtins_take_any_image(arch, shape):
    assert build_graph(ModelSpec(arch=arch), shape, 3).nodes[-1].shape == (3, 1, 1)


@pytest.mark.parametrize(("size", "frames"), [((32, 48), []), ((1, 35), [(1, 16, 48), (7, 1, 35)])])
def test_unet_pads_and_crops_only_where_it_must(size, frames):
    graph = build_graph(ModelSpec(arch="unet"), (1, *size), 7, per_pixel=True)
    assert graph.nodes[-1].shape == (7, *size)
    assert [node.shape for node in graph.nodes if isinstance(node, Frame)] == frames
    assert tensor_shapes(graph)["up.3.weight"] == (512, 256, 2, 2)


def test_the_last_layer_must_suit_the_task():
    with pytest.raises(InputError, match=re.escape("set `data.task: segmentation`")):
        build_graph(ModelSpec(arch="unet"), (3, 8, 8), 2)
    with pytest.raises(InputError, match="`fc`, gives 2×1×1, but 2 classes for each pixel need 2×8×8"):
        build_graph(ModelSpec(arch="resnet20"), (3, 8, 8), 2, per_pixel=True)


@pytest.mark.parametrize("arch", get_args(Arch))
def test_a_printed_builtin_is_a_spec_of_the_same_graph(arch, capsys):
    print_model(arch)
    text = capsys.readouterr().out
    printed, task = parse_spec(text + "data: {builtin: synthetic}").model, {"per_pixel": arch == "unet"}
    assert build_graph(printed, (3, 35, 33), 7, **task) == build_graph(ModelSpec(arch=arch), (3, 35, 33), 7, **task)
    assert text.count("\n") == len(printed.layers) + 3
    assert "dilation" not in text and str(IMAGE_SIZES[arch]) in text


def test_an_unknown_builtin_is_named():
    with pytest.raises(InputError, match="called `mobilenetv2`; did you mean `mobilenet_v2`"):
        print_model("mobilenetv2")


def test_conv_bn_lowers_to_primitives():
    block = conv("b", op="conv_bn", filters=3, padding=1, residual="input", relu=True, momentum=0.0)
    graph = graph_of(block, {"name": "twice", "op": "add", "inputs": ["b", "b"]}, HEAD, batch_norm={"eps": 1e-3})
    assert [(type(node), node.name, node.inputs) for node in graph.nodes[1:-1]] == [
        (Conv, "b.conv", ("input",)),
        (Norm, "b.bn", ("b.conv",)),
        (Pointwise, "b.add", ("b.bn", "input")),
        (Pointwise, "b.relu", ("b.add",)),
        (Pointwise, "twice", ("b.relu", "b.relu")),
    ]
    assert (graph["b.bn"].eps, graph["b.bn"].running.momentum, graph["b.conv"].bias) == (1e-3, 0.0, None)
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


@pytest.mark.parametrize(
    ("keys", "padding", "size"),
    [
        ({"kernel": 2, "stride": 2}, ((0, 0), (0, 0)), (26, 16)),
        ({"stride": [2, 3], "padding": [1, [0, 2]], "output_padding": [1, 2]}, ((1, 1), (0, 2)), (26, 24)),
        ({"dilation": 2, "padding": 1, "output_padding": 1}, ((1, 0), (1, 0)), (16, 11)),
        ({"padding": "same", "stride": [2, 4]}, ((0, 1), (0, 0)), (26, 32)),
    ],
)
def test_a_transposed_conv_undoes_the_conv_of_its_node(keys, padding, size):
    back = conv("back", kernel=keys.get("kernel", 3), stride=keys.get("stride", 1), dilation=keys.get("dilation", 1))
    graph = graph_of(conv(op="conv_transpose", filters=6, groups=3, **keys), back | {"padding": padding}, HEAD)
    assert (graph["c"].padding, graph["c"].shape, graph["back"].shape) == (padding, (6, *size), (4, 13, 8))
    assert tensor_shapes(graph)["c.weight"][:2] == (3, 2)


def test_the_other_ops_shapes():
    graph = graph_of(
        {"name": "bn", "op": "batch_norm", "stride": [2, 3], "sync": False, "debias": True},
        {"name": "up", "op": "upsample", "scale": [3, 4], "mode": "bilinear"},
        {"name": "crop", "op": "crop", "like": "input"},
        {"name": "join", "op": "concat", "inputs": ["crop", "input", "crop"]},
        {"name": "pad", "op": "pad", "multiple": 4},
        {"name": "six", "op": "relu6"},
        {"name": "drop", "op": "dropout", "rate": 0.25},
        {"name": "last", "op": "batch_norm"},
        HEAD,
        batch_norm={"sync": True},
    )
    shapes = [node.shape for node in graph.nodes[1:7]]
    assert shapes == [(3, 13, 8), (3, 6, 2), (3, 18, 8), (3, 13, 8), (9, 13, 8), (9, 16, 8)]
    assert (graph["bn"].sync, graph["bn"].running.debias, graph["last"].sync) == (False, True, True)
    assert (graph["bn.stride"].stride, graph["six"].function, graph["drop"].expression.value) == ((2, 3), "relu6", 0.25)


def test_a_conv_bn_stops_the_gradient_to_both_its_inputs():
    block = conv("b", op="conv_bn", kernel=1, residual="c", stop_gradient=True)
    graph = graph_of(conv(), block, HEAD)
    assert {node.name for node in graph.nodes if "c" in node.inputs} == {"b.residual", "b.conv"}
    assert {node.name for node in graph.nodes if node.stop_gradient} == {"b.residual", "b.conv"}
    assert graph["b.add"].inputs == ("b.bn", "b.residual")


def test_freeze_takes_names_patterns_and_prefixes():
    model = ModelSpec(arch="resnet20", freeze=("conv1", "layer1", "layer3.*.bn2"))
    graph = build_graph(model, (3, 8, 8), 2)
    stage = {f"layer1.{block}.{kind}{n}" for block in range(3) for kind in ("conv", "bn") for n in (1, 2)}
    frozen = {node.name for node in graph.nodes if any(graph.table[name].frozen for name in node.parameters)}
    assert frozen == {"conv1", *stage, *(f"layer3.{b}.bn2" for b in range(3))}
    assert all(node.use_global_stats == (node.name in frozen) for node in graph.nodes if isinstance(node, Norm))


def test_a_later_multiplier_wins_and_a_layers_own_most_of_all():
    rules = [{"layers": "*", "lr_mult": 2, "decay_mult": [1, 0]}, {"layers": ["b.bn", "fc"], "lr_mult": 0}]
    graph = graph_of(conv("b", op="conv_bn"), HEAD | {"lr_mult": [10, 20]}, multipliers=rules)
    rows = [row for row in graph.parameters if not row.frozen]
    assert [(row.lr_mult, row.decay_mult) for row in rows] == [(2, 1), (0, 0), (0, 0), (10, 1), (20, 0)]


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ({"freeze": "stme"}, "model.freeze: `stme` matches no layer; did you mean `stem`?"),
        ({"multipliers": {"layers": "head*", "lr_mult": 2}}, "model.multipliers: `head*` matches no layer"),
        ({"freeze": "*"}, "nothing to learn"),
        ({"freeze": "fc"}, "behind a `stop_gradient`"),
    ],
)
def test_a_pattern_must_match_and_leave_something_to_learn(model, message):
    with pytest.raises(InputError, match=re.escape(message)):
        graph_of(conv("stem"), HEAD | {"stop_gradient": True}, **model)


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
        ([conv(groups=3), HEAD], "3 groups must divide both its 3 channels and its 4 filters"),
        ([conv(op="conv_transpose", output_padding=1), HEAD], "layer `c` (conv_transpose): its `output_padding`"),
        ([conv(op="conv_transpose", padding=5), HEAD], "leaves no output from 8 pixels"),
        ([conv(op="conv_bn", bn_stride=7), HEAD], "a BN stride of 7×7 keeps no pixel of a 11×6 map"),
        ([conv(), {"name": "j", "op": "concat", "inputs": ["c", "input"]}, HEAD], "`j` (concat): only maps of one"),
        ([conv(), {"name": "k", "op": "crop", "like": "input"}, HEAD], "11×6 is smaller than `input`, which is 13×8"),
        ([{"name": "p", "op": "pad", "multiple": 1}, HEAD | {"inputs": "input"}], "layer `p` feeds no later layer"),
        ([conv(), {"name": "m", "op": "multiply", "inputs": ["c", "input"]}, HEAD], "`m` (multiply): factors must"),
        ([conv(), {"name": "g", "op": "group_norm", "groups": 3}, HEAD], "3 groups must divide its 4 channels"),
        ([conv(), {"name": "s", "op": "slice", "start": 2, "stop": 5}, HEAD], "cannot keep 2 up to 5"),
        ([HEAD, {"name": "s", "op": "sigmoid"}], "the last layer, `s`, must give logits"),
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
