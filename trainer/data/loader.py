"""From stored pixels to a model's input: crop, resize, augment and normalise.

A sample's result depends on the seed, the epoch and the sample alone, never on the others that are loaded with it.
"""

import math
from collections.abc import Sequence

import numpy as np

from fusefleet.checkpoints.format import Preprocessing
from fusefleet.configs.sections.data import Augmentation, ColorJitter, Cutout, Mixup
from fusefleet.trainer.data import pixels
from fusefleet.trainer.data.dataset import Dataset, Split
from fusefleet.trainer.data.draws import uniform
from fusefleet.trainer.data.framing import plain_boxes, random_boxes, random_moves
from fusefleet.trainer.data.masks.legend import Masks
from fusefleet.trainer.data.source import Source


def fill(
    dataset: Dataset,
    split: Split,
    samples: np.ndarray,
    images: np.ndarray,
    labels: np.ndarray,
    mixed_labels: np.ndarray | None = None,
    mixed_shares: np.ndarray | None = None,
    *,
    epoch: int = 0,
    augment: Sequence[Augmentation] = (),
) -> None:
    """Write `samples` of `split` to the first rows of `images` (float32 [cap, H, W, C]) and `labels`.

    `labels` is int32 [cap], or [cap, H, W] for masks, with -1 for what is ignored. `mixup` needs the other two arrays.
    """
    rule, seed, count = dataset.preprocessing, dataset.seed, len(samples)
    size, steps, rows = rule.input_shape[1:], {step.name: step for step in augment}, split.rows[samples]
    images, labels = images[:count], labels[:count]
    sizes, moves = split.images.sizes(rows), random_moves(seed, epoch, samples, augment)
    if (boxes := random_boxes(sizes, size, rule.resize, seed, epoch, samples, augment)) is None:
        boxes = plain_boxes(sizes, size, rule.resize, rule.crop_fraction)
    colours = None
    if isinstance(jitter := steps.get("color_jitter"), ColorJitter):
        spread = np.array([jitter.brightness, jitter.contrast, jitter.saturation, 2 * math.pi * jitter.hue])
        colours = (1, 1, 1, 0) + spread * (2 * uniform(seed, jitter.name, epoch, samples, 4).T - 1)
    render(split.images, rows, boxes, rule, images, moves, colours)
    if split.masks:
        enlarged = np.tile(split.masks.source.sizes(rows) / sizes, 2)  # masks that are scored keep their own size
        render_masks(split.masks, rows, boxes * enlarged, labels, moves)
    else:
        labels[:] = split.labels[samples]
    if count and isinstance(cutout := steps.get("cutout"), Cutout):
        side = cutout.size or max(min(size) // 2, 1)
        corners = (uniform(seed, cutout.name, epoch, samples, 2).T * size).astype(np.int64) - side // 2
        holes = np.ascontiguousarray(np.clip(np.hstack([corners, corners + side]), 0, size * 2))
        pixels.blank(images.reshape(count, size[0], -1), holes * ((1, images.shape[3]) * 2), 0.0)
        if split.masks:
            pixels.blank(labels, holes, -1)
    if count and isinstance(mixup := steps.get("mixup"), Mixup):
        assert mixed_labels is not None and mixed_shares is not None
        # The partner comes from the whole split: one from the batch would depend on how the fleet divides it.
        which, *for_share = uniform(seed, mixup.name, epoch, samples, 3)
        others, rest = np.empty_like(images), [step for step in augment if step is not mixup]
        fill(dataset, split, (which * len(split)).astype(np.int64), others, mixed_labels, epoch=epoch, augment=rest)
        mixed_shares[:count] = _smaller_beta(mixup.alpha, *for_share)
        pixels.blend(images.reshape(count, -1), others.reshape(count, -1), mixed_shares)


def _smaller_beta(alpha: float, u: np.ndarray, v: np.ndarray) -> np.ndarray:
    """min(B, 1 − B) for B ~ Beta(alpha, alpha), from two uniform numbers and with no rejection.

    Bailey's polar formula gives Student's t with 2 alpha degrees of freedom, and B = 1/2 + sin(atan(t / √ν)) / 2.
    """
    with np.errstate(over="ignore"):
        return 0.5 - np.abs(np.sin(np.arctan(np.sqrt((1 - u) ** (-1 / alpha) - 1) * np.cos(2 * np.pi * v)))) / 2


def render(
    source: Source,
    rows: np.ndarray,
    boxes: np.ndarray,
    rule: Preprocessing,
    out: np.ndarray,
    moves: np.ndarray | None = None,
    colours: np.ndarray | None = None,
) -> None:
    """Write each row's box to `out` (float32 [N, H, W, C]), as the model takes it."""
    channels, height, width = rule.input_shape
    _check(out, (len(rows), height, width, source.channels), np.float32)
    mean, std, lines = np.array(rule.mean), np.array(rule.std), out.reshape(len(out), height, width * channels)
    is_copy = (boxes[:, 2:] == (height, width)).all() and not (boxes[:, :2] % 1).any()
    gain, black = (rule.scale / std, -mean / std) if colours is None else (np.full(channels, rule.scale), 0 * mean)
    (pixels.copy_boxes if is_copy else pixels.resample_boxes)(
        *_read(source, rows, boxes, moves, height),
        channels,
        *(np.tile(factors.astype(np.float32), width) for factors in (gain, black)),
        lines,
    )
    if colours is not None:
        pixels.recolour(
            out.reshape(len(out), height * width, channels),
            np.ascontiguousarray(colours),
            *{"u": (0.0, 1.0), "i": (-1.0, 1.0), "f": (-math.inf, math.inf)}[source.dtype.kind],
            *(factors.astype(np.float32) for factors in (1 / std, -mean / std)),
        )


def render_masks(
    masks: Masks, rows: np.ndarray, boxes: np.ndarray, out: np.ndarray, moves: np.ndarray | None = None
) -> None:
    """Write each row's box to `out` (int32 [N, H, W])."""
    _check(out, (len(rows), out.shape[-2], out.shape[-1]), np.int32)
    pixels.pick_labels(*_read(masks.source, rows, boxes, moves, out.shape[1]), masks.table, masks.starts[rows], out)


def _read(
    source: Source, rows: np.ndarray, boxes: np.ndarray, moves: np.ndarray | None, height: int
) -> tuple[np.ndarray, ...]:
    """The compiled passes' first arguments. Only the lines that a box needs are read, since an image may be huge."""
    sizes, boxes, top, extent = source.sizes(rows), boxes.copy(), boxes[:, 0], boxes[:, 2]
    margin = np.ceil(extent / height) + 1  # the filter's reach
    bands = np.clip(np.stack([top - margin, top + extent + margin], axis=1), 0, sizes[:, :1]).astype(np.int64)
    boxes[:, 0] -= bands[:, 0]
    sizes[:, 0] = bands[:, 1] - bands[:, 0]
    return *source.read(rows, bands), sizes, boxes, np.zeros((len(rows), 4), np.int64) if moves is None else moves


def _check(out: np.ndarray, shape: tuple[int, ...], dtype: type) -> None:
    if out.shape != shape or out.dtype != dtype or not out.flags.c_contiguous:  # compiled code checks no bounds
        raise ValueError(f"{shape[0]} samples need a contiguous {dtype.__name__} {shape}, not {out.dtype} {out.shape}")
