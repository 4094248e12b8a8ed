"""Convs and linear layers."""

from collections.abc import Sequence
from typing import Any

import torch

from fusefleet.configs.graph import Conv, ConvTranspose, Frame, Linear, Node, Pair, single_pixel
from fusefleet.pytorch.builder import GraphBuilder
from fusefleet.pytorch.layout import Traced, Unsupported, by_position, numbering, place_channels
from fusefleet.pytorch.operators.table import converts, per_axis
from fusefleet.pytorch.values import Stored, Value, move


@converts("conv1d", "conv2d", "conv3d")
def conv(
    graph: GraphBuilder,
    x: Value,
    weight: Value,
    bias: Value,
    stride: Sequence[int],
    padding: Any,
    dilation: Sequence[int],
    groups: int,
    result: torch.Tensor,
) -> Value:
    """A conv with fewer spatial axes than the graph runs along the first ones, and the others have length 1."""
    axes, placement, source = len(weight.shape) - 2, by_position(result.shape, graph.axes), graph.node(x)
    kernel, dilation = tuple(weight.shape[2:]), per_axis(dilation, axes)
    if isinstance(padding, str):
        totals = [(size - 1) * gap * (padding == "same") for size, gap in zip(kernel, dilation, strict=True)]
        margins = [(total // 2, total - total // 2) for total in totals]
    else:
        margins = [(side, side) for side in per_axis(padding, axes)]
    if not any(map(any, margins)):
        source, margins = _split_off_padding(graph, source)
    window = {"kernel": kernel, "stride": per_axis(stride, axes), "padding": tuple(margins), "dilation": dilation}
    rows = {"weight": graph.row(weight), "bias": graph.row(bias)}
    return Traced(graph.add(Conv, [source], placement.shape, groups=groups, **window, **rows), placement.index)


def _split_off_padding(graph: GraphBuilder, node: Node) -> tuple[Node, list[Pair]]:
    """If `node` only pads with zeros, returns its input and that padding, which a conv can apply at no cost."""
    if isinstance(node, Frame) and node.outside == "zeros" and max(node.stride) == 1:
        inner = graph.nodes[node.inputs[0]]
        sizes = zip(node.start, node.shape[1:], inner.shape[1:], strict=True)
        margins = [(-start, padded + start - size) for start, padded, size in sizes]
        if min(map(min, margins)) >= 0:
            return inner, margins
    return node, []


@converts("conv_transpose1d", "conv_transpose2d", "conv_transpose3d")
def conv_transpose(
    graph: GraphBuilder,
    x: Value,
    weight: Value,
    bias: Value,
    stride: Sequence[int],
    padding: Sequence[int],
    output_padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    result: torch.Tensor,
) -> Value:
    axes, placement = len(weight.shape) - 2, by_position(result.shape, graph.axes)
    stride, extra = per_axis(stride, axes), per_axis(output_padding, axes)
    # Output padding of a stride or more would change the matching conv's output size, so the excess reduces padding.
    sides = zip(per_axis(padding, axes), extra, stride, strict=True)
    margins = tuple((side, side - max(more - step + 1, 0)) for side, more, step in sides)
    if min(map(min, margins)) < 0:
        raise Unsupported("its output padding is not below its stride")
    window = {"kernel": tuple(weight.shape[2:]), "stride": stride, "dilation": per_axis(dilation, axes)}
    rows = {"weight": graph.row(weight), "bias": graph.row(bias)}
    node = graph.add(ConvTranspose, [graph.node(x)], placement.shape, padding=margins, groups=groups, **window, **rows)
    return Traced(node, placement.index)


@converts("convolution", "_convolution")
def either_conv(
    graph: GraphBuilder,
    x: Value,
    weight: Value,
    bias: Value,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
    result: torch.Tensor,
) -> Value:
    """The generic conv operator, which modules made by `torch.jit.trace` call."""
    if transposed:
        return conv_transpose(graph, x, weight, bias, stride, padding, output_padding, dilation, groups, result)
    return conv(graph, x, weight, bias, stride, padding, dilation, groups, result)


@converts("linear")
def linear(graph: GraphBuilder, x: Value, weight: Value, bias: Value = None) -> Value:
    if not isinstance(x, Traced) or isinstance(weight, Traced):
        raise Unsupported("it multiplies two matrices that both change")
    if len(weight.shape) != 2:
        raise Unsupported("its weight is not a matrix")
    features = weight.shape[0]
    kind: type[Conv | ConvTranspose]
    if isinstance(weight, Stored) and not weight.is_in_order and (stored := move(weight, torch.t)).is_in_order:
        kind, rows = ConvTranspose, {"weight": stored.name, "bias": graph.row(bias)}  # its weight is [in, out]
    else:
        kind, rows = Conv, {"weight": graph.row(weight), "bias": graph.row(bias)}
    if kind is Conv and len(x.shape) == 2 and len(x.index) == len(numbering(x.node.shape)):
        is_flattened = torch.equal(x.index.flatten(), numbering(x.node.shape).flatten())
        source = x.node if is_flattened else graph.node(x)
        node = graph.add(Linear, [source], (features, *single_pixel(source.shape)), **rows)
        return Traced(node, by_position((len(x.index), features), graph.axes).index)
    source, placement = graph.node(x, place_channels(x, -1, x.shape[-1])), place_channels(x, -1, features)
    return Traced(graph.add(kind, [source], placement.shape, **rows), placement.index)


@converts("matmul", "mm")
def matmul(graph: GraphBuilder, x: Value, other: Value = None, mat2: Value = None) -> Value:
    matrix = mat2 if other is None else other
    if isinstance(matrix, Traced) or len(matrix.shape) != 2:
        raise Unsupported("it is no linear layer, but a product of two tensors, as in attention")
    return linear(graph, x, move(matrix, torch.t))
