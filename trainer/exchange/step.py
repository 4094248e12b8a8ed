"""Runs a step's calls, and starts and awaits its messages between them."""

import itertools
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from fusefleet.comms.fleet import Fleet, Pending, Span
from fusefleet.kernels.runtime.pool import ThreadPool
from fusefleet.kernels.runtime.program import Program
from fusefleet.trainer.exchange.gradients import GradientBuckets
from fusefleet.trainer.plan.buckets import cut
from fusefleet.trainer.plan.calls import Call
from fusefleet.trainer.plan.model import ModelState

Action = Callable[[], None]


class Exchange:
    """Sends a bucket once its last tensor is made. A gradient bucket is awaited only when the next step needs it."""

    def __init__(
        self,
        fleet: Fleet | None,
        pool: ThreadPool,
        calls: Sequence[Call],
        program: Program,
        model: ModelState,
        gradients: GradientBuckets,
    ) -> None:
        self._fleet, self._pool, self._program, self._tasks = fleet, pool, program, [call.task for call in calls]
        self._before: dict[int, list[Action]] = defaultdict(list)  # what Python does before each call
        self._moments: list[Pending] = []
        self.timeline: list[Span] | None = None
        tasks, statistics = self._tasks, model.statistics
        made = {name: index + 1 for index, task in enumerate(tasks) for name in task.finishes}
        measured = {task.moments: index + 1 for index, task in enumerate(tasks) if task.moments}
        overlaps = fleet is not None and gradients.overlaps
        if fleet:
            for index, task in enumerate(tasks):
                if task.synchronise is not None:
                    self._before[index + 1].append(partial(fleet.sum, task.synchronise))
            for bucket in cut({name: statistics.spans[name] for name in measured}, gradients.bucket_bytes // 8):
                place = measured[bucket.members[-1]] if overlaps else len(calls)
                self._before[place].append(partial(self._start_moments, fleet, statistics.moments[bucket.span]))
        for number, bucket in enumerate(gradients.buckets):
            place = max(made[name] for name in bucket.members) if overlaps else len(calls)
            self._before[place].append(partial(gradients.finish, number))
            if fleet:
                place = min(program.first_uses[model.parameters.buffers[name]] for name in bucket.members)
                self._before[place].append(partial(gradients.await_bucket, number))

    def run(self, count: int, start: int, stop: int, probes: Sequence[tuple[int, Action]] = ()) -> None:
        """Runs the calls `start:stop`, and all that is due before each and after the last."""
        due = [(i, action) for i, own in self._before.items() if start < i <= stop or i == start == 0 for action in own]
        for index, action in sorted([*due, *probes], key=lambda pair: pair[0]):
            self._compute(count, start, index)
            action()
            start = index
        self._compute(count, start, stop)

    def measure(self, count: int, stop: int, moments: np.ndarray) -> None:
        """Runs only the forward pass, which ends at `stop`, and leaves `moments` summed over the ranks."""
        shared = {i: task.synchronise for i, task in enumerate(self._tasks[:stop], 1) if task.synchronise is not None}
        for start, end in itertools.pairwise([0, *shared, stop]):
            self._program.run(count, start, end)
            if self._fleet and end in shared:
                self._fleet.sum(shared[end])
        if self._fleet:
            for values in shared.values() if self._fleet.rank else ():  # already summed, so only rank 0's copy counts
                values[:] = 0
            self._fleet.sum(moments)

    def await_moments(self) -> None:
        while self._moments:
            self._moments.pop().wait()

    def _start_moments(self, fleet: Fleet, values: np.ndarray) -> None:
        self._moments.append(fleet.start_sum(values))

    def _compute(self, count: int, start: int, stop: int) -> None:
        if self._fleet and self._fleet.under_way:
            self._pool.poll_with(self._fleet.progress, self._fleet.poll_gap_s)
        if self.timeline is None:
            self._program.run(count, start, stop)
        else:
            for name, calls in itertools.groupby(self._tasks[start:stop], lambda task: f"{task.layer} {task.phase}"):
                begun, stop = time.perf_counter(), start + len(list(calls))
                self._program.run(count, start, stop)
                self.timeline.append(Span("compute", name, begun, time.perf_counter()))
                start = stop
        self._pool.poll_with(0)
