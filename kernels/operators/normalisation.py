"""Batch norm, add and ReLU over channels-last arrays: what `batch_norm` and `conv_bn` share.

Passes over a tensor are kernels. Between them, the arithmetic on a few numbers for each channel is float64.
"""

from dataclasses import dataclass

import numpy as np

from fusefleet.kernels.batch_norm_formulas import (
    gamma_gradient,
    gradient_shift,
    gradient_slope,
    mean_and_variance,
)
from fusefleet.kernels.elementwise import Copy
from fusefleet.kernels.operators import arguments
from fusefleet.kernels.operators.arguments import Array, PerAxis
from fusefleet.kernels.operators.layout import (
    ChannelSums,
    channel_rows,
    copied,
    empty,
    from_last,
    pixels,
    tensor,
    to_last,
)
from fusefleet.kernels.operators.runtime import Runtime
from fusefleet.kernels.sinks import RESULT, Sink
from fusefleet.kernels.sources import Source, Tensor, apply, select


@dataclass(frozen=True)
class Options:
    axis: int
    y_shape: tuple[int, ...]  # in the caller's layout
    dtype: np.dtype
    kept: tuple[slice, ...] | None  # what a stride keeps of a channels-last array
    eps: float
    fix_gamma: bool
    relu: bool

    def like_y(self, name: str, value: object) -> Array:
        return arguments.like_y(name, value, self.dtype, self.y_shape)

    def keep(self, x: Array) -> Array:
        return x if self.kept is None else copied(x[self.kept])


