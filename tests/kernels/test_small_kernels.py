"""Pooling, resampling, dropout, the loss, the solver and the guard's checks."""

import numpy as np
import pytest

from fusefleet.kernels.convolution.layer import ConvProblem
from fusefleet.kernels.convolution.lowering import choices_for, kernels_for
from fusefleet.kernels.convolution.passes import Forward
from fusefleet.kernels.convolution.shape import ConvShape
from fusefleet.kernels.elementwise import Check, Copy
from fusefleet.kernels.leaves import DropoutMask
from fusefleet.kernels.loss import Labels, Loss, LossGradient
from fusefleet.kernels.muon import Matrix, Momentum, orthogonalised
from fusefleet.kernels.pooling import PoolBackward, PoolForward, Window
from fusefleet.kernels.resampling import Resample, Taps
from fusefleet.kernels.sinks import RESULT, Sink
from fusefleet.kernels.solver import Squares, Update, UpdateSquares
from fusefleet.kernels.sources import Tensor, apply, checked, select
from fusefleet.trainer.plan.losses import LossFormula, Objective
from tests.kernels import reference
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
    with rig(isa, threads=3, bounds=True) as r:
        y, dx = r.empty(*right.shape), r.empty(*shape)
        winners = Tensor.new(*right.shape, window.winner_dtype) if kind == "max" else None
        forward = PoolForward(window, r.tensor(x), Sink(y), winners)
        assert not r.run([forward, PoolBackward(window, r.tensor(dy), Sink(dx), winners)], shape[0]).any()
    assert error(y, right) < 1e-5
    assert error(dx, reference.pool_backward(window, kind, x, dy)) < 1e-5


@pytest.mark.parametrize("dtype", [np.uint8, BF16])
def test_a_lone_last_channel_is_stored_in_its_own_width(dtype):
    with rig() as r:
        x, y = r.tensor(np.arange(4 * 17).reshape(1, 2, 2, 17)), r.empty(1, 1, 1, 17, dtype=BF16)
        winners = r.tensor(np.zeros((1, 1, 1, 17)), np.uint8) if dtype == np.uint8 else None
        r.run([PoolForward(Window((2, 2), (2, 2), (0, 0)), x, Sink(y), winners)], 1)  # it checks the fences
    assert y.buffer.array[0, 0, 0, -1] == (67 if winners else 41.5)


def taps(matrix):
    return Taps.of(*np.nonzero(matrix), matrix[matrix != 0], len(matrix))


@pytest.mark.parametrize(
    ("isa", "mode", "factors", "shape", "size"),
    [
        ("avx512", "bilinear", (2, 3), (2, 5, 1, 17), (10, 3)),
        ("avx2", "bilinear", (4, 1), (1, 3, 4, 3), (12, 4)),
        ("neon", "nearest", (3, 2), (2, 3, 4, 5), (9, 8)),
        ("avx512", "frame", (2, 3), (2, 7, 8, 65), (3, 2)),
        ("avx2", "frame", (1, 1), (2, 5, 6, 3), (8, 4)),
    ],
)
def test_resampling(isa, mode, factors, shape, size):
    rng = np.random.default_rng(0)
    x, dy = rng.standard_normal(shape, np.float32), rng.standard_normal((shape[0], *size, shape[3]), np.float32)
    down, across = (reference.resampling(mode, factors[a], shape[1 + a], size[a]) for a in (0, 1))
    with rig(isa, threads=3, bounds=True) as r:
        y, dx = r.empty(*dy.shape), r.empty(*shape)
        kernels = [
            Resample((taps(down), taps(across)), r.tensor(x), Sink(y)),
            Resample((taps(down.T), taps(across.T)), r.tensor(dy), Sink(dx)),
        ]
        assert not r.run(kernels, shape[0]).any()
    assert error(y, np.einsum("ih,jw,nhwc->nijc", down, across, x)) < 1e-6
    assert error(dx, np.einsum("ih,jw,nijc->nhwc", down, across, dy)) < 1e-6


