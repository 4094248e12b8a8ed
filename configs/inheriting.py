"""What a resumed run keeps of its stored spec, so that it goes on as it began whatever the defaults are today."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # `fusefleet submit` imports this module, and starts twice as fast without pydantic
    from fusefleet.configs.fields import Section
    from fusefleet.configs.spec import JobSpec

# These keys define the run. The others only say how a launch carries it out, and deleting one restores its default.
INHERITED = (
    *("seed", "model", "data"),
    *("train.epochs", "train.steps", "train.batch_size", "train.last_batch", "train.optimizer", "train.schedule"),
    *("train.time_budget", "train.output_weights", "train.loss", "train.ema", "train.resolution", "train.tta"),
    *("checkpoint.every_epochs", "checkpoint.tie_break"),
)
# A spec gives only one key of each group.
ALTERNATIVES = (
    ("train.epochs", "train.steps", "train.time_budget"),
    ("data.path", "data.builtin"),
    ("model.arch", "model.layers", "model.file"),
)


def inherit(document: Any, stored: "JobSpec | None") -> Any:
    """Fills an unchecked spec: each inherited key that it omits or sets to null is taken from `stored`."""
    return document if stored is None else _fill(document, stored, "")


def alternatives_to(key: str) -> list[str]:
    return [other for group in ALTERNATIVES if key in group for other in group if other != key]


def _fill(given: Any, stored: Any, path: str) -> Any:
    if isinstance(stored, tuple) and any(map(_is_section, stored)):
        items = given if isinstance(given, list) else [given]  # one item stands for a list of one
        if len(items) == len(stored):
            return [_fill(item, old, path) for item, old in zip(items, stored, strict=True)]
    elif _is_section(stored):
        section = {"name": given} if isinstance(given, str) and hasattr(stored, "name") else given
        if isinstance(section, dict) and (not path or _is_same_kind(section, stored)):
            return _fill_section(section, stored, f"{path}." if path else "")
    return given


def _fill_section(given: dict[str, Any], stored: "Section", prefix: str) -> dict[str, Any]:
    filled, said = dict(given), {f"{prefix}{name}" for name, value in given.items() if value is not None}
    for name, value in stored.model_dump(mode="json", exclude_none=True).items():
        key = prefix + name
        if any(f"{key}.".startswith(f"{inherited}.") for inherited in INHERITED):
            if key in said:
                filled[name] = _fill(given[name], getattr(stored, name), key)
            elif said.isdisjoint(alternatives_to(key)):
                filled[name] = value
        elif any(inherited.startswith(f"{key}.") for inherited in INHERITED):
            filled[name] = _fill(given[name] if key in said else {}, getattr(stored, name), key)
    return filled


def _is_section(value: Any) -> bool:
    return hasattr(value, "model_dump")


def _is_same_kind(given: dict[str, Any], stored: "Section") -> bool:
    """Whether the `name` and the `op` match. A different schedule, augmentation or layer inherits no keys."""
    return all(given[tag] == getattr(stored, tag, None) for tag in ("name", "op") if tag in given)
