"""Whether a submission repeats the one that first used its `Idempotency-Key`."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

from fusefleet.configs.replies import FIRST_ADMIN
from fusefleet.configs.spec import JobSpec


@dataclass(frozen=True)
class Idempotency:
    given_key: str
    spec: JobSpec
    user: str = FIRST_ADMIN

    @property
    def key(self) -> str:
        """Each user has keys of their own. No header can hold a line break."""
        return self.given_key if self.user == FIRST_ADMIN else f"{self.user}\n{self.given_key}"

    @property
    def spec_digest(self) -> str:
        return hashlib.sha256(self.spec.model_dump_json().encode()).hexdigest()

    def matches(self, stored: str) -> bool:
        """For a job of an earlier release, the store has that release's spec in place of a digest."""
        if stored.startswith("{"):
            return _agrees(self.spec.model_dump(mode="json", exclude_unset=True, exclude_none=True), json.loads(stored))
        return stored == self.spec_digest


def _agrees(given: Any, stored: Any) -> bool:
    """Whether they agree in all keys that both have. A stored path is absolute, so only its last part counts."""
    if isinstance(given, dict) and isinstance(stored, dict):
        return all(_agrees(given[key], stored[key]) for key in given.keys() & stored.keys())
    if isinstance(given, list) and isinstance(stored, list):
        return len(given) == len(stored) and all(map(_agrees, given, stored))
    if isinstance(given, str) and isinstance(stored, str) and stored.startswith("/"):
        return PurePath(given).name == PurePath(stored).name
    return bool(given == stored)