def test_dropout_is_independent_and_the_same_at_every_width():
    masks = []
    for isa in WIDTHS:
        with rig(isa, threads=2, bounds=True) as r:
            ones, keys = r.tensor(np.ones((3, 40, 50, 17))), r.buffer([1, 2, 1], np.int32)
            first, other = r.empty(3, 40, 50, 17), r.empty(3, 40, 50, 17)
            for salt, y in ((7, first), (2**32 - 1, other)):
                r.run([Copy(select(DropoutMask(keys, salt, 0.2, "value", 40 * 50, 17), ones * 1.25, 0), Sink(y))], 3)
        masks.append(first.buffer.array)
    assert all(np.array_equal(mask, masks[0]) for mask in masks)
    assert np.unique(masks[0]).tolist() == [0, 1.25]
    kept = masks[0] > 0
    assert np.array_equal(kept[0], kept[2])
    assert kept.mean() == pytest.approx(0.8, abs=0.01)
    for partner in (kept[1], np.roll(kept[0], 1), np.roll(kept[0], 1, axis=1), other.buffer.array[0] > 0):
        assert (kept[0] & partner).mean() == pytest.approx(0.64, abs=0.01)


def cross_entropy(r, logits, labels, weights, smoothing=0, mixing=()):
    losses, masses = r.buffer(np.zeros(labels.shape)), r.buffer(np.zeros(labels.shape))
    predictions, gradient = r.buffer(np.zeros(labels.shape), np.int32), r.empty(*logits.shape)
    formula = LossFormula(Objective(class_weights=weights, smoothing=smoothing), logits.shape[3], sigmoid=False)
    learning = LossGradient(gradient, formula.slope, r.buffer([0.25]), formula.weight, masses)
    given, factors = Labels(r.buffer(labels, np.int32), *mixing), r.buffer(formula.factors)
    kernel = Loss(r.tensor(logits), given, True, formula.value, factors, losses, predictions, learning)
    return r.run([kernel], len(labels)).any(), losses, masses, predictions.array, gradient


@pytest.mark.parametrize(
    ("isa", "shape", "scale", "smoothing"),
    [("avx512", (5, 7, 3, 2), 1, 0.1), ("avx2", (5, 1, 1, 17), 300, 0), ("neon", (5, 1, 1, 1000), 5, 0.2)],
)
def test_cross_entropy(isa, shape, scale, smoothing):
    rng = np.random.default_rng(0)
    logits, weights = scale * rng.standard_normal(shape, np.float32), rng.uniform(0.5, 2, shape[3])
    labels, shares = rng.integers(-1, shape[3], (2, *shape[:3])), rng.uniform(size=(5, 1, 1))
    with rig(isa, threads=3, bounds=True) as r:
        mixing = r.buffer(labels[1], np.int32), r.buffer(shares)
        alarm, losses, masses, predictions, gradient = cross_entropy(r, logits, labels[0], weights, smoothing, mixing)
    shares = np.stack([1 - shares, shares])
    right_losses, right_gradient = reference.cross_entropy(logits, labels, weights, smoothing)
    assert not alarm
    assert error(losses, (shares * right_losses).sum(0)) < 2e-6
    assert error(masses, (shares * weights[labels] * (labels >= 0)).sum(0)) < 1e-6
    assert error(gradient, (shares[..., None] * right_gradient).sum(0) / 4) < 2e-6
    assert predictions.tolist() == logits.argmax(-1).tolist()


@pytest.mark.parametrize("label", [-2, 3, 2**31 - 1])
def test_a_label_out_of_range_raises_the_alarm(label):
    with rig(bounds=True) as r:
        assert cross_entropy(r, np.zeros((1, 1, 1, 3), np.float32), np.array([label]), np.ones(3))[0]


SETTINGS = [1, 0.05, 0.5, 0.1, 0.9, 0.999, 0.1, 0.001, 1 / (1 - 0.9**3), (1 - 0.999**3) ** -0.5, 1e-8, 0]


@pytest.mark.parametrize("rule", ["sgd", "nesterov", "adamw", "lars"])
def test_an_update_gives_the_same_bits_at_every_width(rule):
    start = np.random.default_rng(0).standard_normal((4, 1003), np.float32)
    start[3] **= 2
    if rule == "adamw":
        right = reference.adamw(start[0], start[1] / 2, *start[2:], 0.1, 0.01, 3)
    elif rule == "lars":
        right = reference.lars(start[0], start[1] / 2, start[2], 0.1, 0.01, adapts=False)
    else:
        right = reference.sgd(start[0], start[1] / 2, start[2], 0.1, 0.9, 0.01, rule == "nesterov")
    results = set()
    for threads, isa in enumerate(WIDTHS, 1):
        with rig(isa, threads, bounds=True) as r:
            weights, gradient, *averages = map(r.buffer, start[: 1 + len(right)])
            own = r.buffer(SETTINGS), r.buffer([1003], np.int64), r.buffer([2, 0.1])
            r.run([Update(rule, *own, weights, gradient, *averages)], 0)
        for got, expected in zip((weights, *averages), right, strict=True):
            assert error(got, expected) < 1e-6
        results.add(b"".join(buffer.array.tobytes() for buffer in (weights, *averages)))
    assert len(results) == 1


