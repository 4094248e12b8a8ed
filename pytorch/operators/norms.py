"""Batch, instance, group, layer and RMS norms."""

from collections.abc import Sequence
from typing import Any

import torch

from fusefleet.configs.expressions import sqrt
from fusefleet.configs.graph import Norm, RunningTensors
from fusefleet.pytorch.builder import GraphBuilder
from fusefleet.pytorch.layout import ResultLayout, Traced, Unsupported, by_position, place_channels
from fusefleet.pytorch.operators.reducing import reduce
from fusefleet.pytorch.operators.table import converts
from fusefleet.pytorch.values import Formula, Stored, Value, move


@converts("batch_norm")
def batch_norm(
    graph: GraphBuilder,
    x: Value,
    weight: Value,
    bias: Value,
    running_mean: Value,
    running_var: Value,
    training: bool,
    momentum: float,
    eps: float,
) -> Value:
    running = None
    if running_mean is not None:
        if training and not all(isinstance(one, Stored) and one.is_in_order for one in (running_mean, running_var)):
            raise Unsupported("its running statistics are not in the state dict")
        is_own = training and getattr(graph.module, "running_mean", None) is running_mean.tensor
        is_average = is_own and getattr(graph.module, "momentum", momentum) is None
        running = RunningTensors(
            mean=str(graph.row(running_mean)),
            variance=str(graph.row(running_var)),
            count=graph.names.get(id(getattr(graph.module, "num_batches_tracked", None))) if is_own else None,
            momentum=0.0 if is_average else momentum,
            debias=is_average,
        )
    return _norm(graph, x, 1, weight, bias, eps=eps, running=running, use_global_stats=not training)


@converts("instance_norm")
def instance_norm(graph: GraphBuilder, x: Value, weight: Value, bias: Value, running_mean: Value, eps: float) -> Value:
    if running_mean is not None:
        raise Unsupported("it has `track_running_stats`")
    return _norm(graph, x, 1, weight, bias, eps=eps, over="sample", groups=x.shape[1])


@converts("group_norm")
def group_norm(graph: GraphBuilder, x: Value, num_groups: int, weight: Value, bias: Value, eps: float) -> Value:
    return _norm(graph, x, 1, weight, bias, eps=eps, over="sample", groups=num_groups)


@converts("layer_norm")
def layer_norm(
    graph: GraphBuilder, x: Value, normalized_shape: Sequence[int], weight: Value, bias: Value, eps: float
) -> Value:
    if len(normalized_shape) == 1:
        return _norm(graph, x, -1, weight, bias, eps=eps, over="pixel")
    if len(normalized_shape) < len(x.shape) - 2:
        raise Unsupported("it is over neither the channels, nor a whole map")
    groups = 1 if len(normalized_shape) == len(x.shape) - 1 else x.shape[1]
    return _affine(graph, _norm(graph, x, 1, None, None, eps=eps, over="sample", groups=groups), weight, bias)


@converts("rms_norm")
def rms_norm(graph: GraphBuilder, x: Value, normalized_shape: Sequence[int], weight: Value, eps: float | None) -> Value:
    mean = reduce(graph, graph.apply("square", lambda a: a * a, x), range(-len(normalized_shape), 0), "mean")
    floor = torch.finfo(torch.float32).eps if eps is None else eps
    return _affine(graph, graph.apply("rms_norm", lambda a, b: a / sqrt(b + floor), x, mean), weight, None)


def _norm(graph: GraphBuilder, x: Value, axis: int, weight: Value, bias: Value, **fields: Any) -> Value:
    if not isinstance(x, Traced):
        raise Unsupported("it normalises weights")
    placement: ResultLayout = by_position(x.shape, x.axes) if fields.get("over") == "sample" else _channels_at(x, axis)
    is_computed = isinstance(weight, Formula) or isinstance(bias, Formula)
    rows = {} if is_computed else {"weight": graph.row(weight), "bias": graph.row(bias)}
    y = Traced(graph.add(Norm, [graph.node(x, placement)], placement.shape, **rows, **fields), placement.index)
    if not is_computed:
        return y
    along = (-1, *[1] * (len(x.shape) - 1 - axis % len(x.shape)))
    return _affine(
        graph, y, *(None if one is None else move(one, lambda t: t.reshape(along)) for one in (weight, bias))
    )


def _channels_at(x: Traced, axis: int) -> ResultLayout:
    return place_channels(x, axis, x.shape[axis])


def _affine(graph: GraphBuilder, x: Value, weight: Value, bias: Value) -> Value:
    x = x if weight is None else graph.apply("multiply", lambda a, b: a * b, x, weight)
    return x if bias is None else graph.apply("add", lambda a, b: a + b, x, bias)
