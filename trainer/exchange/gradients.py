"""A step's gradient, from the backward pass that makes it to the update that uses it.

`GradientBuckets` serves a lone rank, and `SummedGradients` sums over ranks. Its subclasses also divide the update
(`sharding.py`), send low-rank factors (`powersgd.py`), or average the weights every few steps (`local_steps.py`).
"""

import dataclasses
import math
import time
from collections.abc import Mapping
from functools import cached_property, partial
from typing import Any

import numpy as np

from fusefleet.comms.fleet import Fleet
from fusefleet.comms.link import Link, measure_link
from fusefleet.comms.pipeline import Pipeline
from fusefleet.comms.reduction import Allreduce
from fusefleet.configs.sections.train import Lamb, Lars, Muon
from fusefleet.kernels.codegen.buffer import Buffer
from fusefleet.kernels.codegen.values import ceil_div
from fusefleet.kernels.runtime.pool import ThreadPool
from fusefleet.kernels.runtime.program import Program
from fusefleet.kernels.solver import Squares
from fusefleet.trainer import guard
from fusefleet.trainer.exchange.orthogonal import OrthogonalUpdates
from fusefleet.trainer.exchange.rank_state import by_rank, rows_of
from fusefleet.trainer.exchange.trust import TrustRatios
from fusefleet.trainer.guard import BlowUp
from fusefleet.trainer.plan.buckets import Bucket, cut, sending_order
from fusefleet.trainer.plan.model import ModelState
from fusefleet.trainer.settings import EngineSettings

_USUAL_LINK = Link(latency=5e-5, bandwidth=3e8)  # sizes the messages under `reproducible`, in place of timing


