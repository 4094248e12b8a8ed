"""Which checkpoint a run goes on from, after a stop or after a blow-up."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from fusefleet.checkpoints.format import CheckpointData, NewerFormatError
from fusefleet.checkpoints.run_state import Rollbacks, RunState
from fusefleet.configs.errors import InputError
from fusefleet.configs.resume_rules import changes_best, changes_training, refuse_changes
from fusefleet.configs.spec import JobSpec
from fusefleet.run_folder.folder import RunFolder

Warn = Callable[[str], None]

_MAX_NAMED = 8


def find_resume_point(run: RunFolder, spec: JobSpec, warn: Warn) -> CheckpointData | None:
    """The latest sound checkpoint, with its run state updated; None if there never was one. It writes nothing."""
    recorded, damaged = run.read_rollbacks(), []
    for step in reversed(run.stored_steps()):
        try:
            checkpoint = run.load_checkpoint(step)
        except NewerFormatError:
            raise
        except InputError as error:
            damaged.append(str(error))
            continue
        run_state = checkpoint.run_state
        if run_state.rollbacks.total < recorded.total:
            if step > recorded.target:  # the fleet died in the middle of a rollback
                continue
            run_state = replace(run_state, skips=0, rollbacks=recorded)
        refuse_changes(checkpoint.spec, spec)
        for message in damaged:
            warn(f"{message}; going on from step {step} instead")
        return _amended(replace(checkpoint, run_state=run_state), spec)
    if damaged:
        found = "\n  ".join(damaged[:_MAX_NAMED])
        raise InputError(f"no checkpoint can be read; restore one, or delete them to start afresh:\n  {found}")
    return None


def find_rollback_point(
    run: RunFolder, spec: JobSpec, first_bad_step: int, run_state: RunState, warn: Warn
) -> CheckpointData | None:
    """The last whole checkpoint from before the trouble; if there has been a rollback before, one further back."""
    steps, last = [step for step in run.stored_steps() if step >= run_state.floor], run_state.rollbacks
    good = _before(first_bad_step, steps)
    if last.used and good:
        good = _before(last.target if good[-1] < last.trouble else good[-1], good)
    for step in [*reversed(good), *steps[len(good) :]]:  # a later one is better than none
        try:
            return _amended(run.load_checkpoint(step), spec)
        except InputError as error:
            warn(f"{error}; trying another")
    return None


def _before(step: int, steps: Sequence[int]) -> Sequence[int]:
    return [earlier for earlier in steps if earlier < step] or steps[:1]


def _amended(checkpoint: CheckpointData, new: JobSpec) -> CheckpointData:
    """Resets the parts of the checkpoint's run state that the changes in the `new` spec make obsolete."""
    run_state, old = checkpoint.run_state, checkpoint.spec
    if run_state.rollbacks.used and run_state.rollbacks.lr != new.train.optimizer.lr:
        run_state = replace(run_state, rollbacks=Rollbacks(total=run_state.rollbacks.total))
    if changes_best(old, new):
        run_state = replace(run_state, best=None, best_loss=None, stale=0)
    if (budget := new.train.time_budget) and budget != old.train.time_budget:
        run_state = replace(run_state, progress=min(run_state.seconds / budget, max(run_state.progress, 0.99)))
    if changes_training(old, new):
        # Else a run that stopped early would stop again at once, and a rollback could delete a finished model.
        run_state = replace(run_state, stale=0, floor=checkpoint.step)
    return replace(checkpoint, run_state=run_state)
