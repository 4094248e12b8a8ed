"""Applies a request to resume to a job. `configs/resume_rules.py` says what it may change."""

import os
from collections.abc import Callable
from typing import Any

from fusefleet.api.problems import Problem
from fusefleet.api.storage.record import Record
from fusefleet.checkpoints.run_state import Rollbacks
from fusefleet.configs.errors import InputError
from fusefleet.configs.replies import State
from fusefleet.configs.resume_rules import outlasts_early_stop, refuse_changes
from fusefleet.configs.sections.train import LENGTHS
from fusefleet.configs.spec import JobSpec, paths_of, validate_spec
from fusefleet.run_folder.folder import RunFolder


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
    # Only the ranks can compare samples, so a path may change only if the old path no longer exists.
    moved = {key for key, path in paths_of(old).items() if not os.path.exists(path)} & paths_of(new).keys()
    refuse_changes(old, new, may_move=moved)
    return new.model_copy(update={"data": new.data.model_copy(update={"found": old.data.found})})


def has_stopped_early(record: Record) -> bool:
    word = record.last_word
    return record.job.state is State.SUCCEEDED and word is not None and word.outcome == "stopped_early"


def rollbacks_in_force(record: Record, run: RunFolder) -> Rollbacks:
    """The rollbacks that still lower the job's learning rate. A resume with a new rate cancels their effect."""
    rollbacks = run.read_rollbacks()
    is_same_rate = rollbacks.lr == record.job.spec["train"]["optimizer"]["lr"]
    return rollbacks if is_same_rate and rollbacks.total > record.rollbacks_forgiven else Rollbacks()


def as_resumed(before: Record, changed: Record, run: RunFolder) -> Record:
    """`changed`, with what follows from the changes. It refuses a resume after which the job could take no step."""
    old, new = validate_spec(before.job.spec), validate_spec(changed.job.spec)
    if has_stopped_early(before) and not outlasts_early_stop(old, new):
        detail = (
            f"job {before.job.id} stopped early, and would stop again at once; raise `train.early_stopping.patience`, "
            "or give another length or learning rate"
        )
        raise Problem(409, "stopped_early", detail)
    if new.train.optimizer.lr != old.train.optimizer.lr:
        return changed.replace(rollbacks_forgiven=run.read_rollbacks().total)
    return changed


def _merged(old: Any, patch: Any) -> Any:
    if not isinstance(patch, dict):
        return patch
    old = old if isinstance(old, dict) else {}
    merged = old | {key: _merged(old.get(key), value) for key, value in patch.items()}
    return {key: value for key, value in merged.items() if value is not None}
