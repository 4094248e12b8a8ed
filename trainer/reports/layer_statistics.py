"""The extremes, the mean and the norm of each layer's output, weights and gradients."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from fusefleet.comms.fleet import Fleet
from fusefleet.configs.events import LayerStats
from fusefleet.kernels.codegen.kernel import Buffer, with_buffers
from fusefleet.kernels.runtime.pool import Pool
from fusefleet.kernels.runtime.program import Program
from fusefleet.kernels.summary import Summary
from fusefleet.trainer.plan.builder import Builder
from fusefleet.trainer.plan.calls import Call


class LayerStatistics:
    """Most outputs are never stored, so a second program evaluates each while what it is made of is still live."""

    def __init__(self, pool: Pool, builder: Builder, calls: Sequence[Call], program: Program) -> None:
        self._parameters, self._outputs = builder.parameters, builder.outputs
        self._results = np.zeros((len(self._outputs), pool.threads, 4))
        kernels = [
            Summary(with_buffers(value, program.bound), Buffer.over(results))
            for (_, value), results in zip(self._outputs.values(), self._results, strict=True)
        ]
        self._program = Program(pool, kernels)
        self._places = np.searchsorted([call.order for call in calls], [tasks for tasks, _ in self._outputs.values()])

    def probes(self, count: int) -> list[tuple[int, Callable[[], None]]]:
        """What to do before which call of the step."""
        return [(int(place), partial(self._program.run, count, i, i + 1)) for i, place in enumerate(self._places)]

    def report(self, step: int, count: int, scale: float, fleet: Fleet | None) -> tuple[LayerStats, ...]:
        """Over all ranks, after the probes have run and the gradients have arrived."""
        mine = [count, self._results.tolist()]
        counts, results = zip(*(fleet.all_gather(mine) if fleet else [mine]), strict=True)
        tensors: dict[str, dict[str, dict[str, float]]] = {}
        for (layer, (_, value)), parts in zip(self._outputs.items(), np.hstack(results), strict=True):
            low, high, total, squares = parts.T
            size = sum(counts) * math.prod(value.shape)
            tensors[layer] = {"output": _figures(low.min(), high.max(), total.sum() / size, squares.sum())}
        parameters = self._parameters
        for name, slot in reversed(parameters.slots.items()):
            own, kind = tensors[slot.node.name], name.rpartition(".")[2]
            own[kind] = _of_array(parameters.weights[slot.span])
            if name in parameters.learning:
                own[f"{kind}.grad"] = _of_array(parameters.gradient[slot.span], scale)
        return tuple(LayerStats(step=step, layer=layer, tensors=own) for layer, own in tensors.items())


def _of_array(values: np.ndarray, scale: float = 1) -> dict[str, float]:
    wide = values.astype(np.float64) * scale
    return _figures(wide.min(), wide.max(), wide.mean(), np.square(wide).sum())


def _figures(low: float, high: float, mean: float, squares: float) -> dict[str, float]:
    return {"min": float(low), "max": float(high), "mean": float(mean), "norm": math.sqrt(squares)}
