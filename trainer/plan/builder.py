"""What the layers plan with. It holds the rules of fusion, so that a layer says only what it computes.

Forward, a layer's value is a source. BN, ReLU and add make expressions, not tensors; their readers evaluate them.
Backward, the last kernel that contributes to a gradient also adds the other contributions, applies the ReLU's gate,
and takes the sums that the BNs behind it need.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from fusefleet.configs.graph import Add, BatchNorm, Concat, Conv, Node, Relu, Shape
from fusefleet.kernels.codegen.kernel import Buffer, Kernel
from fusefleet.kernels.convolution.passes import Forward, Pass
from fusefleet.kernels.elementwise import Copy
from fusefleet.kernels.sinks import MOMENT_ROWS, Product, Sink
from fusefleet.kernels.sources import Affine, Rectified, Source, Sum, Tensor, padded
from fusefleet.trainer.plan.batch import Batch
from fusefleet.trainer.plan.folding import folded, terms_of
from fusefleet.trainer.plan.model import Model

Phase = Literal["forward", "backward", "weight_gradient", "update"]


@dataclass(frozen=True)
class Task:
    """A kernel, or a conv pass that becomes a few once it is chosen how."""

    work: Kernel | Pass
    layer: str
    phase: Phase
    result: Tensor | Buffer | None = None  # where the guard looks after an alarm
    finishes: tuple[str, ...] = ()  # the parameters whose gradients it completes
    moments: str | None = None  # the BN whose moments the other ranks may have, after it
    synchronise: np.ndarray | None = None  # summed over the ranks after it, before anything else runs


@dataclass(frozen=True)
class Setup:
    model: Model
    batch: Batch
    capacity: int
    threads: int
    bf16: bool
    sync_bn: bool | None  # for the layers that say `auto`; None for a rank that is alone
    training: bool
    updating: bool = True  # each layer applies its pending update before it uses its weights


@dataclass(frozen=True)
class GradientSums:
    """Where a sink left the sums for one BN."""

    partials: Buffer
    rows: int
    product: int


class Builder:
    def __init__(self, setup: Setup) -> None:
        self.setup, self.parameters, self.flow = setup, setup.model.parameters, setup.model.flow
        self.updates = setup.model.solver.updates if setup.training and setup.updating else {}
        self.tasks: list[Task] = []
        self.in_place: dict[Buffer, Buffer] = {}
        self.values: dict[str, Source] = {}
        self.outputs: dict[str, tuple[int, Source]] = {}  # each layer's value as it was after so many tasks
        self.moments: dict[str, Buffer] = {}
        self.saved: dict[str, Tensor] = {}  # by layer: what its forward keeps for its backward
        self.norms: dict[str, Product] = {}  # by BN: its input and its factors
        self.gradient_sums: dict[str, GradientSums] = {}
        self._nodes = {node.name: node for node in setup.model.graph.nodes}
        self._readers: dict[str, list[Node]] = defaultdict(list)
        for node in self._nodes.values():
            for name in node.inputs:
                self._readers[name].append(node)
        self._foldable: dict[Source, tuple[Task, Forward]] = {}
        self._joined: dict[str, Tensor] = {}
        self._owed = self.flow.owed.copy()
        self._contributions: dict[str, list[Source]] = defaultdict(list)
        self._gated: set[str] = set()

    def tensor(self, name: str, dtype: str | None = None) -> Tensor:
        """A new one, of that layer's shape. The logits are always float32."""
        channels, height, width = self._nodes[name].shape
        narrow = self.setup.bf16 and self._readers[name]
        return Tensor.new(self.setup.capacity, height, width, channels, dtype or ("bf16" if narrow else "f32"))

    def partials(self, rows: int, channels: int) -> Buffer:
        return Buffer(self.setup.threads * rows * padded(channels), "f64")

    def update(self, node: Node, kind: str) -> Buffer:
        """A parameter's values, with the solver's pending update applied."""
        name = f"{node.name}.{kind}"
        if update := self.updates.get(name):
            self.tasks.append(Task(update, node.name, "update"))
        return self.parameters.buffers[name]

    def shape(self, name: str) -> Shape:
        return self._nodes[name].shape

    def measures(self, node: Node) -> bool:
        """Whether it is a BN that takes the batch's own statistics."""
        return self.setup.training and isinstance(node, BatchNorm) and not node.use_global_stats

    def joined(self, node: Concat) -> Tensor:
        return self._joined.setdefault(node.name, self.tensor(node.name))

    def slices(self, node: Concat, whole: Tensor) -> Iterator[tuple[str, Tensor]]:
        first = 0
        for name in node.inputs:
            yield name, whole.slice(first, self.shape(name)[0])
            first += self.shape(name)[0]

    # Forward

    def output(self, name: str) -> Sink:
        """Stores a layer's value, and takes its moments on the way if a BN will want them."""
        match readers := self._readers[name]:
            case [Concat() as reader] if self._readers[reader.name]:
                tensor = dict(self.slices(reader, self.joined(reader)))[name]
            case _:
                tensor = self.tensor(name)
        self.values[name] = tensor
        if any(map(self.measures, readers)):
            self.moments[name] = self.partials(MOMENT_ROWS, tensor.channels)
        return Sink(tensor, moments=self.moments.get(name))

    def define(self, node: Node, value: Source) -> None:
        """Makes an expression the layer's value. One that reads several tensors is stored, after its ReLU if any."""
        self.values[node.name] = value
        readers = self._readers[node.name]
        if len(value.tensors) == 1 or (len(readers) == 1 and isinstance(readers[0], Relu)):
            return
        # But readers that take each value once fetch less from two tensors than it would cost to store their sum.
        if self.setup.training and len(value.tensors) == 2 and readers and all(map(_reads_once, readers)):
            self.values[node.name] = _checked(value)
        else:
            self.stored(node.name)

    def stored(self, name: str) -> Tensor:
        value = self.values[name]
        if isinstance(value, Tensor) and (value.buffer.dtype == "f32" or self._readers[name]):
            return value
        sink = self.output(name)
        norm = next((term for term in reversed(terms_of(value)) if term in self._foldable), None)
        if isinstance(norm, Affine):
            task, conv = self._foldable.pop(norm)
            self.tasks.remove(task)
            work: Kernel | Pass = folded(conv, norm, value, sink.target)
            self.tasks.append(Task(work, task.layer, "forward", sink.target))
            barred = {tensor.buffer for tensor in norm.tensors + conv.x.tensors}
        else:
            value, barred = _checked(value), set()
            self.tasks.append(Task(Copy(value, sink), name, "forward", sink.target))
        spare = [tensor.buffer for tensor in value.tensors if tensor.buffer not in barred]
        if spare and not any(tensor.others for tensor in (sink.target, *value.tensors)):
            self.in_place[sink.target.buffer] = spare[0]
        return sink.target

    def offer_to_fold(self, node: BatchNorm, value: Affine) -> None:
        """If only this BN reads a conv, and only a sum reads the BN, that sum can happen in the conv."""
        is_chain = len(self._readers[node.name]) == len(self._readers[node.inputs[0]]) == 1
        if not self.setup.training and is_chain and isinstance(self._readers[node.name][0], Add):
            for task in reversed(self.tasks):
                if task.layer == node.inputs[0] and isinstance(task.work, Forward):
                    self._foldable[value] = task, task.work
                    return

    def measured(self, name: str) -> tuple[Tensor, Buffer]:
        """A layer's stored value, and its moments."""
        tensor = self.stored(name)
        if name not in self.moments:
            self.moments[name] = self.partials(MOMENT_ROWS, tensor.channels)
            self.tasks.append(
                Task(Copy(tensor, Sink(tensor, moments=self.moments[name], stored=False)), name, "forward")
            )
        return tensor, self.moments[name]

    # Backward

    def contribute(self, name: str, source: Source) -> None:
        """Adds an expression to a layer's gradient."""
        if name in self.flow.wanted:
            self._owed[name] -= 1
            self._contributions[name].append(source)

    def contribution(self, name: str, made_from: Source) -> Sink:
        """The sink through which a kernel that reads `made_from` adds to a layer's gradient."""
        self._owed[name] -= 1
        addend = _sum(self._contributions.pop(name, []))
        sink = Sink(self.tensor(name), addend=addend)
        if isinstance(addend, Tensor) and all(tensor.buffer is not addend.buffer for tensor in made_from.tensors):
            self.in_place[sink.target.buffer] = addend.buffer
        self._contributions[name] = [sink.target]
        return sink if self._owed[name] > 0 else self._finishing(name, sink)

    def gradient(self, node: Node) -> Source:
        """A layer's whole gradient. For a ReLU it is already gated, and for a BN its sums are taken."""
        total = _sum(self._contributions.pop(node.name))
        assert total is not None
        ungated = isinstance(node, Relu) and node.name not in self._gated
        unsummed = self.needs_sums(node) and node.name not in self.gradient_sums
        if ungated or unsummed or len(total.tensors) > 2:
            kept = isinstance(total, Tensor) and not ungated
            sink = self._finishing(
                node.name, Sink(total.tensors[0] if kept else self.tensor(node.name), stored=not kept)
            )
            self.tasks.append(Task(Copy(total, sink), node.name, "backward", sink.target))
            return sink.target
        return total

    def needs_sums(self, node: Node) -> bool:
        """Whether it is a BN whose own gradients, or whose input's, are made of sums over its output's."""
        learns = isinstance(node, BatchNorm) and self.flow.learns(node, "bias")
        return learns or (self.measures(node) and node.name in self.flow.wanted)

    def _finishing(self, name: str, sink: Sink) -> Sink:
        node = self._nodes[name]
        if isinstance(node, Relu):
            self._gated.add(name)
            value = self.values[name]
            sink = replace(sink, gate=value.inner if isinstance(value, Rectified) else value, ceiling=node.ceiling)
        norms = [norm for norm in self._norms_behind(node) if norm not in self.gradient_sums]
        if not norms:
            return sink
        partials = self.partials(1 + len(norms), sink.target.channels)
        for row, norm in enumerate(norms, 1):
            self.gradient_sums[norm] = GradientSums(partials, 1 + len(norms), row)
        return replace(sink, sums=partials, products=tuple(self.norms[norm] for norm in norms))

    def _norms_behind(self, node: Node) -> list[str]:
        """The BNs whose gradient is exactly this layer's."""
        if self.needs_sums(node):
            return [node.name]
        if not isinstance(node, Relu | Add):
            return []
        alone = (self._nodes[name] for name in self.flow.onward(node) if self.flow.owed[name] == 1)
        return [norm for before in alone if not isinstance(before, Relu) for norm in self._norms_behind(before)]


def _reads_once(node: Node) -> bool:
    return isinstance(node, Add) or (isinstance(node, Conv) and node.kernel == (1, 1))


def _checked(value: Source) -> Source:
    return replace(value, checked=True) if isinstance(value, Rectified) else value


def _sum(sources: list[Source]) -> Source | None:
    return Sum(tuple(sources)) if len(sources) > 1 else sources[0] if sources else None
