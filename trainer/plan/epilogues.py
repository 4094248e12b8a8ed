"""Fusion, as three rules on the list of tasks. None of them knows what any layer is.

1. A pointwise pass joins the sink of the kernel that made the newest tensor that it reads.
2. A tensor that only its own sink reads is not stored.
3. A sink may overwrite a tensor that it is the last to read.

Every tensor is written once, so a pass can run as soon as all that it reads has been made.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace

from fusefleet.kernels.codegen.buffer import Buffer
from fusefleet.kernels.codegen.kernel import describe
from fusefleet.kernels.elementwise import Copy
from fusefleet.kernels.leaves import Broadcast
from fusefleet.kernels.sinks import Sink, Total
from fusefleet.kernels.solver import Update
from fusefleet.kernels.sources import Apply, Joined, Source, Tensor, checked
from fusefleet.trainer.plan.algebra import hides, size, substitute
from fusefleet.trainer.plan.operations import Operation

_MOST_TERMS = 600  # in a sink, with each repeat counted


class Timeline:
    """Tasks in their order, and which of them makes what. A task that moves leaves a gap."""

    def __init__(self, tasks: list[Operation]) -> None:
        self.tasks: list[Operation | None] = []
        self._uses: list[set[Buffer]] = []
        self._first_uses: dict[Buffer, int] = {}
        self._updates: dict[Buffer, int] = {}
        self._stores: dict[Buffer, dict[Tensor, int]] = defaultdict(dict)
        for task in tasks:
            self.append(task)

    def append(self, task: Operation) -> None:
        self.tasks.append(None)
        self._uses.append(set())
        self.put(len(self.tasks) - 1, task)

    def put(self, index: int, task: Operation) -> None:
        self.tasks[index], self._uses[index] = task, set(describe(task.work)[1])
        for buffer in self._uses[index]:
            self._first_uses[buffer] = min(index, self._first_uses.get(buffer, index))
        if isinstance(task.work, Update):
            self._updates[task.work.weights] = index
        for target, _ in task.sink.stores if task.sink else ():
            self._stores[target.buffer][target] = index

    def remove(self, index: int) -> None:
        for buffer in self._uses[index]:
            if self._first_uses[buffer] == index:
                del self._first_uses[buffer]
        self.tasks[index], self._uses[index] = None, set()

    def maker(self, leaf: Source) -> int:
        """The task after which a leaf of an expression can be read, or -1."""
        if isinstance(leaf, Joined):
            return max(map(self.maker, leaves(*leaf.parts)))
        tensor = leaf.tensor if isinstance(leaf, Broadcast) else leaf
        if isinstance(tensor, Tensor) and tensor.buffer in self._stores:
            stores = self._stores[tensor.buffer].items()
            return max(index for part, index in stores if part.overlaps(tensor) or part.pitch != tensor.pitch)
        # Among the buffers that persist between steps, a plan writes only the parameters.
        made = (
            (self._updates if one.array is not None else self._first_uses).get(one, -1) for one in describe(leaf)[1]
        )
        return max(made, default=-1)

    def is_awaited(self, index: int) -> bool:
        """Whether a later task uses something that this one may have written."""
        task = self.tasks[index]
        assert task is not None and task.sink is not None
        written = {buffer for buffer in self._uses[index] if self._first_uses[buffer] == index}
        written |= {target.buffer for target, _ in task.sink.stores} | {one.partials.buffer for one in task.sink.sums}
        return any(not written.isdisjoint(uses) for uses in self._uses[index + 1 :])


def leaves(*sources: Source) -> list[Source]:
    return list(dict.fromkeys(term for source in sources for term in source.terms if not isinstance(term, Apply)))


def fuse(tasks: list[Operation], training: bool) -> list[Operation]:
    timeline = Timeline([])
    for task in tasks:
        if not _join(timeline, task):
            timeline.append(replace(task, members=(task,)))
    joined = [task for task in timeline.tasks if task]
    users = Counter(buffer for task in joined for buffer in describe(task.work)[1])
    # In training, layer statistics and the guard may ask for any layer's output.
    return [task if training and task.phase == "forward" else _without_unread_stores(task, users) for task in joined]


def _join(timeline: Timeline, task: Operation) -> bool:
    """Rule 1. If the pass also needs something made after that kernel, the kernel moves later where it can."""
    if not isinstance(copy := task.work, Copy):
        return False
    stores = () if copy.sink.value is None else ((copy.sink.target, copy.source),)
    makers = {leaf: timeline.maker(leaf) for leaf in leaves(copy.source, *(one.source for one in copy.sink.sums))}
    index = max((made for leaf, made in makers.items() if isinstance(leaf, Tensor)), default=-1)
    host = timeline.tasks[index] if index >= 0 else None
    if host is None or host.sink is None or (host.phase == "forward") != (task.phase == "forward"):
        return False
    targets = [target for target, _ in host.sink.stores]
    from_host = [leaf for leaf, made in makers.items() if made == index and isinstance(leaf, Tensor | Broadcast)]
    sink = replace(host.sink, others=host.sink.others + stores, sums=host.sink.sums + copy.sink.sums)
    if any(leaf not in targets for leaf in from_host) or _is_too_large(sink):
        return False
    fused = replace(host.with_sink(sink), members=(*host.members, task))
    if max(makers.values()) <= index:
        timeline.put(index, fused)
    elif timeline.is_awaited(index):
        return False
    else:
        timeline.remove(index)
        timeline.append(fused)
    return True


def _without_unread_stores(task: Operation, users: Counter[Buffer]) -> Operation:
    """Rule 2. The value takes the tensor's place in the sink's later expressions."""
    if (sink := task.sink) is None or not sink.others:
        return task
    for target, _ in sink.stores:
        stores = dict(sink.stores)
        if users[target.buffer] > 1 or target.buffer.array is not None or target.others or len(stores) == 1:
            continue
        value = stores.pop(target)
        if any(hides(later, target) for later in stores.values()):
            value = checked(value)
        (first, first_value), *others = ((own, substitute(later, {target: value})) for own, later in stores.items())
        sums = tuple(Total(substitute(one.source, {target: value}), one.partials) for one in sink.sums)
        if not _is_too_large(shorter := Sink(first, first_value, sums, tuple(others))):
            sink = shorter
    return task.with_sink(sink)


def _is_too_large(sink: Sink) -> bool:
    return sum(map(size, sink.expressions)) > _MOST_TERMS


def overwrites(tasks: list[Operation], training: bool) -> dict[Buffer, Buffer]:
    """Rule 3: for a new buffer, the old one whose memory it takes."""
    last_uses = {buffer: index for index, task in enumerate(tasks) for buffer in describe(task.work)[1]}
    found: dict[Buffer, Buffer] = {}
    for index, task in enumerate(tasks):
        # The guard and layer statistics recompute a fused layer after the forward kernel, so its operands must survive.
        if (sink := task.sink) is None or (training and task.phase == "forward" and sink.others):
            continue
        spare = [tensor.buffer for tensor in _read_elementwise(task, sink) if last_uses[tensor.buffer] == index]
        for new in (target.buffer for target, _ in sink.stores if not target.others):
            if old := next((old for old in spare if (old.size, old.dtype) == (new.size, new.dtype)), None):
                found[new] = old
                spare.remove(old)
    return found


def _read_elementwise(task: Operation, sink: Sink) -> Iterator[Tensor]:
    """The whole tensors in the arena that a task reads only at the pixel that it is writing."""
    read = leaves(*((task.work.source,) if isinstance(task.work, Copy) else ()), *sink.expressions)
    barred = [target.buffer for target, _ in sink.stores]
    barred += [leaf.tensor.buffer for leaf in read if isinstance(leaf, Broadcast)]
    if not isinstance(task.work, Copy):
        barred += describe(task.with_sink(Sink(sink.target)).work)[1]
    tensors = [leaf for leaf in read if isinstance(leaf, Tensor)]
    barred += [tensor.buffer for tensor in tensors if tensor.others]
    return (tensor for tensor in tensors if tensor.buffer not in barred and tensor.buffer.array is None)
