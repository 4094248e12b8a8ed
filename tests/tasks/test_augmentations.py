"""The augmentations that work on rendered images, against Pillow, SciPy and their own formulas."""

import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageOps
from scipy import ndimage

from fusefleet.trainer.data import effects
from fusefleet.trainer.data.loader import fill
from tests.trainer.photos import loaded, noise, opened, pixels_of, steps_of

NEW = ["affine", "elastic", "rot90", "trivial_augment", "gamma", "gaussian_blur", "gaussian_noise", "random_erasing"]
PIXELS = noise(0, (40, 16, 16, 3))


def arrays(folder, pixels=PIXELS, labels=None, **data):
    np.savez(folder / "d.npz", images=pixels, labels=np.arange(len(pixels)) if labels is None else labels)
    return opened(folder / "d.npz", image_size=None, **data)


def test_a_sample_gets_the_same_whatever_it_is_loaded_with(tmp_path):
    data, augment = arrays(tmp_path), [*NEW, "cutmix", "mixup", {"name": "flip", "alternate": True}]
    whole, some = loaded(data, augment=augment), loaded(data, samples=[31, 2], augment=augment)
    for own, part in zip(whole, some, strict=True):
        np.testing.assert_array_equal(own[[31, 2]], part)
    for name in NEW:
        first, second = (loaded(data, augment=[name], epoch=epoch)[0] for epoch in (1, 2))
        assert np.isfinite(first).all() and (first != second).any(), name


def test_alternating_flips_show_both_sides_in_two_epochs(tmp_path):
    first, second = (
        loaded(arrays(tmp_path), augment=[{"name": "flip", "alternate": True}], epoch=n)[0] for n in (4, 5)
    )
    np.testing.assert_array_equal(first, second[:, :, ::-1])


def test_quarter_turns_lose_nothing(tmp_path):
    turned = np.rint(pixels_of(arrays(tmp_path), augment=["rot90"]))
    turns = [[np.array_equal(got, np.rot90(own, n)) for n in range(4)] for got, own in zip(turned, PIXELS, strict=True)]
    assert np.any(turns, axis=1).all() and np.any(turns, axis=0).all()


@pytest.mark.parametrize("step", [{"name": "affine", "degrees": 45, "shear": 10}, {"name": "elastic", "p": 1}])
def test_a_warped_mask_follows_its_image_and_has_only_its_own_labels(tmp_path, step):
    masks = np.kron(noise(1, (20, 2, 2), top=2) * 2, np.ones((16, 16), np.uint8))
    masks[0, 0, 0] = 1
    data = arrays(tmp_path, 100 + 50 * masks, masks, task="segmentation", mask_values="numbers")
    labels, values = loaded(data, augment=[step])[1][1:], pixels_of(data, augment=[step])[1:, ..., 0]
    assert np.unique(labels).tolist() == [-1, 0, 2] and (labels != masks[1:])[labels >= 0].any()
    assert np.abs(values[labels < 0]).max() < 1e-3
    assert np.mean(((values > 150) == (labels == 2))[labels >= 0]) > 0.995


@pytest.mark.parametrize("task", ["classification", "regression"])
def test_cutmix_s_shares_follow_the_area_that_is_left_of_its_box(tmp_path, task):
    data = arrays(tmp_path, np.arange(40, dtype=np.uint8)[:, None, None] * np.ones((16, 16), np.uint8), task=task)
    images, shares, others = np.empty((40, 16, 16, 1), np.float32), np.zeros(40, np.float32), data.train.labels.copy()
    labels = np.empty(others.shape, np.int32 if others.ndim == 1 else np.float32)
    fill(
        data, data.train, np.arange(40), images, labels, others, shares, augment=steps_of([{"name": "cutmix", "p": 1}])
    )
    rule = data.preprocessing
    means = ((images * rule.std + rule.mean) / rule.scale).mean((1, 2, 3))
    mixed = labels.ravel() if labels.ndim > 1 else labels * (1 - shares) + others * shares
    assert mixed == pytest.approx(means, abs=1e-3) and shares.max() > 0.4


def test_blur_noise_gamma_and_erasing(tmp_path):
    data = arrays(tmp_path)
    plain = loaded(data)[0]
    blurred = loaded(data, augment=[{"name": "gaussian_blur", "sigma": [1, 1], "p": 1}])[0]
    assert blurred == pytest.approx(ndimage.gaussian_filter(plain, (0, 1, 1, 0), mode="nearest", truncate=3), abs=1e-5)
    added = loaded(data, augment=[{"name": "gaussian_noise", "std": 0.5, "p": 1}])[0] - plain
    assert (added.mean(), added.std(), np.mean(np.abs(added) > 1)) == pytest.approx((0, 0.5, 0.0455), abs=0.01)
    low, span = plain.min((1, 2), keepdims=True), np.ptp(plain, (1, 2), keepdims=True)
    raised = loaded(data, augment=[{"name": "gamma", "range": [2, 2], "p": 1}])[0]
    assert raised == pytest.approx(low + span * ((plain - low) / span) ** 2, abs=1e-4)
    erased = loaded(data, augment=[{"name": "random_erasing", "scale": [0.25, 0.25], "ratio": [1, 1]}])[0]
    assert set((erased == 0).all(3).sum((1, 2)).tolist()) == {0, 64}


@pytest.mark.parametrize(
    ("kind", "amount", "pillow"),
    [
        (effects.BRIGHTNESS, 1.4, lambda image: ImageEnhance.Brightness(image).enhance(1.4)),
        (effects.COLOUR, 0.3, lambda image: ImageEnhance.Color(image).enhance(0.3)),
        (effects.CONTRAST, 1.7, lambda image: ImageEnhance.Contrast(image).enhance(1.7)),
        (effects.SHARPNESS, 1.8, lambda image: ImageEnhance.Sharpness(image).enhance(1.8)),
        (effects.POSTERISE, 3, lambda image: ImageOps.posterize(image, 3)),
        (effects.SOLARISE, 0.5, ImageOps.solarize),
        (effects.AUTOCONTRAST, 0, ImageOps.autocontrast),
        (effects.EQUALISE, 0, ImageOps.equalize),
    ],
)
def test_trivial_augment_s_colours_are_pillow_s(kind, amount, pillow):
    pixels = 40 + noise(0, (255, 64, 3), top=150)
    images, ones = pixels[None].astype(np.float32), np.ones(3, np.float32)
    effects.retouch(images, np.array([0]), np.array([kind]), np.array([float(amount)]), 0 * ones, 255 * ones)
    assert np.abs(images[0] - np.asarray(pillow(Image.fromarray(pixels)))).max() <= 4


def test_no_augmentation_hides_a_nan_from_the_guard(tmp_path):
    pixels = PIXELS / np.float32(255)
    pixels[:, 6:10, 6:10] = np.nan
    for name in ("gamma", "gaussian_blur", "gaussian_noise", "rot90"):
        assert np.isnan(loaded(arrays(tmp_path, pixels), augment=[name])[0]).any((1, 2, 3)).all(), name
