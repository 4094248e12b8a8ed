"""Limits on how often something may happen."""

import math
import time

from fusefleet.api.problems import Problem

_MAX_KEYS = 10_000  # the least recent are forgotten


def too_many(detail: str, seconds: float) -> Problem:
    return Problem(429, "too_many", detail, {"Retry-After": str(math.ceil(seconds))})


class RateLimit:
    """A token bucket for each key, which fills with `count` in so many `seconds`. For the event loop's thread alone."""

    def __init__(self, count: int, seconds: float, what: str) -> None:
        self._count, self._rate, self._what = count, count / seconds, what
        self._buckets: dict[str, tuple[float, float]] = {}  # what was left, and when

    def require(self, key: str) -> None:
        if (left := self._left(key)) < 1:
            raise too_many(f"there have been too many {self._what}; try again in a moment", (1 - left) / self._rate)

    def spend(self, key: str) -> None:
        left = self._left(key) - 1
        self._buckets.pop(key, None)
        self._buckets[key] = max(left, 0), time.monotonic()
        if len(self._buckets) > _MAX_KEYS:
            del self._buckets[next(iter(self._buckets))]

    def _left(self, key: str) -> float:
        left, at = self._buckets.get(key, (self._count, -math.inf))
        return min(left + (time.monotonic() - at) * self._rate, self._count)
