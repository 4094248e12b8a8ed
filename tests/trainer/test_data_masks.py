"""Segmentation data: masks are checked, and follow their images."""

import re

import numpy as np
import pytest

from fusefleet.configs.errors import InputError
from fusefleet.configs.spec import validate_spec
from fusefleet.trainer.data.loader import fill
from fusefleet.trainer.data.opening import open_dataset
from fusefleet.trainer.job import open_job

MASKS = np.random.default_rng(0).integers(0, 4, (6, 7, 9), np.uint8)
MASKS[:, 2, 3] = 255


def spec_of(train=None, **data):
    return validate_spec({"model": {"arch": "resnet20"}, "data": {"val_fraction": 0} | data, "train": train or {}})


def segmentation(folder, masks=MASKS, **data):
    """Each pixel is its label plus 1, and padding is 0."""
    np.savez(folder / "d.npz", **{"train/images": MASKS + np.float32(1), "train/labels": masks})
    return spec_of(path=str(folder / "d.npz"), **{"task": "segmentation"} | data)


@pytest.mark.parametrize("augment", [[], ["flip", "vflip", {"name": "pad_crop", "padding": 3}], ["cutout"]])
def test_masks_follow_their_images_and_padding_is_ignored(tmp_path, augment):
    spec = segmentation(tmp_path, augment=augment)
    data = open_dataset(spec)
    images, labels = np.empty((6, 7, 9, 1), np.float32), np.empty((6, 7, 9), np.int32)
    fill(data, data.train, np.arange(6), images, labels, epoch=1, augment=spec.data.augment)
    assert len(data.classes) == 4
    np.testing.assert_array_equal(labels, np.where(images == 256, 0, images)[..., 0] - 1)
    assert (images == 0).any() == bool(augment)


@pytest.mark.parametrize("augment", [[], ["random_crop"], ["random_resized_crop", "flip", "pad_crop"]])
@pytest.mark.parametrize("size", [(16, 12), (50, 30)])
def test_masks_follow_through_resizing_and_cropping(tmp_path, augment, size):
    """Each pixel holds its own place, and each label names that place."""
    places = np.broadcast_to(np.indices((40, 50), np.float32).transpose(1, 2, 0) + 1, (20, 40, 50, 2))
    masks = (places @ (100, 1)).astype(np.int16)
    np.savez(tmp_path / "d.npz", **{"train/images": places, "train/labels": masks})
    spec = spec_of(
        path=str(tmp_path / "d.npz"), task="segmentation", image_size=size, augment=augment, mask_values="numbers"
    )
    data, images, labels = open_dataset(spec), np.empty((20, *size, 2), np.float32), np.empty((20, *size), np.int32)
    fill(data, data.train, np.arange(20), images, labels, epoch=1, augment=spec.data.augment)
    np.testing.assert_array_equal(labels == -1, images[..., 0] == 0)
    assert np.abs(np.stack(np.divmod(labels, 100), -1) - images)[labels >= 0].max() < 0.75
    if augment == ["random_crop"]:  # at full resolution, wherever it lies
        assert (labels >= 0).sum() == 20 * min(size[0], 40) * size[1]
        assert (np.diff(labels)[labels[..., 1:] >= 0] == 1).all()
        assert len(np.unique(labels.max(axis=(1, 2)))) > 10


@pytest.mark.parametrize(
    ("masks", "data", "message"),
    [
        (MASKS, {"classes": 4, "ignore_label": 9}, "sample 0 has the label 255, but classes run from 0 to 3"),
        (MASKS.astype(np.int8) * 2, {}, "sample 0 has the label -2, but classes run from 0 to 6"),
        (MASKS * 0, {"classes": 2}, "the masks hold only 0, so there is one class"),
        (MASKS[:, 1:], {}, "has the shape (6, 6, 9), not (6, 7, 9)"),
        (MASKS, {"task": "classification"}, "for masks, set `data.task: segmentation`"),
    ],
)
def test_a_wrong_mask_is_named(tmp_path, masks, data, message):
    with pytest.raises(InputError, match=re.escape(message)):
        open_dataset(segmentation(tmp_path, masks, **data))


def test_the_fingerprint_sees_the_masks(tmp_path):
    before = open_dataset(segmentation(tmp_path)).fingerprint
    assert open_dataset(segmentation(tmp_path, MASKS[::-1])).fingerprint != before


def test_synthetic_masks_can_be_told_from_the_colours():
    train = open_dataset(spec_of(builtin="synthetic", task="segmentation", samples=8, classes=2)).train
    np.testing.assert_array_equal(train.masks.source.array, train.images.array[..., 2:] >= 128)
    assert train.masks.source.array[1].mean() == 0.25


def test_class_weights_must_match_the_classes():
    with pytest.raises(InputError, match="one number for each of the 10 classes, not 2"):
        open_job(spec_of({"class_weights": [1, 2]}, builtin="synthetic", samples=8))
