"""`data.foreground_share` for patches of 2-D images: some are moved onto a labelled pixel."""

import weakref
from collections.abc import Callable

import numpy as np

from fusefleet.trainer.data.masks.legend import Masks

_SIDE, _CENTRES = 1024, 32  # the longest side at which a mask is searched; the centres kept for each class

Render = Callable[[Masks, np.ndarray, np.ndarray, np.ndarray], None]

_found: weakref.WeakKeyDictionary[Masks, dict[int, list[np.ndarray]]] = weakref.WeakKeyDictionary()


def centre_on_labels(
    masks: Masks, background: int, rows: np.ndarray, boxes: np.ndarray, numbers: np.ndarray, render: Render
) -> np.ndarray:
    """`boxes`, each as nearly centred on a labelled pixel as its image allows. `numbers` [N, 2] are random.

    All classes are equally likely, whatever their area. A box stays where it is if its mask has only background.
    """
    moved, known = boxes.copy(), _found.setdefault(masks, {})
    for box, row, size, (for_class, for_pixel) in zip(
        moved, rows.tolist(), masks.source.sizes(rows), numbers, strict=True
    ):
        if row not in known:
            small = np.empty((1, *np.minimum(size, _SIDE)), np.int32)
            render(masks, np.array([row]), np.array([[0, 0, *size]], np.float64), small)
            places = (np.argwhere(small[0] == one) for one in np.unique(small) if one >= 0 and one != background)
            known[row] = [(own[:: len(own) // _CENTRES + 1] + 0.5) * size / small.shape[1:] for own in places]
        if classes := known[row]:
            centres, slack = classes[int(for_class * len(classes))], size - box[2:]
            corner = np.floor(centres[int(for_pixel * len(centres))] - box[2:] / 2)
            box[:2] = np.clip(corner, np.minimum(slack, 0), np.maximum(slack, 0))
    return moved
