"""Cases with known answers, and those in which float32 arithmetic is known to go wrong."""

import numpy as np
import pytest

from fusefleet import kernels
from tests.operators import reference
from tests.operators.reference import BF16, assert_close, normal

PLAIN = {"stride": (1, 1), "padding": ((0, 0), (0, 0)), "dilation": (1, 1), "groups": 1}


def fresh(channels):
    """gamma, beta, and the running mean and variance"""
    return tuple(np.full(channels, value, np.float32) for value in (1, 0, 0, 1))


def column(*values):
    return np.array(values, np.float32).reshape(-1, 1)


@pytest.mark.parametrize(("unbiased", "running_var"), [(True, 2.56667), (False, 2.15)])
def test_statistics_of_four_values(unbiased, running_var):
    tensors, count = fresh(1), np.array(7)
    result = kernels.batch_norm(column(1, 2, 3, 10), *tensors, unbiased=unbiased, count=count, eps=0)
    assert (result.mean, result.var, result.inv_std) == (4, 12.5, np.float32(12.5**-0.5))
    assert (tensors[2][0], tensors[3][0], count) == pytest.approx((0.4, running_var, 8), rel=1e-5)


def test_the_cumulative_and_the_debiased_average():
    batches = [column(1, 3), column(10, 20, 60), column(-5, 0)]
    moments = np.array([(batch.mean(), batch.var(ddof=1)) for batch in batches])
    # Caffe keeps decayed sums of the moments and of ones, and divides when it uses them.
    for options, weights in [
        ({"momentum": None}, [1, 1, 1]),
        ({"momentum": 0.25, "debias": True}, [0.75**2, 0.75, 1]),
        ({"momentum": 0, "debias": True}, [1, 1, 1]),
        ({"momentum": 1, "debias": True}, [0, 0, 1]),
    ]:
        tensors, count = fresh(1), np.zeros((), np.int64)
        for batch in batches:
            kernels.batch_norm(batch, *tensors, count=count, **options)
        kernels.batch_norm(batch, *tensors, count=count, use_global_stats=True, **options)
        assert count == 3
        assert_close(np.concatenate(tensors[2:]), np.average(moments, 0, weights), 1e-6)


def test_one_value_gives_beta_and_leaves_the_running_variance():
    gamma, beta, mean, var = np.array([[3], [0.3], [0], [1]], np.float32)
    result = kernels.batch_norm(column(1234.5), gamma, beta, mean, var)
    assert (result.y, result.var, mean, var) == (beta, 0, np.float32(123.45), 1)
    gradients = result.backward(column(0.7))
    assert (gradients.x, gradients.gamma, gradients.beta) == (0, 0, np.float32(0.7))


@pytest.mark.parametrize("fused", [False, True])
def test_a_large_mean_costs_no_digits(fused):
    rng = np.random.default_rng(0)
    x, dy = normal(rng, 8, 3, 56, 56) + 10_000, normal(rng, 8, 3, 56, 56)
    identity = np.eye(3, dtype=np.float32).reshape(3, 3, 1, 1)
    result = kernels.conv_bn(x, identity, *fresh(3)) if fused else kernels.batch_norm(x, *fresh(3))
    y, (_, var), backward = reference.batch_norm(x, *fresh(3)[:2])
    assert_close(result.var, var, 1e-5)
    assert_close(result.y, y, 1e-5)
    gradients = result.backward(dy, ["x", "gamma"])
    assert_close(gradients.x, backward(dy)["x"], 1e-5)
    assert_close(gradients.gamma, backward(dy)["gamma"], 1e-5)


def test_gradient_sums_over_ten_million_values():
    x = np.random.default_rng(0).standard_normal((10_000_000, 1), np.float32)
    dy = np.where(x > 0, np.float32(0.3), np.float32(0.1))  # few values, whose roundings do not cancel
    gradients = kernels.batch_norm(x, *fresh(1)).backward(dy, ["gamma", "beta"])
    wide = x.astype(np.float64)
    assert gradients.beta[0] == pytest.approx(dy.sum(dtype=np.float64), rel=1e-5)
    assert gradients.gamma[0] == pytest.approx(np.vdot(wide - wide.mean(), dy) / np.sqrt(wide.var() + 1e-5), rel=1e-5)


def check(name, x_shape, weight_shape, algorithm="auto", **options):
    rng, options = np.random.default_rng(0), PLAIN | options
    x, weight = normal(rng, *x_shape), normal(rng, *weight_shape)
    y, backward = getattr(reference, name)(x, weight, None, **options)
    result, dy = getattr(kernels, name)(x, weight, algorithm=algorithm, **options), normal(rng, *y.shape)
    gradients, expected = result.backward(dy), backward(dy)
    assert_close(result.y, y)
    assert_close(gradients.x, expected["x"])
    assert_close(gradients.weight, expected["weight"])
    return gradients


@pytest.mark.parametrize(("channels", "filters", "size"), [(1, 65, (1, 1)), (65, 17, (7, 7)), (17, 3, (13, 5))])
def test_odd_channels_and_small_maps_in_a_batch_of_one(channels, filters, size):
    check("conv", (1, channels, *size), (filters, channels, 3, 3), padding=((1, 1), (1, 1)))


def test_pixels_that_a_stride_skips_get_no_gradient():
    dx = check("conv", (2, 4, 7, 7), (8, 4, 1, 1), stride=(2, 2)).x
    assert not dx[:, :, 1::2].any() and not dx[:, :, :, 1::2].any()


