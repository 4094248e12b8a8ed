"""An ONNX model that takes one image of any size as it was decoded, and does all that `predict` does with it.

It wraps the plain export. The geometry is that of `trainer/data/framing.py`, computed from the image's shape.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, compose, helper, numpy_helper

from fusefleet.checkpoints.format import CheckpointData, Preprocessing

Value = str  # a name in the graph
_Span = tuple[Value | float, Value | float]  # a start and an extent
_INNER = "model/"  # the prefix of every name that comes from the plain export
_LUMA = (0.299, 0.587, 0.114)
_OVERLAP = 4  # neighbouring tiles overlap by at least 1 / this of their side


def for_any_size(plain: bytes, checkpoint: CheckpointData, *, sigmoid: bool) -> bytes:
    """Wraps the `plain` ONNX model. With `sigmoid`, probabilities come from sigmoids instead of a softmax."""
    model, rule, nodes = onnx.load_from_string(plain), checkpoint.preprocessing, _Nodes("image")
    inner, channels = compose.add_prefix_graph(model.graph, _INNER), rule.input_shape[0]
    is_bytes = rule.pixel_type == "uint8" if rule.pixel_type else bool(np.isclose(rule.scale * 255, 1))
    image = helper.make_tensor_value_info(
        "image",
        TensorProto.UINT8 if is_bytes else TensorProto.FLOAT,
        ["H", "W", "C" if channels in (1, 3) else channels],
    )
    shape = nodes.add("Shape", "image")
    size = [nodes.add("Gather", shape, axis) for axis in (0, 1)]
    planes = nodes.add("Transpose", nodes.to_float("image"), perm=[2, 0, 1])

    classes, kind = len(checkpoint.classes), checkpoint.spec.data.kind
    if inner.output[0].type.tensor_type.shape.dim[1].dim_value < classes:
        _with_two_logits(inner)
        sigmoid = False

    is_tiled = checkpoint.spec.data.per_pixel and rule.resize == "none"
    if not is_tiled:
        planes = _resize(nodes, planes, size, rule, is_bytes)
    planes = _with_channels(nodes, planes, nodes.add("Gather", shape, 2), channels, is_bytes)
    planes = nodes.add("Mul", planes, rule.scale)

    if is_tiled:
        results = {"mask": _tiled_mask(nodes, inner, planes, size, rule.input_shape[1:])}
    elif checkpoint.spec.data.per_pixel:
        batch = nodes.add("Unsqueeze", nodes.call(inner, planes), [0])
        sizes = nodes.join(1, classes, *size)
        logits = nodes.add("Squeeze", nodes.add("Resize", batch, "", "", sizes, mode="linear"), [0])
        results = {"mask": nodes.add("ArgMax", logits, axis=0, keepdims=0)}
    elif kind.is_numeric:
        results = {"values": nodes.call(inner, planes)}
    else:
        logits = nodes.call(inner, planes)
        results = {"logits": logits, "probabilities": nodes.add("Sigmoid" if sigmoid else "Softmax", logits)}
        if kind.has_targets:
            thresholds = checkpoint.calibration.thresholds or 0.5
            results["labels"] = nodes.to_float(nodes.add("GreaterOrEqual", results["probabilities"], thresholds))

    nodes.nodes += [helper.make_node("Identity", [value], [name]) for name, value in results.items()]
    form = (TensorProto.INT64, ["H", "W"]) if "mask" in results else (TensorProto.FLOAT, [classes])
    outputs = [helper.make_tensor_value_info(name, *form) for name in results]
    model.graph.CopyFrom(helper.make_graph(nodes.nodes, checkpoint.spec.name, [image], outputs, nodes.constants))
    return bytes(model.SerializeToString())


def _with_two_logits(graph: onnx.GraphProto) -> None:
    """Turns a binary model's single logit x into (0, x), whose softmax gives the sigmoid of x."""
    name = graph.output[0].name
    graph.node[-1].output[0] = one = f"{name}/one"
    graph.node.append(helper.make_node("Sub", [one, one], [f"{name}/zero"]))
    graph.node.append(helper.make_node("Concat", [f"{name}/zero", one], [name], axis=1))
    graph.output[0].type.tensor_type.shape.dim[1].dim_value = 2


