"""Where each element of a PyTorch tensor lies in a node of the graph.

A node's output is always [batch, channels, height, width], but a module reshapes, permutes and slices freely. So each
traced tensor has an `index` of its own shape, which numbers the node's elements. An operator that only moves elements
is simply run on the index. When an operator computes, the index says what its axes mean.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

import torch

from fusefleet.configs.graph import Node, Shape

BATCH = 2  # samples that are traced; with one, the batch's axis could not be told from any other of length 1
N, C, H, W = range(4)


class Unsupported(Exception):
    """This use of an operator has no form in the graph. The message says what about it, if that needs saying."""


class Misplaced(Unsupported):
    """The operator is supported, but not on a tensor that is laid out as this one is."""


@lru_cache(maxsize=64)
def numbering(shape: Shape) -> torch.Tensor:
    """The index of a tensor that is laid out as its node is."""
    return torch.arange(BATCH * math.prod(shape), dtype=torch.int32).view(BATCH, *shape)


@dataclass(frozen=True, eq=False)
class Traced:
    """A tensor that depends on the images."""

    node: Node
    index: torch.Tensor

    @classmethod
    def of(cls, node: Node) -> "Traced":
        return cls(node, numbering(node.shape))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.index.shape)

    @cached_property
    def is_plain(self) -> bool:
        return torch.equal(self.index, numbering(self.node.shape))

    @cached_property
    def coordinates(self) -> tuple[torch.Tensor, ...]:
        """Each element's sample, channel, row and column in the node."""
        channels, height, width = self.node.shape
        rows, planes = self.index // width, self.index // (height * width)
        return planes // channels, planes % channels, rows % height, self.index % width

    @cached_property
    def roles(self) -> list[frozenset[int]]:
        """For each axis, which of N, C, H and W change along it."""
        if self.is_plain:
            return [frozenset([role] * (size > 1)) for role, size in enumerate(self.shape)]
        return [
            frozenset(role for role, values in enumerate(self.coordinates) if varies(values, axis))
            for axis in range(len(self.shape))
        ]

    @cached_property
    def is_whole(self) -> bool:
        """Whether it holds each of the node's elements exactly once."""
        return is_permutation(self.index, BATCH * math.prod(self.node.shape))


@dataclass(frozen=True, eq=False)
class Placement:
    """Where the elements of a result go in a new node of `shape`. Its `index` holds each number once."""

    shape: Shape
    index: torch.Tensor

    @cached_property
    def is_plain(self) -> bool:
        return torch.equal(self.index, numbering(self.shape))

    def arrange(self, values: torch.Tensor) -> torch.Tensor:
        """`values`, broadcast as the result's operands are, as [batch, channels, height, width].

        An axis along which they do not change has length 1.
        """
        if self.is_plain:
            arranged = values.reshape((1,) * (4 - values.ndim) + tuple(values.shape))
        else:
            arranged = values.new_empty(self.index.numel())
            arranged[self.index.flatten().long()] = values.expand(self.index.shape).flatten()
            arranged = arranged.view(BATCH, *self.shape)
        for axis in range(4):
            arranged = arranged if varies(arranged, axis) else arranged.narrow(axis, 0, 1)
        return arranged


def varies(values: torch.Tensor, axis: int) -> bool:
    return values.shape[axis] > 1 and not torch.equal(values, values.narrow(axis, 0, 1).expand_as(values))


def is_permutation(index: torch.Tensor, count: int) -> bool:
    return index.numel() == count and bool(torch.bincount(index.flatten(), minlength=count).all())


def by_roles(shape: Sequence[int], roles: Sequence[int]) -> Placement:
    """Each axis has one role, and axes that share one are merged in order."""
    sizes = [math.prod(size for size, own in zip(shape, roles, strict=True) if own == role) for role in (N, C, H, W)]
    if sizes[N] != BATCH:
        raise Misplaced("it mixes the samples of a batch")
    order, node_shape = sorted(range(len(shape)), key=roles.__getitem__), (sizes[C], sizes[H], sizes[W])
    index = numbering(node_shape).view([shape[axis] for axis in order])
    return Placement(node_shape, index.permute([order.index(axis) for axis in range(len(shape))]))


def by_position(shape: Sequence[int]) -> Placement:
    """As PyTorch's layers read a tensor: batch, channels, then any rows and columns."""
    if not 1 <= len(shape) <= 4:
        raise Misplaced(f"its tensor has {len(shape)} axes")
    return by_roles(shape, (N, C, H, W)[: len(shape)])


def place(shape: Sequence[int], operands: Sequence[Traced]) -> Placement:
    """For an elementwise result of `shape`: a layout that keeps its operands' channels, rows and columns apart."""
    roles: list[set[int]] = [set() for _ in shape]
    for operand in operands:
        for axis, own in enumerate(operand.roles, len(shape) - len(operand.shape)):
            roles[axis] |= own
    if all(len(own) <= 1 for own in roles):
        usual = (N, C, H, W) if len(shape) == 4 else (N, *[C] * len(shape))
        return by_roles(shape, [min(own, default=usual[axis]) for axis, own in enumerate(roles)])
    for operand in operands:
        if operand.shape == tuple(shape) and any(len(own) > 1 for own in operand.roles):
            channels = {axis: size for axis, size in enumerate(shape) if operand.roles[axis] <= {C}}
            if found := _on_its_pixels(operand, channels):
                return found
            if operand.is_whole:  # flattened, so its own node's layout will do
                return Placement(operand.node.shape, operand.index)
    return by_position(shape)


def place_channels(x: Traced, axis: int, channels: int) -> Placement:
    """For a tensor like `x`, whose `axis` is to be the channels and has that many. The other axes are its pixels."""
    axis %= len(x.shape)
    shape = (*x.shape[:axis], channels, *x.shape[axis + 1 :])
    if x.is_plain and axis == C:
        return by_position(shape)
    if x.roles[axis] <= {C} and (found := _on_its_pixels(x, {axis: channels})):
        return found
    if len(shape) > 4 or axis == N:
        raise Misplaced("it does not work along the channels")
    others = iter((N, H, W))
    return by_roles(shape, [C if one == axis else next(others) for one in range(len(shape))])


def _on_its_pixels(x: Traced, channels: dict[int, int]) -> Placement | None:
    """With these axes, of these lengths, as the channels; if the others go once through all of its node's pixels."""
    (_, height, width), count, axes = x.node.shape, math.prod(channels.values()), range(len(x.shape))
    first = tuple(slice(1 if axis in channels else None) for axis in axes)
    sample, _, row, column = (values[first] for values in x.coordinates)
    if not is_permutation((sample * height + row) * width + column, BATCH * height * width):
        return None
    planes = torch.arange(count, dtype=torch.int32).view([channels.get(axis, 1) for axis in axes])
    return Placement((count, height, width), ((sample * count + planes) * height + row) * width + column)
