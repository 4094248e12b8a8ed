"""Each kernel's arithmetic in plain float64 numpy. Only tests use it. Tensors are [N, *size, C]."""

from collections.abc import Iterator

import numpy as np

from fusefleet.kernels.convolution.shape import ConvShape, Extent
from fusefleet.kernels.pooling import Window

Array = np.ndarray


def _taps(shape: ConvShape) -> Iterator[tuple[int, tuple[slice, ...]]]:
    """Each tap, with the pixels of the padded input that it meets."""
    for number, tap in enumerate(np.ndindex(*(axis.kernel for axis in shape.axes))):
        starts = ((at * axis.dilation, axis) for at, axis in zip(tap, shape.axes, strict=True))
        yield number, (slice(None), *(slice(s, s + (a.output - 1) * a.stride + 1, a.stride) for s, a in starts))


def _pad(shape: ConvShape, x: Array, value: float = 0) -> Array:
    """As [N, D, H, W, C]."""
    volumes = x.astype(np.float64).reshape(len(x), *(axis.size for axis in shape.axes), shape.channels)
    return np.pad(volumes, ((0, 0), *(axis.padding for axis in shape.axes), (0, 0)), constant_values=value)


def _crop(shape: ConvShape, padded: Array) -> Array:
    return padded[(slice(None), *(slice(axis.padding[0], axis.padding[0] + axis.size) for axis in shape.axes))]


def _as_volumes(shape: ConvShape, y: Array) -> Array:
    return y.astype(np.float64).reshape(len(y), *(axis.output for axis in shape.axes), shape.filters)


def _like(x: Array, y: Array) -> Array:
    """With the depth as `x` has it: as an axis, or among the rows."""
    return y.reshape(len(y), *(y.shape[1:3] if x.ndim == 5 else [y.shape[1] * y.shape[2]]), *y.shape[3:])


def _in_groups(shape: ConvShape, values: Array) -> Array:
    return values.reshape(*values.shape[:-1], shape.groups, values.shape[-1] // shape.groups)


def conv(shape: ConvShape, x: Array, weights: Array) -> Array:
    """weights: [*kernel, C / groups, filters]"""
    padded, grouped = (
        _in_groups(shape, _pad(shape, x)),
        _in_groups(shape, weights.reshape(shape.taps, -1, shape.filters)),
    )
    terms = (np.einsum("ndhwgc,cgf->ndhwgf", padded[at], grouped[tap], optimize=True) for tap, at in _taps(shape))
    return _like(x, _as_volumes(shape, np.asarray(sum(terms))))


def conv_backward(shape: ConvShape, x: Array, weights: Array, dy: Array) -> tuple[Array, Array]:
    """(dx, dweights)"""
    operands = _pad(shape, x), _as_volumes(shape, dy), weights.reshape(shape.taps, -1, shape.filters)
    padded, dy, grouped = (_in_groups(shape, values) for values in operands)
    dx, dweights = np.zeros_like(padded), np.zeros(grouped.shape)
    for tap, at in _taps(shape):
        dx[at] += np.einsum("ndhwgf,cgf->ndhwgc", dy, grouped[tap], optimize=True)
        dweights[tap] = np.einsum("ndhwgc,ndhwgf->cgf", padded[at], dy, optimize=True)
    return _crop(shape, dx).reshape(x.shape), dweights.reshape(weights.shape)


def resampling(mode: str, factor: int, inputs: int, outputs: int) -> Array:
    """[outputs, inputs]: the weights along one axis."""
    if mode == "frame":
        return 1.0 * np.equal.outer(np.arange(outputs) * factor, np.arange(inputs))
    if mode == "nearest":
        return np.eye(inputs)[np.arange(outputs) // factor]
    centres = (np.arange(outputs) + 0.5) / factor - 0.5
    return np.stack([np.interp(centres, np.arange(inputs), line) for line in np.eye(inputs)], axis=1)


def batch_norm(y: Array, gamma: Array, beta: Array, eps: float) -> Array:
    y = y.astype(np.float64)
    return (y - y.mean((0, 1, 2))) / np.sqrt(y.var((0, 1, 2)) + eps) * gamma + beta


def batch_norm_backward(y: Array, gamma: Array, eps: float, g: Array) -> tuple[Array, Array, Array]:
    """(dy, dgamma, dbeta)"""
    y, g, axes = y.astype(np.float64), g.astype(np.float64), (0, 1, 2)
    inv_std = 1 / np.sqrt(y.var(axes) + eps)
    normalised = (y - y.mean(axes)) * inv_std
    dy = gamma * inv_std * (g - g.mean(axes) - normalised * (g * normalised).mean(axes))
    return dy, (g * normalised).sum(axes), g.sum(axes)


def _pool_shape(window: Window, x: Array) -> ConvShape:
    padding = [(margin, margin) for margin in window.padding]
    return ConvShape.over(list(map(Extent, x.shape[1:-1], window.kernel, window.stride, padding)), *[x.shape[-1]] * 2)


def _windows(window: Window, kind: str, x: Array) -> Array:
    shape = _pool_shape(window, x)
    padded = _pad(shape, x, -np.inf if kind == "max" else 0)
    return np.stack([padded[pixels] for _, pixels in _taps(shape)])


def pool(window: Window, kind: str, x: Array) -> Array:
    return _like(x, _windows(window, kind, x).max(0) if kind == "max" else _windows(window, kind, x).mean(0))


def pool_backward(window: Window, kind: str, x: Array, dy: Array) -> Array:
    shape, winners = _pool_shape(window, x), _windows(window, kind, x).argmax(0)
    dx = np.zeros_like(_pad(shape, x))
    for index, (_, pixels) in enumerate(_taps(shape)):
        dx[pixels] += _as_volumes(shape, dy) * (winners == index if kind == "max" else 1 / window.area)
    return _crop(shape, dx).reshape(x.shape)


def cross_entropy(
    logits: Array, labels: Array, weights: Array | float = 1, smoothing: float = 0
) -> tuple[Array, Array]:
    """Each loss, and the gradient of their sum. logits: [..., classes]; a label of -1 is ignored."""
    shifted, classes = logits.astype(np.float64) - logits.max(-1, keepdims=True), logits.shape[-1]
    log_shares = shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))
    targets = (np.eye(classes)[labels] * (1 - smoothing) + smoothing / classes) * weights * (labels >= 0)[..., None]
    return -(targets * log_shares).sum(-1), np.exp(log_shares) * targets.sum(-1, keepdims=True) - targets


