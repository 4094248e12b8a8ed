"""The instructions for each primitive of an expression. LLVM's own functions would call the C library for each lane.

Each keeps a NaN, and is right to a few units in the last place of float32.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from fusefleet.kernels.codegen.emitter import Emitter
from fusefleet.kernels.codegen.values import F32, I32, Value, maximum

# Minimax fits, lowest power first: of e^r for |r| ≤ ln 2 / 2, and of f(x) / x as a ratio of polynomials in x².
_EXP = (1, 1, 0.499992318, 0.166671145, 0.0418901151, 0.00831252545)
_ERF = (
    (1.12837914, 0.193545506, 0.053101809, 0.00388336484, 0.000284566688, 1.98678282e-06),
    (1, 0.504857794, 0.115350188, 0.0152072918, 0.00118557684, 3.74202216e-05),
)
_TANH = (
    (1, 0.13381027, 0.00349558968, 2.06091063e-05, 1.33546915e-08),
    (1, 0.467143426, 0.0258769882, 0.000328563729, 7.77657127e-07),
)


def _clip(x: Value, low: Value | float, high: Value | float) -> Value:
    raised = maximum(x, low)
    return (raised > high).choose(high, raised)


def _polynomial(k: Emitter, x: Value, coefficients: Sequence[float]) -> Value:
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = k.fma(total, x, x.like(coefficient))
    return total


def _exp_factors(k: Emitter, x: Value, sign: int) -> tuple[Value, Value]:
    """e^(sign × x) = e^r × 2^n. At the ends of the clip, the bits of 2^n are those of 0 and of Inf."""
    rounder = 1.5 * 2**23 + 127  # adding it leaves the nearest whole number in the low bits, as an exponent
    x = _clip(x, -88, 89) if sign > 0 else _clip(x, -89, 88)
    shifted = k.fma(sign * math.log2(math.e), x, x.like(rounder))
    rest = k.fma(-sign * math.log(2), shifted - rounder, x)
    series = _polynomial(k, rest, [coefficient * sign**power for power, coefficient in enumerate(_EXP)])
    return series, (shifted.bits(I32) << 23).bits(F32)


def _log(k: Emitter, x: Value) -> Value:
    """x = 2^n × m with m near 1, and log m = 2 artanh((m − 1) / (m + 1))."""
    half_root = 0x3F3504F3  # the bits of √½, the smallest m
    word = x.bits(I32) + (0x3F800000 - half_root)
    n, m = ((word >> 23) - 127).to(F32), ((word & 0x7FFFFF) + half_root).bits(F32)
    s = (m - 1) / (m + 1)
    result = k.fma(math.log(2), n, s * _polynomial(k, s * s, [2 / odd for odd in (1, 3, 5, 7, 9)]))
    edge = x.equals(0).choose(-math.inf, (x < 0).choose(math.nan, x))
    return ((x > 0) & (x < math.inf)).choose(result, edge)


def _saturating(k: Emitter, x: Value, fit: tuple[Sequence[float], Sequence[float]], reach: float) -> Value:
    """An odd function that tends to 1. The fit is just over 1 at `reach`, so that from there on it is exactly 1."""
    x = _clip(x, -reach, reach)
    square = x * x
    return _clip(x * _polynomial(k, square, fit[0]) / _polynomial(k, square, fit[1]), -1, 1)


@dataclass(frozen=True)
class Primitive:
    emit: Callable[..., Value]  # of the emitter and the arguments
    cost: int = 1  # roughly, in instructions
    hides: bool = False  # it can turn an Inf into a finite value, and so hide it from the guard

    @property
    def is_long(self) -> bool:
        """Whether its chain of instructions is too long for out-of-order execution to overlap two vectors."""
        return self.cost >= 12

    def emit_each(self, k: Emitter, arguments: Sequence[Value]) -> list[Value]:
        """Applies a unary primitive to several vectors joined into one, which LLVM splits into interleaved code."""
        spare = [arguments[0].like(0)] * ((1 << (len(arguments) - 1).bit_length()) - len(arguments))
        parts = [*arguments, *spare]
        while len(parts) > 1:
            parts = [a.shuffle(b, list(range(2 * a.lanes))) for a, b in zip(parts[::2], parts[1::2], strict=True)]
        wide = self.emit(k, parts[0])
        if len(arguments) == 1:
            return [wide]
        return [wide.shuffle(wide, list(range(i * k.lanes, (i + 1) * k.lanes))) for i in range(len(arguments))]


PRIMITIVES = {
    "add": Primitive(lambda _, a, b: a + b),
    "sub": Primitive(lambda _, a, b: a - b),
    "mul": Primitive(lambda _, a, b: a * b),
    "div": Primitive(lambda _, a, b: a / b, 4, hides=True),
    "less": Primitive(lambda _, a, b: a < b),
    "select": Primitive(lambda _, flag, a, b: flag.choose(a, b), hides=True),
    "max": Primitive(lambda _, a, b: maximum(a, b), hides=True),
    "clip": Primitive(lambda _, x, low, high: _clip(x, low, high), 2, hides=True),
    "exp": Primitive(lambda k, x: Value.__mul__(*_exp_factors(k, x, 1)), 12, hides=True),
    "log": Primitive(_log, 24),
    "sqrt": Primitive(lambda k, x: k.math("sqrt", x), 6),
    "erf": Primitive(lambda k, x: _saturating(k, x, _ERF, 4.5), 18, hides=True),
    "sigmoid": Primitive(lambda k, x: 1 / k.fma(*_exp_factors(k, x, -1), x.like(1)), 15, hides=True),
    "tanh": Primitive(lambda k, x: _saturating(k, x, _TANH, 11), 16, hides=True),
    "check": Primitive(lambda _, x: x),  # the `Evaluator` passes the value to the guard
}
