"""The ONNX export for any size answers as `predict` does."""

import json
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from fusefleet.trainer.scoring.inference import Predictor
from fusefleet.trainer.scoring.models import Models
from tests.trainer.fleets import SMALL
from tests.trainer.photos import noise, save
from tests.trainer.untrained import PER_PIXEL, onnx_session, untrained

SIZE = (12, 16)
SIZES = [SIZE, (1, 1), (5, 7), (13, 16), (12, 29), (9, 40), (21, 28), (97, 31), (150, 201)]


def blotches(seed, size, channels):
    """Noise at two scales, so that both the box and the filter matter."""
    coarse = np.asarray(Image.fromarray(noise(seed, (3, 3, 3))).resize(size[::-1], Image.Resampling.NEAREST))
    return (coarse // 2 + noise(seed, (*size, 3), top=128))[..., :channels]


def both(checkpoint, images, folder):
    """For each image, the export's answer and that of `predict`."""
    paths = [
        save(folder / f"{n}.png", image if image.shape[2] > 1 else image[..., 0]) for n, image in enumerate(images)
    ]
    session, per_pixel = onnx_session(checkpoint, "onnx_any_size"), checkpoint.spec.data.per_pixel
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == list(checkpoint.classes)
    with Models([checkpoint], len(paths)) as models:
        predicted = [one.result for one in Predictor(models).predict(paths)]
    if not per_pixel:
        predicted = [np.exp(logits - np.logaddexp.reduce(logits)) for logits in predicted]
    images = [image if image.dtype == np.uint8 else np.float32(image) for image in images]
    return [session.run(["mask" if per_pixel else "probabilities"], {"image": image})[0] for image in images], predicted


def with_rule(checkpoint, **keys):
    return replace(checkpoint, preprocessing=replace(checkpoint.preprocessing, **keys))


@pytest.mark.parametrize(
    "rule",
    [
        {"resize": "whole"},
        {"resize": "crop"},
        {"resize": "crop", "crop_fraction": 0.875, "interpolation": "bicubic"},
        {"resize": "none"},
    ],
)
def test_probabilities_are_those_of_predict(tmp_path, rule):
    images = [blotches(n, size, 3) for n, size in enumerate(SIZES)] + [blotches(0, (30, 20), 1)]
    exported, predicted = both(with_rule(untrained(SMALL, SIZE), **rule), images, tmp_path)
    np.testing.assert_allclose(exported, predicted, atol=2e-3)  # a tie may round to the other grey level
    assert np.std(predicted, axis=0).max() > 0.02


def test_a_grey_model_takes_colour_and_a_deep_one_its_own_values(tmp_path):
    checkpoint = untrained(SMALL, SIZE)
    checkpoint.model["c1.weight"] = checkpoint.model["c1.weight"][:, :1] * 2
    grey = with_rule(checkpoint, input_shape=(1, *SIZE), mean=(0.4,), std=(0.2,))
    np.testing.assert_allclose(*both(grey, [blotches(1, (30, 50), c) for c in (1, 3)], tmp_path), atol=5e-4)
    deep = [blotches(1, (30, 50), 1).astype(np.uint16) * 257]
    np.testing.assert_allclose(
        *both(with_rule(grey, scale=1 / 65535, pixel_type="uint16", pixel_range=(0, 65535)), deep, tmp_path), atol=5e-4
    )


@pytest.mark.parametrize(("model", "resize"), [(PER_PIXEL, "none"), (PER_PIXEL, "whole"), ({"arch": "unet"}, "none")])
def test_a_mask_has_its_images_size_and_is_that_of_predict(tmp_path, model, resize):
    sizes = SIZES if model is PER_PIXEL else [(21, 28)]
    images = [blotches(n, size, 3) for n, size in enumerate(sizes)]
    exported, predicted = both(untrained(model, SIZE, task="segmentation", resize=resize), images, tmp_path)
    assert [mask.shape for mask in exported] == sizes
    assert min((ours == theirs).mean() for ours, theirs in zip(exported, predicted, strict=True)) > 0.99
    assert len(np.unique(predicted[-1])) > 1


def test_an_image_with_other_channels_is_refused():
    with pytest.raises(Exception, match="MatMul"):
        onnx_session(untrained(SMALL), "onnx_any_size").run(None, {"image": noise(0, (9, 9, 4))})
