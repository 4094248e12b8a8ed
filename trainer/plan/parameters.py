"""A model's weights and their gradients, in flat arrays whose layout is the same on every CPU."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from fusefleet.configs.errors import InputError
from fusefleet.configs.graph import Graph, Linear, Node, Parameter, Weighted, rows_for
from fusefleet.kernels.codegen.buffer import Buffer
from fusefleet.kernels.runtime.memory import allocate
from fusefleet.kernels.sources import padded
from fusefleet.trainer.plan.flow import Flow
from fusefleet.trainer.plan.statistics import Statistics


@dataclass(frozen=True)
class Slot:
    row: Parameter
    layer: str | None  # the first layer that uses it
    span: slice
    grid: tuple[int, ...]  # the same values as [filters, channels, *kernel], or a vector

    def within(self, span: slice) -> slice:
        return slice(max(span.start, self.span.start), min(span.stop, self.span.stop))

    def view(self, flat: np.ndarray) -> np.ndarray:
        """This tensor's part of `flat`, in PyTorch's order. In memory, weights are [*kernel, channels, filters]."""
        if len(self.grid) == 1:
            return flat[self.span]
        filters, channels, *kernel = self.grid
        return np.moveaxis(flat[self.span].reshape(*kernel, channels, filters), (-1, -2), (0, 1))


class Parameters:
    """Trainable parameters come first, in the order in which backward finishes them. Only they have gradients."""

    def __init__(self, graph: Graph, flow: Flow, statistics: Statistics) -> None:
        users: dict[str, tuple[str | None, tuple[int, ...]]] = {}
        for node in graph.nodes:
            for name in node.parameters:
                layer, grid = users.setdefault(name, (node.name, _grid(graph, node, name)))
                if grid != _grid(graph, node, name):
                    raise InputError(f"`{layer}` and `{node.name}` share `{name}`, but read it in different shapes")
        for row in graph.parameters:
            if row.name not in statistics:
                users.setdefault(row.name, (None, (math.prod(row.shape),)))
        self.slots: dict[str, Slot] = {}
        self._fixed = flow.fixed
        size = learning_size = 0
        for name in sorted(reversed(users), key=lambda name: name not in flow.uses):
            layer, grid = users[name]
            self.slots[name] = Slot(graph.table[name], layer, slice(size, size + math.prod(grid)), grid)
            size += padded(math.prod(grid))
            learning_size = size if name in flow.uses else learning_size
        self.learning = {name: slot for name, slot in self.slots.items() if name in flow.uses}
        self.weights, self.gradient = allocate(size), allocate(learning_size)
        self.buffers = {name: Buffer.over(self.weights[slot.span]) for name, slot in self.slots.items()}
        self.gradients = {name: Buffer.over(self.gradient[slot.span]) for name, slot in self.learning.items()}

    def write(self, tensors: Mapping[str, np.ndarray]) -> None:
        for name, slot in self.slots.items():
            slot.view(self.weights)[...] = 1 if name in self._fixed else np.reshape(tensors[name], slot.grid)

    def read(self) -> dict[str, np.ndarray]:
        return copies(self.slots, self.weights)


def _grid(graph: Graph, node: Node, name: str) -> tuple[int, ...]:
    """The shape in which a layer reads a parameter."""
    if not (isinstance(node, Weighted) and name == node.weight):
        return (math.prod(graph.table[name].shape),)
    source = graph[node.inputs[0]].shape
    return (node.shape[0], *source) if isinstance(node, Linear) else rows_for(node, source)[0].shape


def copies(slots: dict[str, Slot], flat: np.ndarray) -> dict[str, np.ndarray]:
    """A copy of each slot's tensor in `flat`, in PyTorch's layout."""
    return {name: slot.view(flat).copy().reshape(slot.row.shape) for name, slot in reversed(slots.items())}
