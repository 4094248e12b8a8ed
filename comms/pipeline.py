"""Takes chunks through a few stages of non-blocking collectives, in one order on all ranks and a few at a time.

MPI has no priorities, and wants each communicator's collectives begun in the same order everywhere. So each stage has
a communicator to itself, and no chunk overtakes another. Ranks may then run ahead of each other freely.
"""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from fusefleet.comms.fleet import Fleet, Span

if TYPE_CHECKING:
    from mpi4py import MPI

# One chunk's collectives. It yields once for each stage: the request to wait for, or None if this rank has no part.
Stages = Iterator["MPI.Request | None"]

WINDOW = 3  # enough to keep a link busy, and few enough that an urgent message does not queue for long


@dataclass
class _Flight:
    chunk: int
    stages: Stages
    start: float
    begun: int = 0  # stages
    request: MPI.Request | None = None


class Pipeline:
    def __init__(
        self, fleet: Fleet, name: str, stages: Callable[[int], Stages], may_start: Callable[[int], bool]
    ) -> None:
        """`may_start(chunk)` says whether this rank has computed the chunk. Call `wake` when its answer changes."""
        self._fleet, self._name, self._stages, self._may_start = fleet, name, stages, may_start
        self._queue: deque[int] = deque()
        self._flying: deque[_Flight] = deque()
        self.unfinished: set[int] = set()

    def send(self, order: Iterable[int]) -> None:
        self._queue.extend(order)
        self.unfinished.update(self._queue)
        self.wake()

    def wake(self) -> None:
        if not self.advance():
            self._fleet.under_way[self] = None

    def advance(self) -> bool:
        while True:
            while self._queue and len(self._flying) < WINDOW and self._may_start(self._queue[0]):
                chunk = self._queue.popleft()
                self._flying.append(_Flight(chunk, self._stages(chunk), time.perf_counter()))
            if not self._move():
                return not self.unfinished

    def _move(self) -> bool:
        """Starts each chunk's next stage where it can, and says whether a chunk has finished its last."""
        limit = float("inf")
        for flight in self._flying:
            while flight.begun < limit and (flight.request is None or flight.request.Test()):
                try:
                    flight.request = next(flight.stages)
                except StopIteration:
                    self._flying.popleft()
                    self.unfinished.remove(flight.chunk)
                    if self._fleet.timeline is not None:
                        name = f"{self._name} {flight.chunk}"
                        self._fleet.timeline.append(Span("message", name, flight.start, time.perf_counter()))
                    return True
                flight.begun += 1
            limit = flight.begun
        return False
