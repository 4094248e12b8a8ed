"""From stored pixels to a model's input in one compiled pass: gather, crop, flip, convert and normalise."""

import contextlib
from collections.abc import Sequence

import numba
import numpy as np

from fusefleet.configs.sections.data import Flip, PadCrop
from fusefleet.trainer.data.dataset import Dataset, Split
from fusefleet.trainer.data.draws import draw


def fill(
    dataset: Dataset,
    split: Split,
    samples: np.ndarray,
    images: np.ndarray,
    labels: np.ndarray,
    *,
    epoch: int = 0,
    augment: Sequence[Flip | PadCrop] = (),
) -> None:
    """Write `samples` of `split` to the first rows of `images` (float32 [cap, H, W, C]) and `labels` (int32 [cap]).

    Masks go to `labels` of [cap, H, W], with -1 for what is ignored.
    The pass releases the GIL, so a thread can fill the next batch during a step.
    """
    count, (_, height, width, channels) = len(samples), split.images.shape
    fits = images.shape[1:] == (height, width, channels) and count <= min(len(images), len(labels))
    if not (fits and images.dtype == np.float32 and images.flags.c_contiguous):  # compiled code checks no bounds
        raise ValueError(
            f"{count} samples need a contiguous float32 buffer of at least {(count, height, width, channels)}, "
            f"not {images.dtype} {images.shape} with {len(labels)} labels"
        )
    moves = _moves(dataset.seed, epoch, samples, augment)
    if split.masks is None:
        labels[:count] = split.labels[samples]
    else:
        for out, row, move in zip(labels, split.rows[samples], moves, strict=False):
            _move_mask(split.masks[row], *move, dataset.ignore_label, out)
    rule = dataset.preprocessing
    mean, std = np.array(rule.mean), np.array(rule.std)
    source = split.images.reshape(-1, height, width * channels)
    source.flags.writeable = False  # as a mapped file is, so that one compiled version serves both
    _gather(
        source,
        split.rows[samples],
        moves,
        np.tile((rule.scale / std).astype(np.float32), width),
        np.tile((-mean / std).astype(np.float32), width),
        channels,
        images.reshape(len(images), height, width * channels),
    )


def _move_mask(mask: np.ndarray, down: int, right: int, flip: int, ignored: int, out: np.ndarray) -> None:
    (height, width), margin = mask.shape, max(abs(down), abs(right))
    padded = np.pad(np.where(mask == ignored, -1, mask.astype(np.int32)), margin, constant_values=-1)
    out[:] = padded[margin + down :, margin + right :][:height, :width][:, :: -1 if flip else 1]


def _moves(seed: int, epoch: int, samples: np.ndarray, augment: Sequence[Flip | PadCrop]) -> np.ndarray:
    """int64 [N, 3]: where each crop's corner lies (down, right), and whether the crop is then mirrored."""
    moves = np.zeros((len(samples), 3), np.int64)
    for step in augment:
        bits = draw(seed, step.name, epoch, samples)
        if isinstance(step, Flip):
            moves[:, 2] = bits & np.uint64(1)
        else:
            places = 2 * step.padding + 1
            moves[:, 0], moves[:, 1] = np.divmod(bits % np.uint64(places**2), np.uint64(places))
            moves[:, :2] -= step.padding
    return moves


@numba.njit(nogil=True)
def _gather(
    source: np.ndarray,  # [M, H, W * C]
    rows: np.ndarray,  # [N]
    moves: np.ndarray,  # [N, 3]
    gain: np.ndarray,  # [W * C]: repeated along a line, so that a line is one vector loop
    black: np.ndarray,  # [W * C]: what a pixel of 0 becomes
    channels: int,
    out: np.ndarray,  # [cap, H, W * C]
) -> None:
    # Lines are short, so this takes no slices, whose reference counts would cost more than the pixels. Columns are
    # unsigned, since numba's test for a negative index would stop the loops from being vectorised.
    _, height, length = source.shape
    mirror = np.empty(length, np.uint32)
    for i in range(length):
        mirror[i] = length - channels * (i // channels + 1) + i % channels
    for n in range(len(rows)):
        row, down, right, flip = rows[n], moves[n, 0], moves[n, 1], moves[n, 2]
        shift = min(max((-right if flip else right) * channels, -length), length)
        # Of each line, `count` values from `first` go to `start`, and the rest is padding.
        first, start, count = np.uint64(max(shift, 0)), np.uint64(max(-shift, 0)), np.uint64(length - abs(shift))
        for y in range(height):
            is_inside = 0 <= y + down < height
            if shift or not is_inside:
                for i in range(length):
                    out[n, y, i] = black[i]
            if is_inside and flip:
                for i in range(count):
                    out[n, y, start + i] = np.float32(source[row, y + down, mirror[first + i]]) * gain[i] + black[i]
            elif is_inside:
                for i in range(count):
                    out[n, y, start + i] = np.float32(source[row, y + down, first + i]) * gain[i] + black[i]


with contextlib.suppress(RuntimeError):  # no folder can be written: compile in each process
    _gather.enable_caching()
