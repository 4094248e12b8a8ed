"""Pointwise expressions over a few primitives, and the activations that are made of them.

No function here has a backward pass of its own: `trainer/plan/derivatives.py` differentiates the primitives. So each
is written in the form whose derivative at a kink is PyTorch's.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Literal

Op = Literal[
    "input",  # the node's input number `value`
    "parameter",  # the row `name` of the graph's table, which has one value, or one for each channel
    "constant",
    "add",
    "sub",
    "mul",
    "div",
    "less",  # only as the first argument of a `select`
    "select",  # the second argument where the first holds, and else the third
    "max",  # a tie gives its gradient to the second argument
    "clip",  # between two constants; a value at either of them gets no gradient
    "exp",
    "log",
    "sqrt",
    "erf",
    "sigmoid",
    "tanh",
    "drop",  # in training, 0 with probability `value`, and else scaled to keep the mean; `name` is a `Dropping`
]
Dropping = Literal["value", "channel", "sample"]  # the unit that is dropped together

ARITY: dict[Op, int] = {
    **dict.fromkeys(("input", "parameter", "constant"), 0),
    **dict.fromkeys(("exp", "log", "sqrt", "erf", "sigmoid", "tanh", "drop"), 1),
    **dict.fromkeys(("add", "sub", "mul", "div", "less", "max"), 2),
    **dict.fromkeys(("select", "clip"), 3),
}
MAX_TERMS = 200  # in one node's expression, with each repeat counted


@dataclass(frozen=True)
class Expression:
    """An expression tree. Python's arithmetic operators, `<` and `>` build larger trees."""

    op: Op
    args: tuple[Expression, ...] = ()
    value: float = 0
    name: str = ""

    def terms(self) -> Iterator[Expression]:
        """This expression and all of its subexpressions."""
        yield self
        for arg in self.args:
            yield from arg.terms()

    def __add__(self, other: Operand) -> Expression:
        return apply("add", self, other)

    def __sub__(self, other: Operand) -> Expression:
        return apply("sub", self, other)

    def __rsub__(self, other: float) -> Expression:
        return apply("sub", other, self)

    def __mul__(self, other: Operand) -> Expression:
        return apply("mul", self, other)

    def __truediv__(self, other: Operand) -> Expression:
        return apply("div", self, other)

    def __rtruediv__(self, other: float) -> Expression:
        return apply("div", other, self)

    def __neg__(self) -> Expression:
        return self * -1

    def __lt__(self, other: Operand) -> Expression:
        return apply("less", self, other)

    def __gt__(self, other: Operand) -> Expression:
        return apply("less", other, self)

    __radd__, __rmul__ = __add__, __mul__


Operand = Expression | float


def apply(op: Op, *args: Operand) -> Expression:
    return Expression(op, tuple(arg if isinstance(arg, Expression) else constant(arg) for arg in args))


def constant(value: float) -> Expression:
    return Expression("constant", value=float(value))


def operand(index: int) -> Expression:
    return Expression("input", value=index)


def parameter(name: str) -> Expression:
    return Expression("parameter", name=name)


def drop(x: Expression, rate: float, by: Dropping = "value") -> Expression:
    """Dropout; by channel, `Dropout2d`; by sample, stochastic depth."""
    return Expression("drop", (x,), rate, by)


select, clip = partial(apply, "select"), partial(apply, "clip")
exp, log, sqrt = partial(apply, "exp"), partial(apply, "log"), partial(apply, "sqrt")
erf, sigmoid, tanh = partial(apply, "erf"), partial(apply, "sigmoid"), partial(apply, "tanh")
X, Y = operand(0), operand(1)


def total(count: int) -> Expression:
    """The sum of a node's inputs."""
    return sum(map(operand, range(1, count)), X)


def relu(x: Expression) -> Expression:
    return apply("max", x, 0)


def leaky_relu(x: Expression, slope: Operand = 0.01) -> Expression:
    return select(x > 0, x, x * slope)


def elu(x: Expression, alpha: float = 1) -> Expression:
    return select(x > 0, x, (exp(clamp(x, None, 0)) - 1) * alpha)


def softplus(x: Expression, beta: float = 1, threshold: float = 20) -> Expression:
    scaled = x if beta == 1 else x * beta
    return select(scaled > threshold, x, log(1 + exp(clamp(scaled, None, threshold))) * (1 / beta))


def clamp(x: Expression, low: float | None, high: float | None) -> Expression:
    """`torch.clamp`. Unlike `clip`, which is `hardtanh`, it passes the gradient of a value at a bound."""
    raised = x if low is None else select(x < low, low, x)
    return raised if high is None else select(raised > high, high, raised)


def maximum(a: Expression, b: Expression) -> Expression:
    """`torch.maximum`, where the two share the gradient of a tie."""
    return select(a < b, b, select(b < a, a, (a + b) * 0.5))


def minimum(a: Expression, b: Expression) -> Expression:
    return select(a < b, a, select(b < a, b, (a + b) * 0.5))


def absolute(x: Expression) -> Expression:
    return relu(x) + relu(-x)


# Each name is an op of a spec's `layers`, and the PyTorch operator of that name converts to it.
PLAIN_ACTIVATIONS: dict[str, Callable[[Expression], Expression]] = {
    "silu": lambda x: x * sigmoid(x),
    "sigmoid": sigmoid,
    "tanh": tanh,
    "mish": lambda x: x * tanh(softplus(x)),
    "hardswish": lambda x: x * ((clip(x, -3, 3) + 3) * (1 / 6)),
    "hardsigmoid": lambda x: (clip(x, -3, 3) + 3) * (1 / 6),
}

# The other activations have a layer class of their own in `ops.py`, and take any settings after the expression.
# PReLU is `leaky_relu` with a parameter as its slope.
ACTIVATIONS: dict[str, Callable[..., Expression]] = {
    **PLAIN_ACTIVATIONS,
    "relu": relu,
    "relu6": lambda x: clip(x, 0, 6),
    "leaky_relu": leaky_relu,
    "elu": elu,
    "gelu": lambda x: x * (erf(x * math.sqrt(0.5)) * 0.5 + 0.5),
    "gelu_tanh": lambda x: x * sigmoid(x * (x * x * 0.044715 + 1) * math.sqrt(8 / math.pi)),
    "softplus": softplus,
}
