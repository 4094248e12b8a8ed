"""Runs a step's calls, and starts and awaits its allreduces between them."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial

from fusefleet.comms.fleet import Fleet, Pending
from fusefleet.kernels.runtime.pool import Pool
from fusefleet.kernels.runtime.program import Program
from fusefleet.trainer.plan.buckets import Bucket, cut
from fusefleet.trainer.plan.calls import Call
from fusefleet.trainer.plan.state import Parameters, Statistics


class Exchange:
    """A bucket starts when its last member is made. One of gradients is awaited only when the next step needs it."""

    def __init__(
        self, fleet: Fleet | None, pool: Pool, calls: Sequence[Call], parameters: Parameters, statistics: Statistics
    ) -> None:
        self._pool = pool
        self._before: dict[int, list[Callable[[], None]]] = defaultdict(list)  # what Python does before each call
        self._flying: dict[tuple[str, ...], Pending] = {}
        self._moments: list[Bucket] = []
        self._hook = fleet.progress if fleet else None
        if fleet is None:
            return
        tasks = [call.task for call in calls]
        needed = {task.updates: index for index, task in enumerate(tasks)}
        made = {name: index + 1 for index, task in enumerate(tasks) for name in task.finishes}
        measured = {task.moments: index + 1 for index, task in enumerate(tasks) if task.moments}
        for index, task in enumerate(tasks):
            if task.synchronise is not None:
                self._before[index + 1].append(partial(fleet.sum, task.synchronise))
        self._moments = cut(statistics.moments, {name: statistics.spans[name] for name in measured})
        for bucket in self._moments:
            self._before[measured[bucket.members[-1]]].append(partial(self._start, fleet, bucket))
        for bucket in cut(parameters.gradient, {name: slot.span for name, slot in parameters.slots.items()}):
            self._before[max(made[name] for name in bucket.members)].append(partial(self._start, fleet, bucket))
            self._before[min(needed[name] for name in bucket.members)].append(partial(self._await, bucket.members))

    def run(self, program: Program, count: int, start: int, stop: int) -> None:
        """Runs the calls `start:stop`, and all that is due before each and after the last."""
        for index in sorted(i for i in self._before if start < i <= stop or i == start == 0):
            program.run(count, start, index)
            for action in self._before[index]:
                action()
            start = index
        program.run(count, start, stop)

    def await_moments(self) -> None:
        for bucket in self._moments:
            self._await(bucket.members)

    def await_all(self) -> None:
        for members in list(self._flying):
            self._await(members)

    def _start(self, fleet: Fleet, bucket: Bucket) -> None:
        self._flying[bucket.members] = fleet.start_sum(bucket.values)
        self._pool.poll_with(self._hook)

    def _await(self, members: tuple[str, ...]) -> None:
        if pending := self._flying.pop(members, None):
            pending.wait()
        if not self._flying:
            self._pool.poll_with(None)
