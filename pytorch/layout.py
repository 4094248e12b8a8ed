"""Where each element of a PyTorch tensor lies in a node of the graph.

A node's output is always [batch, channels, *size], with the input's two or three spatial axes, but a module reshapes,
permutes and slices freely. So each traced tensor has an `index` of its own shape, which numbers the node's elements. An
operator that only moves elements is run on the index. One that computes reads from the index what each axis means.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

import torch

from fusefleet.configs.graph import Node, Shape

BATCH = 2  # samples that are traced; with one, the batch's axis could not be told from any other of length 1
N, C = 0, 1  # an axis's role is the node axis that it maps to: batch, channels, or from 2 on a spatial axis


class Unsupported(Exception):
    """This use of an operator cannot be expressed in the graph. The message, which may be empty, says why."""


class Misplaced(Unsupported):
    """The operator is supported, but not on a tensor with this layout."""


@lru_cache(maxsize=64)
def numbering(shape: Shape) -> torch.Tensor:
    """The index of a tensor that is laid out as its node is."""
    return torch.arange(BATCH * math.prod(shape), dtype=torch.int32).view(BATCH, *shape)


def unravel(index: torch.Tensor, shape: Shape) -> tuple[torch.Tensor, ...]:
    """Each element's sample, channel and place along each spatial axis, in a node of this shape."""
    places = (index // math.prod(shape[axis + 1 :]) % size for axis, size in enumerate(shape))
    return index // math.prod(shape), *places


def ravel(coordinates: Sequence[torch.Tensor], shape: Shape) -> torch.Tensor:
    """The inverse of `unravel`. The coordinates broadcast."""
    index, *places = coordinates
    for place, size in zip(places, shape, strict=True):
        index = index * size + place
    return index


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

    @property
    def axes(self) -> int:
        """The number of spatial axes in the graph."""
        return len(self.node.shape) - 1

    @cached_property
    def is_plain(self) -> bool:
        return torch.equal(self.index, numbering(self.node.shape))

    @cached_property
    def coordinates(self) -> tuple[torch.Tensor, ...]:
        return unravel(self.index, self.node.shape)

    @cached_property
    def roles(self) -> list[frozenset[int]]:
        """For each axis, which of the node's coordinates change along it."""
        if self.is_plain:
            return [frozenset([role] * (size > 1)) for role, size in enumerate(self.shape)]
        return [
            frozenset(role for role, values in enumerate(self.coordinates) if varies(values, axis))
            for axis in range(len(self.shape))
        ]

    @cached_property
    def is_whole(self) -> bool:
        """Whether the tensor holds each of its node's elements exactly once."""
        return is_permutation(self.index, BATCH * math.prod(self.node.shape))


@dataclass(frozen=True, eq=False)
class ResultLayout:
    """Where the elements of a result go in a new node of `shape`. Its `index` holds each number once."""

    shape: Shape
    index: torch.Tensor

    @cached_property
    def is_plain(self) -> bool:
        return torch.equal(self.index, numbering(self.shape))

    def arrange(self, values: torch.Tensor) -> torch.Tensor:
        """Broadcasts `values` to the result's shape, and rearranges them as [batch, channels, *size].

        An axis along which they do not change has length 1.
        """
        if self.is_plain:
            arranged = values.reshape((1,) * (self.index.ndim - values.ndim) + tuple(values.shape))
        else:
            arranged = values.new_empty(self.index.numel())
            arranged[self.index.flatten().long()] = values.expand(self.index.shape).flatten()
            arranged = arranged.view(BATCH, *self.shape)
        for axis in range(arranged.ndim):
            arranged = arranged if varies(arranged, axis) else arranged.narrow(axis, 0, 1)
        return arranged


def varies(values: torch.Tensor, axis: int) -> bool:
    return values.shape[axis] > 1 and not torch.equal(values, values.narrow(axis, 0, 1).expand_as(values))


def is_permutation(index: torch.Tensor, count: int) -> bool:
    return index.numel() == count and bool(torch.bincount(index.flatten(), minlength=count).all())


def by_roles(shape: Sequence[int], roles: Sequence[int], axes: int) -> ResultLayout:
    """The layout in which axis i has the role `roles[i]`, in a node with `axes` spatial axes.

    Axes that share a role are merged in order.
    """
    sizes = [math.prod(size for size, own in zip(shape, roles, strict=True) if own == role) for role in range(2 + axes)]
    if sizes[N] != BATCH:
        raise Misplaced("it mixes the samples of a batch")
    order, node_shape = sorted(range(len(shape)), key=roles.__getitem__), tuple(sizes[C:])
    index = numbering(node_shape).view([shape[axis] for axis in order])
    return ResultLayout(node_shape, index.permute([order.index(axis) for axis in range(len(shape))]))


def by_position(shape: Sequence[int], axes: int) -> ResultLayout:
    """The layout that PyTorch's layers assume: batch, channels, then any spatial axes."""
    if not 1 <= len(shape) <= 2 + axes:
        raise Misplaced(f"its tensor has {len(shape)} axes")
    return by_roles(shape, range(len(shape)), axes)


def place(shape: Sequence[int], operands: Sequence[Traced]) -> ResultLayout:
    """For an elementwise result of `shape`: a layout that keeps its operands' channels and spatial axes apart."""
    axes = operands[0].axes
    roles: list[set[int]] = [set() for _ in shape]
    for operand in operands:
        for axis, own in enumerate(operand.roles, len(shape) - len(operand.shape)):
            roles[axis] |= own
    if all(len(own) <= 1 for own in roles):
        usual = range(len(shape)) if len(shape) == 2 + axes else (N, *[C] * len(shape))
        return by_roles(shape, [min(own, default=usual[axis]) for axis, own in enumerate(roles)], axes)
    for operand in operands:
        if operand.shape == tuple(shape) and any(len(own) > 1 for own in operand.roles):
            channels = {axis: size for axis, size in enumerate(shape) if operand.roles[axis] <= {C}}
            if found := _keeping_pixels(operand, channels):
                return found
            if operand.is_whole:  # the operand is only flattened, so its node's layout fits the result too
                return ResultLayout(operand.node.shape, operand.index)
    return by_position(shape, axes)


def place_channels(x: Traced, axis: int, channels: int) -> ResultLayout:
    """The layout for a tensor like `x` whose `axis` holds `channels` channels. The other axes index its pixels."""
    axis %= len(x.shape)
    shape = (*x.shape[:axis], channels, *x.shape[axis + 1 :])
    if x.is_plain and axis == C:
        return by_position(shape, x.axes)
    if x.roles[axis] <= {C} and (found := _keeping_pixels(x, {axis: channels})):
        return found
    if len(shape) > 2 + x.axes or axis == N:
        raise Misplaced("it does not work along the channels")
    others = iter((N, *range(2, len(shape))))
    return by_roles(shape, [C if one == axis else next(others) for one in range(len(shape))], x.axes)


def _keeping_pixels(x: Traced, channels: dict[int, int]) -> ResultLayout | None:
    """A layout that keeps the pixels of `x`'s node, and whose channels are the axes in `channels` (axis: length).

    None unless the other axes cover each of the node's pixels exactly once.
    """
    size, count, axes = x.node.shape[1:], math.prod(channels.values()), range(len(x.shape))
    first = tuple(slice(1 if axis in channels else None) for axis in axes)
    sample, _, *place = (values[first] for values in x.coordinates)
    if not is_permutation(ravel([sample, *place], size), BATCH * math.prod(size)):
        return None
    planes = torch.arange(count, dtype=torch.int32).view([channels.get(axis, 1) for axis in axes])
    return ResultLayout((count, *size), ravel([sample, planes, *place], (count, *size)))
