"""One rank's model: planned once, then trained and evaluated over buffers that already exist."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from fusefleet.comms.fleet import Fleet, Span
from fusefleet.configs.events import Event
from fusefleet.configs.graph import Graph, Pointwise, Shape
from fusefleet.kernels.codegen.compiler import Compiler
from fusefleet.kernels.microkernels.trial import proven_host
from fusefleet.kernels.runtime.pool import ThreadPool
from fusefleet.trainer import guard
from fusefleet.trainer.averaging import Averaging, as_trained
from fusefleet.trainer.data.draws import draw
from fusefleet.trainer.data.source import Progress, quietly
from fusefleet.trainer.exchange import timeline
from fusefleet.trainer.exchange.choosing import gradients_for
from fusefleet.trainer.exchange.step import Action, Exchange
from fusefleet.trainer.guard import BlowUp
from fusefleet.trainer.plan.batch import BatchBuffers
from fusefleet.trainer.plan.model import ModelState
from fusefleet.trainer.plan.planner import Planned, Planner
from fusefleet.trainer.plan.solver import AVERAGE
from fusefleet.trainer.reports.layer_statistics import LayerStatistics
from fusefleet.trainer.settings import EngineSettings

__all__ = ["BlowUp", "Engine", "EngineSettings", "Outcome", "Scores"]


@dataclass(frozen=True)
class Outcome:
    loss: float  # the global batch's mean, before the update
    signals: tuple[bool, ...]  # for each signal passed to `step`, whether any rank raised it
    reports: tuple[Event, ...] = ()  # layer statistics, if they were asked for


@dataclass(frozen=True)
class Scores:
    """An evaluation's results for one batch. The arrays are valid until the engine next runs."""

    losses: np.ndarray  # for each sample: the loss without weights or smoothing, summed over its counted pixels
    predictions: np.ndarray  # shaped as the labels
    logits: np.ndarray  # [samples, height, width, classes], with a volume's depth before its height
    watched: Mapping[str, np.ndarray]  # the watched layers' outputs, laid out as the logits are


@dataclass(frozen=True)
class _Parts:
    """Running totals over the parts of one step's batch."""

    moments: np.ndarray | float = 0  # every BN's count and sums
    loss: float = 0
    weight: float = 0  # what the loss is a mean over: samples or counted pixels, by their classes' weights


@dataclass(frozen=True)
class _Size:
    """What depends on the size of the images."""

    pool: ThreadPool
    model: ModelState
    batch: BatchBuffers
    planned: Planned
    exchange: Exchange

    @cached_property
    def statistics(self) -> LayerStatistics:
        return LayerStatistics(self.pool, self.model, self.planned.plan, self.planned.calls, self.planned.program)


