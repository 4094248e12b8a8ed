"""The pace of the steps alone, without evaluations and checkpoints, and which rank holds the others up."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from fusefleet.comms.fleet import Fleet

SLOW_RATIO, SLOW_MARGIN_S = 1.25, 0.002  # a slow rank exceeds the others' median by both
SLOW_READINGS = 3  # in a row, before the log says so
WARNING_INTERVAL_S = 600.0


class SpeedMeter:
    def __init__(self, fleet: Fleet, say: Callable[[str], None]) -> None:
        self._fleet, self._say = fleet, say
        self._steps = self._images = self._seconds = self._waited = 0.0
        self._measured = 0  # steps in this launch; the first also pays for starting up, and unevenly among the ranks
        self._slow: int | None = None
        self._slow_readings, self._warned_at = 0, -math.inf

    @contextmanager
    def measuring(self, images: int) -> Iterator[None]:
        start, waited = time.perf_counter(), self._fleet.waited_s
        yield
        self._measured += 1
        if self._measured == 2:
            self._steps = self._images = self._seconds = self._waited = 0.0
        self._steps += 1
        self._images += images
        self._seconds += time.perf_counter() - start
        self._waited += self._fleet.waited_s - waited

    def read(self) -> dict[str, Any]:
        """Collective. A `step` event's means over the steps since the last reading.

        A launch's first step counts only if it is read alone, and that reading names no slow rank.
        """
        reading = {"images_per_s": self._images / self._seconds, "comm_wait_s": self._waited / self._steps}
        seconds = np.zeros((2, self._fleet.size))
        seconds[:, self._fleet.rank] = (self._seconds - self._waited) / self._steps, self._waited / self._steps
        self._steps = self._images = self._seconds = self._waited = 0.0
        if self._fleet.size == 1:
            return reading
        self._fleet.sum(seconds)
        compute, wait = map(tuple, seconds.round(6).tolist())
        self._note(slow := slow_rank(compute) if self._measured > 1 else None, compute)
        return reading | {"compute_s": compute, "wait_s": wait, "slow_rank": slow}

    def _note(self, slow: int | None, compute: Sequence[float]) -> None:
        self._slow, self._slow_readings = slow, self._slow_readings + 1 if slow == self._slow else 1
        is_time = time.monotonic() - self._warned_at >= WARNING_INTERVAL_S
        if slow is not None and self._slow_readings >= SLOW_READINGS and is_time:
            self._warned_at = time.monotonic()
            self._say(
                f"rank {slow} is slow: it computes for {compute[slow]:.3g} s a step, and the others for "
                f"{_others(compute, slow):.3g} s. Look for other programs on its host, or a slower CPU or disk"
            )


def slow_rank(compute: Sequence[float]) -> int | None:
    slowest = int(np.argmax(compute))
    usual = _others(compute, slowest)
    return slowest if compute[slowest] > max(SLOW_RATIO * usual, usual + SLOW_MARGIN_S) else None


def _others(compute: Sequence[float], rank: int) -> float:
    return float(np.median(np.delete(compute, rank)))
