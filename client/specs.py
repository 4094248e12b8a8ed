"""A spec, as a program holds it, in the form that a request carries."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fusefleet.client.errors import ClientError


def spec_body(spec: Any) -> tuple[str, str | bytes]:
    """Its format, `yaml` or `json`, and its text."""
    if isinstance(spec, os.PathLike):
        return "yaml", Path(spec).read_bytes()
    if isinstance(spec, str | bytes):
        return "yaml", spec
    return "json", json.dumps(_plain(spec, ""))


def _plain(value: Any, path: str) -> Any:
    """Numpy, PyTorch and pydantic are known by their methods, since the client does not load them."""
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, Mapping):
        return {str(key): _plain(item, f"{path}.{key}" if path else str(key)) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [_plain(item, f"{path}[{place}]") for place, item in enumerate(value)]
    if hasattr(value, "tolist"):
        return _plain(value.tolist(), path)
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json", exclude_none=True)
    raise ClientError(
        f"{path or 'the spec'}: a spec cannot hold a value of the type {type(value).__name__}; "
        "give text, a number, a path, a list or a mapping"
    )
