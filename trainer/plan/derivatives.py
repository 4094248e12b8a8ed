"""The one table of derivatives.

A pointwise expression's Jacobian is diagonal, so forward-mode differentiation, with the output's gradient as an
operand's tangent, gives that operand's gradient. A branch that is not taken then adds nothing to the gradient,
not even a NaN.
"""

import math
from collections.abc import Callable

from fusefleet.kernels.sources import ZERO, Apply, Source, apply, select
from fusefleet.trainer.plan.algebra import rewrite

# The change of y, given y, its arguments, and then their changes. Where y will do, an entry uses it in place of an
# argument, since y is the one that may be stored.
DERIVATIVES: dict[str, Callable[..., Source]] = {
    "add": lambda y, a, b, da, db: da + db,
    "sub": lambda y, a, b, da, db: da - db,
    "mul": lambda y, a, b, da, db: da * b + db * a,
    "div": lambda y, a, b, da, db: (da - db * y) / b,
    "less": lambda y, a, b, da, db: ZERO,
    "select": lambda y, flag, a, b, _, da, db: select(flag, da, db),
    "max": lambda y, a, b, da, db: select(y > b, da, db),
    "clip": lambda y, x, low, high, dx, *_: select(y > low, select(y < high, dx, 0), 0),
    "exp": lambda y, x, dx: dx * y,
    "log": lambda y, x, dx: dx / x,
    "sqrt": lambda y, x, dx: dx * 0.5 / y,
    "erf": lambda y, x, dx: dx * (apply("exp", x * x * -1) * (2 / math.sqrt(math.pi))),
    "sigmoid": lambda y, x, dx: dx * (y * (1 - y)),
    "tanh": lambda y, x, dx: dx * (1 - y * y),
}


def derivative(source: Source, operand: Source, gradient: Source) -> Source:
    """The operand's gradient, given the source's."""
    changes = {operand: gradient}
    for term in source.terms:
        if isinstance(term, Apply):
            given = [changes.get(arg, ZERO) for arg in term.args]
            if any(change != ZERO for change in given):
                changes[term] = _without_zeros(DERIVATIVES[term.op](term, *term.args, *given), {term, *term.terms})
    return changes.get(source, ZERO)


def _without_zeros(change: Source, forward: set[Source]) -> Source:
    """Simplifies the zeros out of a derivative, but leaves the terms of the forward expression as they are."""

    def rule(term: Source) -> Source:
        if not isinstance(term, Apply) or term in forward:
            return term
        first, last = term.args[0], term.args[-1]
        if (term.op in ("mul", "div") and first == ZERO) or (term.op == "select" and term.args[1] == last == ZERO):
            return ZERO
        if term.op in ("add", "sub") and last == ZERO:
            return first
        return last if term.op == "add" and first == ZERO else term

    return rewrite(change, rule)


def for_backward(source: Source) -> Source:
    """Drops what a recomputed value does not need: the guard's checks, and a bound that it is only compared with."""

    def rule(term: Source) -> Source:
        match term:
            case Apply("check", (value,)):
                return value
            case Apply("less", (low, Apply("max" | "clip", (value, bound, *_)))) if low == bound:
                return value > low
            case Apply("less", (Apply("clip", (value, _, bound)), high)) if high == bound:
                return value < high
        return term

    return rewrite(source, rule)
