"""Gives the specs and events that 0.1.0 stored their meaning in today's terms.

Where a default has changed since, the old behaviour is written out as an ordinary value, so no other code has to know
which release stored a spec. A new key needs nothing here if its default is what 0.1.0 did.
"""

import copy
from collections.abc import Mapping
from typing import Any

from fusefleet.configs.tasks import task_kind

_AUGMENTATIONS: dict[str, dict[str, Any]] = {"random_crop": {"patches": 1}, "random_resized_crop": {"stretch": False}}
_READING = {
    "layout": "literal",
    "channels_first": False,
    "pages": "first",
    "transparency": "drop",
    "pixel_range": "type",
}


def upgrade_spec(stored: dict[str, Any]) -> dict[str, Any]:
    """`stored` is a plain document with 0.1.0's defaults filled in. It is left as it is."""
    spec = copy.deepcopy(stored)
    spec.setdefault("train", {}).setdefault("last_batch", "short")
    spec["checkpoint"] = {"every_epochs": 1, "tie_break": "earlier"} | spec.get("checkpoint", {})
    for step in spec.get("data", {}).get("augment", ()):
        step |= _AUGMENTATIONS.get(step["name"], {}) | step
    data = spec.setdefault("data", {})
    data.setdefault("split", {"seed": spec.get("seed", 0), "by": "position"})
    if "path" in data:
        for key, value in _READING.items():
            data.setdefault(key, value)
        if task_kind(data.get("task")).per_pixel:
            data.setdefault("mask_values", "numbers")
    return spec


def outcome_of(finished: Mapping[str, Any]) -> str | None:
    """A `finished` event's `outcome`. Events from 0.1.0 have only a message, from which it is looked up."""
    outcomes = {"": "completed", "stopped early": "stopped_early"}
    outcomes |= {stop: stop for stop in ("paused", "cancelled", "terminated")}
    return finished.get("outcome") or outcomes.get(finished["message"].partition(":")[0])
