"""A graph, computed by PyTorch. It is how a conversion is checked against its module."""

from collections.abc import Callable, Mapping, Sequence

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
    """Each output, as [batch, channels, *size]. Dropout is off, and `training` updates no running statistics."""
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
            return y + _by_channel(state[node.bias], x) if node.bias else y
        case ours.Pointwise():
            return _evaluate(node.expression, inputs, state).expand(len(x), *node.shape)
        case ours.Norm():
            y = _normalise(node, x, state, training)
            y = y * _by_channel(state[node.weight], x) if node.weight else y
            return y + _by_channel(state[node.bias], x) if node.bias else y
        case ours.Concat():
            return torch.cat(list(inputs), 1)
        case ours.Slice():
            return x.narrow(1, node.first, channels)
        case ours.Rearrange():
            return x.reshape(-1, *node.view).permute(0, *(axis + 1 for axis in node.order)).reshape(-1, *node.shape)
        case ours.Resize():
            target = {"scale_factor": node.scale} if node.scale else {"size": size}
            mode = "trilinear" if node.mode == "bilinear" and len(size) == 3 else node.mode
            return functional.interpolate(x, mode=mode, align_corners=node.align_corners or None, **target)
        case ours.Frame():
            for axis in range(len(size)):
                picks = torch.tensor(node.picks(axis, x.shape[2 + axis]))
                x = x.index_select(2 + axis, picks.clamp(min=0)) * (picks >= 0).view(-1, *[1] * (len(size) - 1 - axis))
            return x
        case ours.Pool():
            return _pool(node, x)
        case ours.AdaptiveMaxPool():
            return _function("adaptive_max_pool", x)(x, size)
        case ours.ChannelPool():
            return x.amax(1, keepdim=True) if node.kind == "max" else x.mean(1, keepdim=True)
    raise TypeError(node)


def _by_channel(values: Tensor, x: Tensor) -> Tensor:
    return values.reshape(-1, *[1] * (x.ndim - 2))


def _function(name: str, x: Tensor) -> Callable[..., Tensor]:
    """The function of that name for `x`'s number of spatial axes, such as `conv2d` or `conv3d`."""
    return getattr(functional, f"{name}{x.ndim - 2}d")


def _pad(x: Tensor, margins: Sequence[ours.Pair], value: float = 0) -> Tensor:
    """A negative margin crops."""
    return functional.pad(x, [side for pair in reversed(margins) for side in pair], value=value)


def _to_size(x: Tensor, size: Sequence[int], value: float = 0) -> Tensor:
    """Pads or crops the far ends."""
    return _pad(x, [(0, new - old) for new, old in zip(size, x.shape[2:], strict=True)], value)


def _evaluate(expression: Expression, inputs: Sequence[Tensor], state: Mapping[str, Tensor]) -> Tensor:
    match expression.op:
        case "input":
            return inputs[int(expression.value)]
        case "parameter":
            return _by_channel(state[expression.name], inputs[0])
        case "constant":
            return inputs[0].new_tensor(expression.value)
    return _PRIMITIVES[expression.op](*(_evaluate(arg, inputs, state) for arg in expression.args))


def _convolve(node: ours.Convolving, x: Tensor, weight: Tensor) -> Tensor:
    window = {"stride": node.stride, "dilation": node.dilation, "groups": node.groups}
    if isinstance(node, ours.Conv):
        return _function("conv", x)(_pad(x, node.padding), weight, **window)
    whole = [low + size for (low, _), size in zip(node.padding, node.shape[1:], strict=True)]
    y = _to_size(_function("conv_transpose", x)(x, weight, **window), whole)
    return _pad(y, [(-low, 0) for low, _ in node.padding])


def _normalise(node: ours.Norm, x: Tensor, state: Mapping[str, Tensor], training: bool) -> Tensor:
    grouped = x.reshape(len(x), node.groups, -1) if node.over == "sample" else x
    if node.running and (node.use_global_stats or not training):
        mean, variance = (_by_channel(state[name], x) for name in (node.running.mean, node.running.variance))
    else:
        axes = {"batch": (0, *range(2, x.ndim)), "sample": (2,), "pixel": (1,)}[node.over]
        variance, mean = torch.var_mean(grouped, axes, correction=0, keepdim=True)
    return ((grouped - mean) / torch.sqrt(variance + node.eps)).reshape(x.shape)


def _pool(node: ours.Pool, x: Tensor) -> Tensor:
    axes = zip(node.shape[1:], node.stride, node.kernel, strict=True)
    reach = [(count - 1) * step + size for count, step, size in axes]

    def padded(values: Tensor, within: float, past: float) -> Tensor:
        return _to_size(_pad(values, node.padding, within), reach, past)

    if node.kind == "max":
        return _function("max_pool", x)(padded(x, -torch.inf, -torch.inf), node.kernel, node.stride)
    counted = padded(torch.ones_like(x[:1, :1]), node.count_padding, 0)
    sums, counts = (_function("avg_pool", x)(one, node.kernel, node.stride) for one in (padded(x, 0, 0), counted))
    return sums / counts
