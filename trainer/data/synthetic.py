"""Noise with a tint for each class, over the image or over one rectangle of it: quick to make and to learn."""

import math

import numpy as np

from fusefleet.configs.errors import InputError
from fusefleet.configs.models import IMAGE_SIZES
from fusefleet.configs.spec import JobSpec
from fusefleet.trainer.data.arrays import allocate
from fusefleet.trainer.data.contents import Part
from fusefleet.trainer.data.draws import draw
from fusefleet.trainer.data.source import ArraySource

DEFAULT_SAMPLES = 1024
DEFAULT_CLASSES = 10
MAX_SAMPLES = 10_000_000
_POOL_BYTES = 8 << 20  # samples past this many bytes repeat the earlier ones


def synthesize(spec: JobSpec) -> tuple[Part, int]:
    """The samples, and the number of classes."""
    samples, classes = spec.data.samples or DEFAULT_SAMPLES, spec.data.class_count or DEFAULT_CLASSES
    if samples > MAX_SAMPLES:
        raise InputError(f"data.samples: may be at most {MAX_SAMPLES:,}; raise `train.epochs` for a longer run")
    side = IMAGE_SIZES.get(spec.model.arch or "", 32)
    height, width = spec.data.plane_size or (side, side)
    channels = spec.data.channels or 3
    size = height * width * channels
    if size > _POOL_BYTES * 8:
        raise InputError(f"data.image_size: {height}×{width} is too large for synthetic data; stay within 4096×4096")
    distinct = min(samples, max(_POOL_BYTES // size, 2))
    images = allocate((distinct, height, width, channels), np.dtype(np.uint8), "synthetic data")
    labels = np.arange(distinct, dtype=np.int32) % classes
    words = np.arange(math.ceil(size / 8))
    masks = _rectangles(spec.seed, labels, height, width) if spec.data.per_pixel else None
    tints = _tints(labels, channels)
    for row, label in enumerate(labels):
        noise = draw(spec.seed, "synthetic", row, words).view(np.uint8)[:size] >> 1  # 0..127
        tint = np.tile(tints[label], width) if masks is None else tints[masks[row]].reshape(height, -1)
        images[row] = (noise.reshape(height, -1) + tint).reshape(height, width, channels)
    rows = np.arange(samples) % distinct
    if masks is None:
        return Part(ArraySource(images), rows, labels[rows]), classes
    return Part(ArraySource(images), rows, np.zeros(samples, np.int32), ArraySource(masks[..., None])), classes


def _rectangles(seed: int, labels: np.ndarray, height: int, width: int) -> np.ndarray:
    """Masks of class 0, each with a rectangle of its label that is half as high and wide."""
    masks = np.zeros((len(labels), height, width), np.min_scalar_type(labels.max()))
    for mask, label, bits in zip(masks, labels, draw(seed, "rectangle", 0, np.arange(len(labels))), strict=True):
        top, left = (int(bits) >> 32) % (height // 2 + 1), int(bits) % (width // 2 + 1)
        mask[top : top + (height + 1) // 2, left : left + (width + 1) // 2] = label
    return masks


def _tints(labels: np.ndarray, channels: int) -> np.ndarray:
    """uint8 [N, channels] in 0..128: each class is a point of the coarsest colour grid that has room for all."""
    axes = min(channels, 3)
    levels = max(math.ceil((int(labels.max()) + 1) ** (1 / axes)), 2)
    points = np.stack(np.unravel_index(labels, (levels,) * axes), axis=1) * 128 // (levels - 1)
    return points[:, np.arange(channels) % axes].astype(np.uint8)
