"""Cutting patches out of volumes."""

import itertools

import numpy as np
import pytest
from scipy.ndimage import map_coordinates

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


@pytest.mark.parametrize("points", [1, 2, 4])
def test_a_warped_patch_is_interpolated_as_scipy_does(points):
    rng, shape = np.random.default_rng(points), (6, 7, 9)
    voxels, table = rng.normal(size=(7, 8, 9, 2)).astype(np.float32), np.array([0, 2, 1], np.int32)
    labels = rng.integers(3, size=(4, 4, 5)).astype(np.uint8).repeat(2, 0).repeat(2, 1).repeat(2, 2)[:7, :, :9]
    matrix, grid = np.eye(3, 4) + rng.normal(0, 0.1, (3, 4)), rng.normal(0, 0.5, (points,) * 3 + (3,)) * (points > 1)
    out, classes = np.empty((*shape, 2), np.float32), np.empty(shape, np.int32)
    cut_patch(voxels, labels, table, matrix, grid, out, classes)

    places = np.indices(shape).reshape(3, -1)
    cell, share = np.divmod((places + 0.5) / np.array(shape)[:, None] * (points - 1), 1)
    shift = [map_coordinates(grid[..., axis], cell + 3 * share**2 - 2 * share**3, order=1) for axis in range(3)]
    at = matrix[:, :3] @ places + matrix[:, 3:] + shift
    inside = ((at >= -0.5) & (at < np.array(labels.shape)[:, None] - 0.5)).all(axis=0)
    planes = [*np.moveaxis(voxels, 3, 0), *(1.0 * (labels == label) for label in range(3))]
    values, weights = np.split(np.array([map_coordinates(one, at, order=1, mode="nearest") for one in planes]), [2])
    assert 0.3 < inside.mean() < 1
    np.testing.assert_allclose(out.reshape(-1, 2).T, np.where(inside, values, np.nan), atol=1e-5)
    np.testing.assert_array_equal(classes.ravel(), np.where(inside, table[weights.argmax(axis=0)], -1))
