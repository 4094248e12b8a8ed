"""A predicted mask at its image's own size. Resizing the logits, and not the mask, keeps outlines smooth."""

from collections.abc import Iterator

import numpy as np

from fusefleet.configs.graph import Pair
from fusefleet.trainer.data.pixels import compiled

_BAND_PIXELS = 1 << 20


def enlarged_bands(logits: np.ndarray, classes: np.ndarray, size: Pair) -> Iterator[tuple[int, np.ndarray]]:
    """Enlarges logits [h, w, K] with their `classes` [h, w]. Yields each band's top row and int32 [rows, W] mask."""
    lines, classes = max(_BAND_PIXELS // size[1], 1), classes.reshape(logits.shape[:2])
    if logits.shape[2] == 1 and classes.any():  # two classes that share a logit
        logits = np.concatenate([-logits, logits], axis=2)
    for top in range(0, size[0], lines):
        band = np.empty((min(lines, size[0] - top), size[1]), np.int32)
        _enlarge(np.ascontiguousarray(logits), classes, top, size[0], band)
        yield top, band


@compiled
def _enlarge(logits: np.ndarray, classes: np.ndarray, top: int, height: int, out: np.ndarray) -> None:
    """The argmax of the bilinearly interpolated logits. Between four pixels of one class, that is their class."""
    rows, columns, count = logits.shape
    for y in range(len(out)):
        down = min(max((top + y + 0.5) * rows / height - 0.5, 0.0), rows - 1.0)
        above = int(down)
        below, v = min(above + 1, rows - 1), down - above
        for x in range(out.shape[1]):
            across = min(max((x + 0.5) * columns / out.shape[1] - 0.5, 0.0), columns - 1.0)
            left = int(across)
            right, u = min(left + 1, columns - 1), across - left
            best = classes[above, left]
            if best != classes[above, right] or best != classes[below, left] or best != classes[below, right]:
                highest = -np.inf
                for c in range(count):
                    upper = (1 - u) * logits[above, left, c] + u * logits[above, right, c]
                    lower = (1 - u) * logits[below, left, c] + u * logits[below, right, c]
                    if (1 - v) * upper + v * lower > highest:
                        best, highest = c, (1 - v) * upper + v * lower
            out[y, x] = best
