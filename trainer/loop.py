"""The training loop, as every rank runs it."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from fusefleet.comms.fleet import Fleet
from fusefleet.configs.events import Eval, Finished, Step
from fusefleet.trainer.data.sampling import train_batches
from fusefleet.trainer.engine import Engine
from fusefleet.trainer.evaluation import evaluate
from fusefleet.trainer.job import Job
from fusefleet.trainer.reporter import Reporter
from fusefleet.trainer.saver import Saver
from fusefleet.trainer.schedule import learning_rate
from fusefleet.trainer.stepper import Stepper


def train(job: Job, engine: Engine, fleet: Fleet, saver: Saver, report: Reporter) -> None:
    """Train to the end, or until cancelled. A NaN or an Inf raises `BlowUp` on all ranks."""
    spec, data, meter, stepper = job.spec, job.data, Meter(fleet), Stepper(job, engine, fleet)
    saver.save(0, {})
    for batch in train_batches(spec, len(data.train)):
        step, epoch, total = batch.step, batch.epoch, len(batch.samples)
        lr = learning_rate(spec.train, step, job.total_steps)
        with meter.measuring(total):
            # Rank 0's requests ride on the step's own messages, so all ranks act on them at the same step.
            outcome = stepper.step(batch, lr, signals=(report.cancel_requested(), saver.is_due(step)))
        cancelled, save_due = outcome.signals
        is_last = step == job.total_steps

        report.step = step
        report.progress("training", step, job.total_steps)
        if step == 1 or step % spec.train.log_every == 0 or is_last or cancelled:
            report.event(Step(step=step, epoch=epoch, loss=outcome.loss, lr=lr, **meter.read()))

        for event in outcome.reports:
            report.event(event)

        if batch.ends_epoch or is_last or save_due or cancelled:
            engine.settle()
            metrics = {}
            if data.val and (batch.ends_epoch or is_last):
                metrics = evaluate(engine, data, data.val, fleet, report.progress)
                report.event(Eval(step=step, epoch=epoch, samples=len(data.val), **metrics))
            saver.save(step, metrics)
        if is_last or cancelled:
            report.event(Finished(step=step, message="" if is_last else "cancelled"))
            return


class Meter:
    """The pace of the steps alone, without evaluations and checkpoints."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._steps = self._images = self._seconds = self._waited = 0.0

    @contextmanager
    def measuring(self, images: int) -> Iterator[None]:
        start, waited = time.perf_counter(), self._fleet.waited_s
        yield
        self._steps += 1
        self._images += images
        self._seconds += time.perf_counter() - start
        self._waited += self._fleet.waited_s - waited

    def read(self) -> dict[str, float]:
        """Means over the steps since the last reading."""
        reading = {"images_per_s": self._images / self._seconds, "comm_wait_s": self._waited / self._steps}
        self._steps = self._images = self._seconds = self._waited = 0.0
        return reading
