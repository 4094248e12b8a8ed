"""Resizing and the augmentations, against Pillow and their own formulas."""

import numpy as np
import pytest
from PIL import Image, ImageEnhance

from fusefleet.checkpoints.format import Preprocessing
from fusefleet.configs.errors import InputError
from fusefleet.configs.sections.augment import RandomResizedCrop
from fusefleet.trainer.data.draws import uniform
from fusefleet.trainer.data.feeder import Feeder, pieces_for
from fusefleet.trainer.data.framing import random_boxes, tiles
from fusefleet.trainer.data.loader import render
from tests.trainer.photos import loaded, noise, opened, pixels_of, steps_of

EVERYTHING = ["random_resized_crop", "pad_crop", "flip", "vflip", "color_jitter", "cutout", "mixup"]


def arrays(folder, pixels, **data):
    np.savez(folder / "d.npz", **{"train/images": pixels, "train/labels": np.arange(len(pixels))})
    return opened(folder / "d.npz", **{"image_size": None} | data)


@pytest.mark.parametrize("channels", [1, 3, 5])
def test_any_box_is_resized_as_pillow_does(tmp_path, channels):
    pixels, random = noise(0, (1, 61, 47, channels)), np.random.default_rng(0)
    source = arrays(tmp_path, pixels).train.images
    for _ in range(30):
        size, extent = random.integers(1, 40, 2).tolist(), random.uniform(1, (61, 47))
        top, left = random.uniform(0, (61, 47) - extent)
        rule = Preprocessing(input_shape=(channels, *size), scale=1, mean=(0,) * channels, std=(1,) * channels)
        out = np.empty((1, *size, channels), np.float32)
        render(source, np.array([0]), np.array([[top, left, *extent]]), rule, out)
        box = left, top, left + extent[1], top + extent[0]
        planes = [Image.fromarray(pixels[0, ..., c].astype(np.float32)) for c in range(channels)]
        expected = np.dstack([plane.resize(size[::-1], Image.Resampling.BILINEAR, box) for plane in planes])
        np.testing.assert_allclose(out[0], expected, atol=0.01)


def test_arrays_of_another_size_are_resized_whole(tmp_path):
    pixels = noise(0, (2, 20, 9, 3))
    expected = Image.fromarray(pixels[1]).resize((12, 7), Image.Resampling.BILINEAR)
    np.testing.assert_allclose(pixels_of(arrays(tmp_path, pixels, image_size=[7, 12]))[1], expected, atol=1.01)


def test_flips_give_each_mirror_image_equally_often(tmp_path):
    image = noise(0, (5, 6, 3))
    seen = pixels_of(arrays(tmp_path, np.stack([image] * 400)), augment=["flip", "vflip"]).round()
    counts = [(seen == image[::y, ::x]).all(axis=(1, 2, 3)).sum() for y in (1, -1) for x in (1, -1)]
    assert sum(counts) == 400 and min(counts) > 70


def test_random_boxes_keep_to_their_area_their_shape_and_the_image():
    sizes, step = np.tile([[300, 400], [10, 900]], (1000, 1)), RandomResizedCrop(scale=(0.2, 0.6))
    boxes = random_boxes(sizes, (32, 32), "crop", 0, 1, np.arange(2000), [step])
    assert (boxes[:, :2] >= -1e-9).all() and (boxes[:, :2] + boxes[:, 2:] <= sizes + 1e-9).all()
    areas, ratios = boxes[::2, 2:].prod(axis=1) / (300 * 400), boxes[:, 3] / boxes[:, 2]
    assert (areas.min(), areas.mean(), areas.max()) == pytest.approx((0.2, 0.4, 0.6), abs=0.01)
    assert (ratios.min(), ratios.max()) == pytest.approx((3 / 4, 4 / 3), abs=0.01)


@pytest.mark.parametrize("channels", [1, 3])
def test_colour_jitter_is_pillows(tmp_path, channels):
    pixels = noise(0, (9, 6, 7, channels), top=60) + np.uint8(60)  # never clipped on the way
    seen = pixels_of(arrays(tmp_path, pixels), augment=["color_jitter"])
    factors = 0.6 + 0.8 * uniform(0, "color_jitter", 1, np.arange(9), 4)[:3].T
    for ours, original, amounts in zip(seen, pixels, factors, strict=True):
        image = Image.fromarray(original.squeeze())
        for kind, amount in zip(
            (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color), amounts, strict=True
        ):
            image = kind(image).enhance(amount)
        np.testing.assert_allclose(ours.squeeze(), image, atol=4)  # Pillow rounds down three times