class _Nodes:
    """Builds an ONNX graph. Python's integers become int64 constants, and its other numbers float32."""

    def __init__(self, scope: str) -> None:
        self._scope = scope
        self.nodes: list[NodeProto] = []
        self.constants: list[TensorProto] = []

    def add(self, op: str, *inputs: Any, **attributes: Any) -> Value:
        name = f"{self._scope}/{op}_{len(self.nodes)}"
        names = [given if isinstance(given, str) else f"{name}/{place}" for place, given in enumerate(inputs)]
        for given, constant in zip(inputs, names, strict=True):
            if not isinstance(given, str):
                array = np.asarray(given)
                array = array.astype(np.float32 if array.dtype.kind == "f" else np.int64)
                self.constants.append(numpy_helper.from_array(array, constant))
        self.nodes.append(helper.make_node(op, names, [name], name, **attributes))
        return name

    def call(self, model: onnx.GraphProto, planes: Value) -> Value:
        """The plain export's first output for one image of C×H×W."""
        self.nodes.append(helper.make_node("Identity", [self.add("Unsqueeze", planes, [0])], [f"{_INNER}image"]))
        self.nodes += model.node
        self.constants += model.initializer
        return self.add("Squeeze", model.output[0].name, [0])

    def to_float(self, value: Value) -> Value:
        return self.add("Cast", value, to=TensorProto.FLOAT)

    def count(self, length: Value | int) -> Value:
        """0, 1, ..., length - 1."""
        return self.add("Range", 0, length, 1)

    def join(self, *numbers: Value | int) -> Value:
        return self.add("Concat", *(self.add("Unsqueeze", number, [0]) for number in numbers), axis=0)


def _box(nodes: _Nodes, size: Sequence[Value], rule: Preprocessing) -> list[_Span]:
    """For each axis, the start and the extent of the part of the image that the model sees."""
    add, to_float, wanted = nodes.add, nodes.to_float, rule.input_shape[1:]
    if rule.resize == "whole":
        return [(0.0, to_float(length)) for length in size]
    if rule.resize == "none":
        spare = (to_float(add("Sub", length, side)) for length, side in zip(size, wanted, strict=True))
        return [(add("Floor", add("Div", each, 2.0)), float(side)) for each, side in zip(spare, wanted, strict=True)]
    cover = [int(side / rule.crop_fraction) for side in wanted]
    box: list[_Span] = []
    has_size = add("And", add("Equal", size[0], wanted[0]), add("Equal", size[1], wanted[1]))
    for axis, other in ((0, 1), (1, 0)):
        resized = add("Max", cover[axis], add("Div", add("Mul", size[axis], cover[other]), size[other]))
        resized = to_float(add("Where", has_size, wanted[axis], resized))
        start = add("Round", add("Div", add("Sub", resized, float(wanted[axis])), 2.0))
        factor = add("Div", to_float(size[axis]), resized)
        box.append((add("Mul", start, factor), add("Mul", float(wanted[axis]), factor)))
    return box


def _resize(nodes: _Nodes, planes: Value, size: Sequence[Value], rule: Preprocessing, is_bytes: bool) -> Value:
    """Pillow's `resize` of the rule's box of C×H×W, as a matrix product for each axis. Outside the image is black.

    ONNX's own Resize antialiases only from opset 18 on, which not every runtime has.
    """
    box, wanted = _box(nodes, size, rule), rule.input_shape[1:]
    rows, columns = (_filter(nodes, size[axis], *box[axis], wanted[axis], rule.interpolation) for axis in (0, 1))
    planes = _rounded(nodes, nodes.add("MatMul", planes, nodes.add("Transpose", columns)), is_bytes)
    return _rounded(nodes, nodes.add("MatMul", rows, planes), is_bytes)


def _filter(
    nodes: _Nodes, old: Value, start: Value | float, extent: Value | float, new: int, interpolation: str
) -> Value:
    """[new, old]: each old pixel's weight in each new pixel. The filter widens to downscale without aliasing."""
    add = nodes.add
    step = add("Div", extent, float(new))
    old_centres, new_centres = (add("Add", nodes.to_float(nodes.count(length)), 0.5) for length in (old, new))
    centres = add("Unsqueeze", add("Add", start, add("Mul", new_centres, step)), [1])
    x = add("Div", add("Abs", add("Sub", old_centres, centres)), add("Max", step, 1.0))
    if interpolation == "bilinear":
        weights = add("Relu", add("Sub", 1.0, x))
    else:  # Keys' cubic with a = -0.5
        near = add("Add", add("Mul", add("Sub", add("Mul", x, 1.5), 2.5), add("Mul", x, x)), 1.0)
        rest = add("Relu", add("Sub", 2.0, x))
        far = add("Mul", add("Mul", add("Sub", 1.0, x), 0.5), add("Mul", rest, rest))
        weights = add("Where", add("Less", x, 1.0), near, far)
    return add("Div", weights, add("Max", add("ReduceSum", weights, [1]), 1e-6))


