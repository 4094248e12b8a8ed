"""Operators that move elements and compute nothing: views, slices, joins and copies."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from fusefleet.configs.graph import Concat, Node
from fusefleet.pytorch.builder import GraphBuilder
from fusefleet.pytorch.layout import ResultLayout, Traced, Unsupported, place_channels
from fusefleet.pytorch.operators.table import converts
from fusefleet.pytorch.values import Mask, Value, learns, move


@converts("view", "_unsafe_view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze")
def reshape(graph: GraphBuilder, x: Value, result: torch.Tensor, dtype: Any = None) -> Value:
    if dtype is not None:
        raise Unsupported("it reads the bits as another type")
    is_regrouped = [size for size in x.shape if size > 1] != [size for size in result.shape if size > 1]
    return move(_whole(graph, x) if is_regrouped else x, lambda index: index.reshape(result.shape))


def _whole(graph: GraphBuilder, x: Value) -> Value:
    """Gives a slice a node of its own before its axes are regrouped, since no single node can do both."""
    return graph.materialise(x) if isinstance(x, Traced) and not x.is_whole else x


def _materialised(graph: GraphBuilder, x: Value) -> Value:
    return graph.materialise(x) if isinstance(x, Traced) else x


@converts("permute", "transpose", "t", "expand")
def reorder(graph: GraphBuilder, x: Value, again: Callable[[torch.Tensor], torch.Tensor]) -> Value:
    return move(x, again)


@converts("slice", "select", "pixel_shuffle", "pixel_unshuffle", "channel_shuffle")
def cut(graph: GraphBuilder, x: Value, again: Callable[[torch.Tensor], torch.Tensor]) -> Value:
    return move(_materialised(graph, x), again)


@converts("index", "index_select", "repeat", "repeat_interleave", "roll", "flip")
def pick(graph: GraphBuilder, x: Value, again: Callable[[torch.Tensor], torch.Tensor]) -> Value:
    return _materialised(graph, cut(graph, x, again))


@converts("split", "split_with_sizes", "chunk", "unbind")
def split(graph: GraphBuilder, x: Value, result: Sequence[torch.Tensor], again: Callable[[torch.Tensor], Any]) -> Value:
    x = _materialised(graph, x)
    return [move(x, lambda index, part=part: again(index)[part]) for part in range(len(result))]  # type: ignore[misc]


@converts("contiguous", "clone", "alias", "to", "_to_copy", "type_as")
def same(graph: GraphBuilder, x: Value, result: torch.Tensor) -> Value:
    if not (result.is_floating_point() or isinstance(x, Mask | torch.Tensor)):
        raise Unsupported("it rounds to whole numbers")
    return x


@converts("copy")
def copy(graph: GraphBuilder, src: Value, result: torch.Tensor) -> Value:
    return move(src, lambda index: index.expand(result.shape))


@converts("detach")
def detach(graph: GraphBuilder, x: Value) -> Value:
    if learns(x):
        raise Unsupported("it takes a parameter without its gradient")
    return graph.detach(x) if isinstance(x, Traced) else x


@converts("cat")
def concatenate(graph: GraphBuilder, x: Sequence[Value], dim: int) -> Value:
    parts = [part for part in x if 0 not in part.shape]
    if (first := next((part for part in parts if isinstance(part, Traced)), None)) is None:
        raise Unsupported("it joins parameters")
    if len(parts) == 1:
        return first
    like = graph.node(first, place_channels(first, dim, first.shape[dim]))
    nodes = [_part(graph, part, place_channels(first, dim, part.shape[dim]), like) for part in parts]
    placement = place_channels(first, dim, sum(part.shape[dim] for part in parts))
    return Traced(graph.add(Concat, nodes, placement.shape), placement.index)


def _part(graph: GraphBuilder, part: Value, placement: ResultLayout, like: Node) -> Node:
    if not isinstance(part, torch.Tensor):
        return graph.node(part, placement)
    values = placement.arrange(part)
    if values.numel() != values.shape[1]:
        raise Unsupported("a constant in it differs between pixels or samples")
    channels = placement.shape[0]
    return graph.mix(like, torch.zeros(channels, like.shape[0]), values.flatten().expand(channels))


@converts("stack")
def stack(graph: GraphBuilder, x: Sequence[Value], dim: int) -> Value:
    parts = [move(part, lambda index: index[:, None]) if len(part.shape) == 1 else part for part in x]
    shape = (*x[0].shape[:1], len(x), *x[0].shape[1:])
    return move(concatenate(graph, parts, 1), lambda index: index.reshape(shape).movedim(1, dim))
