"""Every pass of a convolution over three axes, beside float64."""

import math
from dataclasses import replace

import numpy as np
import pytest

from fusefleet.kernels.codegen.target import ISAS
from fusefleet.kernels.convolution.choices import Machine, direct_choices, winograd_choices
from fusefleet.kernels.convolution.geometry import Gather
from fusefleet.kernels.convolution.scheme import Scheme
from fusefleet.kernels.convolution.shape import ConvShape, Extent
from tests.kernels.harness import WIDTHS, rig
from tests.kernels.test_conv import check


def volume(size, channels, filters, kernel=3, stride=1, padding=1, dilation=1, groups=1):
    settings = (np.broadcast_to(one, 3).tolist() for one in (size, kernel, stride, padding, dilation))
    axes = [Extent(n, taps, step, (margin, margin), gap) for n, taps, step, margin, gap in zip(*settings, strict=True)]
    return ConvShape.over(axes, channels, filters, groups)


def in_bands(choices):
    return [replace(choice, images=1, band=2) for choice in choices[:1]]


def in_pairs_of_planes(choices):
    return [replace(choice, images=2, band=3) for choice in choices[:1]]


# Every pass has 3 rows of points. The input's last plane and last row lack some of their phases.
STRIDED = {"size": (5, 5, 4), "stride": 2}


@pytest.mark.parametrize(
    ("isa", "channels", "filters", "groups", "pick"),
    [
        ("avx512", 3, 17, 1, in_bands),
        ("avx2", 17, 5, 1, in_pairs_of_planes),
        ("avx512", 17, 17, 17, in_bands),
        ("avx512-bf16", 17, 18, 1, in_bands),
        pytest.param("avx2", 9, 9, 9, in_pairs_of_planes, marks=pytest.mark.long),
        pytest.param("avx512-bf16", 3, 18, 1, in_pairs_of_planes, marks=pytest.mark.long),
    ],
)
def test_blocks_stay_within_their_planes_and_their_sample(isa, channels, filters, groups, pick):
    shape = volume(channels=channels, filters=filters, groups=groups, **STRIDED)
    with rig(isa, threads=3, bounds=True) as r:
        check(r, shape, 2, "direct", capacity=3, bf16="bf16" in isa, pick=pick)


@pytest.mark.parametrize(
    ("isa", "shape", "depth_m"),
    [
        ("avx512", volume((7, 6, 5), 17, 33), 4),
        ("avx2", volume((3, 5, 9), 8, 9, padding=(2, 1, 0)), 2),
        pytest.param("neon", volume((5, 4, 5), 9, 8, kernel=(2, 3, 3), dilation=(2, 1, 1)), 0, marks=pytest.mark.long),
        ("avx512", volume((7, 16, 15), 17, 33, stride=2), 0),
    ],
)
def test_winograd_in_blocks_that_the_volume_does_not_fill(isa, shape, depth_m):
    picked = []

    def small_blocks(choices):
        picked.extend(own := [one for one in choices if one.winograd][:1])
        return [replace(choice, tiles=3, images=depth_m or 3, winograd_depth=depth_m) for choice in own]

    with rig(isa, threads=3, bounds=True) as r:
        check(r, shape, 2, "auto" if shape.stride != (1, 1) else "winograd", capacity=3, pick=small_blocks)
    assert len(picked) >= 3


@pytest.mark.long
@pytest.mark.parametrize("seed", range(24))
def test_random_shapes(seed):
    rng = np.random.default_rng(seed)

    def extent(is_plain):
        kernel, stride, dilation = (3, 1, 1) if is_plain else rng.integers(1, [4, 4, 3]).tolist()
        return Extent(int(rng.integers(1, 10)), kernel, stride, tuple(rng.integers(0, 3, 2).tolist()), dilation)

    winograd = seed % 3 == 0
    while True:
        axes = [extent(False), extent(winograd), extent(winograd)]
        if min(axis.output for axis in axes) > 0:
            break
    groups = (1, 1, int(rng.integers(2, 4)), int(rng.integers(2, 40)))[seed % 4]
    channels, filters = (groups * rng.integers(1, 2 if seed % 4 == 3 else 50 // groups, 2)).tolist()
    isa, capacity = str(rng.choice([*WIDTHS, "avx512-bf16", "avx512-bf16"])), int(rng.integers(1, 4))
    with rig(isa, int(rng.choice([1, 2, 7])), 1 << int(rng.integers(14, 21)), bounds=True) as r:
        batch, algorithm = int(rng.integers(1, capacity + 1)), "winograd" if winograd and seed % 4 != 3 else "direct"
        shape = ConvShape.over(axes, channels, filters, groups)
        check(r, shape, batch, algorithm, capacity, "bf16" in isa, lambda c: c and [c[rng.integers(len(c))]])


@pytest.mark.parametrize("threads", [2, 32])
def test_threads_split_one_volume(threads):
    """By Winograd's algorithm and by the direct one, each has a block of a single sample to itself at least."""
    machine = Machine(ISAS["avx512"], 1 << 20, threads, batch=1)
    shape = volume((40, 56, 40), 32, 32)
    (tiled, *_), (direct, *_) = (
        winograd_choices(Scheme(shape, 4, depth_m=4), machine),
        direct_choices(Gather.forward(shape), machine, 0),
    )
    assert math.ceil(14 * 10 / tiled.tiles) * math.ceil(40 / tiled.images) >= threads
    assert Gather.forward(shape).blocks(1, direct.images, direct.band) >= threads


@pytest.mark.long
@pytest.mark.parametrize("shape", [volume((8, 12, 12), 320, 320), volume((6, 14, 10), 256, 128)], ids=str)
def test_winograd_error_at_the_depth_of_nnu_net_s_layers(shape):
    with rig(threads=2) as r:
        check(r, shape, 2, "auto", capacity=16)