def _rounded(nodes: _Nodes, values: Value, is_bytes: bool) -> Value:
    return nodes.add("Clip", nodes.add("Floor", nodes.add("Add", values, 0.5)), 0.0, 255.0) if is_bytes else values


def _with_channels(nodes: _Nodes, planes: Value, given: Value, channels: int, is_bytes: bool) -> Value:
    """Converts to grey for a 1-channel model, or colour for a 3-channel one. Other mismatches fail at run time."""
    if channels not in (1, 3):
        return planes
    mixes = np.array([[1.0, *_LUMA]]) if channels == 1 else np.hstack([np.ones((3, 1)), np.eye(3)])
    is_colour = nodes.add("Cast", nodes.add("Greater", given, 1), to=TensorProto.INT64)
    ends = nodes.join(nodes.add("Add", nodes.add("Mul", is_colour, 3), 1))
    mix = nodes.add("Slice", mixes, nodes.join(is_colour), ends, [1])  # the first column for grey, the rest for colour
    mixed = nodes.add("MatMul", mix, nodes.add("Transpose", planes, perm=[1, 0, 2]))
    return _rounded(nodes, nodes.add("Transpose", mixed, perm=[1, 0, 2]), is_bytes)


def _tiled_mask(
    nodes: _Nodes, model: onnx.GraphProto, planes: Value, size: Sequence[Value], tile: Sequence[int]
) -> Value:
    """The model takes one tile at a time, so its memory does not grow with the image."""
    add = nodes.add
    lacking = [add("Max", add("Sub", side, length), 0) for side, length in zip(tile, size, strict=True)]
    padded = add("Pad", planes, nodes.join(0, 0, 0, 0, *lacking))
    (tops, rows), (lefts, columns) = (_tiles(nodes, length, side) for length, side in zip(size, tile, strict=True))
    down, across = add("Size", tops), add("Size", lefts)

    body = _Nodes("tile")
    top = body.add("Gather", tops, body.add("Div", "number", across))
    corner = body.join(top, body.add("Gather", lefts, body.add("Mod", "number", across)))
    patch = body.add("Slice", padded, corner, body.add("Add", corner, tile), [1, 2])
    patch = body.add("Reshape", patch, [-1, *tile])
    classes = body.add("ArgMax", body.call(model, patch), axis=0, keepdims=0)
    going_on, describe = body.add("Identity", "going_on"), helper.make_tensor_value_info
    inputs = [describe("number", TensorProto.INT64, []), describe("going_on", TensorProto.BOOL, [])]
    outputs = [describe(going_on, TensorProto.BOOL, []), describe(classes, TensorProto.INT64, tile)]
    graph = helper.make_graph(body.nodes, "tile", inputs, outputs, body.constants)

    masks = add("Reshape", add("Loop", add("Mul", down, across), "", body=graph), nodes.join(down, across, *tile))
    side_by_side = add("Flatten", add("Transpose", masks, perm=[0, 2, 1, 3]), axis=2)
    return add("Gather", add("Gather", side_by_side, rows, axis=0), columns, axis=1)


def _tiles(nodes: _Nodes, length: Value, tile: int) -> tuple[Value, Value]:
    """Along one axis: where the tiles start, and each pixel's place in the tiles when they are laid end to end."""
    add, stride = nodes.add, tile - tile // _OVERLAP
    last = add("Max", add("Sub", length, tile), 0)
    regular = add("Range", 0, add("Add", last, stride), stride)
    starts = add("Min", regular, last)
    # A tile predicts the pixels from the middle of its overlap with the tile before; the first tile starts at 0.
    middles = add("Div", add("Add", add("Add", regular, tile - stride), starts), 2)
    firsts = add("Mul", middles, add("Min", regular, 1))
    pixels = nodes.count(length)
    begun = add("Cast", add("LessOrEqual", firsts, add("Unsqueeze", pixels, [1])), to=TensorProto.INT64)
    owners = add("Sub", add("ReduceSum", begun, [1], keepdims=0), 1)
    return starts, add("Add", add("Mul", owners, tile), add("Sub", pixels, add("Gather", starts, owners)))
