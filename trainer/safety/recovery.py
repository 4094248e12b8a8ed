"""What a fleet does about a blow-up: skip the step, go back to a checkpoint, or give up with a diagnosis."""

import math
from dataclasses import asdict, replace

import numpy as np

from fusefleet.checkpoints.run_state import Rollbacks, RunState
from fusefleet.comms.fleet import Fleet
from fusefleet.configs.events import Action, Blowup, Resumed
from fusefleet.run_folder.folder import Failure
from fusefleet.run_folder.resuming import find_rollback_point
from fusefleet.trainer.engine import BlowUp, Engine
from fusefleet.trainer.job import TrainingJob
from fusefleet.trainer.reports.reporter import Reporter
from fusefleet.trainer.scoring.evaluation import evaluate
from fusefleet.trainer.start import ResumePoint, share_position
from fusefleet.trainer.stepper import Stepper

MAX_LISTED, MAX_NAMED = 1024, 32  # samples in an event, and in its message


class GaveUp(Exception):
    """Raised on every rank alike."""

    def __init__(self, step: int, failure: Failure) -> None:
        self.step, self.failure = step, failure


class Recovery:
    """Every rank comes to the same decision, since each has the same `BlowUp` and the same `RunState`."""

    def __init__(self, job: TrainingJob, engine: Engine, stepper: Stepper, fleet: Fleet, report: Reporter) -> None:
        self._job, self._engine, self._stepper, self._fleet, self._report = job, engine, stepper, fleet, report
        self._policy = job.spec.guard
        self._skipped: BlowUp | None = None  # the blow-up of the last skipped step

    def skip(self, blowup: BlowUp, run_state: RunState) -> bool:
        """Reports the step as skipped and returns True, unless the blow-up calls for a rollback or a failure."""
        policy, in_a_row = self._policy, run_state.skips + 1
        if policy.on_blowup == "fail" or not blowup.skippable or in_a_row >= policy.max_skips:
            return False
        outcome = f"Skipped the step ({in_a_row} in a row; {policy.max_skips} cause a rollback)"
        self._report.event(self._describe(blowup, "skip", outcome))
        self._skipped = blowup
        return True

    def check_final_weights(self, step: int, run_state: RunState, val_loss: float | None) -> None:
        """Raise `BlowUp` if the run would end with weights that overflow, since no later step is left to show it."""
        skipped = self._skipped if run_state.skips else None
        if val_loss is None:  # there is no validation split, so the last step is the only evidence
            if skipped and skipped.layer != "input":
                raise skipped
        elif not math.isfinite(val_loss) and (run_state.skips or self._validation_is_finite()):
            layer = self._job.graph.logits.name
            raise skipped or BlowUp(step, 0, layer, "update", "val_loss", "nan" if math.isnan(val_loss) else "inf", 1)

    def _validation_is_finite(self) -> bool:
        """Collective. Whether the validation images are finite. If not, no rollback would make the loss finite."""
        data, images, faults = self._job.data, self._engine.images, np.zeros(1, np.int64)
        assert data.val

        def look(phase: str, done: int, total: int) -> None:  # it is called after each batch
            faults[0] += not np.isfinite(images).all()
            self._report.progress(phase, done, total)

        images[:] = 0
        evaluate(self._engine, self._job.outputs, data, data.val, self._fleet, look)
        self._fleet.sum(faults)
        return not faults[0]

    def roll_back(self, blowup: BlowUp, run_state: RunState) -> ResumePoint:
        """Load an earlier checkpoint, or raise `GaveUp`. No checkpoint may be in the middle of being written."""
        policy, report, last = self._policy, self._report, run_state.rollbacks
        self._fleet.wait_for_all()  # the step may have broken off with sums under way
        if policy.on_blowup == "fail":
            raise self._give_up(blowup, "`guard.on_blowup` is `fail`")
        if last.used >= policy.max_rollbacks:
            lowered = f", down to {last.lr_factor:g} times the learning rate" if last.used else ""
            raise self._give_up(blowup, f"Gave up after {last.used} of {policy.max_rollbacks} rollbacks{lowered}")

        report.progress("restoring")
        first_bad_step, checkpoint = blowup.step - run_state.skips, None
        if self._fleet.rank == 0:
            checkpoint = find_rollback_point(report.folder, self._job.spec, first_bad_step, run_state, report.note)
        if (position := share_position(checkpoint, self._fleet)) is None:
            raise self._give_up(blowup, "No checkpoint is left to go back to")
        rollbacks = Rollbacks(
            total=last.total + 1,
            used=last.used + 1,
            lr_factor=last.lr_factor * policy.lr_factor,
            lr=self._job.spec.train.optimizer.lr,
            target=position.step,
            trouble=max(blowup.step, last.trouble),
        )
        reason = (
            f"rollback {rollbacks.used} of {policy.max_rollbacks} after the blow-up at step {blowup.step}, "
            f"at {rollbacks.lr_factor:g} times the learning rate"
        )
        report.event(self._describe(blowup, "rollback", f"Going back to step {position.step}"))
        if checkpoint:
            report.folder.roll_back(rollbacks, self._job.spec.checkpoint)
        self._engine.load(checkpoint.model if checkpoint else None, checkpoint.solver if checkpoint else None)
        report.step = position.step
        report.event(Resumed(step=position.step, reason=reason))
        self._skipped = None
        return replace(position, run_state=replace(position.run_state, skips=0, rollbacks=rollbacks))

    def _give_up(self, blowup: BlowUp, why: str) -> GaveUp:
        event = self._describe(blowup, "fail", f"{why}; {self._advice(blowup)}")
        self._report.event(event)
        return GaveUp(blowup.step, Failure(rank=blowup.rank, code="blowup", message=event.message, repeats=True))

    def _advice(self, blowup: BlowUp) -> str:
        if blowup.layer == "input":
            skip = "`guard: {on_blowup: recover}` and a higher `guard.max_skips`"
            return f"mend or remove the images that hold NaN or Inf and start a new run, or resume with {skip}"
        if blowup.step <= 1 and blowup.skippable:
            return "nothing had been learned yet, so check the scale of the data and of the starting weights"
        exact = ", or `train.precision: fp32`" if self._engine.precision != "fp32" else ""
        return f"try a lower learning rate, or a warm-up{exact}"

    def _describe(self, blowup: BlowUp, action: Action, outcome: str) -> Blowup:
        names = self._samples(blowup)
        more = f" and {len(names) - MAX_NAMED} more" if len(names) > MAX_NAMED else ""
        whose = f"Rank {blowup.rank} held" if blowup.skippable else "The batch held"
        samples = f"{whose} the samples {', '.join(names[:MAX_NAMED])}{more}. " if names else ""
        message = (
            f"{'NaN' if blowup.kind == 'nan' else 'Inf'} at step {blowup.step}, rank {blowup.rank}, "
            f"layer {blowup.layer}, phase {blowup.phase} (not finite: {blowup.count} of the values in "
            f"`{blowup.tensor}`). {samples}{outcome}"
        )
        return Blowup(**asdict(blowup), action=action, samples=tuple(names[:MAX_LISTED]), message=message)

    def _samples(self, blowup: BlowUp) -> list[str]:
        data = self._job.samples
        batch = next(self._job.batches(blowup.step), None) if blowup.step else None
        if batch is None:
            return []
        return data.names(self._stepper.samples_of(batch, blowup.rank) if blowup.skippable else batch.samples)
