"""Arithmetic, activations, dropout and stochastic depth."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import reduce
from typing import Any

import torch

from fusefleet.configs import expressions as ex
from fusefleet.configs.expressions import ACTIVATIONS, PLAIN_ACTIVATIONS, Dropping, Expression
from fusefleet.configs.graph import single_pixel
from fusefleet.pytorch.builder import GraphBuilder
from fusefleet.pytorch.layout import BATCH, Traced, Unsupported, place
from fusefleet.pytorch.operators.table import converts
from fusefleet.pytorch.values import Mask, Stored, Uniform, Value, move

_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805

_UNARY: dict[str, Callable[..., Expression]] = {
    **{name: ACTIVATIONS[name] for name in (*PLAIN_ACTIVATIONS, "relu", "relu6")},
    "exp": ex.exp,
    "sqrt": ex.sqrt,
    "erf": ex.erf,
    "abs": ex.absolute,
    "neg": lambda x: -x,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / ex.sqrt(x),
    "log1p": lambda x: ex.log(x + 1),
    "expm1": lambda x: ex.exp(x) - 1,
    "sign": lambda x: ex.select(x > 0, 1, ex.select(x < 0, -1, 0)),
    "log_sigmoid": lambda x: -ex.softplus(-x),
    "selu": lambda x: ACTIVATIONS["elu"](x, _SELU_ALPHA) * _SELU_SCALE,
}
_BINARY: dict[str, Callable[..., Expression]] = {
    "maximum": ex.maximum,
    "minimum": ex.minimum,
}
# A truth value is the number 1 or 0.
_COMPARISONS: dict[str, Callable[..., Expression]] = {
    "lt": lambda a, b: ex.select(a < b, 1, 0),
    "gt": lambda a, b: ex.select(a > b, 1, 0),
    "le": lambda a, b: ex.select(a > b, 0, 1),
    "ge": lambda a, b: ex.select(a < b, 0, 1),
}


@converts(*_UNARY)
def unary(graph: GraphBuilder, name: str, x: Value) -> Value:
    return graph.apply(name, _UNARY[name], x)


@converts(*_BINARY)
def binary(graph: GraphBuilder, name: str, x: Value, other: Value) -> Value:
    return graph.apply(name, _BINARY[name], x, other)


@converts(*_COMPARISONS)
def compare(graph: GraphBuilder, name: str, x: Value, other: Value) -> Value:
    if isinstance(x, Uniform) and isinstance(other, int | float):
        below = min(max(other - x.low, 0), 1)
        return Mask(x.shape, below if name in ("lt", "le") else 1 - below)
    return graph.apply(name, _COMPARISONS[name], x, other)


@converts("add")
def add(graph: GraphBuilder, x: Value, other: Value, alpha: float = 1) -> Value:
    if isinstance(x, Uniform) and isinstance(other, int | float):
        return replace(x, low=x.low + other * alpha)
    if isinstance(other, int | float) and other == 0:  # Python's `sum` starts by adding 0
        return x
    return graph.apply("add", lambda a, b: a + (b if alpha == 1 else b * alpha), x, other)


@converts("sub", "rsub")
def subtract(graph: GraphBuilder, name: str, x: Value, other: Value, alpha: float = 1) -> Value:
    operands = (x, other) if name == "sub" else (other, x)
    return graph.apply("sub", lambda a, b: a - (b if alpha == 1 else b * alpha), *operands)


@converts("mul")
def multiply(graph: GraphBuilder, x: Value, other: Value) -> Value:
    for mask, rest in (x, other), (other, x):
        if isinstance(mask, Mask) and isinstance(rest, int | float):
            return replace(mask, scale=mask.scale * rest)
        if isinstance(mask, Mask) and isinstance(rest, Traced):
            return _dropped(graph, rest, mask)
    if isinstance(other, int | float) and other == 1:
        return x
    return graph.apply("multiply", lambda a, b: a * b, x, other)


@converts("div")
def divide(graph: GraphBuilder, x: Value, other: Value, rounding_mode: str | None = None) -> Value:
    if rounding_mode:
        raise Unsupported("it rounds")
    if isinstance(other, int | float) and other:
        return multiply(graph, x, 1 / other)
    return graph.apply("divide", lambda a, b: a / b, x, other)


@converts("pow")
def power(graph: GraphBuilder, x: Value, exponent: Value) -> Value:
    if not isinstance(exponent, int | float):
        return graph.apply("pow", lambda a, b: ex.exp(ex.log(a) * b), x, exponent)
    size = abs(exponent)

    def raised(a: Expression) -> Expression:
        if size == 0.5:
            return ex.sqrt(a)
        if size == 0:
            return a * 0 + 1
        if size == int(size) and size <= 16:
            return reduce(Expression.__mul__, [a] * int(size))
        if size == int(size):  # the base may be negative
            return positive(a * a, size // 2) * (a if size % 2 else 1)
        return positive(a, size)

    def positive(a: Expression, power: float) -> Expression:
        return ex.select(a > 0, ex.exp(ex.log(ex.select(a > 0, a, 1)) * power), 0)

    return graph.apply("pow", raised if exponent >= 0 else lambda a: 1 / raised(a), x)


@converts("addcmul")
def add_product(graph: GraphBuilder, x: Value, tensor1: Value, tensor2: Value, value: float) -> Value:
    return graph.apply("addcmul", lambda a, b, c: a + (b * c if value == 1 else b * c * value), x, tensor1, tensor2)


@converts("where")
def where(graph: GraphBuilder, x: Value, self: Value = None, other: Value = None) -> Value:
    if other is None:
        raise Unsupported("its result's size depends on the values")
    return graph.apply("where", lambda truth, a, b: ex.select(truth > 0.5, a, b), x, self, other)


@converts("masked_fill")
def masked_fill(graph: GraphBuilder, x: Value, mask: Value, value: Value) -> Value:
    return where(graph, mask, value, x)


@converts("clamp", "clamp_min", "clamp_max")
def clamp(graph: GraphBuilder, x: Value, min: Any = None, max: Any = None) -> Value:
    if not all(isinstance(bound, int | float | None) for bound in (min, max)):
        raise Unsupported("its bounds are tensors")
    low, high = (None if bound is None or math.isinf(bound) else bound for bound in (min, max))
    return graph.apply("clamp", lambda a: ex.clamp(a, low, high), x)


@converts("hardtanh")
def hardtanh(graph: GraphBuilder, x: Value, min_val: float, max_val: float) -> Value:
    name = "relu6" if (min_val, max_val) == (0, 6) else "hardtanh"
    return graph.apply(name, lambda a: ex.clip(a, min_val, max_val), x)


@converts("threshold")
def threshold(graph: GraphBuilder, x: Value, threshold: float, value: float) -> Value:
    return graph.apply("threshold", lambda a: ex.select(a > threshold, a, value), x)


@converts("leaky_relu")
def leaky_relu(graph: GraphBuilder, x: Value, negative_slope: float) -> Value:
    return graph.apply("leaky_relu", lambda a: ACTIVATIONS["leaky_relu"](a, negative_slope), x)


@converts("prelu")
def prelu(graph: GraphBuilder, x: Value, weight: Value) -> Value:
    slopes = move(weight, lambda one: one.reshape(-1, *[1] * (len(x.shape) - 2)))
    return graph.apply("prelu", ACTIVATIONS["leaky_relu"], x, slopes)


@converts("elu", "celu")
def elu(graph: GraphBuilder, name: str, x: Value, alpha: float, scale: float = 1, input_scale: float = 1) -> Value:
    inner = 1 / alpha if name == "celu" else input_scale
    if inner == scale == 1:
        return graph.apply(name, lambda a: ACTIVATIONS["elu"](a, alpha), x)
    return graph.apply(
        name, lambda a: ex.select(a > 0, a, (ex.exp(ex.clamp(a, None, 0) * inner) - 1) * alpha) * scale, x
    )


@converts("gelu")
def gelu(graph: GraphBuilder, x: Value, approximate: str) -> Value:
    return graph.apply("gelu", ACTIVATIONS["gelu_tanh" if approximate == "tanh" else "gelu"], x)


@converts("softplus")
def softplus(graph: GraphBuilder, x: Value, beta: float, threshold: float) -> Value:
    return graph.apply("softplus", lambda a: ex.softplus(a, beta, threshold), x)


@converts("sigmoid")
def sigmoid(graph: GraphBuilder, x: Value) -> Value:
    """Replaces the generic rule, to record the logits: a model's final sigmoid is moved into the loss."""
    y = graph.apply("sigmoid", ex.sigmoid, x)
    if isinstance(y, Traced) and (logits := graph.nodes[y.node.inputs[0]]).shape == y.node.shape:
        graph.logits_of[y.node.name] = "sigmoid", logits
    return y


