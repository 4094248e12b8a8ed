"""What a data set holds, for `fusefleet check`."""

from typing import Any

import numpy as np

from fusefleet.trainer.data.dataset import Dataset, Split


def census(data: Dataset) -> dict[str, Any]:
    """As JSON. With masks, a class's counts are of pixels, at the masks' own size."""
    splits = {"train": data.train} | ({"val": data.val} if data.val else {})
    counts = {name: _class_counts(split, len(data.classes)) for name, split in splits.items()}
    own = np.concatenate([split.images.own_sizes(split.rows) for split in splits.values()])
    sizes, images = np.unique(own, axis=0, return_counts=True)
    by_area = sizes[np.argsort(sizes.prod(axis=1))]
    totals = np.sum(list(counts.values()), axis=0)
    return {
        "class_counts": [
            {"name": name} | {split: int(numbers[index]) for split, numbers in counts.items()}
            for index, name in enumerate(data.classes)
        ],
        "image_sizes": {
            "different": len(sizes),
            "smallest": by_area[0].tolist(),
            "commonest": sizes[images.argmax()].tolist(),
            "largest": by_area[-1].tolist(),
        },
        "pixel_type": data.train.images.dtype.name,
    } | ({"ignored": float(totals[-1] / totals.sum())} if data.legend else {})


def _class_counts(split: Split, classes: int) -> np.ndarray:
    return split.masks.counts(split.rows, classes) if split.masks else np.bincount(split.labels, minlength=classes)
