"""Activations, sums, products and dropout. Each is an expression, and its gradients follow by rule."""

import math
import zlib
from dataclasses import dataclass

from fusefleet.configs.expressions import Expression
from fusefleet.configs.graph import Pointwise
from fusefleet.kernels.leaves import Broadcast, DropoutMask, PerChannel, Scalar
from fusefleet.kernels.sinks import Sink
from fusefleet.kernels.sources import Constant, Source, Tensor, apply, select
from fusefleet.kernels.totals import AcrossChannels, Merge, MergeChannels, Reduction
from fusefleet.trainer.plan.algebra import hides, substitute
from fusefleet.trainer.plan.builder import PlanBuilder
from fusefleet.trainer.plan.derivatives import derivative, for_backward
from fusefleet.trainer.plan.operations import Operation


@dataclass(frozen=True)
class _Operand(Source):
    """Stands for an input by its number, or for a parameter by its name."""

    key: int | str


_GRADIENT = _Operand(-1)


def forward(b: PlanBuilder, node: Pointwise) -> None:
    formula = _formula(b, node)
    operands = _operands(b, node)
    for index, name in enumerate(node.inputs):
        if b.shape(name) == node.shape and hides(formula, _Operand(index)):
            operands[_Operand(index)] = b.checked(name)
    b.define(node, substitute(formula, operands), node.function)


def backward(b: PlanBuilder, node: Pointwise) -> None:
    formula, g, output = _formula(b, node), b.gradient(node), b.values[node.name]
    known = _operands(b, node) | {_GRADIENT: g} | ({formula: output} if isinstance(output, Tensor) else {})

    def gradient(key: int | str) -> Source:
        return for_backward(substitute(derivative(formula, _Operand(key), _GRADIENT), known))

    word = f"{node.function}_grad_sums"
    for name in node.parameters:
        if learning := b.learning(name):
            (buffer, finishes), (partials,) = learning, b.sums(node, node.shape, gradient(name), word=word)
            kernel = MergeChannels(partials, buffer) if buffer.size == 1 else Merge((partials,), buffer)
            b.tasks.append(Operation(kernel, node.name, "weight_gradient", buffer, finishes))
    for index, name in enumerate(node.inputs):
        if name not in b.flow.onward(node):
            continue
        source = gradient(index)
        if source != g:
            b.words.setdefault(source, (node.name, f"{node.function}_grad"))
        if b.shape(name) != node.shape:
            source = _reduced(b, node, name, source, word)
        elif len(source.tensors) > len(g.tensors):  # it reads the forward pass's tensors, which should happen once
            source = b.store(source, node.name, b.tensor(name))
        b.add_gradient(node, name, source)


def _reduced(b: PlanBuilder, node: Pointwise, name: str, source: Source, word: str) -> Source:
    """Sums a gradient over the pixels and the channels along which its input was broadcast."""
    channels, *size = b.shape(name)
    if tuple(size) != node.shape[1:]:
        sums = b.tensor(name, shape=(node.shape[0], 1, 1))
        b.sample_sums(node, node.shape, source, Sink(sums), word)
        source = sums
    if channels != node.shape[0]:
        sums = b.tensor(name, "f32")
        b.run(AcrossChannels(node.shape[0], (Reduction(source, sums),)), node.name, sums)
        source = sums
    return source


def _operands(b: PlanBuilder, node: Pointwise) -> dict[Source, Source]:
    found: dict[Source, Source] = {}
    for index, name in enumerate(node.inputs):
        is_whole = b.shape(name) == node.shape
        found[_Operand(index)] = b.values[name] if is_whole else Broadcast(b.stored(name), math.prod(node.shape[1:]))
    for name in node.parameters:
        buffer = b.parameter(node, name)
        found[_Operand(name)] = Scalar(buffer) if buffer.size == 1 else PerChannel(buffer)
    return found


def _formula(b: PlanBuilder, node: Pointwise) -> Source:
    """The node's expression in the kernels' terms."""
    draws = list(dict.fromkeys(term for term in node.expression.terms() if term.op == "drop"))

    def translated(term: Expression) -> Source:
        args = [translated(arg) for arg in term.args]
        match term.op:
            case "input":
                return _Operand(int(term.value))
            case "parameter":
                return _Operand(term.name)
            case "constant":
                return Constant(float(term.value))
            case "drop" if not b.setup.training:
                return args[0]
            case "drop":
                salt, rate = zlib.crc32((node.name + "/" * draws.index(term)).encode()), term.value
                area, keys = math.prod(node.shape[1:]), b.keys
                gain = 1 / (1 - rate) if rate < 1 else 0
                return select(DropoutMask(keys, salt, rate, term.name, area, node.shape[0]), args[0] * gain, 0)
        return apply(term.op, *args)

    return translated(node.expression)
