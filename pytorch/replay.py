"""A graph, computed by PyTorch. It is how a conversion is checked against its module."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from fusefleet.configs import graph as ours
from fusefleet.configs.expressions import Expression

_PRIMITIVES = {
    **{name: getattr(torch, name) for name in ("add", "sub", "mul", "div", "less", "exp", "log", "sqrt", "erf")},
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "select": torch.where,
    "max": lambda a, b: torch.where(a > b, a, b),
    "clip": lambda x, low, high: functional.hardtanh(x, float(low), float(high)),
    "drop": lambda x: x,
}


def replay(graph: ours.Graph, state: Mapping[str, Tensor], images: Tensor, *, training: bool = False) -> list[Tensor]:
    """Each output, as [batch, channels, height, width]. Nothing is dropped, and training moves no statistics."""
    values = {"input": images}
    last_reader = {name: node.name for node in graph.nodes for name in node.inputs}
    kept = {output.node for output in graph.outputs}
    for node in graph.nodes[1:]:
        inputs = [values[name].detach() if node.stop_gradient else values[name] for name in node.inputs]
        values[node.name] = _compute(node, inputs, state, training)
        for name in {name for name in node.inputs if last_reader[name] == node.name} - kept:
            del values[name]
    return [values[output.node] for output in graph.outputs]


def _compute(node: ours.AnyNode, inputs: Sequence[Tensor], state: Mapping[str, Tensor], training: bool) -> Tensor:
    x, (channels, *size) = inputs[0], node.shape
    match node:
        case ours.Weighted():
            weight = state[node.weight].reshape(ours.rows_for(node, x.shape[1:])[0].shape)
            y = _convolve(node, x, weight) if isinstance(node, ours.Convolving) else x.flatten(1) @ weight.T
            y = y.reshape(-1, *node.shape)
            return y + state[node.bias].reshape(-1, 1, 1) if node.bias else y
        case ours.Pointwise():
            return _evaluate(node.expression, inputs, state).expand(len(x), *node.shape)
        case ours.Norm():
            y = _normalise(node, x, state, training)
            y = y * state[node.weight].reshape(-1, 1, 1) if node.weight else y
            return y + state[node.bias].reshape(-1, 1, 1) if node.bias else y
        case ours.Concat():
            return torch.cat(list(inputs), 1)
        case ours.Slice():
            return x.narrow(1, node.first, channels)
        case ours.Rearrange():
            return x.reshape(-1, *node.view).permute(0, *(axis + 1 for axis in node.order)).reshape(-1, *node.shape)
        case ours.Resize():
            target = {"scale_factor": node.scale} if node.scale else {"size": size}
            return functional.interpolate(x, mode=node.mode, align_corners=node.align_corners or None, **target)
        case ours.Frame():
            for axis in (0, 1):
                picks = torch.tensor(node.picks(axis, x.shape[2 + axis]))
                x = x.index_select(2 + axis, picks.clamp(min=0)) * (picks >= 0).view(-1, *[1] * (1 - axis))
            return x
        case ours.Pool():
            return _pool(node, x)
        case ours.AdaptiveMaxPool():
            return functional.adaptive_max_pool2d(x, size)
        case ours.ChannelPool():
            return x.amax(1, keepdim=True) if node.kind == "max" else x.mean(1, keepdim=True)
    raise TypeError(node)


def _evaluate(expression: Expression, inputs: Sequence[Tensor], state: Mapping[str, Tensor]) -> Tensor:
    match expression.op:
        case "input":
            return inputs[int(expression.value)]
        case "parameter":
            return state[expression.name].reshape(-1, 1, 1)
        case "constant":
            return inputs[0].new_tensor(expression.value)
    return _PRIMITIVES[expression.op](*(_evaluate(arg, inputs, state) for arg in expression.args))


def _convolve(node: ours.Convolving, x: Tensor, weight: Tensor) -> Tensor:
    (top, bottom), (left, right) = node.padding
    window = {"stride": node.stride, "dilation": node.dilation, "groups": node.groups}
    if isinstance(node, ours.Conv):
        return functional.conv2d(functional.pad(x, (left, right, top, bottom)), weight, **window)
    y = functional.conv_transpose2d(x, weight, **window)
    return functional.pad(y, (-left, node.shape[2] + left - y.shape[3], -top, node.shape[1] + top - y.shape[2]))


def _normalise(node: ours.Norm, x: Tensor, state: Mapping[str, Tensor], training: bool) -> Tensor:
    grouped = x.reshape(len(x), node.groups, -1) if node.over == "sample" else x
    if node.running and (node.use_global_stats or not training):
        mean, variance = (state[name].reshape(-1, 1, 1) for name in (node.running.mean, node.running.variance))
    else:
        axes = {"batch": (0, 2, 3), "sample": (2,), "pixel": (1,)}[node.over]
        variance, mean = torch.var_mean(grouped, axes, correction=0, keepdim=True)
    return ((grouped - mean) / torch.sqrt(variance + node.eps)).reshape(x.shape)


def _pool(node: ours.Pool, x: Tensor) -> Tensor:
    (top, bottom), (left, right) = node.padding
    reach = (
        (count - 1) * step + size for count, step, size in zip(node.shape[1:], node.stride, node.kernel, strict=True)
    )
    height, width = reach
    beyond = (0, width - x.shape[3] - left - right, 0, height - x.shape[2] - top - bottom)

    def padded(values: Tensor, within: float, past: float) -> Tensor:
        return functional.pad(functional.pad(values, (left, right, top, bottom), value=within), beyond, value=past)

    if node.kind == "max":
        return functional.max_pool2d(padded(x, -torch.inf, -torch.inf), node.kernel, node.stride)
    counted = padded(torch.ones_like(x[:1, :1]), node.count_padding, 0)
    sums, counts = (functional.avg_pool2d(one, node.kernel, node.stride) for one in (padded(x, 0, 0), counted))
    return sums / counts
