"""What a data set holds, for `fusefleet check`."""

from typing import Any

import numpy as np

from fusefleet.trainer.data.dataset import JobData


def census(data: JobData) -> dict[str, Any]:
    """The counts of classes and image sizes, as JSON. With masks, classes are counted in pixels at the masks' size."""
    splits = {"train": data.train} | ({"val": data.val} if data.val else {})
    counts = {name: data.task.counts(split, len(data.classes))[0] for name, split in splits.items()}
    own = np.concatenate([split.images.own_sizes(split.rows) for split in splits.values()])
    sizes, images = np.unique(own, axis=0, return_counts=True)
    by_area = sizes[np.argsort(sizes.prod(axis=1))]
    pixels = sum(split.masks.counts(split.rows, len(data.classes)) for split in splits.values() if split.masks)
    more = data.task.census(data.train, data.classes)
    return {
        "class_counts": [
            {"name": name} | {split: int(numbers[index]) for split, numbers in counts.items()} | more[index]
            for index, name in enumerate(data.classes)
        ],
        "image_sizes": {
            "different": len(sizes),
            "smallest": by_area[0].tolist(),
            "commonest": sizes[images.argmax()].tolist(),
            "largest": by_area[-1].tolist(),
        },
        "pixel_type": data.train.images.dtype.name,
    } | ({"ignored": float(pixels[-1] / pixels.sum())} if isinstance(pixels, np.ndarray) else {})
