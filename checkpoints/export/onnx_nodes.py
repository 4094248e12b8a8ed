"""The ONNX form of each node of the graph, at inference. Every value is [N, C, H, W] or [N, C, D, H, W]."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

from fusefleet.configs import graph as ours
from fusefleet.configs.expressions import Expression, constant

_PRIMITIVES = {"select": "Where"}  # the other primitives have the same name in ONNX, capitalised


class OnnxWriter:
    """Collects ONNX nodes and constants. The names that it makes contain a slash, so none can be a layer's."""

    def __init__(self, tensors: Mapping[str, np.ndarray]) -> None:
        self.layer, self._tensors = "input", tensors
        self.nodes: list[NodeProto] = []
        self.constants: list[TensorProto] = []
        self._written: dict[tuple[str, tuple[int, ...]], str] = {}
        self._taken = {"image", "logits"}

    def add(self, op: str, inputs: Sequence[str | np.ndarray], **attributes: Any) -> str:
        name = f"{self.layer}/{op}_{len(self.nodes)}"
        names = [
            given if isinstance(given, str) else self._constant(f"{name}/{i}", given) for i, given in enumerate(inputs)
        ]
        self.nodes.append(helper.make_node(op, names, [name], name, **attributes))
        return name

    def tensor(self, name: str, *shape: int) -> str:
        """Adds a tensor in that shape as a constant. It keeps its name; each further shape gets a suffix."""
        value = self._tensors[name].reshape(shape)
        if (name, value.shape) not in self._written:
            own = f"{name}/{len(self.constants)}" if name in self._taken else name
            self._written[name, value.shape] = self._constant(own, value)
            self._taken.add(name)
        return self._written[name, value.shape]

    def _constant(self, name: str, value: np.ndarray) -> str:
        self.constants.append(numpy_helper.from_array(value, name))
        return name


def write_node(node: ours.AnyNode, inputs: list[str], source: ours.Shape, writer: OnnxWriter) -> str:
    """Adds the node's ONNX form and returns its output's name. `source` is the shape of its first input."""
    add, x, axes = writer.add, inputs[0], range(2, len(source) + 1)
    match node:
        case ours.Convolving():
            return _convolve(node, x, source, writer)
        case ours.Linear():
            product = add("Gemm", [add("Flatten", [x]), *_weights(node, source, writer)], transB=1)
            return add("Unsqueeze", [product, ints(*axes)])
        case ours.Pointwise():
            return _evaluate(node, inputs, writer)
        case ours.Norm():
            return _normalise(node, x, writer)
        case ours.Concat():
            return add("Concat", inputs, axis=1)
        case ours.Slice():
            return add("Slice", [x, ints(node.first), ints(node.first + node.shape[0]), ints(1)])
        case ours.Rearrange():
            x = add("Transpose", [add("Reshape", [x, ints(0, *node.view)])], perm=[0, *np.add(node.order, 1).tolist()])
            return add("Reshape", [x, ints(0, *node.shape)])
        case ours.Resize():
            return _resize(node, x, source, writer)
        case ours.Frame():
            return _frame(node, x, source, writer)
        case ours.Pool():
            return _pool(node, x, source, writer)
        case ours.AdaptiveMaxPool():
            for axis in axes:
                starts, ends = _spans(source[axis - 1], node.shape[axis - 1])
                windows = np.minimum(starts[:, None] + np.arange((ends - starts).max()), ends[:, None] - 1)
                x = add("ReduceMax", [add("Gather", [x, windows], axis=axis)], axes=[axis + 1], keepdims=0)
            return x
        case ours.ChannelPool():
            return add("ReduceMax" if node.kind == "max" else "ReduceMean", [x], axes=[1])
    raise TypeError(f"no ONNX form of {type(node).__name__}")


def ints(*values: int) -> np.ndarray:
    return np.array(values, np.int64)


