"""Mixup and CutMix. A partner comes from the whole split, since a rank's batch depends on the fleet."""

from collections.abc import Callable

import numpy as np

from fusefleet.configs.sections.augment import CutMix, Mixup
from fusefleet.trainer.data import pixels
from fusefleet.trainer.data.augmenting import RandomDraws


def mix(
    draws: RandomDraws,
    partners: int,
    load: Callable[[np.ndarray, np.ndarray, np.ndarray], None],
    images: np.ndarray,
    labels: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Gives the partners' classes, and their shares. Targets, and masks under CutMix, are mixed in `labels` itself.

    `load` fills images and labels for sample indices below `partners`. No sample gets both Mixup and CutMix.
    """
    mixup, cutmix, count, size = draws.step(Mixup), draws.step(CutMix), len(images), np.array(images.shape[1:3])
    shares, boxes = np.zeros(count, np.float32), np.zeros((count, 4), np.int64)
    step = mixup or cutmix
    assert step
    which, *for_share = draws.uniform(step, 3)
    if mixup:
        shares[:] = _smaller_beta(mixup.alpha, *for_share)
    if cutmix:
        _, *for_area, is_larger, is_chosen, down, across = draws.uniform(cutmix, 7)
        area = np.abs((is_larger < 0.5) - _smaller_beta(cutmix.alpha, *for_area)) * (is_chosen < cutmix.p)
        middles, sides = np.column_stack([down, across]) * size, np.sqrt(area)[:, None] * size
        boxes[:] = np.clip(np.rint(np.hstack([middles - sides / 2, middles + sides / 2])), 0, np.tile(size, 2))
        shares[is_chosen < cutmix.p] = 0
    others, their_labels = np.empty_like(images), np.empty_like(labels)
    load((which * partners).astype(np.int64), others, their_labels)
    if mixup:
        pixels.blend(images.reshape(count, -1), others.reshape(count, -1), shares)
    areas, has_masks = (boxes[:, 2:] - boxes[:, :2]).prod(axis=1), labels.ndim > 2
    for n in np.flatnonzero(areas):
        box = n, slice(*boxes[n, 0::2]), slice(*boxes[n, 1::2])
        images[box] = others[box]
        if has_masks:
            labels[box] = their_labels[box]
        else:
            shares[n] = areas[n] / size.prod()  # the box's area after clipping to the image
    if labels.dtype.kind == "f":
        is_mixed = shares > 0
        labels[is_mixed] += shares[is_mixed, None] * (their_labels - labels)[is_mixed]
    return their_labels, shares


def _smaller_beta(alpha: float, u: np.ndarray, v: np.ndarray) -> np.ndarray:
    """min(B, 1 − B) for B ~ Beta(alpha, alpha), from two uniform numbers and with no rejection.

    Bailey's polar formula gives Student's t with 2 alpha degrees of freedom, and B = 1/2 + sin(atan(t / √ν)) / 2.
    """
    with np.errstate(over="ignore"):
        return 0.5 - np.abs(np.sin(np.arctan(np.sqrt((1 - u) ** (-1 / alpha) - 1) * np.cos(2 * np.pi * v)))) / 2
