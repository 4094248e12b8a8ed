"""Cutting patches out of volumes."""

import itertools

import numpy as np
import pytest

from fusefleet.trainer.data.volumes.passes import copy_patch, cut_patch


@pytest.mark.parametrize("has_labels", [True, False])
def test_a_copied_patch_is_the_interpolated_one(has_labels):
    rng = np.random.default_rng(0)
    voxels, table = rng.normal(size=(5, 6, 7, 2)).astype(np.float32), np.array([0, 2, 1], np.int32)
    labels = rng.integers(3, size=(5, 6, 7) if has_labels else (0, 0, 0)).astype(np.uint8)
    outside = 0
    for order, signs in itertools.product(itertools.permutations(range(3)), itertools.product((1, -1), repeat=3)):
        matrix = np.column_stack([np.eye(3)[list(order)] * np.array(signs)[:, None], rng.integers(1, 5, 3)])
        copied, cut = ((np.ones((4, 4, 4, 2), np.float32), np.full((4, 4, 4), 9, np.int32)) for _ in range(2))
        copy_patch(voxels, labels, table, matrix.astype(np.int64), *copied)
        cut_patch(voxels, labels, table, matrix, np.zeros((1, 1, 1, 3)), *cut)
        np.testing.assert_array_equal(copied[0], cut[0])
        np.testing.assert_array_equal(copied[1], cut[1])
        outside += np.isnan(copied[0]).mean() / 48
    assert 0.1 < outside < 0.9
