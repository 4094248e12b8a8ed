import numpy as np
import pytest

from fusefleet.kernels import reference
from fusefleet.kernels.codegen.kernel import Buffer
from fusefleet.kernels.convolution.layer import Layer
from fusefleet.kernels.convolution.lowering import choices_for, kernels_for
from fusefleet.kernels.convolution.passes import Forward
from fusefleet.kernels.convolution.shape import ConvShape
from fusefleet.kernels.elementwise import Copy
from fusefleet.kernels.normalisation import Factor, InputFactors, Merge, Normalise, ParameterGradients
from fusefleet.kernels.sinks import Product, Sink
from fusefleet.kernels.sources import Affine, Rectified, Sum, padded
from tests.kernels.harness import WIDTHS, error, rig

EPS = 1e-5


def partials(r, rows, channels):
    return Buffer(r.pool.threads * rows * padded(channels), "f64")


def fused(r, y, gamma, beta, residual, dout):
    """relu(bn(y) + residual) and its gradients: (out, dy, dgamma, dbeta)."""
    channels = y.shape[3]
    out, g, dy = (r.empty(*y.shape) for _ in range(3))
    y, residual, dout = map(r.tensor, (y, residual, dout))
    dgamma, dbeta, gamma, beta = map(r.buffer, (gamma, beta, gamma, beta))
    moments, sums, totals = partials(r, 3, channels), partials(r, 2, channels), Buffer(3 * padded(channels), "f64")
    factors, back = Buffer(len(Factor) * padded(channels)), Buffer(3 * padded(channels))
    kernels = [
        Copy(y, Sink(y, moments=moments, stored=False)),
        Merge(channels, moments, 3, (0, 1, 2), totals),
        Normalise(channels, EPS, totals, gamma, beta, factors),
        Copy(Rectified(Sum((Affine((y,), factors), residual))), Sink(out)),
        Copy(dout, Sink(g, gate=out, sums=sums, products=(Product(y, factors),))),
        Merge(channels, sums, 2, (0, 1), totals),
        ParameterGradients(channels, totals, factors, dgamma, dbeta),
        InputFactors(channels, totals, factors, back),
        Copy(Affine((g, y), back), Sink(dy)),
    ]
    assert not r.run(kernels, len(y.buffer.array)).any()
    return out.buffer.array, dy.buffer.array, dgamma.array, dbeta.array


def check(r, shape, offset=0.0):
    rng = np.random.default_rng(0)
    y, residual, dout = (rng.standard_normal(shape, np.float32) for _ in range(3))
    gamma, beta = rng.standard_normal((2, shape[3]), np.float32)
    dout += np.float32(offset)
    out, *gradients = fused(r, y, gamma, beta, residual, dout)
    assert error(out, np.maximum(reference.batch_norm(y, gamma, beta, EPS) + residual, 0)) < 1e-5
    for got, right in zip(gradients, reference.batch_norm_backward(y, gamma, EPS, dout * (out > 0)), strict=True):
        assert error(got, right) < 1e-5


@pytest.mark.parametrize("isa", WIDTHS)
@pytest.mark.parametrize("shape", [(1, 7, 7, 1), (9, 1, 1, 3), (2, 13, 5, 65)], ids=str)
def test_bn_add_relu_both_ways(isa, shape):
    with rig(isa, threads=3) as r:
        check(r, shape)


def test_gradient_sums_over_ten_million_values():
    with rig(threads=1) as r:
        check(r, (10, 1000, 1000, 1), offset=1)


def test_a_single_value_gives_beta():
    beta = np.float32([0.5, 1.25, 3])
    y = np.float32([1e4, -3, 0.1]).reshape(1, 1, 1, 3)
    with rig() as r:
        out, dy, _, _ = fused(r, y, np.ones(3), beta, np.zeros_like(y), np.ones_like(y))
    assert out.ravel().tolist() == beta.tolist()
    assert not dy.any()


@pytest.mark.parametrize("algorithm", ["direct", "winograd"])
def test_the_epilogue_s_variance_survives_a_large_mean(algorithm):
    rng, shape = np.random.default_rng(0), ConvShape((30, 30), 16, 17, (3, 3), padding=((1, 1), (1, 1)))
    with rig(threads=3) as r:
        x, y = r.tensor(rng.standard_normal((16, 30, 30, 16))), r.empty(16, 30, 30, 17)
        weights, bias = r.buffer(rng.standard_normal((3, 3, 16, 17)) / 12), r.buffer(np.full(17, 10_000))
        moments, totals = partials(r, 3, 17), r.buffer(np.zeros((3, 32)), np.float64)
        job, machine = Forward(Layer(shape, algorithm), x, weights, Sink(y, bias, moments=moments)), r.machine(16)
        r.run([*kernels_for(job, choices_for(job, machine)[0], machine), Merge(17, moments, 3, (0, 1, 2), totals)], 16)
    count, total, squares = totals.array[:, :17]
    assert (count == 16 * 30 * 30).all()
    assert not totals.array[:, 17:].any()
    right = y.buffer.array.astype(np.float64).var((0, 1, 2))
    np.testing.assert_allclose(squares / count - (total / count) ** 2, right, rtol=1e-4)