def sgd(
    weights: Array, gradient: Array, velocity: Array, rate: float, momentum: float, decay: float, nesterov: bool
) -> tuple[Array, Array]:
    """(weights, velocity)"""
    gradient = gradient + decay * weights.astype(np.float64)
    velocity = momentum * velocity.astype(np.float64) + gradient
    return weights - rate * (gradient + momentum * velocity if nesterov else velocity), velocity


def adamw(
    weights: Array, gradient: Array, first: Array, second: Array, rate: float, decay: float, count: int
) -> tuple[Array, Array, Array]:
    """(weights, first, second), with PyTorch's default betas and eps"""
    gradient = gradient.astype(np.float64)
    first, second = 0.9 * first + 0.1 * gradient, 0.999 * second + 0.001 * gradient**2
    direction = first / (1 - 0.9**count) / (np.sqrt(second / (1 - 0.999**count)) + 1e-8)
    return weights - rate * (direction + decay * weights), first, second


def lars(
    weights: Array, gradient: Array, velocity: Array, rate: float, decay: float, adapts: bool = True
) -> tuple[Array, Array]:
    """(weights, velocity), by Algorithm 1 of You et al. 2017, with a momentum of 0.9 and a trust of 0.001"""
    weights, gradient = weights.astype(np.float64), gradient.astype(np.float64)
    size, slope = np.linalg.norm(weights), np.linalg.norm(gradient)
    local_rate = 0.001 * size / (slope + decay * size) if adapts and size and slope + decay else 1
    velocity = 0.9 * velocity + rate * local_rate * (gradient + decay * weights)
    return weights - velocity, velocity


def lamb(
    weights: Array, gradient: Array, first: Array, second: Array, rate: float, decay: float, count: int, adapts: bool
) -> tuple[Array, Array, Array]:
    """(weights, first, second), by Algorithm 2 of You et al. 2020, with its betas and eps"""
    weights, gradient = weights.astype(np.float64), gradient.astype(np.float64)
    first, second = 0.9 * first + 0.1 * gradient, 0.999 * second + 0.001 * gradient**2
    update = first / (1 - 0.9**count) / (np.sqrt(second / (1 - 0.999**count)) + 1e-6) + decay * weights
    size, length = np.linalg.norm(weights), np.linalg.norm(update)
    return weights - rate * (size / length if adapts and size and length else 1) * update, first, second
