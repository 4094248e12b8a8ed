"""Finds the nodes that bring a node's elements into another order: slices, crops, shuffles and the like."""

import math
from typing import TYPE_CHECKING

import torch

from fusefleet.configs.graph import Concat, Frame, Node, Rearrange, Resize, Shape, Slice
from fusefleet.pytorch.layout import BATCH, Misplaced, ravel, unravel

if TYPE_CHECKING:
    from fusefleet.pytorch.builder import GraphBuilder

_MAX_SLICES = 16  # channels in more pieces than this are picked by a 1×1 conv


def gather(graph: "GraphBuilder", node: Node, index: torch.Tensor, shape: Shape) -> Node:
    """A node of `shape` that holds the elements of `node` which `index` selects. The index broadcasts."""
    size, own = math.prod(node.shape), index[0]
    if len(index) != BATCH or own.max() >= size or not torch.equal(index[1], own + size):
        raise Misplaced("it mixes the samples of a batch")
    own = own.expand(shape[0], *own.shape[1:])
    lines = (own[tuple(slice(None if axis == one else 1) for one in range(own.ndim))] for axis in range(own.ndim))
    parts = [unravel(line, node.shape)[1 + axis] for axis, line in enumerate(lines)]
    is_separable = torch.equal(ravel(parts, node.shape[1:]), own)
    if is_separable and own.shape == node.shape and torch.equal(own.flatten(), torch.arange(size, dtype=own.dtype)):
        found = node
    elif own.numel() == size and (permutation := _as_permutation(own.flatten())):
        found = graph.add_once(Rearrange, node, own.shape, view=permutation[0], order=permutation[1])
    elif is_separable:
        found = _channels(graph, node, parts[0].flatten().tolist())
        found = _pixels(graph, found, [part.flatten().tolist() for part in parts[1:]])
    else:
        raise Misplaced("its input was rearranged in a way that no slice, crop or permutation gives")
    return found if found.shape == shape else graph.add_once(Resize, found, shape, mode="nearest")


def _as_permutation(index: torch.Tensor) -> tuple[tuple[int, ...], tuple[int, ...]] | None:
    """The `view` and `order` for which `arange(n).reshape(view).permute(order)` is `index`, if there are any."""
    axes: list[tuple[int, int]] = []  # (stride, length), from the last axis to the first
    rest = index
    while len(rest) > 1:
        steps = rest.diff()
        breaks = (steps != steps[0]).nonzero()
        axes.append((int(steps[0]), int(breaks[0]) + 1 if len(breaks) else len(rest)))
        rest = rest[:: axes[-1][1]]
    by_stride = sorted(axes, reverse=True)
    view, order = tuple(length for _, length in by_stride), tuple(map(by_stride.index, reversed(axes)))
    if math.prod(view) != len(index) or len(set(order)) != len(order):
        return None
    result = torch.arange(len(index), dtype=index.dtype).view(view).permute(order)
    return (view, order) if torch.equal(result.flatten(), index) else None


def _channels(graph: "GraphBuilder", node: Node, wanted: list[int]) -> Node:
    starts = [at for at, channel in enumerate(wanted) if not at or channel != wanted[at - 1] + 1]
    if len(starts) > _MAX_SLICES:
        return graph.mix(node, torch.eye(node.shape[0])[wanted])
    ends = [*starts[1:], len(wanted)]
    parts = [_slice(graph, node, wanted[start], end - start) for start, end in zip(starts, ends, strict=True)]
    return parts[0] if len(parts) == 1 else graph.add(Concat, parts, (len(wanted), *node.shape[1:]))


def _slice(graph: "GraphBuilder", node: Node, first: int, count: int) -> Node:
    if count == node.shape[0]:
        return node
    if isinstance(node, Concat):  # a slice within one of a concat's inputs is taken from that input
        start = 0
        for part in (graph.nodes[name] for name in node.inputs):
            if start <= first and first + count <= start + part.shape[0]:
                return _slice(graph, part, first - start, count)
            start += part.shape[0]
    return graph.add_once(Slice, node, (count, *node.shape[1:]), first=first)


def _pixels(graph: "GraphBuilder", node: Node, picks: list[list[int]]) -> Node:
    axes, shape = list(zip(picks, node.shape[1:], strict=True)), (node.shape[0], *map(len, picks))
    if all(len(own) % size == 0 and own == [at * size // len(own) for at in range(len(own))] for own, size in axes):
        return node if shape == node.shape else graph.add_once(Resize, node, shape, mode="nearest")
    start = tuple(own[0] for own in picks)
    stride = tuple((own[1] - own[0]) % size or 1 if len(own) > 1 else 1 for own, size in axes)
    walks = [[first + at * step for at in range(n)] for first, step, n in zip(start, stride, shape[1:], strict=True)]
    if any([at % size for at in walk] != own for walk, (own, size) in zip(walks, axes, strict=True)):
        raise Misplaced("its input's pixels were picked in an order that no crop, stride or roll gives")
    outside = "zeros" if walks == picks else "circular"
    if isinstance(node, Frame) and node.outside == outside == "zeros":  # as `x[:, :, ::2, ::2]` slices twice
        start = tuple(own + first * step for own, first, step in zip(node.start, start, node.stride, strict=True))
        stride = tuple(own * step for own, step in zip(node.stride, stride, strict=True))
        node = graph.nodes[node.inputs[0]]
    return graph.add_once(Frame, node, shape, start=start, stride=stride, outside=outside)
