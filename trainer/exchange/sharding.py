"""`shard_update`: each rank gets the sum of only its share of the gradient, updates that, and sends out the weights."""

import itertools
from functools import partial

import numpy as np

from fusefleet.comms.fleet import Fleet
from fusefleet.comms.pipeline import Pipeline, Stages
from fusefleet.kernels.runtime.pool import ThreadPool
from fusefleet.kernels.runtime.program import Program
from fusefleet.trainer import guard
from fusefleet.trainer.exchange.gradients import SummedGradients
from fusefleet.trainer.exchange.trust import TrustRatios
from fusefleet.trainer.plan.model import ModelState
from fusefleet.trainer.settings import EngineSettings


class ShardedGradients(SummedGradients):
    """A chunk is updated when its sum has arrived, even in the middle of the next forward pass's kernels."""

    updates_in_forward = False

    def __init__(self, model: ModelState, pool: ThreadPool, fleet: Fleet, settings: EngineSettings) -> None:
        super().__init__(model, pool, fleet, settings)
        self._shares = [self._reduction.share(chunk) for chunk in range(len(self._spans))]
        updates = [model.solver.updates_within(share) for share in self._shares]
        self._firsts = [0, *itertools.accumulate(map(len, updates))]
        # Updates get their own pool: the rank's pool may be busy, with this very thread inside one of its kernels.
        self._updating = Program(ThreadPool(pool.compiler, 1), [update for own in updates for update in own])
        self._publishing = Pipeline(
            fleet, "weights", self._publish, lambda chunk: chunk not in self._summing.unfinished
        )

    def accept(self, step: int, lr: float, scale: float) -> None:
        super().accept(step, lr, scale)
        self._publishing.send(chunk for own in reversed(self._chunks) for chunk in own)

    def await_bucket(self, bucket: int) -> None:
        self._await(self._publishing, self._chunks[bucket])

    def await_all(self) -> None:
        super().await_all()
        self._await(self._publishing, range(len(self._spans)))

    def await_whole(self) -> None:
        self.await_all()
        self._make_whole(self._model.parameters.gradient)

    def check_update(self) -> None:
        self._raise_any_fault()

    def settle(self) -> None:
        self.await_all()
        self._model.solver.mark_done()
        self.check_update()
        for flat in self._model.solver.averages.values():
            self._make_whole(flat)
        super().settle()

    def _prepare_update(self) -> None:
        """A tensor's norms are spread over the ranks' shares, so no update can start before all sums have arrived."""
        if isinstance(trust := self._preparation, TrustRatios):
            self.await_all()
            trust.prepare(0, self._fleet)

    def _measured_together(self) -> list[list[slice]]:
        return [self._shares]

    def _publish(self, chunk: int) -> Stages:
        calls = slice(self._firsts[chunk], self._firsts[chunk + 1])
        self._updating.alarms[calls] = 0
        self._updating.run(0, calls.start, calls.stop)
        if self._updating.alarms[calls].any() and self._fault is None:
            self._fault = guard.find_bad_update(self._model, self._step, self._shares[chunk])
        return self._reduction.publish(chunk, self._model.parameters.weights)

    def _make_whole(self, flat: np.ndarray) -> None:
        chunks = range(len(self._spans))
        pipeline = Pipeline(self._fleet, "state", partial(self._reduction.publish, flat=flat), lambda chunk: True)
        pipeline.send(chunks)
        self._await(pipeline, chunks)

    def _sum_of_squares(self) -> float:
        gradient = self._model.parameters.gradient
        for span, share in zip(self._spans, self._shares, strict=True):
            gradient[span.start : share.start] = gradient[share.stop : span.stop] = 0
        total = np.array([super()._sum_of_squares()])
        self._fleet.sum(total)
        return float(total[0])
