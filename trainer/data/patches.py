"""What an epoch is made of: each training image once, or with `random_crop`, enough patches to cover it."""

import numpy as np

from fusefleet.configs.sections.augment import RandomCrop
from fusefleet.configs.sections.data import DataSpec
from fusefleet.trainer.data.dataset import Dataset, Split

MAX_PATCHES = 1 << 24  # in an epoch, since each rank holds their order in memory


def epoch_samples(spec: DataSpec, data: Dataset) -> Split:
    """The training split, with an image repeated for each of its patches."""
    train, (_, height, width) = data.train, data.input_shape
    crop = next((step for step in spec.augment if isinstance(step, RandomCrop)), None)
    if crop is None or crop.patches == 1:
        return train
    if crop.patches == "auto":
        areas = train.images.own_sizes(train.rows).prod(axis=1)
        # Each pixel of a mask is a label to learn from. An image with one label that is barely larger needs one patch.
        wanted = (np.ceil if spec.per_pixel else np.rint)(areas / (height * width))
    else:
        wanted = np.full(len(train), crop.patches)
    counts = np.clip(wanted, 1, max(MAX_PATCHES // len(train), 1)).astype(np.int64)
    images = np.repeat(np.arange(len(train)), counts)
    turns = np.arange(len(images)) - (np.cumsum(counts) - counts)[images]
    return train.select(images[np.argsort(turns, kind="stable")])  # unshuffled, each image's first patch comes first
