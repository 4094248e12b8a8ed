"""A model's weights and their gradients, in flat arrays whose layout is the same on every CPU."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from fusefleet.configs.graph import Graph, Linear, Node, tensor_shapes
from fusefleet.kernels.codegen.kernel import Buffer
from fusefleet.kernels.runtime.memory import allocate
from fusefleet.kernels.sources import padded
from fusefleet.trainer.plan.flow import Flow, has_fixed_gamma


@dataclass(frozen=True)
class Slot:
    node: Node
    span: slice
    outside: tuple[int, ...]  # PyTorch's shape
    grid: tuple[int, ...]  # the same values as [filters, channels, height, width], or a vector

    def within(self, span: slice) -> slice:
        return slice(max(span.start, self.span.start), min(span.stop, self.span.stop))

    def view(self, flat: np.ndarray) -> np.ndarray:
        """Weights lie as [height, width, channels, filters]; this is them in PyTorch's order."""
        if len(self.grid) == 1:
            return flat[self.span]
        filters, channels, height, width = self.grid
        return flat[self.span].reshape(height, width, channels, filters).transpose(3, 2, 0, 1)


class Parameters:
    """Those that learn come first, in the order in which backward finishes them. Only they have gradients."""

    def __init__(self, graph: Graph, flow: Flow) -> None:
        shapes, nodes = tensor_shapes(graph), {node.name: node for node in graph.nodes}
        named = [(f"{node.name}.{kind}", node) for node in reversed(graph.nodes) for kind in ("bias", "weight")]
        self.slots: dict[str, Slot] = {}
        size = learning_size = 0
        for name, node in sorted(named, key=lambda pair: pair[0] not in flow.tensors):
            if shape := shapes.get(name):
                flattens = isinstance(node, Linear) and len(shape) == 2
                grid = (shape[0], *nodes[node.inputs[0]].shape) if flattens else shape
                self.slots[name] = Slot(node, slice(size, size + math.prod(shape)), shape, grid)
                size += padded(math.prod(shape))
                learning_size = size if name in flow.tensors else learning_size
        self.learning = {name: slot for name, slot in self.slots.items() if name in flow.tensors}
        self.weights, self.gradient = allocate(size), allocate(learning_size)
        self.buffers = {name: Buffer.over(self.weights[slot.span]) for name, slot in self.slots.items()}
        self.gradients = {name: Buffer.over(self.gradient[slot.span]) for name, slot in self.learning.items()}

    def write(self, tensors: Mapping[str, np.ndarray]) -> None:
        for name, slot in self.slots.items():
            is_fixed = has_fixed_gamma(slot.node) and name.endswith(".weight")
            slot.view(self.weights)[...] = 1 if is_fixed else np.reshape(tensors[name], slot.grid)

    def read(self) -> dict[str, np.ndarray]:
        return copies(self.slots, self.weights)


def copies(slots: dict[str, Slot], flat: np.ndarray) -> dict[str, np.ndarray]:
    """In PyTorch's layouts."""
    return {name: slot.view(flat).copy().reshape(slot.outside) for name, slot in reversed(slots.items())}
