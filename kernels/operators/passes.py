"""The three passes of a convolution over channels-last arrays with 1, 2 or 3 spatial axes."""

from collections.abc import Iterator

import numpy as np

from fusefleet.kernels.codegen.kernel import Buffer
from fusefleet.kernels.convolution.passes import BothGradients, Forward, InputGradient, WeightGradient
from fusefleet.kernels.elementwise import Copy
from fusefleet.kernels.operators.geometry import Axis, Geometry
from fusefleet.kernels.operators.layout import (
    Array,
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
from fusefleet.kernels.sources import Source


def taps_first(rt: Runtime, g: Geometry, weight: Array) -> Array:
    """PyTorch's weights as [height × width, depth, channels / groups, filters]."""
    filters_last = to_last(rt, weight, 0).reshape(weight.shape[1], g.depth.kernel, -1, g.filters)
    return copied(filters_last.transpose(2, 1, 0, 3))


def _filters_first(rt: Runtime, g: Geometry, weights: Array) -> Array:
    return from_last(rt, copied(weights.transpose(2, 1, 0, 3)).reshape(*g.weight_shape[1:], g.filters), 0)


def forward(
    rt: Runtime, g: Geometry, x: Array, weights: Array, bias: Array | None = None, moments: ChannelSums | None = None
) -> Array:
    layer, y = g.layer, empty(_last(g.output_shape), g.dtype)
    target = tensor(y, layer.shape.output)
    sink = Sink(target, _biased(bias), (moments.of(target),) if moments else ())
    rt.run(Forward(layer, tensor(_unfolded(g, x), layer.shape.size), Buffer.over(weights), sink), g.planes)
    return y


def backward(
    rt: Runtime, g: Geometry, dy: Source, *, weights: Array | None, x: Array | None, bias: Array | None = None
) -> tuple[Array | None, Array | None]:
    """The input's gradient plus `bias`, if `weights` are given; and the weights', in PyTorch's layout, if `x` is."""
    layer, size, folds = g.layer, g.plane.size, len(g.axes) == 3
    dx = dweights = by_input = by_weights = None
    if weights is not None:
        # The depth's taps are added up afterwards, and bf16 must be rounded only once.
        dx = empty((g.planes, *size, g.plane.channels), np.float32) if folds else empty(_last(g.input_shape), g.dtype)
        sink = Sink(tensor(dx, size), _biased(None if folds else bias))
        by_input = InputGradient(layer, dy, Buffer.over(weights), sink)
    if x is not None:
        dweights = empty((g.plane.taps, g.depth.kernel, g.channels // g.groups, g.filters), np.float32)
        if not g.batch:
            dweights.fill(0)
        by_weights = WeightGradient(layer, tensor(_unfolded(g, x), size), dy, Buffer.over(dweights))
    if work := BothGradients(by_input, by_weights) if by_input and by_weights else by_input or by_weights:
        rt.run(work, g.planes)
    if dx is not None and folds:
        dx = _folded(g, dx, bias)
    return dx, None if dweights is None else _filters_first(rt, g, dweights)


def bias_gradient(rt: Runtime, dy: Array) -> Array:
    sums, source = ChannelSums(rt, dy.shape[-1]), tensor(dy)
    rt.run(Copy(source, Sink(source, None, (sums.of(RESULT),))), pixels(dy))
    return sums.totals()[0].astype(np.float32)


def _biased(bias: Array | None) -> Source:
    return RESULT if bias is None else RESULT + channel_rows(bias)[0]


def _last(shape: tuple[int, ...]) -> tuple[int, ...]:
    return shape[0], *shape[2:], shape[1]


def _unfolded(g: Geometry, x: Array) -> Array:
    """[N, D, H, W, C] as [N × output depth, H, W, (group, depth tap, channel in the group)]."""
    if len(g.axes) < 3:
        return x
    grouped = x.reshape(*x.shape[:-1], g.groups, g.channels // g.groups)
    planes = empty((g.batch, g.depth.output, *g.plane.size, g.groups, g.depth.kernel, grouped.shape[-1]), x.dtype)
    for tap, outputs, inputs in _depth_taps(g.depth):
        planes[:, : outputs.start, ..., tap, :] = planes[:, outputs.stop :, ..., tap, :] = 0
        planes[:, outputs, ..., tap, :] = grouped[:, inputs]
    return planes.reshape(g.planes, *g.plane.size, g.plane.channels)


def _folded(g: Geometry, planes: Array, bias: Array | None) -> Array:
    """The adjoint of `_unfolded`."""
    x = empty(_last(g.input_shape), np.float32)
    x[...] = 0 if bias is None else bias
    grouped = x.reshape(*x.shape[:-1], g.groups, g.channels // g.groups)
    planes = planes.reshape(g.batch, g.depth.output, *g.plane.size, g.groups, g.depth.kernel, grouped.shape[-1])
    for tap, outputs, inputs in _depth_taps(g.depth):
        grouped[:, inputs] += planes[:, outputs, ..., tap, :]
    return x.astype(g.dtype, copy=False)


def _depth_taps(axis: Axis) -> Iterator[tuple[int, slice, slice]]:
    """Each tap, the outputs for which it falls inside the input, and the inputs that it reads for them."""
    for tap in range(axis.kernel):
        shift = tap * axis.dilation - axis.low
        start = max(0, -(shift // axis.stride))
        stop = max(start, min(axis.output, (axis.size - 1 - shift) // axis.stride + 1))
        yield tap, slice(start, stop), slice(start * axis.stride + shift, stop * axis.stride + shift, axis.stride)
