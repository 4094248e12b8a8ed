"""The values in a spec's `data` that were found from the data, and not given.

A job's ranks use the stored values. A new job from a copy of the spec finds them again, since its data may differ.
`data.found` tells the two kinds apart: it holds a checksum of each found value, so one that is edited counts as given.
"""

import json
import zlib
from typing import Any

from fusefleet.configs.sections.data import FOUND_KEYS, DataSpec
from fusefleet.configs.spec import JobSpec


def with_found(data: DataSpec, **values: Any) -> DataSpec:
    """`data` with these keys filled in. Only keys that were None are marked as found; the rest count as given."""
    filled = data.model_copy(update=values)
    new = [key for key, value in values.items() if value is not None and getattr(data, key) is None]
    return filled.model_copy(
        update={"found": (data.found or {}) | {key: _checksum(filled, key) for key in new} or None}
    )


def findings_of(data: DataSpec) -> set[str]:
    """The keys that reading the data fills in. `image_size` is one only if it is marked as found."""
    return {*FOUND_KEYS, "found"} - ({"image_size"} - (data.found or {}).keys())


def with_findings(spec: JobSpec, data: DataSpec) -> JobSpec:
    """`spec` with those keys of `data` that reading the data fills in."""
    findings = {key: getattr(data, key) for key in findings_of(data)}
    return spec.model_copy(update={"data": spec.data.model_copy(update=findings)})


def without_found(spec: JobSpec) -> JobSpec:
    data, found = spec.data, spec.data.found or {}
    unset = {key: None for key, checksum in found.items() if checksum == _checksum(data, key)}
    return spec.model_copy(update={"data": data.model_copy(update=unset | {"found": None})})


def is_given(data: DataSpec, key: str) -> bool:
    return getattr(data, key) is not None and (key, _checksum(data, key)) not in (data.found or {}).items()


def _checksum(data: DataSpec, key: str) -> str:
    value = data.model_dump(mode="json", include={key}, exclude_none=True)
    return f"x{zlib.crc32(json.dumps(value, sort_keys=True).encode()):08x}"  # the letter keeps it text in YAML
