import itertools
from dataclasses import replace

import numpy as np
import pytest

from fusefleet.kernels.convolution.layer import ConvProblem
from fusefleet.kernels.convolution.lowering import choices_for, kernels_for
from fusefleet.kernels.convolution.passes import BothGradients, Forward, InputGradient, WeightGradient
from fusefleet.kernels.convolution.shape import ConvShape
from fusefleet.kernels.sinks import Sink
from tests.kernels import reference
from tests.kernels.harness import BF16, WIDTHS, error, rig


def square(size, channels, filters, kernel, stride=1, padding=0, dilation=1, groups=1):
    size = size if isinstance(size, tuple) else (size, size)
    return ConvShape(
        size, channels, filters, (kernel,) * 2, (stride,) * 2, ((padding,) * 2,) * 2, (dilation,) * 2, groups
    )


def check(r, shape, batch, algorithm, capacity=None, bf16=False, pick=lambda choices: choices[:1], rough=False):
    """Every pass, with the picked choices, against float64. Samples past `batch` are NaN, and must stay so."""
    rng, capacity, dtype = np.random.default_rng(0), capacity or batch, BF16 if bf16 else np.float32
    x = rng.standard_normal((capacity, shape.depth.size * shape.size[0], shape.size[1], shape.channels)).astype(dtype)
    dy = rng.standard_normal((capacity, shape.depth.output * shape.output[0], shape.output[1], shape.filters)).astype(
        dtype
    )
    weights = rng.standard_normal((shape.taps, shape.channels // shape.groups, shape.filters)).astype(np.float32)
    x[batch:] = dy[batch:] = np.nan
    used = weights.astype(dtype).astype(np.float64)
    right_y = reference.conv(shape, x[:batch], used)
    right_dx, right_dw = reference.conv_backward(shape, x[:batch], used, dy[:batch])

    layer, machine = ConvProblem(shape, algorithm, bf16, rough_gradients=rough), r.machine(capacity)
    x, dy, weights = r.tensor(x, dtype), r.tensor(dy, dtype), r.buffer(weights)
    y, dx, dw = r.empty(*dy.buffer.array.shape), r.empty(*x.buffer.array.shape), r.buffer(used)
    backward = InputGradient(layer, dy, weights, Sink(dx)), WeightGradient(layer, x, dy, dw)
    results = {"y": (y.buffer.array, right_y), "dx": (dx.buffer.array, right_dx), "dw": (dw.array, right_dw)}
    jobs = [
        (Forward(layer, x, weights, Sink(y)), ["y"]),
        (backward[0], ["dx"]),
        (backward[1], ["dw"]),
        (BothGradients(*backward), ["dx", "dw"]),
    ]
    for job, names in jobs:
        for choice in pick(choices_for(job, machine)):
            for name in names:
                results[name][0][:] = np.nan
            assert not r.run(kernels_for(job, choice, machine), batch).any(), (job, choice)
            for name in names:
                got, right = results[name]
                if right.size:
                    assert error(got[: len(right)], right) < (0.03 if choice.paired else 1e-5), (name, shape, choice)
                assert np.isnan(got[len(right) :]).all()


def at_each_width(shapes):
    """The first shape at every vector width, and the rest at one each in turn, since each pair is compiled anew."""
    return [*zip(WIDTHS, itertools.repeat(shapes[0])), *zip(itertools.cycle(WIDTHS), shapes[1:])]


DIRECT = [
    square(7, 17, 65, 3, padding=1),
    square((13, 5), 65, 3, 3, stride=2, padding=1),
    square(1, 1, 17, 1),
    square(9, 4, 8, 1, stride=2),
    square(21, 3, 64, 7, stride=2, padding=3),
    square(6, 64, 128, 1),
]


@pytest.mark.parametrize(("isa", "shape"), at_each_width(DIRECT), ids=str)
def test_direct(isa, shape):
    with rig(isa, threads=3) as r:
        check(r, shape, 3, "direct")


WINOGRAD = [
    square(7, 17, 65, 3, padding=1),
    square((13, 5), 65, 3, 3),
    square(1, 1, 17, 3, padding=1),
    square(16, 32, 32, 3, padding=1),
    square(6, 16, 16, 3, padding=2),
]


@pytest.mark.parametrize(("isa", "shape"), at_each_width(WINOGRAD), ids=str)
def test_winograd(isa, shape):
    with rig(isa, threads=3) as r:
        check(r, shape, 3, "winograd")


@pytest.mark.parametrize(
    ("isa", "shape"),
    at_each_width(
        [square((23, 19), 17, 35, 1), square(9, 3, 5, 1), square(20, 96, 24, 1), square(12, 32, 16, 1, groups=2)]
    ),
    ids=str,
)
def test_a_pointwise_conv_makes_both_gradients_in_one_kernel(isa, shape):
    counts = []

    def first(choices):
        counts.append(len(choices))
        return choices[:1]

    with rig(isa, threads=3, l2_bytes=1 << 17, bounds=True) as r:
        for batch in (5, 1):
            check(r, shape, batch, "auto", capacity=5, pick=first)
    assert all(counts)


@pytest.mark.parametrize("shape", [square(7, 272, 144, 3, padding=1), square(7, 720, 80, 1)], ids=str)
def test_every_choice_of_a_wide_layer(shape):
    with rig(threads=2) as r:
        check(r, shape, 5, "auto", pick=list)


@pytest.mark.parametrize(
    ("isa", "shape", "m"),
    [
        ("avx2", square((14, 13), 33, 40, 3, padding=1), 5),
        ("avx512", square((16, 15), 17, 33, 3, stride=2, padding=1), 4),
        ("neon", ConvShape((19, 21), 32, 16, (3, 3), (2, 2), ((1, 1), (1, 0))), 5),
        ("avx512", square((21, 18), 3, 40, 7, stride=2, padding=3), 4),
        ("avx2", ConvShape((9, 14), 1, 8, (5, 5), (2, 2), ((0, 1), (2, 2))), 4),
    ],
    ids=str,
)
def test_winograd_with_larger_tiles_strides_and_stems(isa, shape, m):
    sizes = []

    def first(choices):
        sizes.extend(choice.winograd for choice in choices[:1])
        return choices[:1]

    with rig(isa, threads=3, l2_bytes=1 << 17, bounds=True) as r:
        check(r, shape, 3, "auto", capacity=4, pick=first)
    assert sizes.count(m) >= 2  # a stem's input gradient is direct


@pytest.mark.parametrize(
    "shape",
    [square(7, 512, 512, 3, padding=1), square(14, 256, 256, 3, padding=1), square(112, 3, 64, 7, stride=2, padding=3)],
    ids=str,
)
def test_winograd_error_at_a_resnet_layer_s_depth(shape):
    with rig(threads=2) as r:
        check(r, shape, 4, "auto")


@pytest.mark.parametrize("algorithm", ["direct", "winograd"])
@pytest.mark.parametrize("threads", [1, 32])
def test_short_and_empty_batches_run_the_same_code(algorithm, threads):
    with rig(threads=threads) as r:
        for batch in (6, 1, 0):
            check(r, square(5, 24, 80, 3, padding=1), batch, algorithm, capacity=6)


@pytest.mark.parametrize(
    ("isa", "shape", "passes"),
    [
        ("avx512", square((7, 9), 80, 144, 3, padding=1), 4),
        ("avx2", square((14, 13), 33, 40, 3, padding=1), 4),
        ("neon", square((16, 15), 17, 33, 3, stride=2, padding=1), 3),
    ],
    ids=str,
)
def test_many_threads_share_the_planes_of_a_small_batch(isa, shape, passes):
    picked = []

    def shared(choices):
        picked.extend(own := [choice for choice in choices if choice.shared])
        return own

    with rig(isa, threads=43, bounds=True) as r:
        for batch in (23, 1, 0):  # the first has more tiles than one block of the weight gradient
            check(r, shape, batch, "auto", capacity=24, pick=shared)
    assert len(picked) == 3 * passes


def test_bf16_is_widened_where_there_is_no_unit():
    with rig("avx2", threads=2, l2_bytes=1 << 18) as r:
        check(r, DIRECT[1], 3, "direct", capacity=4, bf16=True)


GROUPED = [
    ("avx512", square((13, 5), 65, 65, 3, padding=1, groups=65), "depthwise"),
    ("avx2", square((7, 8), 17, 17, 3, stride=2, padding=1, groups=17), "depthwise"),
    ("neon", square(1, 3, 3, 5, padding=2, groups=3), "depthwise"),
    ("avx2", square((5, 11), 40, 40, 7, padding=3, groups=40), "depthwise"),
    ("avx2", square((6, 19), 24, 24, 5, stride=2, padding=4, dilation=2, groups=24), "depthwise"),
    ("avx512", square(7, 128, 128, 3, padding=1, groups=32), "winograd4"),
    ("avx2", square(7, 75, 51, 3, stride=2, padding=1, groups=3), "direct"),
    ("neon", square((6, 5), 6, 18, 2, groups=6), "direct"),
]


@pytest.mark.parametrize(("isa", "shape", "algorithm"), GROUPED, ids=str)
def test_groups(isa, shape, algorithm):
    def first(choices):
        assert not choices or choices[0].algorithm.startswith(algorithm)
        return choices[:1]

    with rig(isa, threads=3) as r:
        check(r, shape, 3, "auto", capacity=4, pick=first)


@pytest.mark.parametrize("stride", [1, 2])
def test_depthwise_in_bands_pads_only_the_first_and_the_last(stride):
    def in_bands(choices):
        return [replace(choices[0], images=1, band=2, chunk=16)]

    with rig(threads=2, bounds=True) as r:
        check(r, square((10, 14), 40, 40, 5, stride=stride, padding=2, groups=40), 3, "auto", pick=in_bands)


@pytest.mark.parametrize("seed", range(12))
def test_random_shapes(seed):
    rng = np.random.default_rng(seed)

    def pair(low, high):
        return tuple(int(n) for n in rng.integers(low, high + 1, 2))

    winograd = seed % 3 == 0
    while True:
        kernel, stride, dilation = ((3, 3), (1, 1), (1, 1)) if winograd else (pair(1, 5), pair(1, 3), pair(1, 2))
        groups = (1, 1, int(rng.integers(2, 7)), int(rng.integers(2, 70)))[seed % 4]
        channels, filters = (groups * n for n in pair(1, 1 if seed % 4 == 3 else 90 // groups))
        shape = ConvShape(pair(1, 14), channels, filters, kernel, stride, (pair(0, 3), pair(0, 3)), dilation, groups)
        if min(shape.output) > 0:
            break
    isa, capacity = str(rng.choice([*WIDTHS, "avx512-bf16"])), int(rng.integers(1, 7))
    # A small cache makes small layers split as large ones do.
    with rig(isa, int(rng.choice([1, 2, 3, 7])), 1 << int(rng.integers(14, 21)), bounds=True) as r:
        batch, algorithm = int(rng.integers(1, capacity + 1)), "winograd" if winograd and seed % 4 != 3 else "direct"
        check(r, shape, batch, algorithm, capacity, "bf16" in isa, lambda c: c and [c[rng.integers(len(c))]])


def test_winograd_refuses_a_layer_that_it_cannot_do():
    with pytest.raises(ValueError, match="3×3"):
        ConvProblem(square(8, 4, 4, 3, stride=2), "winograd")