def test_hue_turns_colours_leaves_greys_and_stays_in_range(tmp_path):
    pixels = np.broadcast_to(np.array([[[255, 0, 0], [90, 90, 90]]], np.uint8), (99, 1, 2, 3))
    only_hue = {"name": "color_jitter", "brightness": 0, "contrast": 0, "saturation": 0, "hue": 0.5}
    seen = pixels_of(arrays(tmp_path, pixels), augment=[only_hue]).round()
    assert (seen[:, 0, 1] == 90).all() and seen.min() == 0 and seen.max() <= 255
    assert np.bincount(seen[:, 0, 0].argmax(axis=1)).min() > 20


def test_cutout_blanks_one_square_to_the_mean(tmp_path):
    data = arrays(tmp_path, noise(0, (200, 9, 12, 3)))
    plain, cut = loaded(data)[0], loaded(data, augment=[{"name": "cutout", "size": 4}])[0]
    hole = (cut != plain).all(axis=3)
    assert (cut[hole] == 0).all() and (cut[~hole] == plain[~hole]).all() and hole.any(axis=0).all()
    heights, widths = hole.any(axis=2).sum(axis=1), hole.any(axis=1).sum(axis=1)
    assert (hole.sum(axis=(1, 2)) == heights * widths).all() and (heights.min(), heights.max()) == (2, 4)


@pytest.mark.parametrize("alpha", [0.01, 0.2, 1.0, 8.0])
def test_mixup_blends_images_as_it_says_by_a_beta_share(tmp_path, alpha):
    data = arrays(tmp_path, noise(0, (4000, 2, 2, 3)))
    plain, (mixed, labels, others, shares) = loaded(data)[0], loaded(data, augment=[{"name": "mixup", "alpha": alpha}])
    weight = shares[:, None, None, None]
    np.testing.assert_allclose(mixed, (1 - weight) * plain[labels] + weight * plain[others], atol=1e-5)
    assert len(np.unique(others)) > 2000
    beta, levels = np.random.default_rng(0).beta(alpha, alpha, 40_000), [0.1, 0.3, 0.5, 0.7, 0.9]
    np.testing.assert_allclose(np.quantile(shares, levels), np.quantile(np.minimum(beta, 1 - beta), levels), atol=0.025)


def test_a_sample_is_the_same_in_any_company_thread_and_order(tmp_path):
    data = arrays(tmp_path, noise(0, (12, 150, 170, 3)), image_size=160)
    whole = loaded(data, epoch=3, augment=EVERYTHING)
    np.testing.assert_equal(loaded(data, None, [11, 4], epoch=3, augment=EVERYTHING), [part[[11, 4]] for part in whole])
    assert (loaded(data, epoch=4, augment=EVERYTHING)[0] != whole[0]).any(axis=(1, 2, 3)).all()

    steps = steps_of(EVERYTHING)
    targets = [np.zeros_like(part) for part in whole]
    with Feeder(data, data.train, targets, steps, threads=3) as feeder:
        for expected, asked in [(range(12), range(12)), ([1, 2], [7, 3, 5]), ([0], []), ([], [9])]:
            feeder.expect(np.array(expected, np.int64), 3)
            feeder.load(samples := np.array(asked, np.int64), 3)
            np.testing.assert_equal([part[: len(samples)] for part in targets], [part[samples] for part in whole])


def test_arrays_that_are_loaded_in_place_are_the_same_on_any_number_of_threads(tmp_path):
    data, moves = arrays(tmp_path, noise(0, (12, 160, 160, 3)), image_size=160), ["flip", "pad_crop"]
    whole = loaded(data, epoch=3, augment=moves)
    targets, samples = [np.zeros_like(part) for part in whole], np.arange(11, 0, -1)
    assert pieces_for(len(samples), targets[0][0].size, threads=4) == 3
    with Feeder(data, data.train, targets, steps_of(moves), threads=4) as feeder:
        feeder.load(samples, 3)
    np.testing.assert_equal([part[:11] for part in targets], [part[samples] for part in whole])
    assert not targets[0][11].any()


@pytest.mark.parametrize("image", [(1, 1), (16, 8), (17, 100), (61, 9)])
def test_tiles_answer_for_each_pixel_once(image):
    times = np.zeros(image, int)
    for (y, x, height, width), (top, left, bottom, right) in zip(*tiles(*image, (16, 8)), strict=True):
        times[top:bottom, left:right] += 1
        assert y <= top and bottom <= y + height and x <= left and right <= x + width
        assert top == 0 or top - y >= 2
    assert (times == 1).all()


@pytest.mark.parametrize(
    "step", [{"name": "random_resized_crop", "scale": [0.9, 0.1]}, {"name": "mixup", "alpha": 0}, {"name": "rotate"}]
)
def test_a_wrong_augmentation_is_refused(step):
    with pytest.raises(InputError, match=r"data\.augment"):
        steps_of([step])
