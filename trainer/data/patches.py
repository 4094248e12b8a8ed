"""What an epoch is made of: each training image once, or with `random_crop`, enough patches to cover it."""

from contextlib import suppress

import numpy as np

from fusefleet.configs.sections.data import DataSpec, RandomCrop
from fusefleet.trainer.data.dataset import Dataset, Split

MAX_PATCHES = 1 << 24  # in an epoch, since each rank holds their order in memory
_MAX_HEADERS = 4096  # files that a quick look opens


def epoch_samples(spec: DataSpec, data: Dataset, *, quick: bool) -> Split:
    """The training split, with an image repeated for each of its patches. A `quick` look decodes no image file."""
    train, (_, height, width) = data.train, data.input_shape
    crop = next((step for step in spec.augment if isinstance(step, RandomCrop)), None)
    if crop is None or crop.patches == 1:
        return train
    if crop.patches == "auto":
        areas = _areas_from_headers(train) if quick else train.images.own_sizes(train.rows).prod(axis=1)
        # Each pixel of a mask is a label to learn from. An image with one label that is barely larger needs one patch.
        wanted = (np.ceil if spec.per_pixel else np.rint)(areas / (height * width))
    else:
        wanted = np.full(len(train), crop.patches)
    counts = np.clip(wanted, 1, max(MAX_PATCHES // len(train), 1)).astype(np.int64)
    images = np.repeat(np.arange(len(train)), counts)
    turns = np.arange(len(images)) - (np.cumsum(counts) - counts)[images]
    return train.select(images[np.argsort(turns, kind="stable")])  # unshuffled, each image's first patch comes first


def _areas_from_headers(split: Split) -> np.ndarray:
    """A file that is not opened, or cannot be, is taken to be like its neighbours."""
    from PIL import Image  # slow to import

    from fusefleet.trainer.data.files.pictures import Pictures

    if not isinstance(split.images, Pictures):
        return split.images.own_sizes(split.rows).prod(axis=1)
    areas = {}
    for sample in np.linspace(0, len(split) - 1, min(len(split), _MAX_HEADERS)).astype(int):
        path = split.images.path(split.rows[sample])
        if path.is_file():  # opening a pipe would wait for ever
            with suppress(Exception), Image.open(path, formats=("JPEG", "PNG", "TIFF", "BMP", "WEBP")) as image:
                areas[sample] = image.height * image.width
    return np.interp(np.arange(len(split)), list(areas) or [0], list(areas.values()) or [0])
