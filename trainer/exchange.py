"""Runs a step's calls, and starts and awaits its allreduces between them."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from fusefleet.comms.fleet import Fleet, Pending
from fusefleet.kernels.runtime.pool import Pool
from fusefleet.kernels.runtime.program import Program
from fusefleet.trainer.plan.buckets import Bucket, cut
from fusefleet.trainer.plan.calls import Call
from fusefleet.trainer.plan.model import Model

Action = Callable[[], None]


class Exchange:
    """A bucket starts when its last member is made. One of gradients is awaited only when the next step needs it.

    Where a step's batch comes in parts, their gradients are added up on each rank, and only that sum is sent.
    """

    def __init__(self, fleet: Fleet | None, pool: Pool, calls: Sequence[Call], model: Model) -> None:
        self._fleet, self._pool = fleet, pool
        self._before: dict[int, list[Action]] = defaultdict(list)  # what Python does before each call
        self._flying: dict[tuple[str, ...], Pending] = {}
        self._held: dict[tuple[str, ...], np.ndarray] = {}  # by bucket: the earlier parts' gradient
        self._moments: list[Bucket] = []
        self._is_last = True
        tasks, parameters, statistics = [call.task for call in calls], model.parameters, model.statistics
        needed = {task.updates: index for index, task in enumerate(tasks)}
        made = {name: index + 1 for index, task in enumerate(tasks) for name in task.finishes}
        measured = {task.moments: index + 1 for index, task in enumerate(tasks) if task.moments}
        if fleet:
            for index, task in enumerate(tasks):
                if task.synchronise is not None:
                    self._before[index + 1].append(partial(fleet.sum, task.synchronise))
            self._moments = cut(statistics.moments, {name: statistics.spans[name] for name in measured})
            for bucket in self._moments:
                self._before[measured[bucket.members[-1]]].append(partial(self._start, bucket))
        for bucket in cut(parameters.gradient, {name: slot.span for name, slot in parameters.learning.items()}):
            last = max(made[name] for name in bucket.members) if fleet else len(calls)
            self._before[last].append(partial(self._finish, bucket))
            if fleet:
                self._before[min(needed[name] for name in bucket.members)].append(partial(self._await, bucket.members))

    def run(
        self,
        program: Program,
        count: int,
        start: int,
        stop: int,
        is_last: bool = True,
        probes: Sequence[tuple[int, Action]] = (),
    ) -> None:
        """Runs the calls `start:stop`, and all that is due before each and after the last."""
        self._is_last = is_last
        due = [(i, action) for i, own in self._before.items() if start < i <= stop or i == start == 0 for action in own]
        for index, action in sorted([*due, *probes], key=lambda pair: pair[0]):
            program.run(count, start, index)
            action()
            start = index
        program.run(count, start, stop)

    def await_moments(self) -> None:
        for bucket in self._moments:
            self._await(bucket.members)

    def await_all(self) -> None:
        for members in list(self._flying):
            self._await(members)

    def drop(self) -> None:
        """Gives up the step that is under way."""
        self.await_all()
        self._held.clear()

    def _finish(self, bucket: Bucket) -> None:
        with np.errstate(over="ignore", invalid="ignore"):  # the guard reports it
            if not self._is_last and bucket.members in self._held:
                self._held[bucket.members] += bucket.values
            elif not self._is_last:
                self._held[bucket.members] = bucket.values.copy()
            elif bucket.members in self._held:
                np.add(bucket.values, self._held.pop(bucket.members), out=bucket.values)
        if self._is_last:
            self._start(bucket)

    def _start(self, bucket: Bucket) -> None:
        if self._fleet:
            self._flying[bucket.members] = self._fleet.start_sum(bucket.values)
            self._pool.poll_with(self._fleet.progress)

    def _await(self, members: tuple[str, ...]) -> None:
        if pending := self._flying.pop(members, None):
            pending.wait()
        if not self._flying:
            self._pool.poll_with(None)
