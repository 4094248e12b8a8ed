"""Rewriting and measuring expressions."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from fusefleet.kernels.leaves import Broadcast, DropoutMask, PerChannel
from fusefleet.kernels.primitives import PRIMITIVES
from fusefleet.kernels.sources import ZERO, Apply, Source, Tensor

CHEAP = 8  # instructions: an expression of this cost is never worth a trip to memory
_DROPOUT_COST = 80  # instructions for dropout's hash, whose multiplications are slow


def rewrite(source: Source, rule: Callable[[Source], Source]) -> Source:
    """Applies a rule to each term, after its arguments."""
    new: dict[Source, Source] = {}
    for term in source.terms:
        new[term] = rule(Apply(term.op, tuple(new[arg] for arg in term.args)) if isinstance(term, Apply) else term)
    return new[source]


def substitute(source: Source, values: Mapping[Source, Source]) -> Source:
    """Replaces these terms, all at once."""
    new = dict(values)
    for term in source.terms:
        if term not in new:
            new[term] = Apply(term.op, tuple(new[arg] for arg in term.args)) if isinstance(term, Apply) else term
    return new[source]


def total(sources: list[Source]) -> Source:
    return sum(sources[1:], sources[0]) if sources else ZERO


def cost(source: Source) -> int:
    """Roughly, the instructions for one vector."""
    draws = sum(isinstance(term, DropoutMask) and term.by != "sample" for term in source.terms)
    return _DROPOUT_COST * draws + sum(PRIMITIVES[term.op].cost for term in source.terms if isinstance(term, Apply))


def size(source: Source) -> int:
    """The number of terms in the expression, with each repeat counted."""
    return source.size if isinstance(source, Apply) else 1


def hides(source: Source, leaf: Source) -> bool:
    """Whether the expression reads the leaf, and might be finite where the leaf is not."""
    showing = {leaf}
    for term in source.terms:
        if isinstance(term, Apply) and not PRIMITIVES[term.op].hides and showing.intersection(term.args):
            showing.add(term)
    return leaf in source.terms and source not in showing


def can_slice(source: Source) -> bool:
    return not any(isinstance(term, DropoutMask) and term.by != "sample" for term in source.terms)


def sliced(source: Source, first: int, channels: int) -> Source:
    """The expression for `channels` channels, starting at `first`."""

    def rule(term: Source) -> Source:
        match term:
            case Tensor():
                return term.slice(first, channels)
            case Broadcast() if term.tensor.channels > 1:
                return replace(term, tensor=term.tensor.slice(first, channels))
            case PerChannel():
                return replace(term, start=term.start + first)
        return term

    return rewrite(source, rule)
