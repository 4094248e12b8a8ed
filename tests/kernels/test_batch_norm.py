import numpy as np
import pytest

from fusefleet.kernels.codegen.buffer import Buffer
from fusefleet.kernels.convolution.layer import ConvProblem
from fusefleet.kernels.convolution.lowering import choices_for, kernels_for
from fusefleet.kernels.convolution.passes import Forward
from fusefleet.kernels.convolution.shape import ConvShape
from fusefleet.kernels.elementwise import Copy
from fusefleet.kernels.leaves import PerChannel, rows_of
from fusefleet.kernels.normalisation import Factor, InputFactors, Normalise, ParameterGradients
from fusefleet.kernels.sinks import RESULT, Partials, Sink, Total
from fusefleet.kernels.sources import apply, padded, select
from fusefleet.kernels.totals import Merge
from tests.kernels import reference
from tests.kernels.harness import WIDTHS, error, rig

EPS = 1e-5


def fused(r, y, gamma, beta, residual, dout):
    """relu(bn(y) + residual) and its gradients: (out, dy, dgamma, dbeta)."""
    channels = y.shape[3]
    out, g, dy = (r.empty(*y.shape) for _ in range(3))
    y, residual, dout = map(r.tensor, (y, residual, dout))
    dgamma, dbeta, gamma, beta = map(r.buffer, (gamma, beta, gamma, beta))
    moments, plain, centred = (Partials.new(r.threads, channels, moments=first) for first in (True, False, False))
    totals = Buffer(3 * padded(channels), "f64")
    factors, back = Buffer(len(Factor) * padded(channels)), Buffer(3 * padded(channels))
    (scale, shift, mean, *_), (a, b, c) = rows_of(factors, channels), rows_of(back, channels)
    kernels = [
        Copy(y, Sink(y, None, (Total(y, moments),))),
        Merge((moments,), totals),
        Normalise(channels, EPS, totals, gamma, beta, factors),
        Copy(apply("max", scale * y + shift + residual, 0), Sink(out)),
        Copy(dout, Sink(g, select(out > 0, RESULT, 0), (Total(g, plain), Total(g * (y - mean), centred)))),
        Merge((plain, centred), totals),
        ParameterGradients(channels, totals, factors, dgamma, dbeta),
        InputFactors(channels, totals, factors, back),
        Copy(b * y + (a * g + c), Sink(dy)),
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
        moments, totals = Partials.new(3, 17, moments=True), r.buffer(np.zeros((3, 32)), np.float64)
        sink = Sink(y, RESULT + PerChannel(bias), (Total(y, moments),))
        job, machine = Forward(ConvProblem(shape, algorithm), x, weights, sink), r.machine(16)
        r.run([*kernels_for(job, choices_for(job, machine)[0], machine), Merge((moments,), totals)], 16)
    count, total, squares = totals.array[:, :17]
    assert (count == 16 * 30 * 30).all()
    assert not totals.array[:, 17:].any()
    right = y.buffer.array.astype(np.float64).var((0, 1, 2))
    np.testing.assert_allclose(squares / count - (total / count) ** 2, right, rtol=1e-4)
