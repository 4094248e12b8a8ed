"""One rank's model: planned once, then trained and evaluated over buffers that already exist."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Self

import numpy as np

from fusefleet.comms.fleet import Fleet
from fusefleet.configs.events import Event
from fusefleet.configs.graph import Graph
from fusefleet.kernels.codegen.cache import digest, source_digest
from fusefleet.kernels.codegen.compiler import Compiler
from fusefleet.kernels.codegen.target import Target, host
from fusefleet.kernels.conv.shape import Choice
from fusefleet.kernels.runtime.pool import Pool
from fusefleet.kernels.runtime.program import Program
from fusefleet.kernels.solver import Setting
from fusefleet.kernels.tuner import Tuner
from fusefleet.trainer import guard
from fusefleet.trainer.exchange import Exchange
from fusefleet.trainer.guard import BlowUp
from fusefleet.trainer.plan.builder import Setup
from fusefleet.trainer.plan.calls import Batch, Call, choose, expand, plan_tasks
from fusefleet.trainer.plan.state import Parameters, Statistics

__all__ = ["BlowUp", "Engine", "Outcome", "Settings"]


@dataclass(frozen=True)
class Settings:
    capacity: int  # the most samples that a rank takes in a step
    threads: int = 1
    cpus: tuple[int, ...] = ()  # one to pin each thread to, or none
    precision: str = "fp32"  # or bf16, or auto
    sync_bn: bool = False
    reproducible: bool = False  # choose by fixed rule, not by timing
    momentum: float = 0.9
    nesterov: bool = False
    weight_decay: float = 0.0
    guard: bool = True  # off only to measure what it costs
    target: Target | None = None  # by default, this CPU
    plan: Mapping[str, Any] | None = None  # an earlier engine's, followed if it was made for the same circumstances


@dataclass(frozen=True)
class Outcome:
    loss: float  # the global batch's mean, before the update
    signals: tuple[bool, ...]  # for each one passed in, whether any rank raised it
    reports: tuple[Event, ...] = ()  # layer statistics, if they were asked for


class Engine:
    def __init__(
        self,
        graph: Graph,
        settings: Settings,
        fleet: Fleet | None = None,
        progress: Callable[[str, int, int], None] | None = None,
    ) -> None:
        self._graph, self._settings = graph, settings
        self._fleet = fleet if fleet and fleet.size > 1 else None
        self._progress = progress or (lambda phase, done, total: None)
        self._parameters, self._statistics = Parameters(graph, settings.nesterov), Statistics(graph)
        self._parameters.settings[[Setting.MOMENTUM, Setting.DECAY]] = settings.momentum, settings.weight_decay
        self._batch = Batch(settings.capacity, graph.nodes[0].shape)
        self.images, self.labels, self.samples = self._batch.images, self._batch.labels, self._batch.samples
        self._last_step = 0

        target = dataclasses.replace(settings.target or host(), guard=settings.guard)
        self.isa = target.isa.name
        self.pool = Pool(Compiler(target), settings.threads, settings.cpus)
        try:
            self._tuner = Tuner(self.pool, settings.capacity, timed=not settings.reproducible)
            plan = settings.plan or {}
            self.follows_plan = all(plan.get(key) == value for key, value in self._circumstances.items())
            self.precision = plan.get("precision", "auto") if settings.precision == "auto" else settings.precision
            if self.precision == "auto":
                self.precision = self._faster_precision()
            self._choices, self.calls, self.program = self._plan_training(self.precision)
        except BaseException:
            self.close()
            raise
        self._exchange = Exchange(self._fleet, self.pool, self.calls, self._parameters, self._statistics)
        self._updates = np.array([call.task.phase == "update" for call in self.calls])
        self._backward = 1 + max(i for i, call in enumerate(self.calls) if call.task.phase == "forward")

    def step(self, step: int, count: int, total: int, lr: float, signals: Sequence[bool] = ()) -> Outcome:
        """Trains on the first `count` of `images` and `labels`, this rank's share of `total` samples.

        The update is left pending: the next forward pass applies it to each layer as it packs that layer's weights.
        After a `BlowUp` that is `skippable` the state is as it was before this step; after any other, `load` one.
        """
        program, solver = self.program, self._parameters.settings
        self._batch.weight[0] = 1 / total
        self._exchange.run(program, count, 0, self._backward)
        solver[Setting.DUE] = 0
        if program.alarms[self._updates].any():
            guard.check_update(self._parameters, self._last_step)
        self._exchange.run(program, count, self._backward, len(self.calls))

        verdict = np.array([self._batch.losses[:count].sum(dtype=np.float64), program.alarms.any(), *signals])
        if self._fleet:
            self._fleet.sum(verdict)
        if verdict[1]:
            self._exchange.await_all()
            blow_up = guard.replay(program, self.calls, self._fleet, step, count)
            program.alarms[:] = 0
            raise blow_up

        self._exchange.await_moments()
        self._statistics.update()
        guard.check_statistics(self._statistics, step)
        solver[Setting.DUE], solver[Setting.RATE], self._last_step = 1, lr, step
        return Outcome(float(verdict[0]) / total, tuple(bool(signal) for signal in verdict[2:]))

    def settle(self) -> None:
        """Applies the pending update now. All ranks call it before they evaluate or read the state."""
        self._exchange.await_all()
        if self._parameters.settings[Setting.DUE]:
            self._update.run(0)
            self._parameters.settings[Setting.DUE] = 0
            if self._update.alarms.any():
                guard.check_update(self._parameters, self._last_step)

    def evaluate(self, count: int) -> tuple[float, int]:
        """The sum of the first `count` samples' losses, and how many are predicted rightly."""
        self._evaluation.run(count)
        right = np.count_nonzero(self._batch.predictions[:count] == self.labels[:count])
        return float(self._batch.losses[:count].sum(dtype=np.float64)), int(right)

    def load(self, state: Mapping[str, np.ndarray] | None, solver: Mapping[str, np.ndarray] | None = None) -> None:
        """Takes rank 0's PyTorch state dict and `solver_state` on every rank, and forgets all that went before."""
        self._exchange.await_all()
        self._parameters.settings[Setting.DUE] = self.program.alarms[:] = self._update.alarms[:] = 0
        if state is not None:
            self._parameters.write(self._parameters.weights, state)
            self._parameters.velocity[:] = 0
            if solver:
                momentum = {name.removeprefix("momentum/"): tensor for name, tensor in solver.items()}
                self._parameters.write(self._parameters.velocity, momentum)
            self._statistics.write(state)
        if self._fleet:
            parameters, statistics = self._parameters, self._statistics
            for array in (parameters.weights, parameters.velocity, statistics.running, statistics.batches):
                self._fleet.broadcast(array)

    def state(self) -> dict[str, np.ndarray]:
        return self._parameters.read(self._parameters.weights) | self._statistics.read()

    def solver_state(self) -> dict[str, np.ndarray]:
        """Float32 tensors and int64 counters, by names such as `momentum/fc.weight`."""
        return {f"momentum/{name}": tensor for name, tensor in self._parameters.read(self._parameters.velocity).items()}

    @property
    def plan(self) -> dict[str, Any]:
        """All that was chosen, as JSON."""
        choices = {key: dataclasses.asdict(choice) for key, choice in self._choices.items()}
        return self._circumstances | {"precision": self.precision, "choices": choices}

    @property
    def _circumstances(self) -> dict[str, Any]:
        """What a plan's choices hold for."""
        target = self.pool.compiler.target
        machine = {"cpu": target.cpu, "isa": self.isa, "l2_bytes": target.l2_bytes, "threads": self.pool.threads}
        return machine | {"capacity": self._settings.capacity, "generator": source_digest()}

    def close(self) -> None:
        self.pool.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _setup(self, precision: str, training: bool) -> Setup:
        settings, sync = self._settings, self._settings.sync_bn and self._fleet is not None
        state = self._parameters, self._statistics
        return Setup(self._graph, *state, settings.capacity, settings.threads, precision == "bf16", sync, training)

    def _plan_training(self, precision: str) -> tuple[dict[str, Choice], list[Call], Program]:
        builder = plan_tasks(self._setup(precision, training=True), self._batch)
        if self.follows_plan and (plan := self._settings.plan) and plan["precision"] == precision:
            choices = {key: Choice(**fields) for key, fields in plan["choices"].items()}
        else:
            choices = choose(builder.tasks, self._tuner, partial(self._progress, "tuning"))
        self.pool.release()
        calls = expand(builder.tasks, choices, self._tuner.machine)
        kernels, progress = [call.kernel for call in calls], partial(self._progress, "compiling")
        return choices, calls, Program(self.pool, kernels, builder.in_place, progress=progress)

    @cached_property
    def _evaluation(self) -> Program:
        builder = plan_tasks(self._setup(self.precision, training=False), self._batch)
        kernels = [call.kernel for call in expand(builder.tasks, self._choices, self._tuner.machine)]
        return Program(self.pool, kernels, builder.in_place, self.program.arena)

    @cached_property
    def _update(self) -> Program:
        return Program(self.pool, [self._parameters.update_of(slice(None))])

    def _faster_precision(self) -> str:
        """Rank 0's, from a few steps in each; by fixed rule, bf16 where the CPU has its dot product."""

        def seconds(precision: str) -> float:
            program = self._plan_training(precision)[2]
            return min(program.seconds(self._settings.capacity) for _ in range(3))

        if self._settings.reproducible:
            precision = "bf16" if self._tuner.machine.isa.bf16_dot else "fp32"
        else:
            name = "precision_" + digest(f"{self._graph} {self._tuner.machine}")
            precision = self.pool.compiler.cache.get(name, lambda: min("fp32", "bf16", key=seconds).encode()).decode()
        return str(self._fleet.all_gather(precision)[0]) if self._fleet else precision