@pytest.mark.parametrize("averages", [0, 2])
def test_the_norms_of_an_update_have_the_same_bits_at_every_width(averages):
    start = np.random.default_rng(0).standard_normal((4, 160), np.float32)
    start[3] **= 2
    blocks, results = [(0, 0, 16), (1, 32, 96), (1, 96, 160)], set()
    for threads, isa in enumerate(WIDTHS, 1):
        with rig(isa, threads, bounds=True) as r:
            table, sums = (r.buffer([3], np.int64), r.buffer(blocks, np.int64)), r.buffer(np.zeros((3, 2)), np.float64)
            flats = map(r.buffer, start[: 2 + averages])
            r.run([UpdateSquares(r.buffer(SETTINGS), r.buffer([[1, 0], [1, 2]]), *table, sums, *flats)], 0)
        results.add(sums.array.tobytes())
    for (tensor, first, last), got in zip(blocks, sums.array, strict=True):
        weights, gradient, *means = start[:, first:last].astype(np.float64)
        update = weights - reference.adamw(weights, gradient / 2, *means, 1, 0.2 * tensor, 3)[0]
        assert got == pytest.approx([(weights**2).sum(), ((update if averages else gradient / 2) ** 2).sum()], rel=1e-6)
    assert len(results) == 1


@pytest.mark.parametrize("shape", [(70, 19), (5, 40), (2, 2)])
def test_muon_s_direction_has_the_same_bits_at_every_width(shape):
    gradient, results = np.random.default_rng(0).standard_normal(shape, np.float32), set()
    gradient[:, 1:] *= 1e-3  # nearly of rank 1, which is hardest on the rounding
    right = gradient.astype(np.float64) / np.linalg.norm(gradient)
    for _ in range(5):
        gram = right.T @ right
        right = 3.4445 * right + right @ (-4.775 * gram + 2.0315 * gram @ gram)
    for threads, isa in enumerate(WIDTHS, 1):
        with rig(isa, threads, bounds=True) as r:
            state, direction = map(r.buffer, (SETTINGS, gradient, 0 * gradient)), r.buffer(gradient)
            r.run(orthogonalised(Momentum(0.9, True, *state, Matrix.new(*shape)), 5, direction), 0)
        assert error(direction, right * max(1, shape[1] / shape[0]) ** 0.5) < 0.02
        results.add(direction.array.tobytes())
    assert len(results) == 1


def test_a_norm_has_the_same_bits_at_every_width():
    values, results = 1e30 * np.random.default_rng(0).standard_normal(2 * Squares.BLOCK + 48, np.float32), set()
    for threads, isa in enumerate(WIDTHS, 1):
        with rig(isa, threads, bounds=True) as r:
            sums = r.buffer(np.zeros(48), np.float64)
            r.run([Squares(values.size, r.buffer(values), sums)], 0)
        assert sums.array.sum() == pytest.approx(np.square(values, dtype=np.float64).sum(), rel=1e-12)
        results.add(sums.array.tobytes())
    assert len(results) == 1


@pytest.mark.parametrize("short", ["source", "target"])
def test_bounds_checks_notice_one_value_too_many(short):
    with rig(bounds=True) as r:
        source, target = (Tensor(r.buffer(np.ones(34 - (n == short))), 1, 2, 17) for n in ("source", "target"))
        with pytest.raises(IndexError, match="call 0"):
            r.run([Copy(source, Sink(target))], 1)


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
            Copy(apply("max", checked(x + x), 0), Sink(out)),  # although the ReLU swallows -Inf
            Copy(x, Sink(out, select(closed > 0, checked(RESULT), 0))),  # although the gate swallows all three
        ]
        for algorithm in ("direct", "winograd"):
            layer = ConvProblem(ConvShape((5, 5), 17, 17, (3, 3), padding=((1, 1), (1, 1))), algorithm)
            job = Forward(layer, x, r.buffer(np.ones((9, 17, 17))), Sink(out))
            kernels += kernels_for(job, choices_for(job, r.machine(3))[0], r.machine(3))
        assert not r.run(kernels, 3).any()
        x.buffer.array[-1, -1, -1, -1] = bad
        assert r.run(kernels, 3).tolist() == [1, 1, 1, 0, 1, 0, 1]
