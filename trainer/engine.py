"""One rank's model: planned once, then trained and evaluated over buffers that already exist."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from fusefleet.comms.fleet import Fleet
from fusefleet.configs.events import Event
from fusefleet.configs.graph import Graph, Pointwise
from fusefleet.kernels.codegen.compiler import Compiler
from fusefleet.kernels.microkernels.trial import proven_host
from fusefleet.kernels.runtime.pool import Pool
from fusefleet.trainer.data.draws import draw
from fusefleet.trainer.data.source import Progress, quietly
from fusefleet.trainer.exchange import timeline
from fusefleet.trainer.exchange.choosing import gradients_for
from fusefleet.trainer.exchange.step import Action, Exchange
from fusefleet.trainer.plan.batch import Batch
from fusefleet.trainer.plan.model import Model
from fusefleet.trainer.plan.planner import Planned, Planner
from fusefleet.trainer.reports.layer_statistics import LayerStatistics
from fusefleet.trainer.safety import guard
from fusefleet.trainer.safety.guard import BlowUp
from fusefleet.trainer.settings import Settings

__all__ = ["BlowUp", "Engine", "Outcome", "Scores", "Settings"]


@dataclass(frozen=True)
class Outcome:
    loss: float  # the global batch's mean, before the update
    signals: tuple[bool, ...]  # for each one passed in, whether any rank raised it
    reports: tuple[Event, ...] = ()  # layer statistics, if they were asked for


@dataclass(frozen=True)
class Scores:
    """Valid until the engine next runs."""

    losses: np.ndarray  # for each sample: plain cross-entropy, summed over its counted pixels
    predictions: np.ndarray  # shaped as the labels
    logits: np.ndarray  # [samples, height, width, classes]


@dataclass(frozen=True)
class _Parts:
    """What the parts of one step's batch have come to."""

    moments: np.ndarray | float = 0  # every BN's count and sums
    loss: float = 0
    weight: float = 0  # what the loss is a mean over: samples or counted pixels, by their classes' weights


