"""Every BN's running mean and variance, and the moments of the step's batch."""

from collections.abc import Mapping

import numpy as np

from fusefleet.configs.graph import BatchNorm, Graph
from fusefleet.kernels.runtime.memory import allocate
from fusefleet.kernels.sinks import MOMENT_ROWS
from fusefleet.kernels.sources import padded


class Statistics:
    """In the order of the forward pass."""

    def __init__(self, graph: Graph) -> None:
        self._layers = [node for node in graph.nodes if isinstance(node, BatchNorm)]
        self.spans: dict[str, slice] = {}  # of `moments`, where a layer has [count, Σ y, Σ y²][padded channels]
        self._channels: dict[str, slice] = {}  # of `running`
        places, size, channels = [np.empty((MOMENT_ROWS, 0), int)], 0, 0
        for node in self._layers:
            count = node.shape[0]
            self.spans[node.name] = slice(size, size + MOMENT_ROWS * padded(count))
            self._channels[node.name] = slice(channels, channels + count)
            places.append(size + np.arange(MOMENT_ROWS)[:, None] * padded(count) + np.arange(count))
            size, channels = self.spans[node.name].stop, channels + count
        self._places, self._widths = np.hstack(places), np.array([node.shape[0] for node in self._layers], int)
        self._moving = np.array([not node.use_global_stats for node in self._layers], bool)
        self.moments = allocate(size, np.float64)
        self.running = np.zeros((2, channels), np.float32)
        self.batches = np.zeros(len(self._layers), np.int64)

    def running_of(self, layer: str) -> np.ndarray:
        """[mean, variance]"""
        return self.running[:, self._channels[layer]]

    def update(self, moments: np.ndarray) -> None:
        """Takes in `moments`, summed over all ranks and all parts of the batch."""
        self.batches += self._moving
        count, total, squares = moments[self._places]
        mean = total / np.maximum(count, 1)
        variance = np.maximum(squares - total * mean, 0) / np.maximum(count - 1, 1)
        batch = np.stack([mean, np.where(count > 1, variance, self.running[1])])
        factors = np.repeat(list(map(_factor, self._layers, self.batches.tolist())), self._widths)
        with np.errstate(over="ignore"):  # the guard reports it
            self.running[:] = self.running + factors * (batch - self.running)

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


def _factor(node: BatchNorm, batches: int) -> float:
    """The new batch's share in the running statistics. Debiased, the values that they started from have none."""
    if node.use_global_stats:
        return 0
    if node.debias:
        return node.momentum / (1 - (1 - node.momentum) ** batches) if 1 - node.momentum < 1 else 1 / batches
    return node.momentum
