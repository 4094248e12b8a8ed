"""The weights of resizing, padding and uneven pooling along one axis."""

import numpy as np
import pytest

from fusefleet.configs.graph import Frame, Pool, Resize
from tests.trainer.plain_layers import matrix

RAMP = np.array([1.0, 2, 4, 8, 16, 32, 64])


def along(kind, /, values, size, **keys):
    return matrix(kind(name="n", inputs=("x",), shape=(1, size, 1), **keys), 0, len(values)) @ values


@pytest.mark.parametrize(
    ("outside", "mode"), [("zeros", "constant"), ("reflect", "reflect"), ("replicate", "edge"), ("circular", "wrap")]
)
def test_padding(outside, mode):
    assert along(Frame, RAMP, 6, start=(-3, 0), stride=(2, 1), outside=outside).tolist() == [
        *np.pad(RAMP, (3, 2), mode)[::2]
    ]


# The values are those of PyTorch's `interpolate`.
@pytest.mark.parametrize(
    ("inputs", "keys", "right"),
    [
        (7, {"mode": "area"}, [2.3333, 9.3333, 37.3333]),
        (2, {"mode": "area"}, [1, 1, 1, 1.5, 2, 2, 2]),
        (7, {"mode": "nearest"}, [1, 4, 16]),
        (7, {"mode": "nearest-exact"}, [2, 8, 32]),
        (5, {"mode": "nearest", "scale": (1.5, 1)}, [1, 1, 2, 4, 4, 8, 16]),
        (5, {"mode": "bilinear", "scale": (1.5, 1)}, [1, 1.5, 2.3333, 3.6667, 6, 9.3333, 14.6667]),
        (5, {"mode": "bilinear"}, [1, 1.5714, 2.5714, 4, 6.8571, 11.4286, 16]),
        (7, {"mode": "bilinear"}, [1.6667, 8, 42.6667]),
        (3, {"mode": "bilinear", "align_corners": True}, [1, 1.5, 2, 3, 4]),
        (3, {"mode": "bilinear", "align_corners": True}, [1]),
        (3, {"mode": "bicubic"}, [0.904, 1.244, 2, 3.296, 4.192]),
        (3, {"mode": "bicubic", "align_corners": True}, [1, 1.463, 2.7407, 4]),
    ],
)
def test_resizing(inputs, keys, right):
    np.testing.assert_allclose(along(Resize, RAMP[:inputs], len(right), **keys), right, atol=1e-4)


@pytest.mark.parametrize(("counted", "right"), [(True, [1, 14 / 3, 56 / 3, 16]), (False, [1.5, 14 / 3, 56 / 3, 32])])
def test_an_average_never_counts_what_is_past_the_padding(counted, right):
    window = {"kernel": (3, 1), "stride": (2, 1), "padding": ((1, 1), (0, 0))}
    np.testing.assert_allclose(along(Pool, RAMP[:6], 4, kind="avg", count_padding=counted, **window), right)
