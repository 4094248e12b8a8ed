"""Which part of an image the model sees. A box is (top, left, height, width), in pixels that may be fractions."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from fusefleet.configs.graph import Pair
from fusefleet.configs.sections.augment import Augmentation, Flip, PadCrop, RandomResizedCrop
from fusefleet.trainer.data.draws import draw, uniform

_OVERLAP = 4  # neighbouring tiles overlap by at least 1 / _OVERLAP of their side


def plain_boxes(sizes: np.ndarray, size: Pair, resize: str, crop_fraction: float) -> np.ndarray:
    """float64 [N, 4]: the boxes without augmentation, for images of `sizes` and a model that takes `size`."""
    wanted = np.array(size, np.float64)
    if resize == "none":
        return np.hstack([(sizes - wanted) // 2, np.broadcast_to(wanted, sizes.shape)])
    whole = np.hstack([np.zeros(sizes.shape), sizes])
    if resize == "whole":
        return whole
    # As timm does: resize to cover `size / crop_fraction` in whole pixels, and cut out the middle.
    cover = np.floor(wanted / crop_fraction)
    resized = np.floor(sizes * (cover / sizes).max(axis=1, keepdims=True) + 1e-9)
    cropped = np.hstack([np.round((resized - wanted) / 2) * sizes / resized, wanted * sizes / resized])
    return np.where((sizes == wanted).all(axis=1, keepdims=True), whole, cropped)


def random_boxes(
    sizes: np.ndarray,
    size: Pair,
    resize: str,
    seed: int,
    epoch: int,
    samples: np.ndarray,
    augment: Sequence[Augmentation],
) -> np.ndarray | None:
    """The boxes that `random_crop` and `random_resized_crop` choose, the second within the first; else None."""
    steps = {step.name: step for step in augment}
    if "random_crop" not in steps and "random_resized_crop" not in steps:
        return None
    corners, extents = np.zeros(sizes.shape), sizes.astype(np.float64)
    if "random_crop" in steps:
        slack = sizes - size  # negative if the image is smaller than the patch, and may then lie anywhere within it
        corners = np.floor(uniform(seed, "random_crop", epoch, samples, 2).T * (np.abs(slack) + 1)) * np.sign(slack)
        extents[:] = size
    if isinstance(step := steps.get("random_resized_crop"), RandomResizedCrop):
        for_ratio, for_area, *for_place = uniform(seed, step.name, epoch, samples, 4)
        height, width = extents.T
        # Aspect ratios vary around that of evaluation's box, so that training and evaluation stretch images alike.
        down, across = (height, width) if resize == "whole" and step.stretch else size
        ratio = step.ratio[0] * (step.ratio[1] / step.ratio[0]) ** for_ratio * across / down  # width / height
        largest = np.minimum(height, width / ratio) ** 2 * ratio  # the area of the largest such box that fits
        low, high = (np.minimum(bound * height * width, largest) for bound in step.scale)
        inner = np.sqrt((low + for_area * (high - low)) / ratio)[:, None] * np.stack([np.ones_like(ratio), ratio], 1)
        corners, extents = corners + np.transpose(for_place) * (extents - inner), inner
    return np.hstack([corners, extents])


def random_moves(seed: int, epoch: int, samples: np.ndarray, augment: Sequence[Augmentation]) -> np.ndarray:
    """int64 [N, 4]: how far the resized box is shifted (down, right), and then whether each axis is mirrored."""
    moves = np.zeros((len(samples), 4), np.int64)
    for step in augment:
        if isinstance(step, Flip):
            moves[:, 2 + (step.name == "flip")] = is_mirrored(seed, epoch, samples, step)
        elif isinstance(step, PadCrop):
            places, bits = 2 * step.padding + 1, draw(seed, step.name, epoch, samples)
            moves[:, 0], moves[:, 1] = np.divmod(bits % np.uint64(places**2), np.uint64(places))
            moves[:, :2] -= step.padding
    return moves


def is_mirrored(seed: int, epoch: int, samples: np.ndarray, step: Flip) -> np.ndarray:
    bits = (
        draw(seed, step.name, 0, samples) + np.uint64(epoch)
        if step.alternate
        else draw(seed, step.name, epoch, samples)
    )
    return (bits & np.uint64(1)).astype(bool)


def tiles(height: int, width: int, size: Pair) -> tuple[np.ndarray, np.ndarray]:
    """Overlapping boxes of `size` that cover an image, and for each the region where its prediction is used.

    The regions, as (top, left, bottom, right) in the image, hold each pixel once and keep away from tiles' edges.
    """
    places = [(y, x) for y in _spans(height, size[0]) for x in _spans(width, size[1])]
    boxes = np.array([(y[0], x[0], *size) for y, x in places], np.float64)
    return boxes, np.array([(y[1], x[1], y[2], x[2]) for y, x in places])


def _spans(length: int, tile: int) -> list[tuple[int, int, int]]:
    last = max(length - tile, 0)
    starts = [*range(0, last, tile - tile // _OVERLAP), last]
    cuts = [0, *((a + tile + b) // 2 for a, b in pairwise(starts)), length]
    return list(zip(starts, cuts, cuts[1:], strict=False))
