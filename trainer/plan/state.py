"""All that a model learns, in flat arrays whose layout is the same on every CPU."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from fusefleet.configs.graph import BatchNorm, Graph, Linear, tensor_shapes
from fusefleet.kernels.codegen.kernel import Buffer
from fusefleet.kernels.runtime.memory import allocate
from fusefleet.kernels.sinks import MOMENT_ROWS
from fusefleet.kernels.solver import Setting, Sgd
from fusefleet.kernels.sources import padded


@dataclass(frozen=True)
class _Slot:
    span: slice
    outside: tuple[int, ...]  # PyTorch's shape
    grid: tuple[int, ...]  # the same values as [filters, channels, height, width], or a vector

    def view(self, flat: np.ndarray) -> np.ndarray:
        """Weights lie as [height, width, channels, filters]; this is them in PyTorch's order."""
        if len(self.grid) == 1:
            return flat[self.span]
        filters, channels, height, width = self.grid
        return flat[self.span].reshape(height, width, channels, filters).transpose(3, 2, 0, 1)


class Parameters:
    """Weights, gradients and velocities, in the order in which backward finishes the gradients."""

    def __init__(self, graph: Graph, nesterov: bool) -> None:
        self._nesterov = nesterov
        self.slots: dict[str, _Slot] = {}
        shapes, size = tensor_shapes(graph), 0
        for node in reversed(graph.nodes):
            for name in (f"{node.name}.bias", f"{node.name}.weight"):
                if shape := shapes.get(name):
                    flattens = isinstance(node, Linear) and len(shape) == 2
                    grid = (shape[0], *graph[node.inputs[0]].shape) if flattens else shape
                    self.slots[name] = _Slot(slice(size, size + math.prod(shape)), shape, grid)
                    size += padded(math.prod(shape))
        self.weights, self.gradient, self.velocity = (allocate(size) for _ in range(3))
        self.settings = allocate(len(Setting))
        self._updates = {name: self.update_of(slot.span) for name, slot in self.slots.items()}

    def __getitem__(self, name: str) -> Sgd:
        """A tensor's buffers, as the kernel that updates it."""
        return self._updates[name]

    def update_of(self, span: slice) -> Sgd:
        weights, gradient, velocity = (Buffer.over(a[span]) for a in (self.weights, self.gradient, self.velocity))
        return Sgd(weights.size, weights, gradient, velocity, Buffer.over(self.settings), self._nesterov)

    def write(self, flat: np.ndarray, tensors: Mapping[str, np.ndarray]) -> None:
        for name, slot in self.slots.items():
            slot.view(flat)[...] = np.reshape(tensors[name], slot.grid)

    def read(self, flat: np.ndarray) -> dict[str, np.ndarray]:
        return {name: slot.view(flat).copy().reshape(slot.outside) for name, slot in reversed(self.slots.items())}


class Statistics:
    """Every BN's running mean and variance, and the moments of the step's batch, in the order of the forward pass."""

    def __init__(self, graph: Graph) -> None:
        self._layers = [node for node in graph.nodes if isinstance(node, BatchNorm)]
        self.spans: dict[str, slice] = {}  # of `moments`, where a layer has [count, Σ y, Σ y²][padded channels]
        self._channels: dict[str, slice] = {}  # of `running`
        places, momenta, size, channels = [np.empty((MOMENT_ROWS, 0), int)], [np.empty(0)], 0, 0
        for node in self._layers:
            count = node.shape[0]
            self.spans[node.name] = slice(size, size + MOMENT_ROWS * padded(count))
            self._channels[node.name] = slice(channels, channels + count)
            places.append(size + np.arange(MOMENT_ROWS)[:, None] * padded(count) + np.arange(count))
            momenta.append(np.full(count, node.momentum))
            size, channels = self.spans[node.name].stop, channels + count
        self._places, self._momentum = np.hstack(places), np.hstack(momenta)
        self.moments = allocate(size, np.float64)
        self.running = np.zeros((2, channels), np.float32)
        self.batches = np.zeros(len(self._layers), np.int64)

    def running_of(self, layer: str) -> np.ndarray:
        """[mean, variance]"""
        return self.running[:, self._channels[layer]]

    def update(self) -> None:
        """Takes in the moments, which by now are sums over all ranks."""
        count, total, squares = self.moments[self._places]
        mean = total / count
        variance = np.maximum(squares - total * mean, 0) / np.maximum(count - 1, 1)
        batch = np.stack([mean, np.where(count > 1, variance, self.running[1])])
        with np.errstate(over="ignore"):  # the guard reports it
            self.running[:] = self.running + self._momentum * (batch - self.running)
        self.batches += 1

    def write(self, tensors: Mapping[str, np.ndarray]) -> None:
        for index, node in enumerate(self._layers):
            self.running_of(node.name)[:] = tensors[f"{node.name}.running_mean"], tensors[f"{node.name}.running_var"]
            self.batches[index] = tensors.get(f"{node.name}.num_batches_tracked", 0)

    def read(self) -> dict[str, np.ndarray]:
        tensors = {}
        for node, batches in zip(self._layers, self.batches, strict=True):
            mean, variance = self.running_of(node.name).copy()
            tensors[f"{node.name}.running_mean"], tensors[f"{node.name}.running_var"] = mean, variance
            tensors[f"{node.name}.num_batches_tracked"] = np.array(batches)
        return tensors
