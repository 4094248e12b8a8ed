"""The three passes of a convolution over channels-last arrays with 1, 2 or 3 spatial axes."""

import numpy as np

from fusefleet.kernels.codegen.buffer import Buffer
from fusefleet.kernels.convolution.passes import BothGradients, Forward, InputGradient, WeightGradient
from fusefleet.kernels.elementwise import Copy
from fusefleet.kernels.operators.geometry import Geometry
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
    """PyTorch's weights as [taps, channels / groups, filters]."""
    return copied(to_last(rt, weight, 0).reshape(weight.shape[1], -1, g.filters).swapaxes(0, 1))


def _filters_first(rt: Runtime, g: Geometry, weights: Array) -> Array:
    return from_last(rt, copied(weights.swapaxes(0, 1)).reshape(*g.weight_shape[1:], g.filters), 0)


def forward(
    rt: Runtime, g: Geometry, x: Array, weights: Array, bias: Array | None = None, moments: ChannelSums | None = None
) -> Array:
    layer, y = g.layer, empty(_last(g.output_shape), g.dtype)
    target = tensor(y, g.output_map)
    sink = Sink(target, _biased(bias), (moments.of(target),) if moments else ())
    rt.run(Forward(layer, tensor(x, g.input_map), Buffer.over(weights), sink), g.batch)
    return y


def backward(
    rt: Runtime, g: Geometry, dy: Source, *, weights: Array | None, x: Array | None, bias: Array | None = None
) -> tuple[Array | None, Array | None]:
    """The input's gradient plus `bias`, if given `weights`; the weights' gradient in PyTorch's layout, if `x`."""
    layer, size = g.layer, g.input_map
    dx = dweights = by_input = by_weights = None
    if weights is not None:
        dx = empty(_last(g.input_shape), g.dtype)
        sink = Sink(tensor(dx, size), _biased(bias))
        by_input = InputGradient(layer, dy, Buffer.over(weights), sink)
    if x is not None:
        dweights = empty((g.shape.taps, g.channels // g.groups, g.filters), np.float32)
        if not g.batch:
            dweights.fill(0)
        by_weights = WeightGradient(layer, tensor(x, size), dy, Buffer.over(dweights))
    if work := BothGradients(by_input, by_weights) if by_input and by_weights else by_input or by_weights:
        rt.run(work, g.batch)
    return dx, None if dweights is None else _filters_first(rt, g, dweights)


def bias_gradient(rt: Runtime, dy: Array) -> Array:
    sums, source = ChannelSums(rt, dy.shape[-1]), tensor(dy)
    rt.run(Copy(source, Sink(source, None, (sums.of(RESULT),))), pixels(dy))
    return sums.totals()[0].astype(np.float32)


def _biased(bias: Array | None) -> Source:
    return RESULT if bias is None else RESULT + channel_rows(bias)[0]


def _last(shape: tuple[int, ...]) -> tuple[int, ...]:
    return shape[0], *shape[2:], shape[1]
