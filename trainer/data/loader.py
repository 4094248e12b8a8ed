"""From stored pixels to a model's input: crop, resize, augment and normalise.

A sample's result depends on the seed, the epoch and the sample alone, never on the others that are loaded with it.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import cast

import numpy as np

from fusefleet.checkpoints.format import Preprocessing
from fusefleet.configs.sections.augment import Augmentation, ColorJitter, CutMix, Mixup, RandomCrop
from fusefleet.trainer.data import pixels
from fusefleet.trainer.data.augmenting import RandomDraws, apply
from fusefleet.trainer.data.dataset import JobData, Split
from fusefleet.trainer.data.draws import uniform
from fusefleet.trainer.data.foreground import centre_on_labels
from fusefleet.trainer.data.framing import plain_boxes, random_boxes, random_moves
from fusefleet.trainer.data.masks.legend import Masks
from fusefleet.trainer.data.mixing import mix
from fusefleet.trainer.data.source import ImageSource, PlaneSource

RENDERED = ("flip", "vflip", "pad_crop", "random_crop", "random_resized_crop", "color_jitter")  # `render` applies these


def fill(
    dataset: JobData,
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

    `labels` is int32 [cap], or [cap, H, W] for masks, with -1 for what is ignored; or float32 [cap, K] for targets.
    Mixup and CutMix of classes need the two `mixed_` arrays. If `images` is below the input size, samples are shrunk.
    """
    if dataset.rule.is_for_volumes:
        from fusefleet.trainer.data.volumes.loader import fill_volumes

        return fill_volumes(dataset, split, samples, images[: len(samples)], labels[: len(samples)], epoch, augment)
    rule, seed, count, places = dataset.preprocessing, dataset.seed, len(samples), samples % len(split)
    size, rows, draws = rule.plane, split.rows[places], RandomDraws(seed, epoch, samples, augment)
    images, labels = images[:count], labels[:count]
    sizes, moves = split.images.sizes(rows), random_moves(seed, epoch, samples, augment)
    if images.shape[1:3] != size:
        moves[:, :2] = np.rint(moves[:, :2] * images.shape[1:3] / size)
    if (boxes := random_boxes(sizes, size, rule.resize, seed, epoch, samples, augment)) is None:
        boxes = plain_boxes(sizes, size, rule.resize, rule.crop_fraction)
    elif split.masks and dataset.legend and dataset.spec.foreground_share and draws.step(RandomCrop):
        numbers = uniform(seed, "foreground", epoch, samples, 3).T
        some = numbers[:, 0] < dataset.spec.foreground_share
        background = dataset.legend.background
        boxes[some] = centre_on_labels(
            split.masks, background, rows[some], boxes[some], numbers[some, 1:], render_masks
        )
    colours = None
    if jitter := draws.step(ColorJitter):
        spread = np.array([jitter.brightness, jitter.contrast, jitter.saturation, 2 * math.pi * jitter.hue])
        colours = (1, 1, 1, 0) + spread * (2 * draws.uniform(jitter, 4).T - 1)
    render(split.images, rows, boxes, rule, images, moves, colours)
    if split.masks:
        enlarged = np.tile(split.masks.source.sizes(rows) / sizes, 2)  # masks that are scored keep their own size
        render_masks(split.masks, rows, boxes * enlarged, labels, moves)
    else:
        labels[:] = dataset.task.targets(split.labels[places], dataset.calibration)
    if count and not all(step.name in RENDERED for step in augment):
        apply(draws, images, labels if split.masks else None, rule)
    if count and len(rest := [step for step in augment if not isinstance(step, Mixup | CutMix)]) < len(augment):
        load = partial(fill, dataset, split, epoch=epoch, augment=rest)
        others, shares = mix(draws, len(split), load, images, labels)
        if mixed_labels is not None and mixed_shares is not None:
            mixed_labels[:count], mixed_shares[:count] = others, shares


def render(
    source: ImageSource,
    rows: np.ndarray,
    boxes: np.ndarray,
    rule: Preprocessing,
    out: np.ndarray,
    moves: np.ndarray | None = None,
    colours: np.ndarray | None = None,
) -> None:
    """Write each row's box to `out` (float32 [N, H, W, C]), as the model takes it."""
    channels, (height, width) = rule.input_shape[0], out.shape[1:3]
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
    source: ImageSource, rows: np.ndarray, boxes: np.ndarray, moves: np.ndarray | None, height: int
) -> tuple[np.ndarray, ...]:
    """The compiled passes' first arguments. Only the lines that a box needs are read, since an image may be huge."""
    sizes, boxes, top, extent = source.sizes(rows), boxes.copy(), boxes[:, 0], boxes[:, 2]
    margin = np.ceil(extent / height) + 1  # the filter's reach
    bands = np.clip(np.stack([top - margin, top + extent + margin], axis=1), 0, sizes[:, :1]).astype(np.int64)
    boxes[:, 0] -= bands[:, 0]
    sizes[:, 0] = bands[:, 1] - bands[:, 0]
    return (
        *cast(PlaneSource, source).read(rows, bands),
        sizes,
        boxes,
        np.zeros((len(rows), 4), np.int64) if moves is None else moves,
    )


def _check(out: np.ndarray, shape: tuple[int, ...], dtype: type) -> None:
    if out.shape != shape or out.dtype != dtype or not out.flags.c_contiguous:  # compiled code checks no bounds
        raise ValueError(f"{shape[0]} samples need a contiguous {dtype.__name__} {shape}, not {out.dtype} {out.shape}")