class GradientBuckets:
    """Where a step's batch comes in parts, their gradients are added up on each rank before any is sent."""

    overlaps = False
    updates_in_forward = True  # each layer applies its own pending update

    def __init__(self, model: ModelState, pool: ThreadPool, bucket_bytes: int = 1 << 22) -> None:
        self._model, self._pool, self.bucket_bytes = model, pool, bucket_bytes
        self.buckets = cut({name: slot.span for name, slot in model.parameters.learning.items()}, bucket_bytes // 4)
        self._held: dict[int, np.ndarray] = {}  # by bucket: the earlier parts' gradient
        self._is_last = True
        self._step = 0  # the step whose update is pending, or was applied last

    @property
    def plan(self) -> dict[str, Any]:
        return {}

    @property
    def factor(self) -> int:
        """What this rank's gradient is multiplied by to stand for the whole batch's."""
        return 1

    @property
    def ranks_agree(self) -> bool:
        """Whether all ranks should now hold the same weights."""
        return True

    def start(self, step: int) -> None:
        """Called before a forward pass."""

    def begin(self, step: int, is_last: bool) -> None:
        """Called between a forward pass, which has applied the pending update, and its backward pass."""
        self._is_last = is_last
        self._model.solver.mark_done()

    def finish(self, bucket: int) -> None:
        """Called when the backward pass has completed this bucket."""
        values = self._model.parameters.gradient[self.buckets[bucket].span]
        with np.errstate(over="ignore", invalid="ignore"):  # the guard reports it
            if bucket in self._held:
                np.add(values, self._held[bucket], out=values if self._is_last else self._held[bucket])
            elif not self._is_last:
                self._held[bucket] = values.copy()
        if self._is_last:
            self._held.pop(bucket, None)

    def accept(self, step: int, lr: float, scale: float) -> None:
        """Leaves the update pending, with the gradient times `scale`."""
        self._model.solver.make_due(lr, scale)
        self._step = step
        self._prepare_update()

    def drop(self) -> None:
        """Gives up the step that is under way."""
        self.await_all()
        self._held.clear()

    def await_bucket(self, bucket: int) -> None:
        pass

    def await_all(self) -> None:
        pass

    def await_whole(self) -> None:
        """Waits until this rank has the whole summed gradient, and not only its shard."""
        self.await_all()

    def norm(self, step: int) -> float:
        self.await_all()
        squares = self._sum_of_squares()
        if not math.isfinite(squares):
            self.await_whole()
            guard.check_update(self._model, step)
        return math.sqrt(squares)

    @property
    def has_fault(self) -> bool:
        """Whether an update went wrong on this rank, which the others do not yet know."""
        return False

    def note_alarm(self) -> None:
        """Called when an update kernel has raised its alarm."""
        self.check_update()

    def check_update(self) -> None:
        """Raises the `BlowUp` of the last update, if it has one. All ranks call it together."""
        guard.check_update(self._model, self._step)

    def settle(self) -> None:
        """Applies the pending update now, and gathers on rank 0 what `read` gives."""
        self.await_all()
        if self._model.solver.is_due and not self._update_now():
            self.check_update()

    def mean_of(self, kind: str) -> np.ndarray:
        """One of the solver's averages, as the mean over the ranks. All ranks call it together, after `settle`."""
        return self._model.solver.averages[kind]

    def read(self) -> dict[str, np.ndarray]:
        """What an exact resume needs beside the solver's own state."""
        return {}

    def write(self, tensors: Mapping[str, np.ndarray] | None) -> None:
        """Restores the state that `read` gave, from rank 0's `tensors`."""

    def _prepare_update(self) -> None:
        if self._preparation:
            for bucket in range(len(self.buckets)):
                self._preparation.prepare(bucket)

    def _update_now(self) -> bool:
        """Applies the pending update, and returns whether all of its results are finite."""
        self._update.alarms[:] = 0
        self._update.run(0)
        self._model.solver.mark_done()
        return not self._update.alarms.any()

    def _measured_together(self) -> list[list[slice]]:
        return [[bucket.span] for bucket in self.buckets]

    @cached_property
    def _preparation(self) -> TrustRatios | OrthogonalUpdates | None:
        """The work that Muon, LARS and LAMB do on each tensor's whole gradient before its update."""
        if isinstance(spec := self._model.solver.spec, Muon):
            return OrthogonalUpdates(self._model, self._pool, spec, self.buckets)
        if isinstance(spec, Lars | Lamb):
            return TrustRatios(self._model, self._pool, spec, self._measured_together())
        return None

    def _sum_of_squares(self) -> float:
        program, sums = self._squares
        program.run(0)
        return math.fsum(sums) if np.isfinite(sums).all() else math.inf

    @cached_property
    def _squares(self) -> tuple[Program, np.ndarray]:
        gradient = self._model.parameters.gradient
        sums = np.zeros(16 * ceil_div(gradient.size, Squares.BLOCK))
        return Program(self._pool, [Squares(gradient.size, Buffer.over(gradient), Buffer.over(sums))]), sums

    @cached_property
    def _update(self) -> Program:
        return Program(self._pool, list(self._model.solver.updates.values()))


class SummedGradients(GradientBuckets):
    """Sends buckets in chunks, first layers first. The order adapts to measured timings, and changes no result."""

    def __init__(self, model: ModelState, pool: ThreadPool, fleet: Fleet, settings: EngineSettings) -> None:
        self._fleet, self._link, comms = fleet, measure_link(fleet), settings.comms
        link = _USUAL_LINK if settings.reproducible else self._link
        sizes = (settings.plan or {}).get("messages", {"bucket": link.bucket_bytes, "chunk": link.chunk_bytes})
        self._sizes = fleet.all_gather(sizes)[0]
        super().__init__(model, pool, self._sizes["bucket"])
        self.overlaps, fleet.poll_gap_s = comms.overlap, self._link.poll_gap(self._sizes["chunk"], fleet.size)
        self._spans: list[slice] = []
        self._chunks: list[range] = []  # of each bucket
        for bucket in self.buckets:
            spans = self._cut(bucket)
            self._chunks.append(range(len(self._spans), len(self._spans) + len(spans)))
            self._spans += spans
        self._reduction = self._new_reduction(settings)
        self._made: set[int] = set()
        self._summing = Pipeline(fleet, "gradient", self._reduction.stages, self._made.__contains__)
        self._order = list(range(len(self._spans)))
        self._made_at, self._begun, self._turns = [0.0] * len(self.buckets), 0.0, 0
        self._unprepared: set[int] = set()  # the buckets whose pending update is not yet prepared
        self._is_accepted = False
        self._residuals: np.ndarray | None = None
        self._fault: BlowUp | None = None

    @property
    def plan(self) -> dict[str, Any]:
        return {"messages": self._sizes}

    @property
    def has_fault(self) -> bool:
        return self._fault is not None

    def begin(self, step: int, is_last: bool) -> None:
        super().begin(step, is_last)
        self._take_residual()
        if is_last:
            if self._turns.bit_count() == 1:  # after 1, 2, 4... steps
                self._reorder()
            self._turns, self._begun = self._turns + 1, time.perf_counter()
            self._made.clear()
            self._summing.send(self._order)

    def finish(self, bucket: int) -> None:
        super().finish(bucket)
        if self._is_last:
            self._made_at[bucket] = time.perf_counter() - self._begun
            self._made.update(self._chunks[bucket])
            self._summing.wake()

    def accept(self, step: int, lr: float, scale: float) -> None:
        super().accept(step, lr, scale)
        self._is_accepted = True

    def drop(self) -> None:
        super().drop()
        self._unprepared.clear()
        self._fault = None
        self._model.parameters.gradient[:] = 0  # int8 spreads a NaN to the padding, which backward does not write

    def await_bucket(self, bucket: int) -> None:
        self._await(self._summing, self._chunks[bucket])
        self._prepare_bucket(bucket)

    def await_all(self) -> None:
        self._await(self._summing, range(len(self._spans)))

    def settle(self) -> None:
        super().settle()
        self._take_residual()
        if self._reduction.residual.size:
            self._residuals = self._fleet.gather(self._reduction.residual)

    def read(self) -> dict[str, np.ndarray]:
        return {} if self._residuals is None else by_rank("residual", self._model.parameters.learning, self._residuals)

    def write(self, tensors: Mapping[str, np.ndarray] | None) -> None:
        self._is_accepted, self._residuals = False, None
        if self._reduction.residual.size:
            rows = self._stored_residuals(tensors or {}) if self._fleet.rank == 0 else None
            self._fleet.scatter(rows, self._reduction.residual)

    def _stored_residuals(self, tensors: Mapping[str, np.ndarray]) -> np.ndarray:
        """Residuals stored by another number of ranks are dropped: they are a fraction of one step's gradient."""
        shape = self._fleet.size, self._reduction.residual.size
        rows = rows_of(tensors, "residual", self._model.parameters.learning, shape)
        return np.zeros(shape, np.float32) if rows is None else rows

    def _cut(self, bucket: Bucket) -> list[slice]:
        return bucket.chunks(self._sizes["chunk"] // 4)

    def _new_reduction(self, settings: EngineSettings) -> Allreduce:
        gradient, is_sharded = self._model.parameters.gradient, not self.updates_in_forward
        return Allreduce(self._fleet, gradient, self._spans, settings.comms.compression, is_sharded)

    def _raise_any_fault(self) -> None:
        """Collective. Raises any rank's fault on all ranks, where each rank applies a different update."""
        mine, self._fault = self._fault, None
        faults = [BlowUp(**fields) for fields in self._fleet.all_gather(mine and dataclasses.asdict(mine)) if fields]
        if faults:
            raise min(faults, key=lambda fault: fault.phase)  # `reduce` comes before `update`

    def _prepare_update(self) -> None:
        """Defers each bucket's preparation until the bucket is needed, since its sum may still be under way."""
        if self._preparation:
            self._unprepared.update(range(len(self.buckets)))

    def _prepare_bucket(self, bucket: int) -> None:
        if self._preparation and bucket in self._unprepared:
            self._unprepared.remove(bucket)
            self._preparation.prepare(bucket)

    def _update_now(self) -> bool:
        for bucket in sorted(self._unprepared):
            self._prepare_bucket(bucket)
        return super()._update_now()

    def _await(self, pipeline: Pipeline, chunks: range) -> None:
        if not pipeline.unfinished.isdisjoint(chunks):
            self._fleet.wait_until(partial(pipeline.unfinished.isdisjoint, chunks))

    def _take_residual(self) -> None:
        if self._is_accepted:
            self._reduction.accept()
        self._is_accepted = False

    def _reorder(self) -> None:
        ready = np.array(self._made_at)
        self._fleet.sum(ready)
        seconds = [4 * (span.stop - span.start) * self._reduction.cost / self._link.bandwidth for span in self._spans]
        self._order = sending_order(self._chunks, (ready / self._fleet.size).tolist(), seconds)