@converts("glu")
def glu(graph: GraphBuilder, x: Value, dim: int) -> Value:
    halves = (move(x, lambda index, half=half: index.chunk(2, dim)[half]) for half in (0, 1))  # type: ignore[misc]
    return graph.apply("glu", lambda a, b: a * ex.sigmoid(b), *halves)


@converts("log")
def log(graph: GraphBuilder, x: Value) -> Value:
    y = graph.apply("log", ex.log, x)
    if isinstance(y, Traced) and (found := graph.logits_of.get(y.node.inputs[0])) and found[0] == "softmax":
        graph.logits_of[y.node.name] = "log_softmax", found[1]
    return y


@converts("dropout", "feature_dropout")
def dropout(graph: GraphBuilder, name: str, x: Value, p: float, train: bool) -> Value:
    if not (train and p):
        return x
    if not isinstance(x, Traced):
        raise Unsupported("it drops weights")
    shape = x.shape if name == "dropout" else (*x.shape[:2], *[1] * (len(x.shape) - 2))
    return _dropped(graph, x, Mask(shape, 1 - p, 1 / (1 - p) if p < 1 else 0))


@converts("bernoulli")
def bernoulli(graph: GraphBuilder, x: Value, result: torch.Tensor, p: Value = None) -> Value:
    chance = x if p is None else p
    if (
        isinstance(chance, Stored | Traced)
        or len((chances := torch.as_tensor(chance, dtype=torch.float64)).unique()) > 1
    ):
        raise Unsupported("its probability is not one number")
    return Mask(tuple(result.shape), float(chances.flatten()[0]))


