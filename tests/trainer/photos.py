"""Folders of image files for tests, and what a model gets from them."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from fusefleet.configs.spec import validate_spec
from fusefleet.trainer.data.loader import fill
from fusefleet.trainer.data.opening import open_dataset
from fusefleet.trainer.data.source import quietly

PUBLIC = Path(__file__).parents[3] / "shared" / "data"
needs_public_images = pytest.mark.skipif(not PUBLIC.is_dir(), reason=f"the public test images are not in {PUBLIC}")


def noise(seed, shape=(8, 8, 3), dtype=np.uint8, top=256):
    return np.random.default_rng(seed).integers(0, top, shape, dtype)


def save(path, image, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(path, **options)
    return path


def class_folders(folder, counts, shape=(8, 8, 3), suffix=".png"):
    """Noise, with a tint for each class."""
    for tint, (name, count) in enumerate(counts.items()):
        for number in range(count):
            pixels = noise([tint, number], shape, top=128) + np.uint8(120) * (np.arange(3) == tint % 3)
            save(folder / name / f"{number:03}{suffix}", pixels)
    return folder


def opened(path, *, quick=False, origin=None, seed=0, progress=quietly, **data):
    data = {"path": str(path), "image_size": 8, "val_fraction": 0} | data
    spec = validate_spec({"seed": seed, "model": {"arch": "resnet20"}, "data": data})
    return open_dataset(spec, origin, None if quick else progress)


def steps_of(augment):
    return validate_spec({"model": {"arch": "resnet20"}, "data": {"path": ".", "augment": augment}}).data.augment


def loaded(data, split=None, samples=None, *, epoch=1, augment=()):
    """Images, labels, and mixup's two arrays."""
    split, (channels, *size) = split or data.train, data.input_shape
    samples = np.arange(len(split)) if samples is None else np.array(samples)
    images, shares = np.full((len(samples), *size, channels), np.nan, np.float32), np.zeros(len(samples), np.float32)
    labels, others = np.zeros((2, len(samples), *(size if split.masks else ())), np.int32)
    fill(data, split, samples, images, labels, others, shares, epoch=epoch, augment=steps_of(augment))
    return images, labels, others, shares


def pixels_of(data, split=None, **options):
    """What the model gets, turned back into the source's values."""
    rule = data.preprocessing
    return (loaded(data, split, **options)[0].astype(np.float64) * rule.std + rule.mean) / rule.scale
