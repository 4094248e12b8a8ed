"""`compression: powersgd`: when it begins, and its part of a checkpoint."""

from collections.abc import Mapping

import numpy as np

from fusefleet.comms.fleet import Fleet
from fusefleet.comms.powersgd import PowerSgd
from fusefleet.kernels.runtime.pool import ThreadPool
from fusefleet.trainer.exchange.gradients import SummedGradients
from fusefleet.trainer.plan.buckets import Bucket
from fusefleet.trainer.plan.model import ModelState
from fusefleet.trainer.settings import EngineSettings


class LowRankGradients(SummedGradients):
    _reduction: PowerSgd

    def __init__(self, model: ModelState, pool: ThreadPool, fleet: Fleet, settings: EngineSettings) -> None:
        super().__init__(model, pool, fleet, settings)
        self._warmup, learning = settings.comms_warmup, model.parameters.learning
        names = {slot.span.start: name for name, slot in learning.items()}
        self._matrices = {names[matrix.span.start]: matrix for matrix in self._reduction.matrices}
        mine = [self._reduction.leads(chunk) for chunk in range(len(self._spans))]
        self._leads = np.array(fleet.all_gather(mine), bool)  # [ranks, chunks]

    def begin(self, step: int, is_last: bool) -> None:
        self._take_residual()
        self._reduction.turn(on=step > self._warmup)
        super().begin(step, is_last)

    def read(self) -> dict[str, np.ndarray]:
        """Each matrix's error on each rank, and its last factor."""
        tensors: dict[str, np.ndarray] = {}
        if (rows := self._residuals) is not None:
            for name, matrix in self._matrices.items():
                slot = self._model.parameters.learning[name]
                tensors[f"powersgd/error/{name}"] = np.stack([slot.view(row).reshape(slot.row.shape) for row in rows])
                tensors[f"powersgd/factor/{name}"] = matrix.q(rows[self._leads[:, matrix.chunk].argmax()]).copy()
        return tensors

    def _stored_residuals(self, tensors: Mapping[str, np.ndarray]) -> np.ndarray:
        """Only the errors' sum affects the weights, so on a different fleet the leading ranks split it evenly."""
        rows = np.zeros((self._fleet.size, self._reduction.residual.size), np.float32)
        for name, matrix in self._matrices.items():
            if (errors := tensors.get(f"powersgd/error/{name}")) is None:
                continue
            slot, leads = self._model.parameters.learning[name], self._leads[:, matrix.chunk]
            is_same_fleet = len(errors) == len(rows) and not errors[~leads].any()
            share = None if is_same_fleet else errors.sum(0, np.float64) / leads.sum()
            factor = tensors[f"powersgd/factor/{name}"][: len(matrix.start)]
            for rank in np.flatnonzero(leads):
                slot.view(rows[rank])[...] = np.reshape(errors[rank] if share is None else share, slot.grid)
                matrix.q(rows[rank])[: len(factor)] = factor
        return rows

    def _cut(self, bucket: Bucket) -> list[slice]:
        return [bucket.span]

    def _new_reduction(self, settings: EngineSettings) -> PowerSgd:
        parameters = self._model.parameters
        slots = ([parameters.learning[name] for name in bucket.members] for bucket in self.buckets)
        tensors = [[(slot.span, slot.grid[0]) for slot in own] for own in slots]
        return PowerSgd(self._fleet, parameters.gradient, self._spans, tensors, settings.comms.powersgd_rank)
