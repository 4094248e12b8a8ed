"""Gradient checkpointing: forget some tensors after the forward pass, and make them again when backward needs them.

A forward operation is run a second time, without its sums and its update, into buffers of its own. It keeps its
algorithm and its blocking, so the results have the same bits as those of a plan that keeps everything.
"""

import itertools
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import replace

from fusefleet.kernels.codegen.buffer import Buffer
from fusefleet.kernels.codegen.kernel import describe, with_buffers
from fusefleet.kernels.convolution.passes import Forward, InputGradient, Pass
from fusefleet.kernels.elementwise import Copy
from fusefleet.kernels.runtime.memory import place
from fusefleet.trainer.plan.epilogues import overwrites
from fusefleet.trainer.plan.operations import Operation

_FLOPS_A_BYTE = 10  # that a core computes in the time that it takes to move a byte
_WINOGRAD = 2.5  # times the direct algorithm's speed


def arena_bytes(tasks: list[Operation]) -> int:
    return place([describe(task.work)[1] for task in tasks], overwrites(tasks, training=True))[1]


def within(tasks: list[Operation], limit: int) -> list[Operation]:
    """The step, with the cheapest operations repeated until its arena fits `limit` bytes or can shrink no further."""
    step = _Step(tasks)
    if (peak := step.peak(())) < limit / 2 or arena_bytes(tasks) <= limit:
        return tasks
    repeated: set[int] = set()
    for index in sorted(step.repeats, key=step.cost_of_a_byte):
        if (lower := step.peak({*repeated, index})) < peak:
            peak, repeated = lower, {*repeated, index}
            if peak <= limit and arena_bytes(step.rewritten(repeated)) <= limit:
                break
    return step.rewritten(repeated)


class _Step:
    """A training step's operations. A set of their indices says which are to be repeated."""

    def __init__(self, tasks: list[Operation]) -> None:
        self._tasks, self._uses = tasks, [_arena_buffers(task) for task in tasks]
        self._backward = 1 + max(index for index, task in enumerate(tasks) if task.phase == "forward")
        stores = Counter(buffer for task in tasks for buffer in _stored(task))
        self.repeats = {
            index: _repeat(task)
            for index, task in enumerate(tasks[: self._backward])
            if _can_repeat(task) and all(stores[buffer] == 1 for buffer in _stored(task))
        }
        self._repeat_uses = {index: _arena_buffers(task) for index, task in self.repeats.items()}
        self._makers = {buffer: index for index, task in self.repeats.items() for buffer in _stored(task)}
        self._copies = {buffer: Buffer(buffer.size, buffer.dtype) for buffer in self._makers}

    def cost_of_a_byte(self, index: int) -> float:
        """The work of a repeat, in flops, for each byte that need not be kept."""
        task, flops = self.repeats[index], 0.0
        assert task.sink is not None
        if isinstance(task.work, Pass):
            target, layer = task.sink.target, task.work.layer
            samples = target.buffer.size // (target.height * target.width * target.channels)
            flops = samples * layer.shape.flops / (_WINOGRAD if layer.winograd_sizes else 1)
        moved = sum(buffer.nbytes for buffer in self._repeat_uses[index])
        return (flops + _FLOPS_A_BYTE * moved) / sum(buffer.nbytes for buffer in _stored(task))

    def peak(self, repeated: Collection[int]) -> int:
        """The most bytes that are live at once."""
        first: dict[Buffer, int] = {}
        last: dict[Buffer, int] = {}
        copies, uses = self._copies_for(repeated), list(self._uses[: self._backward])
        for index in self._backward_order(repeated):
            uses.append([copies.get(buffer, buffer) for buffer in self._uses_in_backward(index)])
        for moment, buffers in enumerate(uses):
            for buffer in buffers:
                first.setdefault(buffer, moment)
                last[buffer] = moment
        changes = [0] * (len(uses) + 1)
        for buffer, moment in first.items():
            changes[moment] += buffer.nbytes
            changes[last[buffer] + 1] -= buffer.nbytes
        return max(itertools.accumulate(changes))

    def rewritten(self, repeated: Collection[int]) -> list[Operation]:
        copies, tasks = self._copies_for(repeated), self._tasks[: self._backward]
        for index in self._backward_order(repeated):
            task = self.repeats.get(index) or self._tasks[index]
            if not copies.keys().isdisjoint(self._uses_in_backward(index)):
                work, result = with_buffers((task.work, task.result), lambda buffer: copies.get(buffer, buffer))
                task = replace(task, work=work, result=result)
            tasks.append(task)
        return tasks

    def _backward_order(self, repeated: Collection[int]) -> list[int]:
        """The backward operations, with each repeat just before the first that reads what it stores."""
        order, due = [], set(repeated)
        for index in range(self._backward, len(self._tasks)):
            needed, unread = list[int](), [index]
            while unread:
                makers = {self._makers.get(buffer, -1) for buffer in self._uses_in_backward(unread.pop())} & due
                due -= makers
                needed += makers
                unread += makers
            order += [*sorted(needed), index]
        return order

    def _uses_in_backward(self, index: int) -> list[Buffer]:
        return self._repeat_uses.get(index) or self._uses[index]

    def _copies_for(self, repeated: Collection[int]) -> dict[Buffer, Buffer]:
        return {buffer: copy for buffer, copy in self._copies.items() if self._makers[buffer] in repeated}


def _can_repeat(task: Operation) -> bool:
    """Not if it stores into a slice of a concat, whose other slices would be missing from the copy."""
    if not (isinstance(task.work, Forward | InputGradient | Copy) and task.sink and task.sink.stores):
        return False
    return not any(target.others or target.buffer.array is not None for target, _ in task.sink.stores)


def _repeat(task: Operation) -> Operation:
    assert task.sink is not None
    work = replace(task.work, update=None) if isinstance(task.work, Forward) else task.work
    return Operation(work, task.layer, "backward", is_repeat=True).with_sink(replace(task.sink, sums=()))


def _stored(task: Operation) -> Iterator[Buffer]:
    return (target.buffer for target, _ in (task.sink.stores if task.sink else ()))


def _arena_buffers(task: Operation) -> list[Buffer]:
    return [buffer for buffer in describe(task.work)[1] if buffer.array is None]