@converts("rand", "rand_like")
def rand(graph: GraphBuilder, result: torch.Tensor) -> Value:
    return Uniform(tuple(result.shape))


@converts("floor")
def floor(graph: GraphBuilder, x: Value) -> Value:
    if isinstance(x, Uniform) and 0 <= x.low <= 1:  # early code for stochastic depth uses `floor(keep + rand)`
        return Mask(x.shape, x.low)
    raise Unsupported


def _dropped(graph: GraphBuilder, x: Traced, mask: Mask) -> Value:
    """Turns `x` times a random mask into a dropout. At inference the mask is replaced by its mean."""
    if not mask.keep:
        raise Unsupported("it drops everything")
    placement = place(x.shape, [x])
    draws = placement.arrange(torch.arange(math.prod(mask.shape)).view(mask.shape))
    pixel = single_pixel(placement.shape)
    kinds: dict[tuple[int, ...], Dropping] = {(1, *pixel): "sample", (placement.shape[0], *pixel): "channel"}
    kinds[placement.shape] = "value"
    by = kinds.get(tuple(draws.shape[1:]))
    if by is None or len(draws) != BATCH:
        raise Unsupported("it drops neither values, nor channels, nor samples")
    rate, mean = round(1 - mask.keep, 12), mask.keep * mask.scale
    return graph.apply(
        "drop_path" if by == "sample" else "dropout",
        lambda a: ex.drop(a, rate, by) if math.isclose(mean, 1, rel_tol=1e-6) else ex.drop(a, rate, by) * mean,
        x,
    )
