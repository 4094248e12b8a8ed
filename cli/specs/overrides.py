"""A spec as the command line gives it: a file, and `--set` on top. Only `checked` has to load pydantic."""

import json
import os
import re
import textwrap
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fusefleet.configs.data_paths import resolve_path, with_common_folder
from fusefleet.configs.document import PATHS, parse_document, read_document
from fusefleet.configs.errors import FlawedTextError, InputError
from fusefleet.configs.inheriting import alternatives_to, inherit

if TYPE_CHECKING:
    from fusefleet.configs.spec import JobSpec

Document = dict[str, Any]

_KEY = re.compile(r"[A-Za-z_]\w*(\.\w+|\[[0-9]{1,9}\])*", re.ASCII)
_NO_PATH = re.compile(r"hf:|job:|\w+://|$")
_SOLVER = ("train.optimizer", "train.schedule")


def load(path: Path, overrides: Sequence[str] | None, stored: "JobSpec | None" = None) -> "JobSpec":
    return checked(read(path, overrides, stored=stored), path)


def checked(document: Document, path: Path | None, *, remote: bool = False) -> "JobSpec":
    from fusefleet.configs.spec import validate_spec

    try:
        return validate_spec(document)
    except InputError as error:
        raise _refusal(error, document, path, remote=remote) from None


def read(
    path: Path, overrides: Sequence[str] | None, *, remote: bool = False, stored: "JobSpec | None" = None
) -> Document:
    """Paths in the file start from its folder, and those in `overrides` from the present one."""
    flaws = None
    try:
        document = parse_document(read_document(path))
    except FlawedTextError as error:
        flaws, document = error, error.document
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    if not isinstance(document, dict):
        raise InputError(f"{path}: the spec should be a mapping of keys to values, with at least `model` and `data`")
    document = overridden(document, overrides, path.absolute().parent, remote=remote, stored=stored)
    if flaws:
        raise _refusal(flaws, document, path, remote=remote)
    return document


def _refusal(first: InputError, document: Document, path: Path | None, *, remote: bool) -> InputError:
    """It names the spec's other mistakes too."""
    from fusefleet.configs.mistakes import find_mistakes

    def check_path(key: str, given: str) -> None:
        if not remote and os.path.isabs(given) and not os.path.exists(given):
            raise InputError(f"{key}: {given} does not exist")

    message = str(find_mistakes(document, check_path, first))
    if path and "\n" in message:
        return InputError(f"{path} has several mistakes:\n{textwrap.indent(message, '  ')}")
    return InputError(f"{path}: {message}" if path else message)


def overridden(
    document: Document, overrides: Sequence[str] | None, folder: Path, *, remote: bool, stored: "JobSpec | None" = None
) -> Document:
    """With absolute paths. For a `remote` server, one that does not exist here stays as it is, for that to find.

    A resume gives the run's `stored` spec, from which it inherits.
    """
    document = json.loads(json.dumps(document))  # a copy, in which YAML's aliases are no longer one value
    _anchor(document)
    before = {key: value_at(document, key) for key in PATHS}
    changes = apply(document, overrides, is_resume=stored is not None)
    _anchor(document)
    for key in PATHS:
        if isinstance(given := value_at(document, key), str) and not _NO_PATH.match(given):
            start = Path.cwd() if key in changes or given != before[key] else folder
            found = resolve_path(given, start)
            if not remote or os.path.exists(found):
                put(document, key, found)
    document = inherit(document, stored)
    for key, value in changes.items() if stored else ():
        if value is None and key.startswith("train.") and not any(other.startswith(f"{key}.") for other in changes):
            _at(document, key, _remove)  # `null` still asks for the default
    return document


def _anchor(document: Document) -> None:
    if "data" in document:
        document["data"] = with_common_folder(document["data"])


def apply(document: Document, overrides: Sequence[str] | None, *, is_resume: bool = False) -> dict[str, Any]:
    """Changes a whole spec in place, and returns the changes. `null` removes a key, which restores its default."""
    changes = sorted(map(_parse, overrides or ()), key=lambda change: change[0].startswith(_SOLVER))
    for key, value in changes:
        if key.startswith(_SOLVER) and not is_resume:
            _spell_out_solver(document)
        for other in alternatives_to(key) if value is not None else ():
            _at(document, other, _remove)
        _at(document, key, _remove) if value is None else put(document, key, value)
    return dict(changes)


def patch(overrides: Sequence[str] | None) -> Document:
    """The overrides alone, as the body of a request to resume."""
    document: Document = {}
    for key, value in map(_parse, overrides or ()):
        put(document, key, value)
    return overridden(document, None, Path.cwd(), remote=True)


def value_at(document: Document, key: str) -> Any:
    """Of a key such as `data.path`, in a spec that is not yet checked."""
    section, _, name = key.partition(".")
    return found.get(name) if isinstance(found := document.get(section), dict) else None


def put(document: Document, key: str, value: Any) -> None:
    _at(document, key, lambda parent, place: parent.__setitem__(place, value))


def _remove(parent: Any, place: str | int) -> None:
    with suppress(KeyError):
        del parent[place]


def _at(document: Document, key: str, change: Callable[[Any, str | int], None]) -> None:
    parent: Any = document
    names = re.findall(r"\w+", key)
    for depth, name in enumerate(names):
        place, above = int(name) if name.isdigit() else name, ".".join(names[:depth])
        if not isinstance(parent, list if isinstance(place, int) else dict):
            raise InputError(f"--set {key}: {above} has no {'items' if isinstance(place, int) else 'keys'}")
        if isinstance(place, int) and place >= len(parent):
            raise InputError(f"--set {key}: {above} has {len(parent)} items, counted from 0")
        if depth == len(names) - 1:
            return change(parent, place)
        inner = parent.get(place) if isinstance(parent, dict) else parent[int(place)]
        if inner is None:
            parent[place] = {}
        elif isinstance(inner, str) and (isinstance(place, int) or place in ("optimizer", "schedule", "init")):
            parent[place] = {"name": inner}  # which `schedule: cosine` is short for
        parent = parent[place]


def _parse(override: str) -> tuple[str, Any]:
    key, equals, text = override.partition("=")
    if not (equals and _KEY.fullmatch(key)):
        raise InputError(f"--set takes KEY=VALUE, such as train.epochs=3 or 'data.augment=[flip]', not {override}")
    if key in ("name", "data.images", "data.masks", *PATHS) and text != "null":
        return key, text
    try:  # under its own name, which says whether `007` is text
        (value,) = parse_document(f"{re.findall(r'[A-Za-z_][A-Za-z_0-9]*', key)[-1]}: {text}").values()
    except (InputError, ValueError):
        raise InputError(f"--set {key}: {text} is not one YAML value, such as 3, adamw, [a, b] or {{a: 1}}") from None
    return key, value


def _spell_out_solver(document: Document) -> None:
    """Writes down the names that the solver's other keys imply, so that changing one of those changes nothing else."""
    with suppress(InputError):  # which the check of the whole will repeat
        train = checked(document, None).train
        for key, implied in (("optimizer", {"name"}), ("schedule", {"name", "warmup_steps"})):
            given = value_at(document, f"train.{key}") or {}
            if isinstance(given, dict) and "name" not in given:
                put(document, f"train.{key}", getattr(train, key).model_dump(include=implied) | dict(given))
