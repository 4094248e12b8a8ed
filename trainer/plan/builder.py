"""`PlanBuilder`, with which the layers add their operations, so that a layer says only what it computes.

A layer's value and its gradient are sources. Whatever must be stored or summed gets a pass of its own here, and
`epilogues.py` then moves those passes into the sinks of the kernels before them.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from fusefleet.configs.graph import Concat, Node, Norm, Shape
from fusefleet.kernels.codegen.buffer import Buffer
from fusefleet.kernels.codegen.kernel import Kernel
from fusefleet.kernels.elementwise import Copy
from fusefleet.kernels.sinks import Partials, Sink, Total
from fusefleet.kernels.solver import Update
from fusefleet.kernels.sources import ZERO, Source, Tensor, checked
from fusefleet.kernels.totals import AddUp, MergeSamples
from fusefleet.trainer.plan.algebra import CHEAP, cost, sliced, total
from fusefleet.trainer.plan.batch import BatchBuffers
from fusefleet.trainer.plan.model import ModelState
from fusefleet.trainer.plan.operations import Operation, Phase
from fusefleet.trainer.plan.storing import is_read_in_parts, is_stored


def laid_out(shape: Shape) -> tuple[int, int, int]:
    """A layer's shape as a tensor's (height, width, channels). A volume's planes lie one below the other."""
    return math.prod(shape[1:-1]), shape[-1], shape[0]


def depths(source: Shape, target: Shape) -> tuple[int, ...]:
    """What a kernel needs to tell the planes of two such tensors apart. Images have none."""
    return source[1:-2] + target[1:-2]


@dataclass(frozen=True)
class Setup:
    model: ModelState
    batch: BatchBuffers
    capacity: int
    threads: int
    bf16: bool
    sync_bn: bool | None  # for the layers that say `auto`; None for a rank that is alone
    training: bool
    updating: bool = True  # each layer applies its pending update before it uses its weights
    arena_limit: int | None = None  # in bytes. To keep within it, backward recomputes tensors of the forward pass


