"""When a checkpoint is due, and what goes into it."""

import time
from collections.abc import Mapping
from typing import Any

from fusefleet.checkpoints.format import Checkpoint
from fusefleet.configs.events import CheckpointSaved
from fusefleet.trainer.engine import Engine
from fusefleet.trainer.job import Job
from fusefleet.trainer.reporter import Reporter


class Saver:
    def __init__(self, job: Job, engine: Engine, plan: Mapping[str, Any], report: Reporter) -> None:
        self._job, self._engine, self._plan, self._report = job, engine, plan, report
        self._policy = job.spec.checkpoint
        self._saved_at = time.monotonic()

    def is_due(self, step: int) -> bool:
        """Rank 0's opinion, which the step carries to the others: their clocks would disagree."""
        by_steps = self._policy.every_steps is not None and step % self._policy.every_steps == 0
        by_clock = time.monotonic() - self._saved_at >= 60 * self._policy.every_minutes
        return self._report.rank == 0 and (by_steps or by_clock)

    def save(self, step: int, metrics: Mapping[str, float]) -> None:
        """All ranks hold the same state, so rank 0 saves its own. The engine must have settled."""
        if self._report.rank != 0:
            return
        self._report.progress("saving")
        checkpoint = Checkpoint(
            step=step,
            model=self._engine.state(),
            solver=self._engine.solver_state(),
            classes=self._job.data.classes,
            spec=self._job.spec,
            preprocessing=self._job.data.preprocessing,
            data_fingerprint=self._job.data.fingerprint,
            plan=self._plan,
            metrics=metrics,
        )
        self._report.event(CheckpointSaved(step=step, name=self._report.folder.save_checkpoint(checkpoint).name))
        self._saved_at = time.monotonic()
