"""A spec as the command line gives it: a file, and `--set` on top. Only `checked` has to load pydantic."""

import json
import os
import re
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fusefleet.configs.data_paths import resolve_path, with_common_folder
from fusefleet.configs.document import PATHS, parse_document, read_document
from fusefleet.configs.errors import FlawedTextError, InputError
from fusefleet.configs.inheriting import inherit
from fusefleet.configs.overrides import KEY, Document, apply_changes, put, remove, value_at

if TYPE_CHECKING:
    from fusefleet.configs.spec import JobSpec

_NO_PATH = re.compile(r"hf:|job:|\w+://|$")


def load(path: Path, overrides: Sequence[str] | None, stored: "JobSpec | None" = None) -> "JobSpec":
    return checked(read(path, overrides, stored=stored), path)


def load_job_or_trial(path: Path, overrides: Sequence[str] | None) -> "JobSpec":
    """Loads a job's spec. For a spec with a `sweep` section, it gives one of the trials."""
    from fusefleet.configs.sweep import split_sweep, valid_trials

    if "sweep" not in (document := read(path, overrides)):
        return checked(document, path)
    return valid_trials(*split_sweep(document))[0]


def checked(document: Document, path: Path | None, *, remote: bool = False) -> "JobSpec":
    from fusefleet.configs.spec import validate_spec

    if "sweep" in document:
        raise InputError(
            f"{path or 'the spec'} has a `sweep` section; run it with `fusefleet sweep`, or --set sweep=null"
        )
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
    """The error `first`, extended with the spec's other mistakes."""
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
    """Applies the overrides and makes paths absolute. If `remote`, a path missing here is left for the server.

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
            remove(document, key)  # `null` still asks for the default
    return document


def _anchor(document: Document) -> None:
    if "data" in document:
        document["data"] = with_common_folder(document["data"])


def apply(document: Document, overrides: Sequence[str] | None, *, is_resume: bool = False) -> dict[str, Any]:
    """Changes a whole spec in place, and returns the changes. `null` removes a key, which restores its default."""
    changes = list(map(_parse, overrides or ()))
    apply_changes(document, changes, "--set ", is_resume=is_resume)
    return dict(changes)


def patch(overrides: Sequence[str] | None) -> Document:
    """The overrides alone, as the body of a request to resume."""
    document: Document = {}
    for key, value in map(_parse, overrides or ()):
        put(document, key, value)
    return overridden(document, None, Path.cwd(), remote=True)


def _parse(override: str) -> tuple[str, Any]:
    key, equals, text = override.partition("=")
    if not (equals and KEY.fullmatch(key)):
        raise InputError(f"--set takes KEY=VALUE, such as train.epochs=3 or 'data.augment=[flip]', not {override}")
    if key in ("name", "data.images", "data.masks", *PATHS) and text != "null":
        return key, text
    try:  # parsed under its key, since the key decides whether `007` is text
        (value,) = parse_document(f"{re.findall(r'[A-Za-z_][A-Za-z_0-9]*', key)[-1]}: {text}").values()
    except (InputError, ValueError):
        raise InputError(f"--set {key}: {text} is not one YAML value, such as 3, adamw, [a, b] or {{a: 1}}") from None
    return key, value
