"""The operators from their definitions, in float64, over any number of axes. Nothing here is shared with them."""

import ml_dtypes
import numpy as np

BF16 = ml_dtypes.bfloat16


def normal(rng, *shape, dtype=np.float32):
    return rng.standard_normal(shape).astype(dtype)


def assert_close(got, expected, tolerance=2e-5, dtype=np.float32, floor=0.0):
    """Relative to the largest expected value, or to `floor`. A bf16 result may also be rounded once."""
    assert (got.shape, got.dtype) == (expected.shape, dtype)
    allowed = tolerance * np.abs(expected).max(initial=floor) + (2**-8 * np.abs(expected) if dtype == BF16 else 0)
    error = np.abs(got.astype(np.float64) - expected)
    assert (error <= allowed).all(), f"off by {error.max()}, in values up to {np.abs(expected).max()}"


def _taps(kernel, small, stride, dilation):
    """Each tap, and the pixels of the larger (padded) map that it joins to those of the smaller."""
    for tap in np.ndindex(*kernel):
        spans = (
            slice(t * d, t * d + (n - 1) * s + 1, s) for t, n, s, d in zip(tap, small, stride, dilation, strict=True)
        )
        yield (..., *tap), (..., *spans)


def _grouped(array, groups):
    return array.astype(np.float64).reshape(len(array), groups, -1, *array.shape[2:])


def _by_group(weight, groups):
    return weight.astype(np.float64).reshape(groups, -1, *weight.shape[1:])


def _outer(small, large):
    return np.einsum("ngap,ngbp->gab", *(a.reshape(*a.shape[:3], -1) for a in (small, large)))


def _plus(y, bias):
    y = y.reshape(len(y), -1, *y.shape[3:])
    return y if bias is None else y + bias.reshape(-1, *[1] * (y.ndim - 2))


def _per_channel_sum(dy):
    return dy.astype(np.float64).sum((0, *range(2, dy.ndim)))


def conv(x, weight, bias, stride, padding, dilation, groups):
    """y, and the function from dy to the gradients. Options have an entry for each axis; padding's is a pair."""
    padded, w = _grouped(np.pad(x.astype(np.float64), [(0, 0), (0, 0), *padding]), groups), _by_group(weight, groups)
    size = (np.array(padded.shape[3:]) - np.multiply(dilation, np.array(weight.shape[2:]) - 1) - 1) // stride + 1
    taps = list(_taps(weight.shape[2:], size, stride, dilation))
    y = sum(np.einsum("gfc,ngc...->ngf...", w[tap], padded[pixels]) for tap, pixels in taps)

    def backward(dy):
        dx, dw, g = np.zeros_like(padded), np.zeros_like(w), _grouped(dy, groups)
        for tap, pixels in taps:
            dx[pixels] += np.einsum("gfc,ngf...->ngc...", w[tap], g)
            dw[tap] = _outer(g, padded[pixels])
        inside = (slice(low, low + n) for (low, _), n in zip(padding, x.shape[2:], strict=True))
        return {
            "x": dx[..., *inside].reshape(x.shape),
            "weight": dw.reshape(weight.shape),
            "bias": _per_channel_sum(dy),
        }

    return _plus(y, bias), backward


def conv_transpose(x, weight, bias, stride, padding, dilation, groups, output_padding):
    """Each pixel of x stamps the kernel on a canvas, from which the padding is then cut."""
    pixels_in, w = _grouped(x, groups), _by_group(weight, groups)
    size = (np.array(x.shape[2:]) - 1) * stride + np.multiply(dilation, np.array(weight.shape[2:]) - 1) + 1
    canvas = np.zeros((len(x), groups, weight.shape[1], *(size + output_padding)))
    inside = (..., *(slice(low, n - high) for (low, high), n in zip(padding, canvas.shape[3:], strict=True)))
    taps = list(_taps(weight.shape[2:], x.shape[2:], stride, dilation))
    for tap, pixels in taps:
        canvas[pixels] += np.einsum("gcf,ngc...->ngf...", w[tap], pixels_in)

    def backward(dy):
        g, dw = np.zeros_like(canvas), np.zeros_like(w)
        g[inside] = _grouped(dy, groups)
        dx = sum(np.einsum("gcf,ngf...->ngc...", w[tap], g[pixels]) for tap, pixels in taps)
        for tap, pixels in taps:
            dw[tap] = _outer(pixels_in, g[pixels])
        return {"x": dx.reshape(x.shape), "weight": dw.reshape(weight.shape), "bias": _per_channel_sum(dy)}

    return _plus(canvas[inside], bias), backward


def batch_norm(x, gamma, beta, statistics=None, *, axis=1, eps=1e-5, stride=1, residual=None, relu=False):
    """y, (mean, var), and the function from dy to the gradients. `statistics` stand in for the batch's."""
    x = np.moveaxis(x.astype(np.float64), axis, -1)
    others = tuple(range(x.ndim - 1))
    mean, var = np.array(statistics, np.float64) if statistics else (x.mean(others), x.var(others))
    normalised = (x - mean) / np.sqrt(var + eps)
    steps = zip(x.shape[1:-1], np.broadcast_to(stride, len(x.shape[1:-1])), strict=True)
    kept = (slice(None), *(slice(0, size // step * step, step) for size, step in steps))
    y = np.moveaxis((normalised * gamma + beta)[kept], -1, axis) + (0 if residual is None else residual.astype(float))

    def backward(dy, output=y):
        """`output` decides the ReLU's gate, which rounding may flip."""
        gated, g = dy.astype(np.float64) * (output > 0 if relu else 1), np.zeros_like(x)
        g[kept] = np.moveaxis(gated, axis, -1)
        dx = g if statistics else g - g.mean(others) - normalised * (g * normalised).mean(others)
        dx = np.moveaxis(dx * gamma / np.sqrt(var + eps), -1, axis)
        return {"x": dx, "gamma": (g * normalised).sum(others), "beta": g.sum(others), "residual": gated}

    return np.maximum(y, 0) if relu else y, (mean, var), backward
