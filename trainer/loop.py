"""The training loop, as every rank runs it."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from fusefleet.checkpoints.course import Course
from fusefleet.comms.fleet import Fleet
from fusefleet.configs.events import Eval, Finished, Step
from fusefleet.configs.sections.safety import CheckpointSpec, standing
from fusefleet.trainer.budget import Budget
from fusefleet.trainer.data.sampling import Batch, steps_per_epoch
from fusefleet.trainer.engine import BlowUp, Engine
from fusefleet.trainer.job import Job
from fusefleet.trainer.reports.meter import Meter
from fusefleet.trainer.reports.reporter import Reporter
from fusefleet.trainer.safety.recovery import Recovery
from fusefleet.trainer.safety.saver import Saver, epochs_between_saves
from fusefleet.trainer.safety.stops import Stops, verdict
from fusefleet.trainer.schedule import learning_rate
from fusefleet.trainer.scoring.ensemble import with_flips
from fusefleet.trainer.scoring.evaluation import evaluate
from fusefleet.trainer.scoring.tally import Evaluation
from fusefleet.trainer.start import Position
from fusefleet.trainer.stepper import Stepper

LONG_EVALUATION_S = 5.0


class Loop:
    def __init__(
        self, job: Job, engine: Engine, fleet: Fleet, saver: Saver, stops: Stops, report: Reporter, launched_at: float
    ) -> None:
        self._job, self._engine, self._fleet = job, engine, fleet
        self._saver, self._stops, self._report = saver, stops, report
        self._stepper, self._meter = Stepper(job, engine, fleet), Meter(fleet, report.say)
        self._recovery = Recovery(job, engine, self._stepper, fleet, report)
        self._course, self._every_epochs = Course(), epochs_between_saves(job)
        self._steps_taken, self._is_recording = 0, False  # in this launch
        self._budget = Budget(job, fleet, launched_at) if job.spec.train.time_budget else None
        self._remark: str | None = None  # of the last evaluation

    def train(self, start: Position) -> Finished:
        """Until the end, or a request to stop. Blow-ups past the guard's limits raise `GaveUp` on all ranks."""
        with self._stepper, with_flips(self._engine, self._job) as self._scorer:
            while True:
                try:
                    return self._train_from(start)
                except BlowUp as blowup:
                    self._end_timeline()
                    self._saver.flush()
                    start = self._recovery.roll_back(blowup, self._course)

    def _train_from(self, start: Position) -> Finished:
        job, step, stop, self._course = self._job, start.step, None, start.course
        if self._budget:
            self._budget.start(step, start.course)
        if owes_evaluation(job, start):
            self._saver.save(step, *self._review(step, evaluating=True))
        batches = job.batches(step + 1)
        while (message := ending(job, step, self._course)) is None and not stop:
            batch = next(batches)
            step = batch.step
            stop, save_due = self._step(batch)
            self._record_timeline()
            if batch.ends_epoch or is_evaluated(job, step, self._course) or save_due or stop:
                stop = self._checkpoint(batch, stop, save_due)
        self._end_timeline()
        self._saver.flush()
        return Finished(step=step, message=(stop or "") if message is None else message)

    def _step(self, batch: Batch) -> tuple[str | None, bool]:
        """Take it or skip it. Gives the reason to stop, if any, and whether a checkpoint is due."""
        job, report, step, budget = self._job, self._report, batch.step, self._budget
        total = budget.total_steps(step) if budget else job.total_steps
        lr = learning_rate(job.spec.train, step, total) * self._course.rollbacks.lr_factor
        self._stepper.resize((step - 1) / total)
        begun = time.monotonic()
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
        if budget:
            self._course = budget.after(step, time.monotonic() - begun, self._course)
            report.total_steps = budget.last_step
        report.progress("training", step, report.total_steps)
        if outcome:
            if step == 1 or is_last(job, step, self._course) or step % job.spec.train.log_every == 0:
                report.event(Step(step=step, epoch=batch.epoch, loss=outcome.loss, lr=lr, **self._meter.read()))
            for event in outcome.reports:
                report.event(event)
        return stop, save_due

    def _checkpoint(self, batch: Batch, stop: str | None, save_due: bool) -> str | None:
        """Evaluate and save, as far as they are due. Gives the reason to stop, if there is one by now."""
        job, step = self._job, batch.step
        # After SIGTERM time is short, so an evaluation is left for the resume.
        is_scheduled = _is_scheduled(job, step, self._course)
        evaluating = is_last(job, step, self._course) or (is_scheduled and stop != "terminated")
        course, evaluation = self._review(step, evaluating=evaluating)
        if is_best := bool(evaluation and is_scheduled) and course.stale == 0:
            self._saver.drop_held()
        periods = self._every_epochs, job.spec.checkpoint.keep_every or self._every_epochs
        is_due = save_due or (batch.ends_epoch and any(batch.epoch % n == 0 for n in periods))
        if stop or is_due or ending(job, step, course) is not None:
            self._saver.save(step, course, evaluation)
            return stop or verdict(self._pooled(self._stops.votes()))
        if (stop := verdict(self._pooled(self._stops.votes()))) or is_best:
            self._saver.save(step, course, evaluation, hold=not stop)
        return stop

    def _review(self, step: int, *, evaluating: bool) -> tuple[Course, Evaluation | None]:
        """What a checkpoint of this step records besides the tensors."""
        job, data, result, begun = self._job, self._job.data, None, time.monotonic()
        self._stepper.settle(step)
        if data.val and evaluating:
            progress = self._while_evaluating(step)
            result = evaluate(self._scorer, job.outputs, data, data.val, self._fleet, progress, tuning=True)
            self._announce(step, result)
            if _is_scheduled(job, step, self._course):
                self._course = _after_evaluation(self._course, job.spec.checkpoint, result.metrics)
            if self._budget:
                self._budget.reviewed(time.monotonic() - begun)
        if evaluating and ending(job, step, self._course) is not None:
            self._recovery.check_final_weights(step, self._course, result.metrics["loss"] if result else None)
        return self._course, result

    def _announce(self, step: int, result: Evaluation) -> None:
        job, report = self._job, self._report
        epoch = -(-step // steps_per_epoch(job.spec.train, len(job.samples)))
        report.event(Eval(step=step, epoch=epoch, samples=len(job.data.val or ()), **result.metrics))
        if not np.isfinite(result.metrics["loss"]):
            report.note("the validation loss is not finite: the weights are too large, or a sample holds NaN or Inf")
        if result.remark and result.remark != self._remark:
            report.note(result.remark)
        self._remark = result.remark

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
    if is_last(job, step, course):
        return ""
    early = job.spec.train.early_stopping
    if early and course.stale >= early.patience:
        epochs = f"{course.stale} {'evaluation' if job.spec.train.eval_every else 'epoch'}{'s' * (course.stale != 1)}"
        return f"stopped early: {job.spec.checkpoint.best_by} has not improved for {epochs}"
    return None


def owes_evaluation(job: Job, position: Position) -> bool:
    """Whether the checkpoint was saved in a hurry before its evaluation, or has since become the run's end."""
    return bool(job.data.val) and is_evaluated(job, position.step, position.course) and not position.evaluated


def is_last(job: Job, step: int, course: Course) -> bool:
    return course.progress >= 1 if job.spec.train.time_budget else step >= job.total_steps


def is_evaluated(job: Job, step: int, course: Course) -> bool:
    return _is_scheduled(job, step, course) or is_last(job, step, course)


def _is_scheduled(job: Job, step: int, course: Course) -> bool:
    """Whether it is one of the evaluations that early stopping counts."""
    every = job.spec.train.eval_every
    return step > 0 and step % every == 0 if every else course.epoch is not None


def _after_evaluation(course: Course, policy: CheckpointSpec, metrics: dict[str, float]) -> Course:
    score, loss, ties = policy.score(metrics), metrics["loss"], policy.tie_break
    if score is not None and (
        course.best is None or standing(score, loss, ties) > standing(course.best, course.best_loss, ties)
    ):
        return replace(course, best=score, best_loss=loss, stale=0)
    return replace(course, stale=course.stale + 1)
