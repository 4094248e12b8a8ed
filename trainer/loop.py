"""The training loop, as every rank runs it."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fusefleet.checkpoints.course import Course
from fusefleet.comms.fleet import Fleet
from fusefleet.configs.events import Eval, Finished, Step
from fusefleet.configs.sections.safety import CheckpointSpec, standing
from fusefleet.trainer.data.sampling import Batch, steps_per_epoch, train_batches
from fusefleet.trainer.engine import BlowUp, Engine
from fusefleet.trainer.job import Job
from fusefleet.trainer.reports.meter import Meter
from fusefleet.trainer.reports.reporter import Reporter
from fusefleet.trainer.safety.recovery import Recovery
from fusefleet.trainer.safety.saver import Saver, epochs_between_saves
from fusefleet.trainer.safety.stops import Stops, verdict
from fusefleet.trainer.schedule import learning_rate
from fusefleet.trainer.scoring.evaluation import evaluate
from fusefleet.trainer.start import Position
from fusefleet.trainer.stepper import Stepper

LONG_EVALUATION_S = 5.0


class Loop:
    def __init__(self, job: Job, engine: Engine, fleet: Fleet, saver: Saver, stops: Stops, report: Reporter) -> None:
        self._job, self._engine, self._fleet = job, engine, fleet
        self._saver, self._stops, self._report = saver, stops, report
        self._stepper, self._meter = Stepper(job, engine, fleet), Meter(fleet, report.say)
        self._recovery = Recovery(job, engine, self._stepper, fleet, report)
        self._course, self._every_epochs = Course(), epochs_between_saves(job)
        self._steps_taken, self._is_recording = 0, False  # in this launch

    def train(self, start: Position) -> Finished:
        """Until the end, or a request to stop. Blow-ups past the guard's limits raise `GaveUp` on all ranks."""
        with self._stepper:
            while True:
                try:
                    return self._train_from(start)
                except BlowUp as blowup:
                    self._end_timeline()
                    self._saver.flush()
                    start = self._recovery.roll_back(blowup, self._course)

    def _train_from(self, start: Position) -> Finished:
        job, step, stop, self._course = self._job, start.step, None, start.course
        if owes_evaluation(job, start):
            self._saver.save(step, *self._review(step, evaluating=True))
        batches = train_batches(job.spec, len(job.samples), step + 1)
        while (message := ending(job, step, self._course)) is None and not stop:
            batch = next(batches)
            step = batch.step
            stop, save_due = self._step(batch)
            self._record_timeline()
            if batch.ends_epoch or step == job.total_steps or save_due or stop:
                stop = self._checkpoint(batch, stop, save_due)
        self._end_timeline()
        self._saver.flush()
        return Finished(step=step, message=(stop or "") if message is None else message)

    def _step(self, batch: Batch) -> tuple[str | None, bool]:
        """Take it or skip it. Gives the reason to stop, if any, and whether a checkpoint is due."""
        job, report, step = self._job, self._report, batch.step
        lr = learning_rate(job.spec.train, step, job.total_steps) * self._course.rollbacks.lr_factor
        # Requests ride on the step's own messages, so all ranks act on them at the same step.
        signals = (self._saver.is_due(step), *self._stops.votes())
        try:
            with self._meter.measuring(len(batch.samples)):
                outcome = self._stepper.step(batch, lr, signals)
        except BlowUp as blowup:
            if not self._recovery.skip(blowup, self._course):
                raise
            outcome = None
        save_due, *votes = outcome.signals if outcome else self._pooled(signals)
        stop = verdict(votes)

        epoch, skips = batch.epoch if batch.ends_epoch else None, 0 if outcome else self._course.skips + 1
        self._course, report.step = replace(self._course, epoch=epoch, skips=skips), step
        report.progress("training", step, job.total_steps)
        if outcome:
            if step in (1, job.total_steps) or step % job.spec.train.log_every == 0:
                report.event(Step(step=step, epoch=batch.epoch, loss=outcome.loss, lr=lr, **self._meter.read()))
            for event in outcome.reports:
                report.event(event)
        return stop, save_due

    def _checkpoint(self, batch: Batch, stop: str | None, save_due: bool) -> str | None:
        """Evaluate and save, as far as they are due. Gives the reason to stop, if there is one by now."""
        job, step = self._job, batch.step
        # After SIGTERM time is short, so an epoch's evaluation is left for the resume.
        evaluating = step == job.total_steps or (batch.ends_epoch and stop != "terminated")
        course, metrics, details = self._review(step, evaluating=evaluating)
        if is_best := bool(metrics and course.epoch) and course.stale == 0:
            self._saver.drop_held()
        periods = self._every_epochs, job.spec.checkpoint.keep_every or self._every_epochs
        if stop or save_due or ending(job, step, course) is not None or any(batch.epoch % n == 0 for n in periods):
            self._saver.save(step, course, metrics, details)
            return stop or verdict(self._pooled(self._stops.votes()))
        if (stop := verdict(self._pooled(self._stops.votes()))) or is_best:
            self._saver.save(step, course, metrics, details, hold=not stop)
        return stop

    def _review(self, step: int, *, evaluating: bool) -> tuple[Course, dict[str, float], dict[str, Any] | None]:
        """What a checkpoint of this step records besides the tensors: the course, the metrics and their details."""
        job, data, report, metrics, details = self._job, self._job.data, self._report, {}, None
        self._engine.settle()
        if data.val and evaluating:
            result = evaluate(self._engine, data, data.val, self._fleet, self._while_evaluating(step))
            metrics, details = result.metrics, result.details
            epoch = -(-step // steps_per_epoch(job.spec.train, len(job.samples)))
            report.event(Eval(step=step, epoch=epoch, samples=len(data.val), **metrics))
            if not np.isfinite(metrics["loss"]):
                report.note(
                    "the validation loss is not finite: the weights are too large, or a sample holds NaN or Inf"
                )
            if self._course.epoch:
                self._course = _after_epoch(self._course, job.spec.checkpoint, metrics)
        if evaluating and ending(job, step, self._course) is not None:
            self._recovery.check_final_weights(step, self._course, metrics.get("loss"))
        return self._course, metrics, details

    def _while_evaluating(self, step: int) -> Callable[[str, int, int], None]:
        """Whoever asks for a stop may not wait for a long evaluation, so rank 0 then saves the step without it."""
        due = time.monotonic() + LONG_EVALUATION_S

        def progress(phase: str, done: int, total: int) -> None:
            nonlocal due
            self._report.progress(phase, done, total)
            if self._fleet.rank == 0 and time.monotonic() >= due and any(self._stops.votes()):
                due = math.inf
                self._saver.save_alone(step, self._course)

        return progress

    def _record_timeline(self) -> None:
        """From the launch's second step on, since the first is no usual one."""
        self._steps_taken += 1
        if self._steps_taken > (steps := self._job.spec.comms.timeline_steps):
            self._end_timeline()
        elif self._steps_taken == 1 and steps:
            self._engine.start_timeline()
            self._is_recording = True

    def _end_timeline(self) -> None:
        if self._is_recording:
            self._is_recording, trace = False, self._engine.end_timeline()
            if self._fleet.rank == 0 and self._steps_taken > 1:
                self._report.folder.write_timeline(trace)

    def _pooled(self, signals: Sequence[bool]) -> list[bool]:
        counts = np.array(signals, np.int64)
        self._fleet.sum(counts)
        return [bool(count) for count in counts]


def ending(job: Job, step: int, course: Course) -> str | None:
    """The `finished` event's message, if the run is complete at `step`."""
    if step >= job.total_steps:
        return ""
    early = job.spec.train.early_stopping
    if early and course.stale >= early.patience:
        epochs = "1 epoch" if course.stale == 1 else f"{course.stale} epochs"
        return f"stopped early: {job.spec.checkpoint.best_by} has not improved for {epochs}"
    return None


def owes_evaluation(job: Job, position: Position) -> bool:
    """Whether the checkpoint was saved in a hurry at the end of an epoch, or has since become the run's end."""
    is_due = position.course.epoch is not None or position.step >= job.total_steps
    return bool(job.data.val) and is_due and not position.evaluated


def _after_epoch(course: Course, policy: CheckpointSpec, metrics: dict[str, float]) -> Course:
    score, loss, ties = policy.score(metrics), metrics["loss"], policy.tie_break
    if score is not None and (
        course.best is None or standing(score, loss, ties) > standing(course.best, course.best_loss, ties)
    ):
        return replace(course, best=score, best_loss=loss, stale=0)
    return replace(course, stale=course.stale + 1)