class Engine:
    """Fill `images`, `labels` (-1 to ignore one) and `samples` (their numbers, which dropout draws from), then run."""

    def __init__(
        self, graph: Graph, settings: Settings, fleet: Fleet | None = None, progress: Progress | None = None
    ) -> None:
        self._settings, progress = settings, progress or quietly
        self._fleet = fleet if fleet and fleet.size > 1 else None
        self.model = Model(graph, settings.optimizer, settings.training)
        batch = Batch(graph, settings.capacity, settings.class_weights, settings.label_smoothing, settings.mixup)
        self._batch, self._head = batch, batch.heads[0]
        self.images, self.labels = batch.images, self._head.labels
        self.mixed_labels, self.mixed_shares = self._head.mixed_labels, batch.mixed_shares
        self.samples = np.zeros(settings.capacity, np.int64)
        self._has_dropout = any(
            term.op == "drop" for node in graph.nodes if isinstance(node, Pointwise) for term in node.expression.terms()
        )
        self._parts: _Parts | None = None
        self._owes_check = False  # that all ranks hold the same weights

        target, self.notes = (settings.target, ()) if settings.target else proven_host()
        target = dataclasses.replace(target, guard=settings.guard)
        self.pool = Pool(Compiler(target), settings.threads, settings.cpus)
        try:
            self._gradients = gradients_for(self.model, self.pool, self._fleet, settings)
            self._planner = planner = Planner(self.pool, self.model, batch, settings, self._fleet, progress)
        except BaseException:
            self.close()
            raise
        self.isa, self.precision, self.follows_plan = target.isa.name, planner.precision, planner.follows_plan
        self.calls, self.program = planner.main.calls, planner.main.program
        self._exchange = Exchange(self._fleet, self.pool, self.calls, self.program, self.model, self._gradients)
        self._updates = np.array([call.task.phase == "update" for call in self.calls])
        self._backward = 1 + max(i for i, call in enumerate(self.calls) if call.task.phase == "forward")

    def accumulate(self, step: int, count: int, total: int) -> None:
        """Takes the gradient of one part of a step's batch. `step` takes the last part."""
        self._take_part(step, count, total, is_last=False)

    def step(
        self, step: int, count: int, total: int, lr: float, signals: Sequence[bool] = (), statistics: bool = False
    ) -> Outcome:
        """Trains on the first `count` of `images` and `labels`, this rank's share of `total` samples.

        The update is left pending: the next forward pass applies it to each layer as it packs that layer's weights.
        After a `BlowUp` that is `skippable` the state is as it was before this step; after any other, `load` one.
        """
        probes = self._statistics.probes(count) if statistics else ()
        parts, raised = self._take_part(step, count, total, True, signals, probes)
        self._parts = None
        self.model.statistics.update(np.asarray(parts.moments))
        guard.check_statistics(self.model.statistics, step)
        # The gradient was taken as if each pixel weighed 1, since the true sum is known only now.
        scale = self._gradients.factor * total * self._head.pixels / parts.weight if parts.weight else 0.0
        reports: tuple[Event, ...] = ()
        if statistics:
            self._gradients.await_whole()
            reports = self._statistics.report(step, count, scale, self._fleet)
        if self._settings.clip_norm is not None:
            scale *= min(self._settings.clip_norm / (self._gradients.norm(step) * scale + 1e-6), 1)
        self._owes_check |= step % self._settings.comms.check_every == 0
        if self._fleet and self._owes_check and self._gradients.ranks_agree:
            self._owes_check = False
            guard.check_agreement(self.model, self._fleet, step)
        self._gradients.accept(step, lr, scale)
        if not self._gradients.overlaps:
            self._gradients.await_all()
        return Outcome(parts.loss / parts.weight if parts.weight else 0.0, raised, reports)

    def _take_part(
        self,
        step: int,
        count: int,
        total: int,
        is_last: bool,
        signals: Sequence[bool] = (),
        probes: Sequence[tuple[int, Action]] = (),
    ) -> tuple[_Parts, tuple[bool, ...]]:
        program, batch, exchange, statistics = self.program, self._batch, self._exchange, self.model.statistics
        gradients = self._gradients
        parts, self._parts = self._parts or _Parts(), None
        batch.prepare(count, total)
        if self._has_dropout:
            batch.keys[:count] = draw(self._settings.seed, "dropout", step, self.samples[:count]).astype(np.int32)

        gradients.start(step)
        exchange.run(count, 0, self._backward, probes)
        if program.alarms[self._updates].any():
            gradients.note_alarm()
        gradients.begin(step, is_last)
        exchange.run(count, self._backward, len(self.calls))

        verdict = np.array([gradients.has_fault, program.alarms.any(), *batch.sums(count), *signals])
        if self._fleet:
            self._fleet.sum(verdict)
        exchange.await_moments()
        has_fault, alarm, loss, weight, *raised = verdict.tolist()
        if has_fault:
            gradients.await_all()
            gradients.check_update()
        if alarm:
            gradients.drop()
            raise guard.replay(program, self.calls, self._statistics, self._fleet, step, count)

        self._parts = _Parts(parts.moments + statistics.moments, parts.loss + loss, parts.weight + weight)
        return self._parts, tuple(map(bool, raised))

    def settle(self) -> None:
        """Applies the pending update now. All ranks call it before they evaluate or read the state."""
        self._gradients.settle()

    def evaluate(self, count: int) -> Scores:
        planned, head = self._evaluation, self._head
        planned.program.run(count)
        logits = planned.plan.logits
        losses = head.losses[:count].reshape(count, head.pixels).sum(1, dtype=np.float64)
        values = planned.program.memory(logits.buffer).view(np.float32).reshape(-1, *logits.shape)
        return Scores(losses, head.predictions[:count], values[:count])

    def load(self, state: Mapping[str, np.ndarray] | None, solver: Mapping[str, np.ndarray] | None = None) -> None:
        """Takes rank 0's PyTorch state dict and `solver_state` on every rank, and forgets all that went before."""
        model = self.model
        self._exchange.await_moments()
        self._gradients.drop()
        self._parts, self.program.alarms[:] = None, 0
        model.solver.mark_done()
        if state is not None:
            model.parameters.write(state)
            model.statistics.write(state)
            model.solver.write(solver or {})
        if self._fleet:
            for array in model.arrays:
                self._fleet.broadcast(array)
        self._gradients.write(solver)

    def state(self) -> dict[str, np.ndarray]:
        return self.model.parameters.read() | self.model.statistics.read()

    def solver_state(self) -> dict[str, np.ndarray]:
        """Float32 tensors and int64 counters, by names such as `momentum/fc.weight`."""
        return self.model.solver.read() | self._gradients.read()

    @property
    def plan(self) -> dict[str, Any]:
        return self._planner.record | self._gradients.plan

    def start_timeline(self) -> None:
        self._exchange.timeline = []
        if self._fleet:
            self._fleet.timeline = self._exchange.timeline

    def end_timeline(self) -> dict[str, Any]:
        """Every rank's steps since `start_timeline`, as a trace. All ranks call it together."""
        self._gradients.await_all()
        spans, self._exchange.timeline = self._exchange.timeline, None
        if self._fleet:
            self._fleet.timeline = None
        return timeline.trace(spans or [], self._fleet)

    def close(self) -> None:
        self.pool.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @cached_property
    def _evaluation(self) -> Planned:
        return self._planner.evaluation()

    @cached_property
    def _statistics(self) -> LayerStatistics:
        return LayerStatistics(self.pool, self.model, self._planner.main.plan, self.calls, self.program)
