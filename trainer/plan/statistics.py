"""Every BN's running mean and variance, and the moments of the step's batch."""

from collections import Counter
from collections.abc import Mapping

import numpy as np

from fusefleet.configs.graph import Graph, Norm, RunningTensors
from fusefleet.kernels.batch_norm_formulas import (
    batch_share,
    mean_and_variance,
    updated_running,
)
from fusefleet.kernels.runtime.memory import allocate
from fusefleet.kernels.sinks import MOMENT_ROWS
from fusefleet.kernels.sources import padded


class Statistics:
    """Laid out in forward order. A module that is called twice has two layers, but one set of running statistics."""

    def __init__(self, graph: Graph) -> None:
        layers = [node for node in graph.nodes if isinstance(node, Norm) and node.over == "batch"]
        self._table = graph.table
        self.spans: dict[str, slice] = {}  # of `moments`, where a layer has [count, Σ y, Σ y²][padded channels]
        self._rows: dict[str, slice] = {}  # of `running`, by the tensor's name
        self._counters = {row.name: i for i, row in enumerate(row for row in graph.parameters if row.dtype == "int64")}
        self.layers: dict[str, str] = {}  # by the tensor's name, the first layer that uses it
        size = values = 0
        for node in layers:
            self.spans[node.name] = slice(size, size := size + MOMENT_ROWS * padded(node.shape[0]))
            for name in (node.running.mean, node.running.variance) if node.running else ():
                if name not in self._rows:
                    self._rows[name], self.layers[name] = slice(values, values := values + node.shape[0]), node.name
        self.moments = allocate(size, np.float64)
        self.running = np.zeros(values, np.float32)
        self.batches = np.zeros(len(self._counters), np.int64)

        # All layers update their statistics at once, except that layers which share statistics take turns.
        turns: dict[int, list[tuple[Norm, RunningTensors]]] = {}
        calls: Counter[str] = Counter()
        for node in layers:
            if node.running and not node.use_global_stats:
                turns.setdefault(calls[node.running.mean], []).append((node, node.running))
                calls[node.running.mean] += 1
        self._turns = [(turn, np.hstack([self._places(*pair) for pair in turn])) for turn in turns.values()]

    def _places(self, node: Norm, running: RunningTensors) -> np.ndarray:
        """For each channel: where its three moments are, and then its running mean and variance."""
        starts = [self.spans[node.name].start + row * padded(node.shape[0]) for row in range(MOMENT_ROWS)]
        starts += [self._rows[name].start for name in (running.mean, running.variance)]
        return np.add.outer(starts, np.arange(node.shape[0]))

    def __getitem__(self, name: str) -> np.ndarray:
        return self.running[self._rows[name]]

    def __contains__(self, name: str) -> bool:
        return name in self._rows or name in self._counters

    def update(self, moments: np.ndarray, *, anew: bool = False) -> None:
        """Updates from `moments`, summed over all ranks and parts of the batch. `anew` discards the old values."""
        for number, (turn, places) in enumerate(self._turns, start=1):
            self.batches[[self._counters[running.count] for _, running in turn if running.count]] += not anew
            shares = [1 / number if anew else self._share(running) for _, running in turn]
            (count, total, squares), before = moments[places[:MOMENT_ROWS]], self.running[places[MOMENT_ROWS:]]
            mean, variance = mean_and_variance(total, squares, 1 / np.maximum(count, 1))
            factors = np.repeat(shares, [node.shape[0] for node, _ in turn])
            with np.errstate(over="ignore"):  # the guard reports it
                self.running[places[MOMENT_ROWS:]] = updated_running(
                    before, mean, np.maximum(variance, 0), count, factors
                )

    def write(self, tensors: Mapping[str, np.ndarray]) -> None:
        for name in self._rows:
            self[name][:] = np.ravel(tensors[name])
        self.batches[:] = [np.asarray(tensors.get(name, 0)).item() for name in self._counters]

    def read(self) -> dict[str, np.ndarray]:
        tensors = {name: self[name].copy() for name in self._rows}
        tensors |= {name: np.array(self.batches[index]) for name, index in self._counters.items()}
        return {name: tensors[name].reshape(row.shape) for name, row in self._table.items() if name in tensors}

    def _share(self, running: RunningTensors) -> float:
        batches = int(self.batches[self._counters[running.count]]) if running.debias and running.count else None
        return batch_share(running.momentum, batches)
