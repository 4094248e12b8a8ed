"""Random shapes and options against float64. `OPERATOR_CASES=200 pytest` on this file searches further."""

import os

import numpy as np
import pytest

from fusefleet import kernels
from tests.operators import reference
from tests.operators.reference import BF16, assert_close, normal

CASES = int(os.environ.get("OPERATOR_CASES", 2))


def pick(rng, *options):
    return options[rng.integers(len(options))]


def scattered(rng, array):
    """The same values with other strides, and read-only."""
    order = rng.permutation(array.ndim)
    views = [
        array.view(),
        np.ascontiguousarray(array.transpose(order)).transpose(np.argsort(order)),
        np.repeat(array, 2, axis=-1)[..., ::2],
        np.flip(np.flip(array).copy()),
    ]
    view = pick(rng, *views)
    view.flags.writeable = False
    return view


def draw_conv(rng, axes, transposed=False):
    """The shapes of x and the weight, and the options."""
    groups, channels, filters = pick(
        rng,
        (1, pick(rng, 1, 3, 17, 65), pick(rng, 1, 3, 17, 65)),
        (1, pick(rng, 8, 17, 32), pick(rng, 8, 17, 32)),
        (pick(rng, 2, 3, 8), pick(rng, 2, 4, 5), pick(rng, 1, 4, 17)),
        (pick(rng, 3, 17, 32), 1, pick(rng, 1, 1, 2)),
    )
    kernel, stride, dilation = (rng.integers(1, high, axes) for high in (5, 4, 3))
    if rng.random() < 0.3:  # as Winograd likes it
        kernel[-2:], stride[-2:], dilation[-2:] = 3, 1, 1
    padding, reach = rng.integers(0, 4, (axes, 2)), dilation * (kernel - 1) + 1
    options = {"stride": stride.tolist(), "padding": padding.tolist(), "dilation": dilation.tolist(), "groups": groups}
    spare = rng.integers(0, (40, 12, 6)[axes - 1], axes)
    if transposed:
        options["output_padding"] = rng.integers(0, np.maximum(stride, dilation)).tolist()
        size = np.maximum(-(-(padding.sum(1) + 1 - reach) // stride) + 1, 1) + spare // 2
        weight = (groups * channels, filters, *kernel)
    else:
        size = np.maximum(reach - padding.sum(1), 1) + spare
        weight = (groups * filters, channels, *kernel)
    return (pick(rng, 1, 2, 3), groups * channels, *size), weight, options


@pytest.mark.parametrize("case", range(CASES))
@pytest.mark.parametrize("name", ["conv", "conv_transpose"])
def test_convs(width, name, case):
    rng = np.random.default_rng([width, len(name), case])
    x_shape, weight_shape, options = draw_conv(rng, 1 + (width + case) % 3, name == "conv_transpose")
    dtype = pick(rng, np.float32, np.float32, BF16)
    x, weight = normal(rng, *x_shape, dtype=dtype), normal(rng, *weight_shape)
    filters = len(weight) if name == "conv" else weight.shape[1] * options["groups"]
    bias = pick(rng, None, normal(rng, filters))
    print(x_shape, weight_shape, options, dtype)

    y, backward = getattr(reference, name)(x, weight.astype(dtype), bias, **options)
    suits_winograd = weight_shape[2:][-2:] == (3, 3) and options["stride"][-2:] == options["dilation"][-2:] == [1, 1]
    options["algorithm"] = pick(rng, "auto", "direct", "winograd") if suits_winograd else "auto"
    result = getattr(kernels, name)(scattered(rng, x), scattered(rng, weight), bias, **options)
    assert_close(result.y, y, dtype=dtype, floor=1)

    dy = normal(rng, *y.shape, dtype=dtype)
    expected, got = backward(dy), result.backward(scattered(rng, dy))
    alone = getattr(kernels, f"{name}_backward")(dy, x, weight, **options)
    for gradients in (got, alone):
        assert_close(gradients.x, expected["x"], dtype=dtype, floor=1)
        assert_close(gradients.weight, expected["weight"], floor=1)
    assert_close(alone.bias, expected["bias"], floor=1)
    assert got.bias is None if bias is None else np.array_equal(got.bias, alone.bias)


def draw_norm(rng, channels, mode):
    """(gamma, beta, running mean, running variance), the options, and what the reference takes for them."""
    gamma, beta, mean, var = normal(rng, 4, channels)
    var = var**2 + 0.5
    options = {"eps": pick(rng, 1e-5, 0.1), "relu": rng.random() < 0.5, "fix_gamma": rng.random() < 0.2}
    options |= [{}, {"training": False}, {"use_global_stats": True}][mode]
    used = np.ones(channels) if options["fix_gamma"] else gamma, beta, (mean.copy(), var.copy()) if mode else None
    return (gamma, beta, mean, var), options, used


def check_statistics(result, tensors, before, statistics, options, mode, values, tolerance):
    (mean, var), (_, _, running_mean, running_var) = statistics, tensors
    assert_close(result.mean, mean, tolerance, floor=1)
    assert_close(result.var, var, tolerance, floor=1)
    assert_close(result.inv_std, 1 / np.sqrt(result.var.astype(float) + options["eps"]))
    moved = 0 if mode else 0.1
    assert_close(running_mean, before[2] + moved * (mean - before[2]), tolerance, floor=1)
    assert_close(running_var, before[3] + moved * (var * values / (values - 1) - before[3]), tolerance, floor=1)


@pytest.mark.parametrize("case", range(2 * CASES))
def test_batch_norm(width, case):
    rng = np.random.default_rng([width, case])
    rank, channels, mode = 2 + case % 4, pick(rng, 1, 3, 17, 65), pick(rng, 0, 0, 0, 1, 2)
    axis, size = int(rng.integers(-rank, rank)), rng.integers(3, (40, 14, 6)[max(rank - 3, 0)], rank - 2)
    shape = [int(rng.integers(3, 6)), *size]
    shape.insert(axis % rank, channels)
    dtype, stride = pick(rng, np.float32, np.float32, BF16), pick(rng, 1, rng.integers(1, 4, rank - 2).tolist())
    x = (normal(rng, *shape) * 3 + 2).astype(dtype)
    tensors, options, used = draw_norm(rng, channels, mode)
    common = {"axis": axis, "stride": stride, "eps": options["eps"], "relu": options["relu"]}
    residual = pick(rng, None, normal(rng, *reference.batch_norm(x, *used, **common)[0].shape, dtype=dtype))
    options, before = options | common, np.array(tensors, float)
    print(shape, options, dtype)

    y, statistics, backward = reference.batch_norm(x, *used, **common, residual=residual)
    result = kernels.batch_norm(scattered(rng, x), *tensors, **options, residual=residual)
    assert_close(result.y, y, dtype=dtype)
    check_statistics(result, tensors, before, statistics, options, mode, x.size // channels, 2e-5)

    dy = normal(rng, *y.shape, dtype=dtype)
    expected, got = backward(dy, result.y), result.backward(scattered(rng, dy))
    alone = kernels.batch_norm_backward(dy, x, tensors[0], result.mean, result.var, **options, y=result.y)
    for gradients in (got, alone):
        assert_close(gradients.x, expected["x"], dtype=dtype, floor=1)
        assert_close(gradients.gamma, expected["gamma"] * (not options["fix_gamma"]), floor=1)
        assert_close(gradients.beta, expected["beta"], floor=1)
    assert got.residual is None if residual is None else np.array_equal(got.residual, expected["residual"])


@pytest.mark.parametrize("case", range(CASES))
def test_conv_bn(width, case):
    rng = np.random.default_rng([width, 0, case])
    mode, dtype, values = (
        (0, 1 + width % 2, 0, 2 - width % 2)[case % 4],
        pick(rng, np.float32, np.float32, np.float32, BF16),
        0,
    )
    while values < 16:  # over fewer, BN's gradient magnifies every rounding
        x_shape, weight_shape, conv_options = draw_conv(rng, pick(rng, 1, 2, 2, 3))
        x, weight = normal(rng, *x_shape, dtype=dtype), normal(rng, *weight_shape)
        weight /= np.sqrt(weight[0].size)
        bias = pick(rng, None, normal(rng, len(weight)))
        z, conv_backward = reference.conv(x, weight, bias, **conv_options)
        values = z.size // len(weight) * (z[:, 0].std() > 0.1)
    tensors, options, used = draw_norm(rng, len(weight), mode)
    stride = pick(rng, 1, [min(2, size) for size in z.shape[2:]])
    common, before = {"stride": stride, "eps": options["eps"], "relu": options["relu"]}, np.array(tensors, float)
    residual = pick(rng, None, normal(rng, *reference.batch_norm(z, *used, **common)[0].shape, dtype=dtype))
    tolerance = 3e-2 if dtype == BF16 else 1e-4  # bf16 rounds the weights, the conv's output and its gradient too
    print(x_shape, weight_shape, conv_options, options, stride, dtype)

    y, statistics, backward = reference.batch_norm(z, *used, **common, residual=residual)
    result = kernels.conv_bn(
        x, weight, *tensors, bias=bias, bn_stride=stride, residual=residual, **conv_options, **options
    )
    assert_close(result.y, y, tolerance, dtype, floor=1)
    check_statistics(result, tensors, before, statistics, options, mode, values, tolerance)

    dy = normal(rng, *y.shape, dtype=dtype)
    expected, got = backward(dy, result.y), result.backward(dy)
    expected |= conv_backward(expected["x"]) | {"gamma": expected["gamma"] * (not options["fix_gamma"])}
    for name, given in {
        "x": x,
        "weight": weight,
        "bias": bias,
        "gamma": tensors[0],
        "beta": tensors[1],
        "residual": residual,
    }.items():
        if given is None:
            assert getattr(got, name) is None
        else:
            assert_close(getattr(got, name), expected[name], tolerance, given.dtype, floor=1)


@pytest.mark.parametrize("dtype", [np.float32, BF16])
def test_large_arrays_change_layout_in_a_kernel(width, dtype):
    """BN with these statistics is the identity, so any pixel out of place shows."""
    rng = np.random.default_rng(0)
    for shape, axis in [((3, 17, 33, 21), 1), ((5, 3, 2999), 1), ((40, 65, 13), 1), ((17, 2048), 0)]:
        x, ones, zeros = (
            normal(rng, *shape, dtype=dtype),
            np.ones(shape[axis], np.float32),
            np.zeros(shape[axis], np.float32),
        )
        scale = (2.0 ** (np.arange(shape[axis]) % 7)).astype(np.float32)
        y = kernels.batch_norm(x, scale, zeros, zeros, ones, axis=axis, eps=0, training=False).y
        assert np.array_equal(np.moveaxis(y, axis, -1), np.moveaxis(x, axis, -1) * scale)