class PlanBuilder:
    def __init__(self, setup: Setup) -> None:
        model = setup.model
        self.setup, self.graph, self.parameters, self.flow = setup, model.graph, model.parameters, model.flow
        self.nodes = model.graph.nodes if setup.training else model.flow.predicting
        self.tasks: list[Operation] = []
        self.keys = Buffer.over(setup.batch.keys)
        self.phase: Phase = "forward"
        self.values: dict[str, Source] = {}
        self.saved: dict[str, tuple[Any, ...]] = {}  # by layer: what its forward keeps for its backward
        self.finite: set[Source] = set()  # expressions that are known to be finite without a check
        self.words: dict[Source, tuple[str, str]] = {}  # (layer, what `check` calls it)
        self.readers: dict[str, list[Node]] = defaultdict(list)
        for node in self.nodes:
            for name in dict.fromkeys(node.inputs):
                self.readers[name].append(node)
        self.outputs = {output.node for output in model.graph.outputs}
        self._updates = dict(model.solver.updates) if setup.training and setup.updating else {}
        self._homes: dict[str, Tensor] = {}  # a layer that a concat reads is stored in its slice of that concat
        for node in reversed(self.nodes):
            if isinstance(node, Concat) and not self.stays_in_parts(node):
                parts = self.slices(node, self._homes.setdefault(node.name, self.tensor(node.name)))
                self._homes |= {name: part for name, part in parts if name not in self.outputs}
        self._written: dict[Buffer, list[Tensor]] = defaultdict(list)
        self._moments: dict[tuple[Tensor, bool], tuple[Partials, set[Tensor]]] = {}
        self._totals: dict[tuple[Source, bool], Partials] = {}
        self._gradient_terms: dict[str, list[Source]] = defaultdict(list)
        self._pieces: dict[str, list[tuple[range, Source]]] = defaultdict(list)  # contributions to some channels
        self._shares: dict[str, list[Buffer]] = defaultdict(list)  # of the gradient of a parameter with several uses

    def shape(self, name: str) -> Shape:
        return self.graph[name].shape

    def tensor(self, name: str, dtype: str | None = None, shape: Shape | None = None) -> Tensor:
        """A new tensor, by default of that layer's shape. The model's outputs are always float32."""
        height, width, channels = laid_out(shape or self.shape(name))
        narrow = self.setup.bf16 and name not in self.outputs
        return Tensor.new(self.setup.capacity, height, width, channels, dtype or ("bf16" if narrow else "f32"))

    def run(self, kernel: Kernel, layer: str, result: Tensor | Buffer | None = None) -> None:
        self.tasks.append(Operation(kernel, layer, self.phase, result))

    def store(self, source: Source, layer: str, target: Tensor) -> Tensor:
        self.run(Copy(source, Sink(target)), layer, target)
        self._written[target.buffer].append(target)
        return target

    def take_update(self, name: str) -> Update | None:
        """The solver's pending update of a parameter, for the first layer that uses it."""
        return self._updates.pop(name, None)

    def parameter(self, node: Node, name: str) -> Buffer:
        """The parameter's buffer. Its first user also gets the operation that applies its pending update."""
        if update := self.take_update(name):
            self.tasks.append(Operation(update, node.name, "update"))
        return self.parameters.buffers[name]

    def measures(self, node: Norm) -> bool:
        """Whether the norm computes its input's statistics, instead of using running ones."""
        return node.running is None or (self.setup.training and not node.use_global_stats)

    def stays_in_parts(self, node: Concat) -> bool:
        parts, is_needed_whole = [self.graph[name] for name in node.inputs], node.name in self.outputs
        return self.setup.training and not is_needed_whole and is_read_in_parts(node, parts, self.readers[node.name])

    def slices(self, node: Concat, whole: Tensor) -> Iterator[tuple[str, Tensor]]:
        first = 0
        for name in node.inputs:
            yield name, whole.slice(first, self.shape(name)[0])
            first += self.shape(name)[0]

    # Sums

    def sums(self, node: Node, shape: Shape, *sources: Source, word: str, by_sample: bool = False) -> list[Partials]:
        """The sums of each source by channel, over the batch or over each sample."""
        wanted = [source for source in dict.fromkeys(sources) if (source, by_sample) not in self._totals]
        for source in wanted:
            samples = self.setup.capacity if by_sample else 0
            self._totals[source, by_sample] = Partials.new(self.setup.threads, shape[0], False, samples)
        self._take(node, shape, [Total(source, self._totals[source, by_sample]) for source in wanted], word)
        # A source that reads no tensor says nothing of its shape, so another layer's sum of it is not the same.
        found = [self._totals[source, by_sample] for source in sources]
        for source in (source for source in wanted if not source.tensors):
            del self._totals[source, by_sample]
        return found

    def sample_sums(self, node: Node, shape: Shape, source: Source, sink: Sink, word: str) -> None:
        (partials,) = self.sums(node, shape, source, word=word, by_sample=True)
        self.run(MergeSamples(partials, sink), node.name, sink.target)

    def moments(self, node: Norm, y: Tensor, word: str) -> Partials:
        """Each part of a concat is measured once, by the kernel that makes it, however many norms read it."""
        whole, by_sample = Tensor(y.buffer, y.height, y.width, y.pitch), node.over == "sample"
        fresh = Partials.new(self.setup.threads, y.pitch, True, self.setup.capacity if by_sample else 0)
        partials, measured = self._moments.setdefault((whole, by_sample), (fresh, set()))
        written = (part for part in self._written[y.buffer] if (part.shape[:2], part.pitch) == (y.shape[:2], y.pitch))
        for part in [part for part in written if part.overlaps(y)] or [whole]:
            if part not in measured:
                measured.add(part)
                own = partials.slice(part.first, part.channels)
                self._take(node, (part.channels, y.height, y.width), [Total(part, own)], word)
        return partials.slice(y.first, y.channels)

    def _take(self, node: Node, shape: Shape, totals: list[Total], word: str) -> None:
        if totals:
            sink = Sink(Tensor(Buffer(0), *laid_out(shape)), None, tuple(totals))
            self.tasks.append(Operation(Copy(ZERO, sink), node.name, self.phase, word=word))

    # Forward

    def output(self, name: str) -> Sink:
        """The sink through which a kernel stores a layer's value."""
        self.values[name] = tensor = self._homes.get(name) or self.tensor(name)
        self._written[tensor.buffer].append(tensor)
        return Sink(tensor)

    def joined(self, node: Concat) -> Tensor:
        return self._homes[node.name]

    def define(self, node: Node, value: Source, word: str) -> None:
        """Makes an expression the layer's value."""
        self.values[node.name] = value
        self.words.setdefault(value, (node.name, word))
        if is_stored(node, value, self.readers[node.name], self.setup.training):
            self.stored(node.name)

    def stored(self, name: str, dense: bool = False) -> Tensor:
        value, home = self.values[name], None if dense else self._homes.get(name)
        is_narrow_output = name in self.outputs and any(tensor.buffer.dtype != "f32" for tensor in value.tensors)
        if isinstance(value, Tensor) and not (dense and value.others) and not is_narrow_output:
            return value
        is_there = home is not None and home in self._written[home.buffer]
        self.values[name] = tensor = home if home and is_there else self.store(value, name, home or self.tensor(name))
        return tensor

    def checked(self, name: str) -> Source:
        """A layer's value, for a reader that could hide an Inf in it."""
        value = self.values[name]
        return value if isinstance(value, Tensor) or value in self.finite or not self.setup.training else checked(value)

    # Backward

    def add_gradient(self, node: Node, name: str, source: Source, word: str | None = None) -> None:
        """Adds an expression to the gradient of one of a layer's inputs."""
        if word:
            self.words.setdefault(source, (node.name, f"{word}_grad"))
        if name in self.flow.onward(node) and source != ZERO:
            self._gradient_terms[name].append(source)

    def add_channel_gradient(self, name: str, channels: range, source: Source) -> None:
        self._pieces[name].append((channels, source))

    def seed(self, name: str, gradient: Tensor) -> None:
        self._gradient_terms[name].append(gradient)

    def add_stored_gradient(self, node: Node, name: str, made: Tensor) -> None:
        """Adds a kernel's result to a gradient, together with what came before, so that few tensors are live."""
        if earlier := self._gradient_terms.pop(name, []):
            self.words.setdefault(added := made + total(earlier), (node.name, "add_grad"))
            made = self.store(added, node.name, self.tensor(name))
        self._gradient_terms[name] = [made]

    def gradient(self, node: Node, tensors: int = 2, instructions: int = CHEAP) -> Source:
        """A layer's total gradient. It is stored unless it fits `instructions` and reads 1 to `tensors` tensors."""
        whole = total(given := self._gradient_terms.pop(node.name, []))
        if len(given) > 1:
            self.words.setdefault(whole, (node.name, "add_grad"))
        if pieces := self._pieces.pop(node.name, []):
            return self._assembled(node, whole, pieces)
        if isinstance(whole, Tensor) or (0 < len(whole.tensors) <= tensors and cost(whole) <= instructions):
            return whole
        return self.store(whole, node.name, self.tensor(node.name))

    def stored_gradient(self, node: Node) -> Tensor:
        gradient = self.gradient(node, tensors=0)
        assert isinstance(gradient, Tensor)
        return gradient

    def _assembled(self, node: Node, whole: Source, pieces: list[tuple[range, Source]]) -> Tensor:
        target = self.tensor(node.name)
        if whole != ZERO:
            is_costly = cost(whole) > CHEAP
            whole = self.store(whole, node.name, self.tensor(node.name)) if is_costly else whole
            pieces = [(range(target.channels), whole), *pieces]
        cuts = sorted({0, target.channels, *(end for own, _ in pieces for end in (own.start, own.stop))})
        for first, last in pairwise(cuts):
            parts = [sliced(source, first - own.start, last - first) for own, source in pieces if first in own]
            self.store(total(parts), node.name, target.slice(first, last - first))
        return target

    def learning(self, name: str | None) -> tuple[Buffer, tuple[str, ...]] | None:
        """The buffer for a layer's part of a parameter's gradient, and `(name,)` if that part is the whole gradient.

        None if the parameter does not learn.
        """
        if name not in self.parameters.gradients or name is None:
            return None
        gradient = self.parameters.gradients[name]
        if self.flow.uses[name] == 1:
            return gradient, (name,)
        self._shares[name].append(share := Buffer(gradient.size))
        return share, ()

    def finish_shared(self, node: Node) -> None:
        """Adds up the gradients of the parameters that this layer is the last to differentiate."""
        for name in node.parameters:
            if name in self._shares and len(self._shares[name]) == self.flow.uses[name]:
                gradient = self.parameters.gradients[name]
                kernel = AddUp(gradient.size, tuple(self._shares.pop(name)), gradient)
                self.tasks.append(Operation(kernel, node.name, "weight_gradient", gradient, finishes=(name,)))
