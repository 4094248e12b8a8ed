"""JSON that every parser accepts, and small files of it."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from fusefleet.system.atomic import replacing


def to_json(value: Any) -> str:
    """One line, with null for NaN and Inf. numpy's scalars count as Python's."""
    return json.dumps(_plain(value), allow_nan=False)


def write_json(path: Path, value: Any, *, durable: bool) -> None:
    path.parent.mkdir(exist_ok=True)
    with replacing(path, durable=durable) as file:
        file.write(to_json(value).encode())


def read_json(path: Path) -> Any:
    """None for a file that is missing, or that a power cut left empty."""
    try:
        return json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError):
        return None


def _plain(value: Any) -> Any:
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