def _weights(node: ours.Weighted, source: ours.Shape, writer: OnnxWriter) -> list[str]:
    return [writer.tensor(row.name, *row.shape) for row in ours.rows_for(node, source)]


def _by_channel(name: str, node: ours.Node, writer: OnnxWriter) -> str:
    return writer.tensor(name, -1, *ours.single_pixel(node.shape))


def _evaluate(node: ours.Pointwise, inputs: list[str], writer: OnnxWriter) -> str:
    @cache
    def value(term: Expression) -> Any:
        match term.op:
            case "input":
                return inputs[int(term.value)]
            case "parameter":
                return _by_channel(term.name, node, writer)
            case "constant":
                return np.array(term.value, np.float32)
            case "drop":
                return value(term.args[0])
            case "max" if term.args[1] == constant(0):  # runtimes fuse a Relu into a conv, but not a Max
                return writer.add("Relu", [value(term.args[0])])
        return writer.add(_PRIMITIVES.get(term.op, term.op.capitalize()), [value(arg) for arg in term.args])

    return value(node.expression)


def _normalise(node: ours.Norm, x: str, writer: OnnxWriter) -> str:
    add, channels, weight = writer.add, node.shape[0], None if node.fix_gamma else node.weight
    if node.running:
        gamma = writer.tensor(weight, -1) if weight else np.ones(channels, np.float32)
        beta = writer.tensor(node.bias, -1) if node.bias else np.zeros(channels, np.float32)
        statistics = (writer.tensor(name, -1) for name in (node.running.mean, node.running.variance))
        return add("BatchNormalization", [x, gamma, beta, *statistics], epsilon=float(node.eps))
    if node.over == "sample":
        grouped, ones = add("Reshape", [x, ints(0, node.groups, -1)]), np.ones(node.groups, np.float32)
        x = add("InstanceNormalization", [grouped, ones, 0 * ones], epsilon=float(node.eps))
        x = add("Reshape", [x, ints(0, *node.shape)])
    else:
        axes = [1] if node.over == "pixel" else [0, *range(2, len(node.shape) + 1)]
        x = add("Sub", [x, add("ReduceMean", [x], axes=axes)])
        variance = add("ReduceMean", [add("Mul", [x, x])], axes=axes)
        x = add("Div", [x, add("Sqrt", [add("Add", [variance, np.array(node.eps, np.float32)])])])
    x = add("Mul", [x, _by_channel(weight, node, writer)]) if weight else x
    return add("Add", [x, _by_channel(node.bias, node, writer)]) if node.bias else x


def _convolve(node: ours.Convolving, x: str, source: ours.Shape, writer: OnnxWriter) -> str:
    inputs, (low, high) = [x, *_weights(node, source, writer)], np.transpose(node.padding)
    window = {"kernel_shape": node.kernel, "strides": node.stride, "dilations": node.dilation, "group": node.groups}
    if isinstance(node, ours.Conv):
        return writer.add("Conv", inputs, pads=[*low.tolist(), *high.tolist()], **window)
    whole = (np.array(source[1:]) - 1) * node.stride + (np.array(node.kernel) - 1) * node.dilation + 1
    high = whole - low - node.shape[1:]  # what is cut from the far edge; where that is negative, it is added
    pads, extra = [*low.tolist(), *np.maximum(high, 0).tolist()], np.maximum(-high, 0).tolist()
    return writer.add("ConvTranspose", inputs, pads=pads, output_padding=extra, **window)


