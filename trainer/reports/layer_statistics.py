"""The extremes, the mean and the norm of each layer's output, weights and gradients."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from fusefleet.comms.fleet import Fleet
from fusefleet.configs.events import LayerStats
from fusefleet.kernels.codegen.buffer import Buffer
from fusefleet.kernels.codegen.kernel import with_buffers
from fusefleet.kernels.runtime.pool import ThreadPool
from fusefleet.kernels.runtime.program import Program
from fusefleet.kernels.summary import FIGURES, Summary
from fusefleet.trainer.plan.builder import laid_out
from fusefleet.trainer.plan.calls import Call, Plan
from fusefleet.trainer.plan.epilogues import Timeline, leaves
from fusefleet.trainer.plan.model import ModelState


class LayerStatistics:
    """Most outputs are never stored, so a second program evaluates each one while its operands are still live."""

    def __init__(
        self, pool: ThreadPool, model: ModelState, plan: Plan, calls: Sequence[Call], program: Program
    ) -> None:
        self._parameters, self._shapes = model.parameters, {name: model.graph[name].shape for name in plan.values}
        self._results = np.zeros((len(plan.values), pool.threads, FIGURES))
        kernels = [
            Summary(with_buffers(plan.values[name], program.bound), laid_out(shape), Buffer.over(results))
            for (name, shape), results in zip(self._shapes.items(), self._results, strict=True)
        ]
        self._program, timeline = Program(pool, kernels), Timeline(plan.tasks)
        made = [max(map(timeline.maker, leaves(value))) for value in plan.values.values()]
        self._places = np.searchsorted([call.order for call in calls], made, side="right")

    def faults(self, count: int, place: int) -> Iterator[tuple[str, bool, int]]:
        """The layers that are complete just before a call and not finite: (name, whether it has a NaN, how many)."""
        for index, layer in enumerate(self._shapes):
            if self._places[index] == place:
                self._program.run(count, index, index + 1)
                squares, faults = self._results[index, :, -2:].sum(0)
                if faults:
                    yield layer, bool(np.isnan(squares)), int(faults)

    def probes(self, count: int) -> list[tuple[int, Callable[[], None]]]:
        """Pairs of (call index, action): each action summarises a layer's output just before that call."""
        return [(int(place), partial(self._program.run, count, i, i + 1)) for i, place in enumerate(self._places)]

    def report(self, step: int, count: int, scale: float, fleet: Fleet | None) -> tuple[LayerStats, ...]:
        """Collective. Each layer's statistics over all ranks, once the probes have run and the gradients arrived."""
        mine = [count, self._results.tolist()]
        counts, results = zip(*(fleet.all_gather(mine) if fleet else [mine]), strict=True)
        tensors: dict[str, dict[str, dict[str, float]]] = {}
        for (layer, shape), parts in zip(self._shapes.items(), np.hstack(results), strict=True):
            low, high, total, squares, _ = parts.T
            size = sum(counts) * math.prod(shape)
            tensors[layer] = {"output": _figures(low.min(), high.max(), total.sum() / size, squares.sum())}
        parameters = self._parameters
        for name, slot in reversed(parameters.slots.items()):
            if slot.layer is None:
                continue
            own, kind = tensors[slot.layer], name.rpartition(".")[2]
            own[kind] = _of_array(parameters.weights[slot.span])
            if name in parameters.learning:
                own[f"{kind}.grad"] = _of_array(parameters.gradient[slot.span], scale)
        return tuple(LayerStats(step=step, layer=layer, tensors=own) for layer, own in tensors.items())


def _of_array(values: np.ndarray, scale: float = 1) -> dict[str, float]:
    wide = values.astype(np.float64) * scale
    return _figures(wide.min(), wide.max(), wide.mean(), np.square(wide).sum())


def _figures(low: float, high: float, mean: float, squares: float) -> dict[str, float]:
    return {"min": float(low), "max": float(high), "mean": float(mean), "norm": math.sqrt(squares)}