@pytest.mark.parametrize("weight_shape", [(18, 1, 3, 3), (12, 6, 3, 3)], ids=["depthwise", "grouped"])
def test_groups_at_the_edges(weight_shape):
    check("conv", (2, 18, 6, 5), weight_shape, stride=(2, 1), padding=((1, 2), (2, 0)), groups=18 // weight_shape[1])


def test_a_dilated_and_strided_transposed_conv():
    options = {"stride": (2, 3), "dilation": (3, 2), "padding": ((1, 0), (0, 2)), "output_padding": (2, 1)}
    check("conv_transpose", (2, 3, 4, 5), (3, 5, 3, 2), **options)


def test_winograd_serves_three_axes():
    options = {"stride": (2, 1, 1), "padding": ((1, 0), (1, 1), (0, 2)), "dilation": (1, 1, 1)}
    check("conv", (2, 3, 4, 6, 5), (5, 3, 2, 3, 3), "winograd", **options)


def test_a_grouped_transposed_conv_over_three_axes():
    options = {"stride": (2, 1, 2), "dilation": (2, 1, 1), "padding": ((1, 0), (0, 0), (0, 1)), "groups": 2}
    check("conv_transpose", (2, 4, 3, 2, 3), (4, 3, 2, 1, 3), output_padding=(1, 0, 1), **options)


def test_a_conv_large_enough_to_be_timed():
    check("conv", (3, 96, 40, 41), (112, 96, 1, 1))


def test_same_padding_puts_the_odd_pixel_at_the_end():
    x, weight = np.array([[[1, 2, 3, 4]]], np.float32), np.array([[[1, 10, 100]]], np.float32)
    assert kernels.conv(x, weight, stride=2, padding="same").y.tolist() == [[[321, 43]]]
    y = kernels.conv_transpose(x, weight[..., 1:2], stride=2, padding="same").y
    assert y.tolist() == [[[10, 0, 20, 0, 30, 0, 40, 0]]]


def test_a_bias_and_a_batch_norm_fold_into_the_conv():
    rng = np.random.default_rng(0)
    x, weight, (bias, gamma, beta, mean, var) = normal(rng, 2, 4, 7, 7), normal(rng, 8, 4, 1, 1), normal(rng, 5, 8)
    tensors = gamma, beta, mean, var**2 + 0.1
    first = kernels.conv(x, weight, bias, stride=2)
    second = kernels.batch_norm(first.y, *tensors, training=False)
    folded = kernels.conv_bn(x, weight, *tensors, bias=bias, stride=2, training=False)
    assert_close(folded.y, second.y, 1e-6)

    dy = normal(rng, *folded.y.shape)
    got, inner = folded.backward(dy), second.backward(dy)
    outer = first.backward(inner.x)
    for name, pair in {"x": outer, "weight": outer, "bias": outer, "gamma": inner, "beta": inner}.items():
        assert_close(getattr(got, name), getattr(pair, name), 1e-6)


def test_a_tensor_that_is_both_input_and_residual_gets_both_gradients():
    rng = np.random.default_rng(0)
    x, dy, direction = normal(rng, 3, 50, 3)
    gradients = kernels.batch_norm(x, *fresh(3), residual=x).backward(dy)

    def loss(step):
        moved = x + step * direction.astype(np.float64)
        return np.vdot(reference.batch_norm(moved, *fresh(3)[:2], residual=moved)[0], dy)

    slope = (loss(1e-6) - loss(-1e-6)) / 2e-6
    assert np.vdot(gradients.x + gradients.residual, direction) == pytest.approx(slope, rel=1e-4)


def test_bf16_rounds_to_nearest_and_ties_to_even():
    beta = np.array([2**-8, 3 * 2**-8, 2**-8 + 2**-20], np.float32)  # bf16 has steps of 2⁻⁷ above 1
    gamma, _, mean, var = fresh(3)
    y = kernels.batch_norm(np.ones((1, 3), BF16), gamma, beta, mean, var, training=False, eps=0).y
    assert y.astype(float).tolist() == [[1, 1 + 2**-6, 1 + 2**-7]]


def test_denormals_are_flushed_in_the_kernels_only():
    tiny = np.full((2, 4, 7, 7), 1e-40, np.float32)
    assert not kernels.conv(tiny, np.ones((8, 4, 1, 1), np.float32), stride=2).y.any()
    assert (tiny * 2).view(np.int32).all()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_what_is_not_finite_comes_out_even_through_a_relu(bad):
    x = normal(np.random.default_rng(0), 2, 4, 7, 7)
    x[1, 2, 6, 6] = bad
    spoilt = ~np.isfinite(kernels.conv(x, np.ones((8, 4, 1, 1), np.float32), stride=2).y)
    assert spoilt[1, :, 3, 3].all() and spoilt.sum() == 8
    y = kernels.batch_norm(x, *fresh(4), relu=True).y
    assert np.isnan(y[:, 2]).all() and np.isfinite(y[:, [0, 1, 3]]).all()
    assert (~np.isfinite(kernels.batch_norm(x, *fresh(4), relu=True, training=False).y)).sum() == 1


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("size", [(5,), (4, 5, 6)])
def test_an_empty_batch_weighs_nothing(size):
    x, weight, tensors = np.zeros((0, 4, *size), np.float32), np.ones((4, 4, *[3] * len(size)), np.float32), fresh(4)
    count = np.array(0)
    for result in (
        kernels.conv(x, weight, tensors[0], padding=1),
        kernels.conv_transpose(x, weight, tensors[0], padding=1),
        kernels.batch_norm(x, *tensors, count=count, relu=True),
        kernels.conv_bn(x, weight, *tensors, padding=1, momentum=None, count=count),
    ):
        gradients = result.backward(x)
        assert result.y.shape == gradients.x.shape == x.shape
        assert not any(gradient.any() for gradient in vars(gradients).values() if gradient is not None)
    assert count == 0 and np.array_equal(tensors, fresh(4))