def _resize(node: ours.Resize, x: str, source: ours.Shape, writer: OnnxWriter) -> str:
    add, ratios = writer.add, np.divide(node.shape[1:], source[1:])
    if node.mode == "area":
        *deep, rows, columns = map(_averages, source[1:], node.shape[1:])
        x = add("MatMul", [rows, add("MatMul", [x, np.ascontiguousarray(columns.T)])])
        for planes in deep:
            x = add("MatMul", [planes, add("Reshape", [x, ints(0, 0, 0, -1)])])
            x = add("Reshape", [x, ints(0, *node.shape)])
        return x
    scale = node.scale if node.scale and not node.align_corners else None
    is_whole = scale is None and not (ratios % 1).any()
    scales = np.array([1, 1, *(scale or ratios)], np.float32)
    if node.mode.startswith("nearest"):
        if is_whole:
            return add("Resize", [x, "", scales], coordinate_transformation_mode="asymmetric", nearest_mode="floor")
        # The nearest pixel depends on float32 rounding, so the indices are computed here and not by the runtime.
        for axis in range(1, len(source)):
            step = np.float32(1 / scale[axis - 1]) if scale else np.float32(source[axis]) / np.float32(node.shape[axis])
            places = np.arange(node.shape[axis], dtype=np.float32) + np.float32(node.mode == "nearest-exact") / 2
            x = add("Gather", [x, np.minimum((places * step).astype(np.int64), source[axis] - 1)], axis=axis + 1)
        return x
    sizes = (
        ["", scales]
        if scale or is_whole
        else ["", "", add("Concat", [add("Shape", [x], end=2), ints(*node.shape[1:])], axis=0)]
    )
    corners = "align_corners" if node.align_corners else "half_pixel"
    return add("Resize", [x, *sizes], mode=node.mode.removeprefix("bi"), coordinate_transformation_mode=corners)


def _spans(size: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Where each of adaptive pooling's windows starts and ends."""
    return np.arange(count) * size // count, -(-np.arange(1, count + 1) * size // count)


def _averages(size: int, count: int) -> np.ndarray:
    starts, ends = (bound[:, None] for bound in _spans(size, count))
    return (((starts <= np.arange(size)) & (np.arange(size) < ends)) / (ends - starts)).astype(np.float32)


def _frame(node: ours.Frame, x: str, source: ours.Shape, writer: OnnxWriter) -> str:
    if node.outside != "zeros":
        for axis, size in enumerate(source[1:]):
            x = writer.add("Gather", [x, ints(*node.picks(axis, size))], axis=2 + axis)
        return x
    start = np.array(node.start)
    end = start + (np.array(node.shape[1:]) - 1) * node.stride + 1
    before, after = np.maximum(-start, 0), np.maximum(end - source[1:], 0)
    if before.any() or after.any():
        x = writer.add("Pad", [x, ints(0, 0, *before, 0, 0, *after)])
    axes = ints(*range(2, len(source) + 1))
    return writer.add("Slice", [x, ints(*start + before), ints(*end + before), axes, ints(*node.stride)])


def _pool(node: ours.Pool, x: str, source: ours.Shape, writer: OnnxWriter) -> str:
    low, high = np.transpose(node.padding)
    if node.kernel == source[1:] and max(node.shape[1:]) == 1 and not low.any():
        return writer.add("GlobalMaxPool" if node.kind == "max" else "GlobalAveragePool", [x])
    # Runtimes disagree about `ceil_mode`, so the last window's overhang is written as padding.
    reach = (np.array(node.shape[1:]) - 1) * node.stride + node.kernel - low - source[1:]
    pads = [*low.tolist(), *np.maximum(reach, np.minimum(high, np.subtract(node.kernel, 1))).tolist()]
    window = {"kernel_shape": node.kernel, "strides": node.stride, "pads": pads}
    if node.kind == "max":
        return writer.add("MaxPool", [x], **window)
    x = writer.add("AveragePool", [x], count_include_pad=int(node.count_padding), **window)
    if node.count_padding and (overhang := np.maximum(reach - high, 0)).any():
        factors = np.ones(node.shape[1:], np.float32)
        for axis, (taps, past) in enumerate(zip(node.kernel, overhang, strict=True)):
            np.moveaxis(factors, axis, 0)[-1] *= taps / (taps - past)
        x = writer.add("Mul", [x, factors])
    return x
