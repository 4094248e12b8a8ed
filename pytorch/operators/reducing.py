"""Sums, means and maxima along axes, and operators built from them: variance, vector norms and softmax."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import torch

from fusefleet.configs import expressions as ex
from fusefleet.configs.graph import ChannelPool, Pool
from fusefleet.pytorch.builder import GraphBuilder
from fusefleet.pytorch.layout import C, N, Traced, Unsupported, ravel
from fusefleet.pytorch.operators.table import converts
from fusefleet.pytorch.values import Value, move

Kind = Literal["mean", "sum", "max"]

_MAX_UNROLLED = 64  # the longest axis that may be reduced slice by slice


def reduce(graph: GraphBuilder, x: Value, dims: int | Iterable[int] | None, kind: Kind) -> Traced:
    """The reduced axes stay, with length 1."""
    if not isinstance(x, Traced):
        raise Unsupported("it reduces weights")
    x = graph.materialise(x)
    given = [dims] if isinstance(dims, int) else list(dims or range(len(x.shape)))
    axes = {axis % len(x.shape) for axis in given if x.shape[axis] > 1}
    count = math.prod(x.shape[axis] for axis in axes)
    if any(N in x.roles[axis] for axis in axes):
        raise Unsupported("it mixes the samples of a batch")
    kept = frozenset().union(*(roles for axis, roles in enumerate(x.roles) if axis not in axes))
    pooled = {axis for axis in axes if not x.roles[axis] & kept}
    x = _pool(graph, x, pooled, "max" if kind == "max" else "avg")
    for axis in axes - pooled:
        count //= x.shape[axis]
        length, x = x.shape[axis], _unroll(graph, x, axis, kind)
        x = graph.apply("multiply", lambda a, n=length: a * (1 / n), x) if kind == "mean" else x
    return graph.apply("multiply", lambda a: a * count, x) if kind == "sum" and count > 1 else x


def _pool(graph: GraphBuilder, x: Traced, axes: set[int], kind: str) -> Traced:
    """Reduces by pooling. The `axes` must together make up all of the node's channels, or whole spatial axes."""
    roles, node = frozenset().union(*(x.roles[axis] for axis in axes)), x.node
    shape = tuple(1 if role in roles else size for role, size in enumerate(node.shape, C))
    if roles - {C}:
        window = tuple(old // new for old, new in zip(node.shape[1:], shape[1:], strict=True))
        node = graph.add(Pool, [node], (node.shape[0], *shape[1:]), kind=kind, kernel=window, stride=window)
    if C in roles:
        node = graph.add(ChannelPool, [node], shape, kind=kind)
    first = tuple(slice(1 if axis in axes else None) for axis in range(len(x.shape)))
    sample, *place = Traced(x.node, x.index[first]).coordinates
    return Traced(node, ravel([sample, *(at % size for at, size in zip(place, shape, strict=True))], shape))


def _unroll(graph: GraphBuilder, x: Traced, axis: int, kind: Kind) -> Traced:
    """Reduces slice by slice, along an axis that pooling cannot handle, such as a part of the channels."""
    if x.shape[axis] > _MAX_UNROLLED:
        raise Unsupported("it is along a part of the channels or the pixels")
    total, *rest = (Traced(x.node, part) for part in x.index.split(1, axis))
    for part in rest:
        total = graph.apply(
            *(("maximum", ex.maximum) if kind == "max" else ("add", ex.Expression.__add__)), total, part
        )
    return total


def _shaped(x: Value, result: torch.Tensor) -> Value:
    return move(x, lambda index: index.reshape(result.shape))


@converts("mean", "sum")
def add_up(graph: GraphBuilder, name: Kind, x: Value, result: torch.Tensor, dim: Sequence[int] | None = None) -> Value:
    return _shaped(reduce(graph, x, dim, name), result)


@converts("amax", "max", "amin", "min")
def extreme(graph: GraphBuilder, name: str, x: Value, result: Any, dim: Any = None, other: Value = None) -> Value:
    if other is not None:
        return graph.apply(f"{name}imum", ex.maximum if name == "max" else ex.minimum, x, other)

    def signed(value: Value) -> Value:
        return value if name.endswith("max") else graph.apply("neg", ex.Expression.__neg__, value)

    found = signed(reduce(graph, signed(x), dim, "max"))
    if isinstance(result, torch.Tensor):
        return _shaped(found, result)
    return _shaped(found, result[0]), Unsupported("its indices are used")


@converts("var", "std", "var_mean", "std_mean")
def spread(
    graph: GraphBuilder,
    name: str,
    x: Value,
    result: Any,
    dim: Any = None,
    unbiased: bool = True,
    correction: Any = None,
) -> Value:
    mean = reduce(graph, x, dim, "mean")
    squares = reduce(graph, graph.apply("square", lambda a, b: (a - b) * (a - b), x, mean), dim, "mean")
    count = math.prod(x.shape) // math.prod(mean.shape)
    if (free := count - (unbiased if correction is None else correction)) <= 0:
        raise Unsupported("it is of a single value")
    found = squares if free == count else graph.apply("multiply", lambda a: a * (count / free), squares)
    found = graph.apply("sqrt", _root, found) if name.startswith("std") else found
    return (_shaped(found, result[0]), _shaped(mean, result[1])) if name.endswith("mean") else _shaped(found, result)


@converts("linalg_vector_norm", "norm")
def length(
    graph: GraphBuilder, x: Value, result: torch.Tensor, dim: Any = None, ord: Any = None, p: Any = None
) -> Value:
    order = next(given for given in (ord, p, 2) if given is not None)
    if order == 1:
        return _shaped(reduce(graph, graph.apply("abs", ex.absolute, x), dim, "sum"), result)
    if order != 2:
        raise Unsupported(f"it is of order {order}")
    squares = reduce(graph, graph.apply("square", lambda a: a * a, x), dim, "sum")
    return _shaped(graph.apply("sqrt", _root, squares), result)


def _root(x: ex.Expression) -> ex.Expression:
    """A square root whose gradient at 0 is 0, as in PyTorch's norms."""
    return ex.select(x > 0, ex.sqrt(ex.select(x > 0, x, 1)), 0)


@converts("softmax", "log_softmax")
def softmax(graph: GraphBuilder, name: Literal["softmax", "log_softmax"], x: Value, dim: int) -> Value:
    top = graph.detach(reduce(graph, x, dim, "max"))
    x = graph.materialise(x)
    powers = graph.apply("exp", lambda a, b: ex.exp(a - b), x, top)
    total = reduce(graph, powers, dim, "sum")
    if name == "softmax":
        y = graph.apply(name, lambda a, b: a / b, powers, total)
    else:
        y = graph.apply(name, lambda a, b, c: a - b - ex.log(c), x, top, total)
    if x.roles[dim] == {C} and x.shape[dim] == x.node.shape[0] and torch.equal(x.index, y.index):
        graph.logits_of[y.node.name] = name, x.node
    return y
