"""Each kernel's arithmetic in plain float64 numpy. Only tests use it. Tensors are [N, H, W, C]."""

from collections.abc import Iterator

import numpy as np

from fusefleet.kernels.conv.shape import ConvShape
from fusefleet.kernels.pooling import Window

Array = np.ndarray


def _taps(shape: ConvShape) -> Iterator[tuple[tuple[int, int], tuple[slice, ...]]]:
    """Each tap, with the pixels of the padded input that it meets."""
    for tap in np.ndindex(*shape.kernel):
        starts = (tap[a] * shape.dilation[a] for a in (0, 1))
        spans = (
            slice(s, s + (shape.output[a] - 1) * shape.stride[a] + 1, shape.stride[a]) for a, s in enumerate(starts)
        )
        yield (tap[0], tap[1]), (slice(None), *spans)


def _pad(shape: ConvShape, x: Array, value: float = 0) -> Array:
    return np.pad(x.astype(np.float64), ((0, 0), *shape.padding, (0, 0)), constant_values=value)


def _crop(shape: ConvShape, padded: Array) -> Array:
    (top, _), (left, _) = shape.padding
    return padded[:, top : top + shape.size[0], left : left + shape.size[1]]


def conv(shape: ConvShape, x: Array, weights: Array) -> Array:
    """weights: [kernel height, kernel width, C, filters]"""
    padded = _pad(shape, x)
    return np.sum([padded[pixels] @ weights[tap] for tap, pixels in _taps(shape)], axis=0)


def conv_backward(shape: ConvShape, x: Array, weights: Array, dy: Array) -> tuple[Array, Array]:
    """(dx, dweights)"""
    padded, dy = _pad(shape, x), dy.astype(np.float64)
    dx, dweights = np.zeros_like(padded), np.zeros(weights.shape)
    for tap, pixels in _taps(shape):
        dx[pixels] += dy @ weights[tap].T
        dweights[tap] = np.tensordot(padded[pixels], dy, ((0, 1, 2), (0, 1, 2)))
    return _crop(shape, dx), dweights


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
    (down, across), channels = window.padding, x.shape[3]
    padding = ((down, down), (across, across))
    return ConvShape((x.shape[1], x.shape[2]), channels, channels, window.kernel, window.stride, padding)


def _windows(window: Window, kind: str, x: Array) -> Array:
    shape = _pool_shape(window, x)
    padded = _pad(shape, x, -np.inf if kind == "max" else 0)
    return np.stack([padded[pixels] for _, pixels in _taps(shape)])


def pool(window: Window, kind: str, x: Array) -> Array:
    return _windows(window, kind, x).max(0) if kind == "max" else _windows(window, kind, x).mean(0)


def pool_backward(window: Window, kind: str, x: Array, dy: Array) -> Array:
    shape, winners = _pool_shape(window, x), _windows(window, kind, x).argmax(0)
    dx = np.zeros_like(_pad(shape, x))
    for index, (_, pixels) in enumerate(_taps(shape)):
        dx[pixels] += dy * (winners == index if kind == "max" else 1 / window.area)
    return _crop(shape, dx)


def cross_entropy(logits: Array, labels: Array) -> tuple[Array, Array]:
    """Each sample's loss, and the gradient of their sum. logits: [N, classes]"""
    shifted = logits.astype(np.float64) - logits.max(1, keepdims=True)
    log_shares = shifted - np.log(np.exp(shifted).sum(1, keepdims=True))
    return -log_shares[np.arange(len(labels)), labels], np.exp(log_shares) - np.eye(logits.shape[1])[labels]


def sgd(
    weights: Array, gradient: Array, velocity: Array, rate: float, momentum: float, decay: float, nesterov: bool
) -> tuple[Array, Array]:
    """(weights, velocity)"""
    gradient = gradient + decay * weights.astype(np.float64)
    velocity = momentum * velocity.astype(np.float64) + gradient
    return weights - rate * (gradient + momentum * velocity if nesterov else velocity), velocity
