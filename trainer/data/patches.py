"""What an epoch is made of: each training image once, or with `random_crop` or volumes, enough patches to cover it."""

import math

import numpy as np

from fusefleet.configs.sections.augment import RandomCrop
from fusefleet.configs.sections.data import DataSpec
from fusefleet.trainer.data.dataset import JobData, Split

FOREGROUND_SHARE = 0.33  # of a volume's patches, by default
MAX_PATCHES = 1 << 24  # in an epoch, since each rank holds their order in memory


def epoch_samples(spec: DataSpec, data: JobData) -> Split:
    """The training split, with an image repeated for each of its patches."""
    train, is_of_volumes = data.train, data.rule.is_for_volumes and spec.per_pixel
    crop = next(
        (step for step in spec.augment if isinstance(step, RandomCrop)), RandomCrop() if is_of_volumes else None
    )
    if crop is None or crop.patches == 1:
        return train
    if crop.patches == "auto":
        areas = (train.images.sizes if is_of_volumes else train.images.own_sizes)(train.rows).prod(axis=1)
        # Each pixel of a mask is a label to learn from. An image with one label that is barely larger needs one patch.
        wanted = (np.ceil if spec.per_pixel else np.rint)(areas / math.prod(data.input_shape[1:]))
    else:
        wanted = np.full(len(train), crop.patches)
    counts = np.clip(wanted, 1, max(MAX_PATCHES // len(train), 1)).astype(np.int64)
    images = np.repeat(np.arange(len(train)), counts)
    turns = np.arange(len(images)) - (np.cumsum(counts) - counts)[images]
    return train.select(images[np.argsort(turns, kind="stable")])  # unshuffled, each image's first patch comes first
