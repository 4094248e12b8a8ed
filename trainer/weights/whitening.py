"""A first conv that decorrelates the patches of the training images, which makes the layers after it learn sooner."""

import numpy as np

from fusefleet.configs.errors import InputError
from fusefleet.trainer.data.dataset import JobData
from fusefleet.trainer.data.draws import permutation

_VALUES = 1 << 19  # how many pixels of the training images are sampled
_FLOOR = 5e-4  # added to each variance, so that noise is not blown up


def whiten(weight: np.ndarray, data: JobData) -> None:
    """Fills [filters, C, H, W] with the patches' main directions at unit variance, and with their negatives."""
    from fusefleet.trainer.data.loader import fill  # numba takes a while to load

    if data.rule.is_for_volumes:
        raise InputError("`init: whiten` is for 2-D images; for volumes, choose another")
    (channels, height, width), split = data.input_shape, data.train
    samples = permutation(data.seed, "whitening", 0, len(split))[: max(_VALUES // (height * width), 8)]
    images = np.empty((len(samples), height, width, channels), np.float32)
    labels = np.empty((len(samples), *((height, width) if split.masks else split.labels.shape[1:])), split.labels.dtype)
    fill(data, split, samples, images, labels)
    window = min(weight.shape[2], height), min(weight.shape[3], width)
    if window != weight.shape[2:]:
        return
    patches = np.lib.stride_tricks.sliding_window_view(images, window, axis=(1, 2))
    patches = patches[:, :: weight[0].size // 32 + 1, :: weight[0].size // 32 + 1].reshape(-1, weight[0].size)
    patches = patches[np.isfinite(patches).all(axis=1)].astype(np.float64)
    variances, directions = np.linalg.eigh(patches.T @ patches / max(len(patches), 1))
    count = min(len(weight) // 2, len(variances))
    filters = (directions / np.sqrt(np.maximum(variances, 0) + _FLOOR)).T[::-1][:count]
    weight[: 2 * count] = np.concatenate([filters, -filters]).reshape(-1, *weight.shape[1:])
