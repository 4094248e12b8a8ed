"""`conv` and `conv_transpose`, and their gradients."""

import numpy as np

from fusefleet.kernels.operators import arguments, passes
from fusefleet.kernels.operators.arguments import Array, Names, Padding, PerAxis
from fusefleet.kernels.operators.geometry import Geometry, conv_geometry, transposed_geometry
from fusefleet.kernels.operators.layout import from_last, tensor, to_last
from fusefleet.kernels.operators.results import Gradients, Result
from fusefleet.kernels.operators.runtime import Runtime, shared_runtime


def conv(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    algorithm: str = "auto",
) -> Result:
    """Convolves x [N, C, *size] with weight [filters, C / groups, *kernel] over 1, 2 or 3 axes, as PyTorch does.

    `stride`, `dilation` and `padding` are a number, or one for each axis. `padding` may also hold (low, high) pairs,
    or be "same". `algorithm` is "auto", "direct" or "winograd".
    """
    g = conv_geometry(x, weight, stride, padding, dilation, groups, algorithm)
    biased = bias is not None
    bias = arguments.per_channel("bias", bias, g.filters) if biased else None
    with shared_runtime() as rt:
        x, weights = to_last(rt, x), passes.taps_first(rt, g, weight)
        y = from_last(rt, passes.forward(rt, g, x, weights, bias))

    def backward(dy: Array, wrt: Names) -> Gradients:
        dy, names = arguments.like_y("dy", dy, g.dtype, g.output_shape), _wanted(wrt, biased)
        with shared_runtime() as rt:
            return _gradients(rt, g, dy, weights if "x" in names else None, x if "weight" in names else None, names)

    return Result(y, backward)


def conv_backward(
    dy: Array,
    x: Array,
    weight: Array,
    *,
    wrt: Names = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    algorithm: str = "auto",
) -> Gradients:
    """The gradients of `conv` for x, weight and bias, or for those named in `wrt`, with no forward call."""
    g = conv_geometry(x, weight, stride, padding, dilation, groups, algorithm)
    dy, names = arguments.like_y("dy", dy, g.dtype, g.output_shape), _wanted(wrt, True)
    with shared_runtime() as rt:
        weights = passes.taps_first(rt, g, weight) if "x" in names else None
        return _gradients(rt, g, dy, weights, to_last(rt, x) if "weight" in names else None, names)


def conv_transpose(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    output_padding: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    algorithm: str = "auto",
) -> Result:
    """The transposed convolution of x [N, C, *size] with weight [C, filters / groups, *kernel], as PyTorch's.

    `padding` is taken off the output and `output_padding` is added at its end. With "same", the output is `stride`
    times the input. The other keywords are those of `conv`.
    """
    g = transposed_geometry(x, weight, stride, padding, output_padding, dilation, groups, algorithm)
    biased, size = bias is not None, x.shape[2:]
    bias = arguments.per_channel("bias", bias, g.channels) if biased else None
    with shared_runtime() as rt:
        x, weights = _as_output(rt, g, x), passes.taps_first(rt, g, weight)
        y, _ = passes.backward(rt, g, tensor(x, g.output_map), weights=weights, x=None, bias=bias)
        assert y is not None
        y = from_last(rt, y)

    def backward(dy: Array, wrt: Names) -> Gradients:
        dy, names = arguments.like_y("dy", dy, g.dtype, g.input_shape), _wanted(wrt, biased)
        with shared_runtime() as rt:
            needed = weights if "x" in names else None, x if "weight" in names else None
            return _transposed_gradients(rt, g, dy, *needed, names, size)

    return Result(y, backward)


def conv_transpose_backward(
    dy: Array,
    x: Array,
    weight: Array,
    *,
    wrt: Names = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    output_padding: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    algorithm: str = "auto",
) -> Gradients:
    """The gradients of `conv_transpose` for x, weight and bias, or for those named in `wrt`, with no forward call."""
    g = transposed_geometry(x, weight, stride, padding, output_padding, dilation, groups, algorithm)
    dy, names = arguments.like_y("dy", dy, g.dtype, g.input_shape), _wanted(wrt, True)
    with shared_runtime() as rt:
        weights = passes.taps_first(rt, g, weight) if "x" in names else None
        inputs = _as_output(rt, g, x) if "weight" in names else None
        return _transposed_gradients(rt, g, dy, weights, inputs, names, x.shape[2:])


def _wanted(wrt: Names, biased: bool) -> frozenset[str]:
    return arguments.wanted(wrt, {"x": True, "weight": True, "bias": biased})


def _gradients(
    rt: Runtime, g: Geometry, dy: Array, weights: Array | None, x: Array | None, names: frozenset[str]
) -> Gradients:
    dy = to_last(rt, dy)
    dx, dweight = passes.backward(rt, g, tensor(dy, g.output_map), weights=weights, x=x)
    dbias = passes.bias_gradient(rt, dy) if "bias" in names else None
    return Gradients(None if dx is None else from_last(rt, dx), dweight, dbias)


def _as_output(rt: Runtime, g: Geometry, x: Array) -> Array:
    """An output padding of a whole stride or more gives the conv more outputs than x has pixels. Those are 0."""
    if x.shape != g.output_shape:
        x = np.pad(x, [(0, needed - size) for needed, size in zip(g.output_shape, x.shape, strict=True)])
    return to_last(rt, x)


def _transposed_gradients(
    rt: Runtime,
    g: Geometry,
    dy: Array,
    weights: Array | None,
    x: Array | None,
    names: frozenset[str],
    size: tuple[int, ...],
) -> Gradients:
    dy, dx, dweight = to_last(rt, dy), None, None
    if weights is not None:
        dx = from_last(rt, passes.forward(rt, g, dy, weights)[(slice(None), *map(slice, size))])
    if x is not None:
        _, dweight = passes.backward(rt, g, tensor(x, g.output_map), weights=None, x=dy)
    return Gradients(dx, dweight, passes.bias_gradient(rt, dy) if "bias" in names else None)
