"""All of a refused spec's mistakes at once, so that mending it takes one round."""

from collections.abc import Callable
from typing import Any

from pydantic import TypeAdapter, ValidationError

from fusefleet.configs.document import PATHS
from fusefleet.configs.errors import InputError, joined
from fusefleet.configs.fields import LocalPath
from fusefleet.configs.spec import validate_spec

_LOCAL_PATH: TypeAdapter[str] = TypeAdapter(LocalPath)


def find_mistakes(document: Any, check_path: Callable[[str, str], object], *known: InputError) -> InputError | None:
    """One error with the `known` mistakes and all others that can be found without opening the data, or None.

    `check_path` gets a key and its path, and raises an InputError that starts with the key if there is no such file.
    """
    errors = list(known)
    try:
        validate_spec(document)
    except InputError as error:
        errors.append(error)
    for key in PATHS:
        section, name = key.split(".")
        try:
            path = _LOCAL_PATH.validate_python(document[section][name])
        except (ValidationError, LookupError, TypeError):  # the key is absent, or its mistake is listed already
            continue
        try:
            if not any(str(error).startswith(f"{key}:") for error in known):
                check_path(key, path)
        except InputError as error:
            errors.append(error)
    return joined(errors) if errors else None
