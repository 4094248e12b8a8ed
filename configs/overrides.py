"""Changes to a spec that is not yet checked, by keys such as `train.optimizer.lr`: for `--set`, and for sweeps."""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from fusefleet.configs.errors import InputError
from fusefleet.configs.inheriting import alternatives_to

Document = dict[str, Any]

KEY = re.compile(r"[A-Za-z_]\w*(\.\w+|\[[0-9]{1,9}\])*", re.ASCII)
_SOLVER = ("train.optimizer", "train.schedule")


def apply_changes(
    document: Document, changes: Iterable[tuple[str, Any]], source: str, *, is_resume: bool = False
) -> None:
    """Edits `document` in place. None removes a key, which restores its default. Errors name `source` and the key."""
    for key, value in sorted(changes, key=lambda change: change[0].startswith(_SOLVER)):
        if key.startswith(_SOLVER) and not is_resume:
            _spell_out_solver(document)
        for other in alternatives_to(key) if value is not None else ():
            remove(document, other, source)
        remove(document, key, source) if value is None else put(document, key, value, source)


def value_at(document: Document, key: str) -> Any:
    """The value of a key such as `data.path` in an unchecked spec, or None."""
    section, _, name = key.partition(".")
    return found.get(name) if isinstance(found := document.get(section), dict) else None


def put(document: Document, key: str, value: Any, source: str = "--set ") -> None:
    _at(document, key, source, lambda parent, place: parent.__setitem__(place, value))


def remove(document: Document, key: str, source: str = "--set ") -> None:
    _at(document, key, source, _remove)


def _remove(parent: Any, place: str | int) -> None:
    with suppress(KeyError):
        del parent[place]


def _at(document: Document, key: str, source: str, change: Callable[[Any, str | int], None]) -> None:
    parent: Any = document
    names = re.findall(r"\w+", key)
    for depth, name in enumerate(names):
        place, above = int(name) if name.isdigit() else name, ".".join(names[:depth])
        if not isinstance(parent, list if isinstance(place, int) else dict):
            raise InputError(f"{source}{key}: {above} has no {'items' if isinstance(place, int) else 'keys'}")
        if isinstance(place, int) and place >= len(parent):
            raise InputError(f"{source}{key}: {above} has {len(parent)} items, counted from 0")
        if depth == len(names) - 1:
            return change(parent, place)
        inner = parent.get(place) if isinstance(parent, dict) else parent[int(place)]
        if inner is None:
            parent[place] = {}
        elif isinstance(inner, str) and (isinstance(place, int) or place in ("optimizer", "schedule", "init")):
            parent[place] = {"name": inner}  # the long form of `schedule: cosine`
        parent = parent[place]


def _spell_out_solver(document: Document) -> None:
    """Writes out the optimizer's and the schedule's implied names, so that changing another key cannot switch them."""
    from fusefleet.configs.spec import validate_spec  # pydantic is slow to import

    with suppress(InputError):  # the final check of the spec reports it
        train = validate_spec({key: value for key, value in document.items() if key != "sweep"}).train
        for key, implied in (("optimizer", {"name"}), ("schedule", {"name", "warmup_steps"})):
            given = value_at(document, f"train.{key}") or {}
            if isinstance(given, dict) and "name" not in given:
                put(document, f"train.{key}", getattr(train, key).model_dump(include=implied) | dict(given))
