"""What a request to resume may change in a job's spec."""

import os
from collections.abc import Callable, Iterator
from typing import Any, TypeGuard

from fusefleet.api.models import State
from fusefleet.api.problems import Problem
from fusefleet.api.storage.record import Record
from fusefleet.checkpoints.course import Rollbacks
from fusefleet.checkpoints.run_folder import RunFolder
from fusefleet.configs.errors import InputError
from fusefleet.configs.sections.train import LENGTHS
from fusefleet.configs.spec import JobSpec, validate_spec

CHANGEABLE = (
    *("train.epochs", "train.steps", "train.time_budget", "train.early_stopping", "train.eval_every"),
    *("train.optimizer.lr", "train.schedule", "train.log_every"),
    *("fleet", "guard", "checkpoint"),
)


def changed_spec(old: JobSpec, changes: Any, resolve: Callable[[JobSpec], JobSpec]) -> JobSpec:
    """`changes` is a JSON merge patch (RFC 7396). It may repeat what stays the same, so a whole spec will do."""
    if not isinstance(changes, dict):
        raise InputError("the changes should be a part of a spec, such as `train: {epochs: 20}`")
    stored, train = old.model_dump(mode="json", exclude_none=True), changes.get("train")
    if isinstance(train, dict) and train.keys() & set(LENGTHS):
        changes = changes | {"train": dict.fromkeys(LENGTHS) | train}  # each length replaces the others
    if isinstance(train, dict) and isinstance(schedule := train.get("schedule"), dict):
        name = old.train.schedule.name
        if schedule.get("name", name) != name:
            del stored["train"]["schedule"]  # each kind has keys of its own
    new = resolve(validate_spec(_merged(stored, changes)))
    # Files that have moved may be named anew. The workers still refuse other samples than before.
    paths = {"data.path": (old.data.path, new.data.path), "model.weights": (old.model.weights, new.model.weights)}
    paths["model.file"] = old.model.file, new.model.file
    moved = [key for key, (was, now) in paths.items() if _is_file(was) and _is_file(now) and not os.path.exists(was)]
    allowed = tuple(f"{key}." for key in (*CHANGEABLE, *moved))
    if fixed := [key for key in _differences(old.model_dump(), new.model_dump()) if not f"{key}.".startswith(allowed)]:
        raise InputError(
            f"{', '.join(fixed)}: a job cannot be resumed with this changed; only {', '.join(CHANGEABLE)} may. "
            "For anything else, start a new job from this one's checkpoint with `model.weights`."
        )
    return new


def has_stopped_early(record: Record) -> bool:
    word = record.last_word
    return record.job.state is State.SUCCEEDED and word is not None and word.message.startswith("stopped early")


def rollbacks_in_force(record: Record, run: RunFolder) -> Rollbacks:
    """Those that still lower the job's learning rate, as they do until a resume gives it another."""
    rollbacks = run.read_rollbacks()
    is_same_rate = rollbacks.lr == record.job.spec["train"]["optimizer"]["lr"]
    return rollbacks if is_same_rate and rollbacks.total > record.rollbacks_forgiven else Rollbacks()


def as_resumed(before: Record, changed: Record, run: RunFolder) -> Record:
    """`changed`, with what follows from the changes. It refuses a resume after which the job could take no step."""
    old, new = validate_spec(before.job.spec), validate_spec(changed.job.spec)
    if has_stopped_early(before) and not _outlasts_early_stop(old, new):
        detail = (
            f"job {before.job.id} stopped early, and would stop again at once; raise `train.early_stopping.patience`, "
            "or give another length or learning rate"
        )
        raise Problem(409, "stopped_early", detail)
    if new.train.optimizer.lr != old.train.optimizer.lr:
        return changed.replace(rollbacks_forgiven=run.read_rollbacks().total)
    return changed


def _outlasts_early_stop(old: JobSpec, new: JobSpec) -> bool:
    was, now = old.train.early_stopping, new.train.early_stopping
    renewing = [(one.train.length, one.train.optimizer, one.checkpoint.best_by) for one in (old, new)]
    return not (was and now) or now.patience > was.patience or renewing[0] != renewing[1]


def _is_file(path: str | None) -> TypeGuard[str]:
    """As opposed to built-in data, or to `hf:` and `job:` weights."""
    return path is not None and os.path.isabs(path)


def _merged(old: Any, patch: Any) -> Any:
    if not isinstance(patch, dict):
        return patch
    old = old if isinstance(old, dict) else {}
    merged = old | {key: _merged(old.get(key), value) for key, value in patch.items()}
    return {key: value for key, value in merged.items() if value is not None}


def _differences(old: Any, new: Any, path: tuple[str, ...] = ()) -> Iterator[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            yield from _differences(old.get(key), new.get(key), (*path, key))
    elif old != new:
        yield ".".join(path)
