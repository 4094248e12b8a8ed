"""What a resume may change in a spec. The coordinator and the ranks share these rules."""

import re
from collections.abc import Collection, Iterator
from pathlib import PurePath
from typing import Any

from fusefleet.configs.document import PATHS
from fusefleet.configs.errors import InputError
from fusefleet.configs.spec import JobSpec

# With any other value for these, the checkpoint's tensors or its place in the data would mean something else.
_FIXED = (
    *("seed", "model", "data", "train.batch_size", "train.last_batch"),
    *("train.optimizer.name", "train.output_weights", "train.ema"),
)
_MAX_NAMED = 8


def changes(old: JobSpec, new: JobSpec, may_move: Collection[str] = PATHS) -> dict[str, str]:
    """Each key that differs, and how. A path in `may_move` does not count as changed if its file has only moved."""

    def values(spec: JobSpec) -> dict[str, Any]:
        flat = dict(_flatten(spec.model_dump(mode="json", exclude={"data": {"found"}})))
        # An upload's file is called NAME@VERSION, and was called NAME before uploads had versions.
        weights = spec.model.weights and re.sub("@[0-9a-f]{16}$", "", PurePath(spec.model.weights).name)
        # Data is known by its fingerprint, and a checkpoint holds the model's graph.
        anywhere = {"data.path": None, "model.weights": weights, "model.file": spec.model.file and "a file"}
        return flat | {key: anywhere[key] for key in may_move}

    was, now = values(old), values(new)
    return {
        key: f"`{key}` was {_show(was.get(key))} and is now {_show(now.get(key))}"
        for key in was | now
        if was.get(key) != now.get(key)
    }


def refuse_changes(old: JobSpec, new: JobSpec, may_move: Collection[str] = PATHS) -> None:
    """Raises an InputError unless a run of `old` can be resumed as `new`."""
    fixed = tuple(f"{key}." for key in _FIXED)
    if found := [text for key, text in changes(old, new, may_move).items() if f"{key}.".startswith(fixed)]:
        more = f"; and {len(found) - _MAX_NAMED} more" if len(found) > _MAX_NAMED else ""
        raise InputError(
            f"a resume cannot change the model, the data, the seed, the batches or the kind of optimizer: "
            f"{'; '.join(found[:_MAX_NAMED])}{more}. Undo that, or start a new run with this one as `model.weights`"
        )


def changes_training(old: JobSpec, new: JobSpec) -> bool:
    """Whether the length or the optimizer differs, which renews early stopping's patience."""
    return (old.train.length, old.train.optimizer) != (new.train.length, new.train.optimizer)


def changes_best(old: JobSpec, new: JobSpec) -> bool:
    """Whether evaluations are ranked in another way, so that the best so far is forgotten."""
    return (old.checkpoint.best_by, old.checkpoint.tie_break) != (new.checkpoint.best_by, new.checkpoint.tie_break)


def outlasts_early_stop(old: JobSpec, new: JobSpec) -> bool:
    """Whether a run that stopped early as `old` would take another step as `new`."""
    was, now = old.train.early_stopping, new.train.early_stopping
    return not (was and now) or now.patience > was.patience or changes_training(old, new) or changes_best(old, new)


def _flatten(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _flatten(item, f"{path}.{key}" if path else str(key))
    else:
        yield path, value


def _show(value: Any) -> str:
    return "unset" if value is None else str(value).lower() if isinstance(value, bool) else str(value)
