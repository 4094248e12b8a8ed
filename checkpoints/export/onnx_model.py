"""A layer graph as an ONNX model that takes images in 0..1, normalises them, and gives logits."""

from collections.abc import Mapping, Sequence
from importlib.metadata import version
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

from fusefleet.checkpoints.format import Checkpoint
from fusefleet.configs import graph as ours
from fusefleet.configs.errors import InputError

OPSET, IR_VERSION = 17, 8  # old enough for any runtime in use
_MAX_BYTES = 2**31 - (1 << 24)  # protobuf's limit, less room for all but the tensors


def to_onnx(graph: ours.Graph, checkpoint: Checkpoint, metadata: Mapping[str, str]) -> bytes:
    if sum(tensor.nbytes for tensor in checkpoint.model.values()) > _MAX_BYTES:
        raise InputError("an ONNX file holds at most 2 GiB; export this model as safetensors")
    writer, rule = _Writer(checkpoint.model), checkpoint.preprocessing
    mean, std = (np.array(values, np.float32).reshape(1, -1, 1, 1) for values in (rule.mean, rule.std))
    nodes, last = {node.name: node for node in graph.nodes}, graph.logits
    values = {graph.nodes[0].name: writer.add("Div", [writer.add("Sub", ["image", mean]), std])}
    for node in graph.nodes[1:]:
        writer.layer = node.name
        values[node.name] = _convert(node, [values[name] for name in node.inputs], nodes[node.inputs[0]].shape, writer)
    per_pixel = checkpoint.spec.data.per_pixel
    writer.nodes.append(helper.make_node("Identity" if per_pixel else "Flatten", [values[last.name]], ["logits"]))

    image = helper.make_tensor_value_info("image", TensorProto.FLOAT, ["N", *rule.input_shape])
    logits = helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["N", *last.shape[: 3 if per_pixel else 1]])
    model = helper.make_model(
        helper.make_graph(writer.nodes, checkpoint.spec.name, [image], [logits], writer.constants),
        opset_imports=[helper.make_opsetid("", OPSET)],
        ir_version=IR_VERSION,
        producer_name="fusefleet",
        producer_version=version("fusefleet"),
    )
    helper.set_model_props(model, dict(metadata))
    return bytes(model.SerializeToString())


class _Writer:
    """The values that it names hold a slash, which a layer's name cannot."""

    def __init__(self, tensors: Mapping[str, np.ndarray]) -> None:
        self.layer, self._tensors = "input", tensors
        self.nodes: list[NodeProto] = []
        self.constants: list[TensorProto] = []

    def add(self, op: str, inputs: Sequence[str | np.ndarray], **attributes: Any) -> str:
        name = f"{self.layer}/{op}_{len(self.nodes)}"
        names = [
            given if isinstance(given, str) else self._constant(f"{name}/{i}", given) for i, given in enumerate(inputs)
        ]
        self.nodes.append(helper.make_node(op, names, [name], name, **attributes))
        return name

    def tensors(self, *names: str | None) -> list[str]:
        """Rows of the graph's table, under their own names."""
        return [self._constant(name, self._tensors[name]) for name in names if name]

    def _constant(self, name: str, value: np.ndarray) -> str:
        self.constants.append(numpy_helper.from_array(value, name))
        return name


def _convert(node: ours.Node, inputs: list[str], source: ours.Shape, writer: _Writer) -> str:
    """Every value is [N, C, H, W]."""
    add, x = writer.add, inputs[0]
    match node:
        case ours.Convolving():
            return _convolve(node, x, source, writer)
        case ours.Linear():
            product = add("Gemm", [add("Flatten", [x]), *writer.tensors(node.weight, node.bias)], transB=1)
            return add("Unsqueeze", [product, _ints(2, 3)])
        case ours.Norm(running=ours.Running() as running):
            gamma = [np.ones(node.shape[0], np.float32)] if node.fix_gamma else writer.tensors(node.weight)
            rest = writer.tensors(node.bias, running.mean, running.variance)
            return add("BatchNormalization", [x, *gamma, *rest], epsilon=float(node.eps))
        case ours.Pointwise(function="relu"):
            return add("Relu", [x])
        case ours.Pointwise(function="relu6"):
            return add("Clip", [x, np.array(0, np.float32), np.array(6, np.float32)])
        case ours.Pointwise(function="dropout"):
            return x
        case ours.Pointwise(function="add"):
            for other in inputs[1:]:  # runtimes fuse an Add into a conv, but not a Sum
                x = add("Add", [x, other])
            return x
        case ours.Concat():
            return add("Concat", inputs, axis=1)
        case ours.Resize():
            scales = np.array([1, 1, *np.divide(node.shape[1:], source[1:])], np.float32)
            if node.mode == "bilinear":
                return add("Resize", [x, "", scales], mode="linear", coordinate_transformation_mode="half_pixel")
            return add("Resize", [x, "", scales], coordinate_transformation_mode="asymmetric", nearest_mode="floor")
        case ours.Frame():
            ends = (np.array(node.shape[1:]) - 1) * node.stride + 1
            if (lacking := np.maximum(ends - source[1:], 0)).any():
                x = add("Pad", [x, _ints(0, 0, 0, 0, 0, 0, *lacking)])
            return add("Slice", [x, _ints(0, 0), _ints(*ends), _ints(2, 3), _ints(*node.stride)])
        case ours.Pool(kind="avg", padding=((0, 0), (0, 0))) if node.kernel == source[1:]:
            return add("GlobalAveragePool", [x])
        case ours.Pool():
            pads = np.transpose(node.padding).ravel().tolist()
            window = {"kernel_shape": node.kernel, "strides": node.stride, "pads": pads}
            if node.kind == "max":
                return add("MaxPool", [x], **window)
            return add("AveragePool", [x], count_include_pad=1, **window)
    raise TypeError(f"no ONNX form of {type(node).__name__}")


def _convolve(node: ours.Convolving, x: str, source: ours.Shape, writer: _Writer) -> str:
    inputs, (low, high) = [x, *writer.tensors(node.weight, node.bias)], np.transpose(node.padding)
    window = {"kernel_shape": node.kernel, "strides": node.stride, "dilations": node.dilation, "group": node.groups}
    if isinstance(node, ours.Conv):
        return writer.add("Conv", inputs, pads=[*low.tolist(), *high.tolist()], **window)
    whole = (np.array(source[1:]) - 1) * node.stride + (np.array(node.kernel) - 1) * node.dilation + 1
    high = whole - low - node.shape[1:]  # what is cut from the far edge; where that is negative, it is added
    pads, extra = [*low.tolist(), *np.maximum(high, 0).tolist()], np.maximum(-high, 0).tolist()
    return writer.add("ConvTranspose", inputs, pads=pads, output_padding=extra, **window)


def _ints(*values: int) -> np.ndarray:
    return np.array(values, np.int64)