class Engine:
    """Fill `images`, `labels` (-1 or NaN to ignore one) and `samples` (their numbers, for dropout), then run."""

    def __init__(
        self, graph: Graph, settings: EngineSettings, fleet: Fleet | None = None, progress: Progress | None = None
    ) -> None:
        self._settings, progress = settings, progress or quietly
        self._fleet = fleet if fleet and fleet.size > 1 else None
        self.model = ModelState(graph, settings.optimizer, settings.training, settings.ema)
        batch, self._averaging = (
            BatchBuffers(graph, settings.capacity, settings.objective, settings.watched),
            Averaging(self.model),
        )
        self.samples = np.zeros(settings.capacity, np.int64)
        self._has_dropout = any(
            term.op == "drop" for node in graph.nodes if isinstance(node, Pointwise) for term in node.expression.terms()
        )
        self._parts: _Parts | None = None
        self._weights: np.ndarray | None = None  # each output's total label weight, if the batch needs it
        self._timeline: list[Span] | None = None
        self._agreement_check_due = False  # a check that all ranks hold the same weights is due

        target, self.notes = (settings.target, ()) if settings.target else proven_host()
        target = dataclasses.replace(target, guard=settings.guard)
        self.pool = ThreadPool(Compiler(target), settings.threads, settings.cpus)
        try:
            self._gradients = gradients_for(self.model, self.pool, self._fleet, settings)
            self._planner = planner = Planner(self.pool, self.model, batch, settings, self._fleet, progress)
        except BaseException:
            self.close()
            raise
        self.isa, self.precision, self.follows_plan = target.isa.name, planner.precision, planner.follows_plan
        self.repeats = sum(task.is_repeat for task in planner.main.plan.tasks)
        self._sizes: dict[Shape | None, _Size] = {None: self._sized(self.model, batch, planner.main)}
        self.resize(None)

    def resize(self, graph: Graph | None) -> None:
        """Switches to a graph for smaller images, or with None back to the full size. Rebinds `images`, `labels`."""
        shape = graph.nodes[0].shape if graph else None
        if graph and shape not in self._sizes:
            model, batch = (
                self.model.resized(graph),
                BatchBuffers(graph, self._settings.capacity, self._settings.objective),
            )
            self._sizes[shape] = self._sized(model, batch, self._planner.resized(model, batch))
        self._size = size = self._sizes[shape]
        self._batch, self._head, self._exchange = size.batch, size.batch.heads[0], size.exchange
        self._exchange.timeline = self._timeline
        self.images, self.labels = size.batch.images, self._head.labels
        self.mixed_labels, self.mixed_shares = self._head.mixed_labels, size.batch.mixed_shares
        self.calls, self.program = size.planned.calls, size.planned.program
        self._updates = np.array([call.task.phase == "update" for call in self.calls])
        self._backward = 1 + max(i for i, call in enumerate(self.calls) if call.task.phase == "forward")

    def _sized(self, model: ModelState, batch: BatchBuffers, planned: Planned) -> _Size:
        exchange = Exchange(self._fleet, self.pool, planned.calls, planned.program, model, self._gradients)
        return _Size(self.pool, model, batch, planned, exchange)

    @property
    def needs_weights(self) -> bool:
        """Whether `weigh` must be called on every part of a batch before the first part runs."""
        return self._batch.needs_weights

    def weigh(self, count: int) -> None:
        self._weights = self._batch.weigh(count) + (0 if self._weights is None else self._weights)

    def accumulate(self, step: int, count: int, total: int) -> None:
        """Takes the gradient of one part of a step's batch. `step` takes the last part."""
        self._take_part(step, count, total, is_last=False)

    def step(
        self, step: int, count: int, total: int, lr: float, signals: Sequence[bool] = (), statistics: bool = False
    ) -> Outcome:
        """Trains on the first `count` of `images` and `labels`, this rank's share of `total` samples.

        The update is left pending: the next forward pass applies it to each layer as it packs that layer's weights.
        A `skippable` `BlowUp` leaves the state as it was before this step. After any other, `load` a state.
        """
        probes = self._size.statistics.probes(count) if statistics else ()
        parts, raised = self._take_part(step, count, total, True, signals, probes)
        self._parts = None
        self.model.statistics.update(np.asarray(parts.moments))
        guard.check_statistics(self.model.statistics, step)
        # The gradient was taken as if each pixel weighed 1, since the true sum is known only now.
        scale = self._gradients.factor * total * self._head.pixels / parts.weight if parts.weight else 0.0
        reports: tuple[Event, ...] = ()
        if statistics:
            self._gradients.await_whole()
            reports = self._size.statistics.report(step, count, scale, self._fleet)
        if self._settings.clip_norm is not None:
            scale *= min(self._settings.clip_norm / (self._gradients.norm(step) * scale + 1e-6), 1)
        self._agreement_check_due |= step % self._settings.comms.check_every == 0
        if self._fleet and self._agreement_check_due and self._gradients.ranks_agree:
            self._agreement_check_due = False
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
        is_first, parts, self._parts = self._parts is None, self._parts or _Parts(), None
        if batch.needs_weights and is_first:
            self._weights = batch.weigh(count) if self._weights is None else self._weights
            if self._fleet:
                self._fleet.sum(self._weights)
        weights, self._weights = self._weights, None
        batch.prepare(count, total, weights)
        self._draw_dropout(step, count)

        self._averaging.hide()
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
            raise guard.replay(program, self.calls, self._size.statistics, self._fleet, step, count)

        self._parts = _Parts(parts.moments + statistics.moments, parts.loss + loss, parts.weight + weight)
        self._weights = None if is_last else weights
        return self._parts, tuple(map(bool, raised))

    def _draw_dropout(self, step: int, count: int) -> None:
        if self._has_dropout:
            keys = draw(self._settings.seed, "dropout", step, self.samples[:count])
            self._batch.keys[:count] = keys.astype(np.int32)

    def settle(self) -> None:
        """Applies the pending update now. All ranks call it before they evaluate or read the state."""
        self._averaging.hide()
        self._gradients.settle()

    def show_average(self, step: int, counts: Iterable[int]) -> None:
        """Swaps in the weights' moving average until the next step or `settle`. Call `settle` first.

        BN's statistics are measured anew for it. Iterating `counts` must load that many `images` each time.
        """
        if not (self._settings.ema and self.model.solver.count[0]):
            return
        statistics, moments = self.model.statistics, []
        self._averaging.show(self._gradients.mean_of(AVERAGE))
        for count in counts if statistics.running.size else ():
            self._draw_dropout(step, count)
            self._exchange.measure(count, self._backward, statistics.moments)
            moments += [statistics.moments.copy()] if np.isfinite(statistics.moments).all() else []
        self.program.alarms[:] = 0
        if moments:
            statistics.update(np.sum(moments, axis=0), anew=True)

    def evaluate(self, count: int) -> Scores:
        """Evaluates the first `count` images. The engine must be at its full image size."""
        planned, head = self._evaluation, self._head
        planned.program.run(count)
        logits = planned.plan.logits
        losses = head.losses[:count].reshape(count, head.pixels).sum(1, dtype=np.float64)
        if head.formula.has_dice:
            losses += head.dice[:count] * np.count_nonzero(head.labels[:count].reshape(count, head.pixels) >= 0, axis=1)
        values = planned.program.memory(logits.buffer).view(np.float32).reshape(-1, *head.size, logits.channels)
        watched = {name: kept[:count] for name, kept in self._batch.watched.items()}
        return Scores(losses, head.predictions[:count], values[:count], watched)

    def load(self, state: Mapping[str, np.ndarray] | None, solver: Mapping[str, np.ndarray] | None = None) -> None:
        """Takes rank 0's PyTorch state dict and `solver_state` on every rank, and forgets all that went before."""
        model = self.model
        self._exchange.await_moments()
        self._gradients.drop()
        self._averaging.hide()
        self._parts, self._weights = None, None
        for size in self._sizes.values():
            size.planned.program.alarms[:] = 0
        model.solver.mark_done()
        if state is not None:
            state, solver = as_trained(state, solver or {})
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
        return self._averaging.stored(self.model.solver.read() | self._gradients.read())

    @property
    def plan(self) -> dict[str, Any]:
        return self._planner.record | self._gradients.plan

    def start_timeline(self) -> None:
        self._timeline = self._exchange.timeline = []
        if self._fleet:
            self._fleet.timeline = self._timeline

    def end_timeline(self) -> dict[str, Any]:
        """Every rank's steps since `start_timeline`, as a trace. All ranks call it together."""
        self._gradients.await_all()
        spans = self._timeline
        self._timeline = self._exchange.timeline = None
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
