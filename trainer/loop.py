"""The training loop, as every rank runs it."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from fusefleet.checkpoints.run_state import RunState
from fusefleet.comms.fleet import Fleet
from fusefleet.configs.events import Eval, Finished, Step
from fusefleet.configs.sections.safety import CheckpointSpec, ranking_key
from fusefleet.trainer.budget import TimeBudget
from fusefleet.trainer.data.sampling import Batch, steps_per_epoch
from fusefleet.trainer.engine import BlowUp, Engine
from fusefleet.trainer.job import TrainingJob
from fusefleet.trainer.reports.meter import SpeedMeter
from fusefleet.trainer.reports.reporter import Reporter
from fusefleet.trainer.safety.recovery import Recovery
from fusefleet.trainer.safety.saver import Saver, epochs_between_saves
from fusefleet.trainer.safety.stops import StopRequests, stopped_at, strongest_stop
from fusefleet.trainer.schedule import learning_rate
from fusefleet.trainer.scoring.ensemble import with_flips
from fusefleet.trainer.scoring.evaluation import evaluate
from fusefleet.trainer.scoring.tally import EvalResult
from fusefleet.trainer.start import ResumePoint
from fusefleet.trainer.stepper import Stepper

LONG_EVALUATION_S = 5.0


class Loop:
    def __init__(
        self,
        job: TrainingJob,
        engine: Engine,
        fleet: Fleet,
        saver: Saver,
        stops: StopRequests,
        report: Reporter,
        launched_at: float,
    ) -> None:
        self._job, self._engine, self._fleet = job, engine, fleet
        self._saver, self._stops, self._report = saver, stops, report
        self._stepper, self._meter = Stepper(job, engine, fleet), SpeedMeter(fleet, report.say)
        self._recovery = Recovery(job, engine, self._stepper, fleet, report)
        self._run_state, self._every_epochs = RunState(), epochs_between_saves(job)
        self._steps_taken, self._is_recording = 0, False  # in this launch
        self._budget = TimeBudget(job, fleet, launched_at) if job.spec.train.time_budget else None
        self._remark: str | None = None  # of the last evaluation

    def train(self, start: ResumePoint) -> Finished:
        """Trains until the end or a stop request. Blow-ups past the guard's limits raise `GaveUp` on all ranks."""
        with self._stepper, with_flips(self._engine, self._job) as self._scorer:
            while True:
                try:
                    return self._train_from(start)
                except BlowUp as blowup:
                    self._end_timeline()
                    self._saver.flush()
                    start = self._recovery.roll_back(blowup, self._run_state)

    def _train_from(self, start: ResumePoint) -> Finished:
        job, step, stop, self._run_state = self._job, start.step, None, start.run_state
        if self._budget:
            self._budget.start(step, start.run_state)
        if needs_evaluation(job, start):
            self._saver.save(step, *self._settle_and_evaluate(step, evaluating=True))
        batches = job.batches(step + 1)
        while (finished := ending(job, step, self._run_state)) is None and not stop:
            batch = next(batches)
            step = batch.step
            stop, save_due = self._step(batch)
            self._record_timeline()
            if batch.ends_epoch or is_evaluated(job, step, self._run_state) or save_due or stop:
                stop = self._checkpoint(batch, stop, save_due)
        self._end_timeline()
        self._saver.flush()
        return finished or stopped_at(step, stop)

    def _step(self, batch: Batch) -> tuple[str | None, bool]:
        """Takes the step, or skips it after a blow-up. Returns any reason to stop, and whether a save is due."""
        job, report, step, budget = self._job, self._report, batch.step, self._budget
        total = budget.total_steps(step) if budget else job.total_steps
        lr = learning_rate(job.spec.train, step, total) * self._run_state.rollbacks.lr_factor
        self._stepper.resize((step - 1) / total)
        begun = time.monotonic()
        # Requests ride on the step's own messages, so all ranks act on them at the same step.
        signals = (self._saver.is_due(step), *self._stops.votes())
        try:
            with self._meter.measuring(len(batch.samples)):
                outcome = self._stepper.step(batch, lr, signals)
        except BlowUp as blowup:
            if not self._recovery.skip(blowup, self._run_state):
                raise
            outcome = None
        save_due, *votes = outcome.signals if outcome else self._pooled(signals)
        stop = strongest_stop(votes)

        epoch, skips = batch.epoch if batch.ends_epoch else None, 0 if outcome else self._run_state.skips + 1
        self._run_state, report.step = replace(self._run_state, epoch=epoch, skips=skips), step
        if budget:
            self._run_state = budget.after(step, time.monotonic() - begun, self._run_state)
            report.total_steps = budget.last_step
        report.progress("training", step, report.total_steps)
        if outcome:
            if step == 1 or is_last(job, step, self._run_state) or step % job.spec.train.log_every == 0:
                report.event(Step(step=step, epoch=batch.epoch, loss=outcome.loss, lr=lr, **self._meter.read()))
            for event in outcome.reports:
                report.event(event)
        return stop, save_due

    def _checkpoint(self, batch: Batch, stop: str | None, save_due: bool) -> str | None:
        """Evaluate and save, as far as they are due. Gives the reason to stop, if there is one by now."""
        job, step = self._job, batch.step
        # After SIGTERM time is short, so an evaluation is left for the resume.
        is_scheduled = _is_scheduled(job, step, self._run_state)
        evaluating = is_last(job, step, self._run_state) or (is_scheduled and stop != "terminated")
        run_state, evaluation = self._settle_and_evaluate(step, evaluating=evaluating)
        if is_best := bool(evaluation and is_scheduled) and run_state.stale == 0:
            self._saver.drop_held()
        periods = self._every_epochs, job.spec.checkpoint.keep_every or self._every_epochs
        is_due = save_due or (batch.ends_epoch and any(batch.epoch % n == 0 for n in periods))
        if stop or is_due or ending(job, step, run_state) is not None:
            self._saver.save(step, run_state, evaluation)
            return stop or strongest_stop(self._pooled(self._stops.votes()))
        if (stop := strongest_stop(self._pooled(self._stops.votes()))) or is_best:
            self._saver.save(step, run_state, evaluation, hold=not stop)
        return stop

    def _settle_and_evaluate(self, step: int, *, evaluating: bool) -> tuple[RunState, EvalResult | None]:
        """Applies the pending update, and evaluates if asked. Returns what a checkpoint records besides tensors."""
        job, data, result, begun = self._job, self._job.data, None, time.monotonic()
        self._stepper.settle(step)
        if data.val and evaluating:
            progress = self._while_evaluating(step)
            result = evaluate(self._scorer, job.outputs, data, data.val, self._fleet, progress, tuning=True)
            self._announce(step, result)
            if _is_scheduled(job, step, self._run_state):
                self._run_state = _after_evaluation(self._run_state, job.spec.checkpoint, result.metrics)
            if self._budget:
                self._budget.record_evaluation(time.monotonic() - begun)
        if evaluating and ending(job, step, self._run_state) is not None:
            self._recovery.check_final_weights(step, self._run_state, result.metrics["loss"] if result else None)
        return self._run_state, result

    def _announce(self, step: int, result: EvalResult) -> None:
        job, report = self._job, self._report
        epoch = -(-step // steps_per_epoch(job.spec.train, len(job.samples)))
        report.event(Eval(step=step, epoch=epoch, samples=len(job.data.val or ()), **result.metrics))
        if not np.isfinite(result.metrics["loss"]):
            report.note("the validation loss is not finite: the weights are too large, or a sample holds NaN or Inf")
        if result.remark and result.remark != self._remark:
            report.note(result.remark)
        self._remark = result.remark

    def _while_evaluating(self, step: int) -> Callable[[str, int, int], None]:
        """An evaluation's progress callback.

        Whoever asks for a stop may not wait for a long evaluation, so rank 0 then saves the step without its result.
        """
        due = time.monotonic() + LONG_EVALUATION_S

        def progress(phase: str, done: int, total: int) -> None:
            nonlocal due
            self._report.progress(phase, done, total)
            if self._fleet.rank == 0 and time.monotonic() >= due and any(self._stops.votes()):
                due = math.inf
                self._saver.save_alone(step, self._run_state)

        return progress

    def _record_timeline(self) -> None:
        """Records `comms.timeline_steps` steps, from the launch's second on, since the first is not typical."""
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


def ending(job: TrainingJob, step: int, run_state: RunState) -> Finished | None:
    """The `finished` event, if the run is complete at `step`."""
    if is_last(job, step, run_state):
        return Finished(step=step, outcome="completed")
    early = job.spec.train.early_stopping
    if early and run_state.stale >= early.patience:
        epochs = (
            f"{run_state.stale} {'evaluation' if job.spec.train.eval_every else 'epoch'}{'s' * (run_state.stale != 1)}"
        )
        message = f"stopped early: {job.spec.checkpoint.best_by} has not improved for {epochs}"
        return Finished(step=step, outcome="stopped_early", message=message)
    return None


def needs_evaluation(job: TrainingJob, position: ResumePoint) -> bool:
    """Whether the checkpoint lacks an evaluation: it was saved just before one, or is now the run's last step."""
    return bool(job.data.val) and is_evaluated(job, position.step, position.run_state) and not position.evaluated


def is_last(job: TrainingJob, step: int, run_state: RunState) -> bool:
    return run_state.progress >= 1 if job.spec.train.time_budget else step >= job.total_steps


def is_evaluated(job: TrainingJob, step: int, run_state: RunState) -> bool:
    return _is_scheduled(job, step, run_state) or is_last(job, step, run_state)


def _is_scheduled(job: TrainingJob, step: int, run_state: RunState) -> bool:
    """Whether the step has a scheduled evaluation. Only those count for early stopping."""
    every = job.spec.train.eval_every
    return step > 0 and step % every == 0 if every else run_state.epoch is not None


def _after_evaluation(run_state: RunState, policy: CheckpointSpec, metrics: dict[str, float]) -> RunState:
    score, loss, ties = policy.score(metrics), metrics["loss"], policy.tie_break
    if score is not None and (
        run_state.best is None
        or ranking_key(score, loss, ties) > ranking_key(run_state.best, run_state.best_loss, ties)
    ):
        return replace(run_state, best=score, best_loss=loss, stale=0)
    return replace(run_state, stale=run_state.stale + 1)
