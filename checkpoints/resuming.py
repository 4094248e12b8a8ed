"""Which checkpoint a run goes on from, after a stop or after a blow-up."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import PurePath
from typing import Any

from fusefleet.checkpoints.course import Course, Rollbacks
from fusefleet.checkpoints.format import Checkpoint, NewerFormatError
from fusefleet.checkpoints.run_folder import RunFolder
from fusefleet.configs.errors import InputError
from fusefleet.configs.spec import JobSpec

Warn = Callable[[str], None]

# With any other value for these, the checkpoint's tensors or its place in the data would mean something else.
_FIXED = (
    "seed",
    "model",
    "data",
    "train.batch_size",
    "train.last_batch",
    "train.optimizer.name",
    "train.output_weights",
    "train.ema",
)
_MAX_NAMED = 8


def changes(old: JobSpec, new: JobSpec) -> dict[str, str]:
    """Each key that differs, and how. Files may move: data is known by its fingerprint, and a graph is stored."""

    def values(spec: JobSpec) -> dict[str, Any]:
        flat = dict(_flatten(spec.model_dump(mode="json", exclude={"data": {"found"}})))
        # An upload's file is called NAME@VERSION, and was called NAME before uploads had versions.
        weights = spec.model.weights and re.sub("@[0-9a-f]{16}$", "", PurePath(spec.model.weights).name)
        return flat | {"data.path": None, "model.weights": weights, "model.file": spec.model.file and "a file"}

    was, now = values(old), values(new)
    return {
        key: f"`{key}` was {_show(was.get(key))} and is now {_show(now.get(key))}"
        for key in was | now
        if was.get(key) != now.get(key)
    }


def refuse_changes(old: JobSpec, new: JobSpec) -> None:
    """An InputError, unless a run of `old` can go on as `new`."""
    fixed = tuple(f"{key}." for key in _FIXED)
    if found := [text for key, text in changes(old, new).items() if f"{key}.".startswith(fixed)]:
        more = f"; and {len(found) - _MAX_NAMED} more" if len(found) > _MAX_NAMED else ""
        raise InputError(
            f"a resume cannot change the model, the data, the seed, the batches or the kind of optimizer: "
            f"{'; '.join(found[:_MAX_NAMED])}{more}. Undo that, or start a new run in another folder"
        )


def find_resume_point(run: RunFolder, spec: JobSpec, warn: Warn) -> Checkpoint | None:
    """The latest whole checkpoint, with its course brought up to date; None if there never was one. It only reads."""
    recorded, damaged = run.read_rollbacks(), []
    for step in reversed(run.stored_steps()):
        try:
            checkpoint = run.load_checkpoint(step)
        except NewerFormatError:
            raise
        except InputError as error:
            damaged.append(str(error))
            continue
        course = checkpoint.course
        if course.rollbacks.total < recorded.total:
            if step > recorded.target:  # the fleet died in the middle of a rollback
                continue
            course = replace(course, skips=0, rollbacks=recorded)
        refuse_changes(checkpoint.spec, spec)
        for message in damaged:
            warn(f"{message}; going on from step {step} instead")
        return _amended(replace(checkpoint, course=course), spec)
    if damaged:
        found = "\n  ".join(damaged[:_MAX_NAMED])
        raise InputError(f"no checkpoint can be read; restore one, or delete them to start afresh:\n  {found}")
    return None


def find_rollback_point(
    run: RunFolder, spec: JobSpec, first_bad_step: int, course: Course, warn: Warn
) -> Checkpoint | None:
    """The last whole checkpoint from before the trouble; if there has been a rollback before, one further back."""
    steps, last = [step for step in run.stored_steps() if step >= course.floor], course.rollbacks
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


def _amended(checkpoint: Checkpoint, new: JobSpec) -> Checkpoint:
    """What the user asks for now outweighs what the run had learned."""
    course, old = checkpoint.course, checkpoint.spec
    if course.rollbacks.used and course.rollbacks.lr != new.train.optimizer.lr:
        course = replace(course, rollbacks=Rollbacks(total=course.rollbacks.total))
    if (old.checkpoint.best_by, old.checkpoint.tie_break) != (new.checkpoint.best_by, new.checkpoint.tie_break):
        course = replace(course, best=None, best_loss=None, stale=0)
    if (budget := new.train.time_budget) and budget != old.train.time_budget:
        course = replace(course, progress=min(course.seconds / budget, max(course.progress, 0.99)))
    if (old.train.length, old.train.optimizer) != (new.train.length, new.train.optimizer):
        # Else a run that stopped early would stop again at once, and a rollback could delete a finished model.
        course = replace(course, stale=0, floor=checkpoint.step)
    return replace(checkpoint, course=course)


def _flatten(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _flatten(item, f"{path}.{key}" if path else str(key))
    else:
        yield path, value


def _show(value: Any) -> str:
    return "unset" if value is None else str(value).lower() if isinstance(value, bool) else str(value)
