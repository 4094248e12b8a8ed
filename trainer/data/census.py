"""What a data set holds, for `fusefleet check`."""

from typing import Any

import numpy as np

from fusefleet.trainer.data.dataset import Dataset, Split
from fusefleet.trainer.data.source import Progress


def census(data: Dataset, progress: Progress) -> dict[str, Any]:
    """As JSON. With masks, a class's counts are of pixels, at the size at which the masks are kept."""
    splits = {"train": data.train} | ({"val": data.val} if data.val else {})
    counts = {name: _class_counts(data, split, progress) for name, split in splits.items()}
    own = np.concatenate([split.images.own_sizes(split.rows) for split in splits.values()])
    sizes, images = np.unique(own, axis=0, return_counts=True)
    by_area = sizes[np.argsort(sizes.prod(axis=1))]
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
    }


def _class_counts(data: Dataset, split: Split, progress: Progress) -> np.ndarray:
    if not split.masks:
        return np.bincount(split.labels, minlength=len(data.classes))
    counts = np.zeros(len(data.classes), np.int64)
    rows, repeats = np.unique(split.rows, return_counts=True)
    for done, (row, (height, width)) in enumerate(zip(rows, split.masks.sizes(rows), strict=True)):
        progress("counting", done, len(rows))
        values, (start,) = split.masks.read(np.array([row]), np.array([[0, height]]))
        labels = values[start : start + height * width]
        counts += repeats[done] * np.bincount(labels[labels != data.ignore_label].astype(np.int32), None, len(counts))
    return counts
