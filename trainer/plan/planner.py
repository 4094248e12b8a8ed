"""Makes a rank's programs: chooses the precision and each pass's algorithm, or follows an earlier plan."""

import copy
import dataclasses
import statistics
from dataclasses import dataclass
from functools import partial
from typing import Any

from fusefleet.comms.fleet import Fleet
from fusefleet.kernels.codegen.cache import digest, source_digest
from fusefleet.kernels.convolution.passes import Pass
from fusefleet.kernels.convolution.shape import Choice
from fusefleet.kernels.runtime.pool import ThreadPool
from fusefleet.kernels.runtime.program import Program
from fusefleet.kernels.tuner import Tuner
from fusefleet.trainer.data.source import Progress
from fusefleet.trainer.plan.batch import BatchBuffers
from fusefleet.trainer.plan.builder import Setup
from fusefleet.trainer.plan.calls import Call, Plan, choose, expand, plan_tasks
from fusefleet.trainer.plan.footprint import beside_arena
from fusefleet.trainer.plan.gain import bf16_gain
from fusefleet.trainer.plan.model import ModelState
from fusefleet.trainer.settings import EngineSettings


@dataclass(frozen=True)
class Planned:
    plan: Plan
    choices: dict[str, Choice]
    calls: list[Call]
    program: Program


class Planner:
    def __init__(
        self,
        pool: ThreadPool,
        model: ModelState,
        batch: BatchBuffers,
        settings: EngineSettings,
        fleet: Fleet | None,
        progress: Progress,
    ) -> None:
        self._pool, self._model, self._batch, self._settings = pool, model, batch, settings
        self._fleet, self._progress = fleet, progress
        self._tuner = Tuner(pool, settings.capacity, timed=not settings.reproducible)
        self._arena_limit = settings.memory and settings.memory - beside_arena(model, batch, settings.capacity)
        target, earlier = pool.compiler.target, settings.plan or {}
        self._circumstances = {  # a stored plan is followed only if these are the same
            "cpu": target.cpu,
            "isa": target.isa.name,
            "l2_bytes": target.l2_bytes,
            "threads": pool.threads,
            "capacity": settings.capacity,
            "generator": source_digest(),
        }
        self.precision = earlier.get("precision", "auto") if settings.precision == "auto" else settings.precision
        if self.precision == "auto":
            self.precision = self._faster_precision()
        same = self._circumstances | {"precision": self.precision}
        self.follows_plan = all(earlier.get(key) == value for key, value in same.items())
        choices = {key: Choice(**fields) for key, fields in earlier["choices"].items()} if self.follows_plan else None
        self.main = self._plan(self.precision, settings.training, choices)

    @property
    def record(self) -> dict[str, Any]:
        """All that was chosen, as JSON."""
        choices = {key: dataclasses.asdict(choice) for key, choice in self.main.choices.items()}
        return self._circumstances | {"precision": self.precision, "choices": choices}

    def evaluation(self) -> Planned:
        """The program for evaluation. In a training engine, it shares the training program's choices and arena."""
        return self._plan(self.precision, False, self.main.choices, self.main) if self._settings.training else self.main

    def resized(self, model: ModelState, batch: BatchBuffers) -> Planned:
        """Training on smaller images, in the same arena. Its choices go by fixed rule, so none need be stored."""
        other = copy.copy(self)
        other._model, other._batch, other._tuner = model, batch, Tuner(self._pool, self._settings.capacity, timed=False)
        if any(task.is_repeat for task in self.main.plan.tasks):
            other._arena_limit = self.main.program.arena.size
        return other._plan(self.precision, True, None, self.main)

    def _plan(
        self, precision: str, training: bool, choices: dict[str, Choice] | None = None, beside: Planned | None = None
    ) -> Planned:
        settings = self._settings
        sync_bn, updating = settings.sync_bn if self._fleet else None, not (self._fleet and settings.comms.shard_update)
        sizes = settings.capacity, settings.threads
        setup = Setup(self._model, self._batch, *sizes, precision == "bf16", sync_bn, training, updating)
        plan = plan_tasks(dataclasses.replace(setup, arena_limit=self._arena_limit))
        if choices is None:
            passes = [task.work for task in plan.tasks if isinstance(task.work, Pass) and not task.is_repeat]
            self._tuner.prepare(passes, partial(self._progress, "compiling"))
            choices = choose(plan.tasks, self._tuner, partial(self._progress, "tuning"))
            self._pool.release()
        calls = expand(plan.tasks, choices, self._tuner.machine)
        kernels, arena = [call.kernel for call in calls], beside.program.arena if beside else None
        program = Program(self._pool, kernels, plan.in_place, arena, partial(self._progress, "compiling"))
        return Planned(plan, choices, calls, program)

    def _faster_precision(self) -> str:
        """Rank 0's choice, from timing a few steps of each; if `reproducible`, bf16 where a clear gain is estimated."""
        settings, graph = self._settings, self._model.graph

        def race() -> bytes:
            plain = self._plan("fp32", settings.training)
            programs = plain.program, self._plan("bf16", settings.training, beside=plain).program
            turns = [[program.seconds(settings.capacity) for program in programs] for _ in range(4)]
            return b"bf16" if statistics.median(fp32 / bf16 for fp32, bf16 in turns[1:]) > 1 else b"fp32"

        if settings.reproducible:
            precision = "bf16" if bf16_gain(graph, settings.capacity, self._pool.compiler.target) > 1.1 else "fp32"
        else:
            name = "precision_" + digest(f"{graph} {self._tuner.machine} {settings.training}")
            precision = self._pool.compiler.cache.get(name, race).decode()
        first = self._fleet.all_gather(precision)[0] if self._fleet else precision
        return first if first in ("fp32", "bf16") else precision  # rank 0 may be saying that it has been stopped
