"""When a checkpoint is due, what goes into it, and the thread that writes it while training goes on."""

import math
import os
import time
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict
from functools import cached_property
from typing import Any, Self

import numpy as np

from fusefleet.checkpoints.format import CheckpointData
from fusefleet.checkpoints.run_state import RunState
from fusefleet.comms.fleet import Fleet
from fusefleet.configs.events import CheckpointSaved
from fusefleet.configs.graph import Graph, tensor_shapes
from fusefleet.configs.graph_check import can_be_stored
from fusefleet.trainer.data.sampling import steps_per_epoch
from fusefleet.trainer.engine import BlowUp, Engine
from fusefleet.trainer.job import TrainingJob
from fusefleet.trainer.reports.reporter import Reporter
from fusefleet.trainer.scoring.tally import EvalResult

# A new thread inherits its maker's CPUs, and the main thread will be pinned to one that is always busy.
_ALL_CPUS = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None


def epochs_between_saves(job: TrainingJob) -> int:
    """`auto` follows from sizes and not the clock, so that a run saves and rolls back at the same steps on any host."""
    if (every := job.spec.checkpoint.every_epochs) != "auto":
        return every
    megabytes = 4 * sum(map(math.prod, tensor_shapes(job.graph).values())) // 10**6
    return max(math.ceil(megabytes / steps_per_epoch(job.spec.train, len(job.samples))), 1)


class Saver:
    """At most one snapshot exists, so a slow disk slows training down instead of filling the memory."""

    def __init__(
        self, job: TrainingJob, engine: Engine, fleet: Fleet, plan: Mapping[str, Any], report: Reporter
    ) -> None:
        self._job, self._engine, self._fleet, self._plan, self._report = job, engine, fleet, plan, report
        self._policy = job.spec.checkpoint
        self._saved_at = time.monotonic()
        self._writer = ThreadPoolExecutor(1, "saver", _unpin)
        self._writing: Future[None] | None = None
        self._held: tuple[CheckpointData, Mapping[str, Any] | None] | None = None  # with its evaluation's details

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._held:
            self._writer.submit(self._write, *self._held)
        self._writer.shutdown()  # whatever went wrong, the snapshot is good, and worth the wait

    def is_due(self, step: int) -> bool:
        """Whether a save is due. Only rank 0 decides, since clocks would disagree; the step tells the others."""
        if self._writing and self._writing.done():
            self.wait()
        by_steps = self._policy.every_steps is not None and step % self._policy.every_steps == 0
        by_clock = not self._writing and time.monotonic() - self._saved_at >= 60 * self._policy.every_minutes
        return self._fleet.rank == 0 and (by_steps or by_clock)

    def save(self, step: int, run_state: RunState, evaluation: EvalResult | None = None, *, hold: bool = False) -> None:
        """Collective, though all ranks hold the same state and only rank 0 saves it. The engine must have settled.

        With `hold`, the snapshot stays in memory until the next one is saved. That is for the best of many short
        epochs, which a better one may soon replace. A crash loses it, but the resume then takes those steps again.
        """
        checkpoint = fault = None
        details = evaluation.details if evaluation else None
        if self._fleet.rank == 0:
            self._report.progress("saving")
            self.flush()
            checkpoint = self._snapshot(step, run_state, evaluation)
            fault = _first_fault(checkpoint)
        if found := self._fleet.all_gather(fault and asdict(fault))[0]:
            raise BlowUp(**found)
        if checkpoint and hold:
            self._held = checkpoint, details
        elif checkpoint:
            self._writing = self._writer.submit(self._write, checkpoint, details)

    def save_alone(self, step: int, run_state: RunState) -> None:
        """Saves from rank 0 alone, while the other ranks are busy. A later `save` reports any NaN or Inf."""
        self.flush()
        if not _first_fault(checkpoint := self._snapshot(step, run_state, None)):
            self._writing = self._writer.submit(self._write, checkpoint, None)

    def drop_held(self) -> None:
        self._held = None

    def flush(self) -> None:
        """Write the snapshot that is held, if any, and wait."""
        self.wait()
        if self._held:
            self._writing, self._held = self._writer.submit(self._write, *self._held), None
            self.wait()

    def wait(self) -> None:
        """Waits until the last checkpoint is durable. If it could not be written, the error is raised here."""
        if writing := self._writing:
            self._writing = None
            writing.result()

    @cached_property
    def _graph(self) -> Graph | None:
        job = self._job
        return job.graph if job.spec.model.file or can_be_stored(job.graph) else None

    def _snapshot(self, step: int, run_state: RunState, evaluation: EvalResult | None) -> CheckpointData:
        return CheckpointData(
            step=step,
            model=self._engine.state(),
            solver=self._engine.solver_state(),
            classes=self._job.data.classes,
            spec=self._job.spec,
            preprocessing=self._job.data.preprocessing,
            samples=self._job.data.digests,
            data_fingerprint=self._job.data.fingerprint,
            plan=self._plan,
            metrics=evaluation.metrics if evaluation else {},
            calibration=(evaluation and evaluation.tuned) or self._job.data.calibration,
            run_state=run_state,
            graph=self._graph,
        )

    def _write(self, checkpoint: CheckpointData, details: Mapping[str, Any] | None) -> None:
        if details:
            self._report.folder.save_evaluation(checkpoint.step, details)
        saved = self._report.folder.save_checkpoint(checkpoint, self._report.tick)
        self._report.event(CheckpointSaved(step=saved.step, name=saved.name))
        self._saved_at = time.monotonic()


def _first_fault(checkpoint: CheckpointData) -> BlowUp | None:
    """The first tensor that is not finite. The solver's state can overflow without the guard's seeing it."""
    for name, tensor in (*checkpoint.model.items(), *checkpoint.solver.items()):
        if count := tensor.size - int(np.count_nonzero(np.isfinite(tensor))):
            layer = name.rpartition("/")[2].rpartition(".")[0]
            return BlowUp(checkpoint.step, 0, layer, "update", name, "nan" if np.isnan(tensor).any() else "inf", count)
    return None


def _unpin() -> None:
    if _ALL_CPUS:
        os.sched_setaffinity(0, _ALL_CPUS)
