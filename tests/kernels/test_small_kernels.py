"""Pooling, the loss, the solver and the guard's checks."""

import numpy as np
import pytest

from fusefleet.kernels import reference
from fusefleet.kernels.conv.passes import Forward, Layer
from fusefleet.kernels.conv.shape import ConvShape
from fusefleet.kernels.elementwise import Check, Copy
from fusefleet.kernels.loss import CrossEntropy
from fusefleet.kernels.pooling import PoolBackward, PoolForward, Window
from fusefleet.kernels.sinks import Sink
from fusefleet.kernels.solver import Sgd
from fusefleet.kernels.sources import Rectified, Sum, Tensor
from tests.kernels.harness import BF16, WIDTHS, error, rig

POOLS = [
    (Window((3, 3), (2, 2), (1, 1)), (2, 13, 5, 17)),
    (Window((2, 1), (3, 2), (0, 0)), (1, 7, 7, 65)),
    (Window((17, 17), (17, 17), (0, 0)), (3, 17, 17, 3)),
]


@pytest.mark.parametrize("kind", ["max", "avg"])
@pytest.mark.parametrize(("isa", "case"), list(zip(WIDTHS, POOLS, strict=True)), ids=str)
def test_pooling(isa, case, kind):
    (window, shape), rng = case, np.random.default_rng(0)
    x = rng.integers(-99, -90, shape).astype(np.float32)  # many ties, and all below the padding's zeros
    right = reference.pool(window, kind, x)
    dy = rng.standard_normal(right.shape, np.float32)
    with rig(isa, threads=3) as r:
        y, dx = r.empty(*right.shape), r.empty(*shape)
        winners = Tensor.new(*right.shape, window.winner_dtype) if kind == "max" else None
        forward = PoolForward(window, r.tensor(x), Sink(y), winners)
        assert not r.run([forward, PoolBackward(window, r.tensor(dy), Sink(dx), winners)], shape[0]).any()
    assert error(y, right) < 1e-5
    assert error(dx, reference.pool_backward(window, kind, x, dy)) < 1e-5


def cross_entropy(r, logits, labels):
    count = len(labels)
    losses, predictions = r.buffer(np.zeros(count)), r.buffer(np.zeros(count), np.int32)
    gradient, logits = r.empty(count, 1, 1, logits.shape[1]), r.tensor(logits[:, None, None])
    kernel = CrossEntropy(logits, r.buffer(labels, np.int32), losses, predictions, gradient, r.buffer([0.25]))
    return r.run([kernel], count).any(), losses, predictions.array, gradient


@pytest.mark.parametrize(("classes", "scale"), [(2, 1), (17, 300), (1000, 5)])
def test_cross_entropy(classes, scale):
    rng = np.random.default_rng(0)
    logits, labels = scale * rng.standard_normal((5, classes), np.float32), rng.integers(0, classes, 5)
    with rig(threads=3) as r:
        alarm, losses, predictions, gradient = cross_entropy(r, logits, labels)
    right_losses, right_gradient = reference.cross_entropy(logits, labels)
    assert not alarm
    assert error(losses, right_losses) < 1e-5
    assert error(gradient, right_gradient / 4) < 1e-5
    assert predictions.tolist() == logits.argmax(1).tolist()


@pytest.mark.parametrize("label", [-1, 3, 2**31 - 1])
def test_a_label_out_of_range_raises_the_alarm(label):
    with rig() as r:
        assert cross_entropy(r, np.zeros((1, 3), np.float32), [label])[0]


@pytest.mark.parametrize("nesterov", [False, True])
def test_sgd_gives_the_same_bits_at_every_width(nesterov):
    start = np.random.default_rng(0).standard_normal((3, 1003), np.float32)
    right_weights, right_velocity = reference.sgd(*start, 0.1, 0.9, 0.01, nesterov)
    results = set()
    for threads, isa in enumerate(WIDTHS, 1):
        with rig(isa, threads) as r:
            weights, gradient, velocity = map(r.buffer, start)
            r.run([Sgd(1003, weights, gradient, velocity, r.buffer([1, 0.1, 0.9, 0.01]), nesterov)], 0)
        assert error(weights, right_weights) < 1e-6
        assert error(velocity, right_velocity) < 1e-6
        results.add(weights.array.tobytes() + velocity.array.tobytes())
    assert len(results) == 1


def test_bf16_rounds_to_nearest_with_ties_to_even():
    bits = np.random.default_rng(0).integers(0x00800000, 0x7F000000, 4096, np.uint32)
    bits[:2048] = bits[:2048] & 0xFFFF0000 | 0x8000
    bits[::2] |= 0x80000000
    bits[-1] = 0x7FFFFFFF  # a NaN that rounding by addition would turn into -0
    values = bits.view(np.float32).reshape(1, 1, 256, 16)
    with rig() as r:
        rounded = r.empty(*values.shape, dtype=BF16)
        r.run([Copy(r.tensor(values), Sink(rounded))], 1)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(rounded.buffer.array.astype(np.float32), values.astype(BF16).astype(np.float32))


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("isa", WIDTHS)
def test_one_bad_last_value_raises_each_alarm(isa, bad):
    values = np.ones((3, 5, 5, 17), np.float32)
    with rig(isa, threads=3) as r:
        x, out, closed = r.tensor(values), r.empty(*values.shape), r.tensor(-values)
        kernels = [
            Check(x),
            Copy(Rectified(Sum((x, x)), checked=True), Sink(out)),  # although the ReLU swallows -Inf
            Copy(x, Sink(out, gate=closed)),  # although the gate swallows all three
        ]
        for algorithm in ("direct", "winograd"):
            layer = Layer(ConvShape((5, 5), 17, 17, (3, 3), padding=((1, 1), (1, 1))), algorithm)
            job = Forward(layer, x, r.buffer(np.ones((9, 17, 17))), Sink(out))
            kernels += job.kernels(job.choices(r.machine(3))[0], r.machine(3))
        assert not r.run(kernels, 3).any()
        x.buffer.array[-1, -1, -1, -1] = bad
        assert r.run(kernels, 3).tolist() == [1, 1, 1, 0, 1, 0, 1]