def options(
    shape: tuple[int, ...],
    dtype: np.dtype,
    *,
    axis: int,
    stride: PerAxis,
    eps: float,
    fix_gamma: bool,
    relu: bool,
    stride_name: str = "stride",
) -> Options:
    if not shape:
        raise ValueError("x: expected at least one axis, got shape ()")
    axis = arguments.whole("axis", axis, -len(shape), len(shape) - 1) % len(shape)
    if not shape[axis]:
        raise ValueError(f"x: expected at least one channel on axis {axis}, got shape {shape}")
    spatial = [a for a in range(len(shape)) if a != axis][1:]  # the first of the others is the batch
    if not spatial and np.ndim(stride) == 0 and stride != 1:
        raise ValueError(f"{stride_name}: expected 1, as x of shape {shape} has no spatial axis, got {stride!r}")
    steps = dict(zip(spatial, arguments.per_axis(stride_name, stride, len(spatial), 1), strict=True))
    if any(0 < shape[a] < step for a, step in steps.items()):
        size = tuple(shape[a] for a in spatial)
        raise ValueError(f"{stride_name}: expected at most the map's size, {size}, got {stride!r}")
    y_shape = tuple(size // steps.get(a, 1) for a, size in enumerate(shape))
    kept = (slice(None), *(slice(0, y_shape[a] * step, step) for a, step in steps.items()))
    flags = arguments.flag("fix_gamma", fix_gamma), arguments.flag("relu", relu)
    return Options(axis, y_shape, dtype, None if y_shape == shape else kept, arguments.real("eps", eps), *flags)


def batch_moments(sums: ChannelSums) -> tuple[Array, Array]:
    """The mean and the biased variance, from a sink's moments. An empty batch has zeros."""
    count, total, squares = sums.totals()
    mean, variance = mean_and_variance(total, squares, 1 / np.maximum(count, 1))
    return mean, np.maximum(variance, 0)


class BatchNormMap:
    """The map from a BN's input to its normalised output, once the statistics are known."""

    def __init__(self, o: Options, gamma: Array, mean: Array, var: Array, frozen: bool) -> None:
        self.o, self.frozen = o, frozen
        self.mean, self.var = mean.astype(np.float64), var.astype(np.float64)
        self.inv_std = 1 / np.sqrt(self.var + o.eps)
        self.scale = (self.inv_std * (1 if o.fix_gamma else gamma)).astype(np.float32).astype(np.float64)
        # The mean is subtracted before scaling, so that a large mean costs no precision.
        self._centre = self.mean.astype(np.float32)
        self._rest = self.mean - self._centre

    @property
    def statistics(self) -> tuple[Array, Array, Array]:
        return self.mean.astype(np.float32), self.var.astype(np.float32), self.inv_std.astype(np.float32)

    def forward(self, rt: Runtime, x: Array, beta: Array, residual: Array | None) -> Array:
        x = self.o.keep(x)
        scale, shift = channel_rows(self.scale, beta - self._rest * self.scale)
        normalised = scale * self._centred(tensor(x)) + shift
        return finish(rt, self.o, normalised, residual, empty(x.shape, x.dtype))

    def _centred(self, x: Tensor) -> Source:
        return x - channel_rows(self._centre)[0]

    def backward(self, rt: Runtime, dy: Array, x: Array | None, y: Array | None, names: frozenset[str]) -> "Backward":
        """`y` is needed for a ReLU, and `x` as `needs_input` says. Asking for `weight` counts as asking for `x`."""
        g = to_last(rt, dy, self.o.axis)
        source, (plain, centred) = tensor(g), (ChannelSums(rt, g.shape[-1]) for _ in range(2))
        sums = [plain.of(source)] if self.needs_input(names) or names & {"beta", "bias"} else []
        if self.needs_input(names):
            assert x is not None
            sums.append(centred.of(source * self._centred(tensor(self.o.keep(x)))))
        if sums or y is not None:
            gated = None if y is None else select(tensor(y) > 0, RESULT, 0)
            rt.run(Copy(source, Sink(source, gated, tuple(sums))), pixels(g))
        (dbeta,), (product,) = plain.totals(), centred.totals()
        dgamma = gamma_gradient(dbeta, product, self._rest, self.inv_std) if len(sums) > 1 else np.zeros_like(dbeta)
        return Backward(self, g, x, dgamma, dbeta)

    def needs_input(self, names: frozenset[str]) -> bool:
        return ("gamma" in names and not self.o.fix_gamma) or (not self.frozen and bool(names & {"x", "weight"}))

    def input_gradient(self, g: Tensor, x: Tensor | None, values: int, dgamma: Array, dbeta: Array) -> Source:
        """The input's gradient as an expression. Frozen statistics pass no gradient on, which leaves scale × g."""
        if self.frozen:
            return g * channel_rows(self.scale)[0]
        assert x is not None
        scale = self.scale * (values > 1)  # a single value is its own mean, whatever it is
        slope = gradient_slope(scale, self.inv_std, dgamma, inverse := 1 / max(values, 1))
        shift = gradient_shift(scale, dbeta, inverse, slope, self._rest)  # x is centred below, so only `_rest` is left
        a, b, c = channel_rows(scale, slope, shift)
        return b * self._centred(x) + (a * g + c)


@dataclass(frozen=True)
class Backward:
    norm: BatchNormMap
    g: Array  # dy, masked by the ReLU if there is one
    x: Array | None
    dgamma: Array
    dbeta: Array

    def named(self, rt: Runtime, names: frozenset[str]) -> dict[str, Array]:
        """Those of the gradients for gamma, beta and the residual that are wanted."""
        o = self.norm.o
        sums = {"gamma": np.zeros_like(self.dgamma) if o.fix_gamma else self.dgamma, "beta": self.dbeta}
        found = {name: total.astype(np.float32) for name, total in sums.items() if name in names}
        return found | ({"residual": from_last(rt, self.g, o.axis)} if "residual" in names else {})

    def input_gradient(self, shape: tuple[int, ...], size: tuple[int, int] = (1, 1)) -> Source:
        """For a channels-last input of `shape`, as an expression over maps of `size`, which its reader evaluates."""
        g = self.g
        if self.norm.o.kept is not None:
            g = np.zeros(shape, g.dtype)
            g[self.norm.o.kept] = self.g
        x = None if self.x is None else tensor(self.x, size)
        return self.norm.input_gradient(tensor(g, size), x, pixels(g), self.dgamma, self.dbeta)


def finish(rt: Runtime, o: Options, value: Source, residual: Array | None, y: Array) -> Array:
    """Stores `value` in `y`, after the add and the ReLU."""
    if residual is not None:
        value = value + tensor(to_last(rt, residual, o.axis))
    rt.run(Copy(apply("max", value, 0) if o.relu else value, Sink(tensor(y))), pixels(y))
    return y
