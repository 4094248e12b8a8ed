"""A checked data set, whatever it was read from."""

import hashlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fusefleet.checkpoints.format import Preprocessing
from fusefleet.configs.graph import Shape

_BLOCK_VALUES = 1 << 18  # a pass over the images copies no more than this at once


@dataclass(frozen=True, eq=False)
class Split:
    """Sample i is `images[rows[i]]`, of class `labels[i]`. Splits can thus share images, in a mapped file too."""

    images: np.ndarray  # [M, H, W, C], C order, in the source's own type
    rows: np.ndarray  # int64 [N]
    labels: np.ndarray  # int32 [N]; all 0 where there are masks
    masks: np.ndarray | None = None  # [M, H, W], in the source's own type, for segmentation

    def __len__(self) -> int:
        return len(self.labels)

    def names(self, samples: np.ndarray) -> list[str]:
        """What the user calls these samples: their places in the array."""
        return [str(row) for row in self.rows[samples]]

    def select(self, samples: np.ndarray) -> "Split":
        return Split(self.images, self.rows[samples], self.labels[samples], self.masks)


@dataclass(frozen=True, eq=False, kw_only=True)
class Dataset:
    """What takes a pass over all the pixels is left until it is asked for, so that checking a job stays quick."""

    train: Split
    val: Split | None
    classes: tuple[str, ...]  # names
    seed: int
    ignore_label: int
    mean: tuple[float, ...] | None  # as the spec gives them; `preprocessing` has the ones in use
    std: tuple[float, ...] | None

    @property
    def input_shape(self) -> Shape:
        _, height, width, channels = self.train.images.shape
        return channels, height, width

    @cached_property
    def preprocessing(self) -> Preprocessing:
        shape, dtype = self.input_shape, self.train.images.dtype
        if dtype.kind == "f":
            return Preprocessing(input_shape=shape, scale=1.0, mean=(0.0,) * shape[0], std=(1.0,) * shape[0])
        scale, mean, std = 1 / int(np.iinfo(dtype).max), self.mean, self.std
        if mean is None or std is None:
            own_mean, own_std = _channel_statistics(self.train)
            mean = mean or tuple((own_mean * scale).tolist())
            std = std or tuple(np.where(own_std > 0, own_std * scale, 1.0).tolist())
        return Preprocessing(input_shape=shape, scale=scale, mean=mean, std=std)

    @cached_property
    def fingerprint(self) -> str:
        """A SHA-256 of the samples and their order. The file's name and format do not count."""
        digest = hashlib.sha256()
        for split in (self.train, self.val) if self.val else (self.train,):
            rows, which = np.unique(split.rows, return_inverse=True)
            digest.update(f"{len(split)} {split.images.shape[1:]} {split.images.dtype}".encode())
            digest.update(split.labels.tobytes() + which.astype(np.int64).tobytes())
            for array in (split.images,) if split.masks is None else (split.images, split.masks):
                for block in blocks(array, rows):
                    digest.update(block.data)
        return digest.hexdigest()


def blocks(array: np.ndarray, rows: np.ndarray) -> Iterator[np.ndarray]:
    count = max(_BLOCK_VALUES // math.prod(array.shape[1:]), 1)
    for start in range(0, len(rows), count):
        yield array[rows[start : start + count]]


def _channel_statistics(split: Split) -> tuple[np.ndarray, np.ndarray]:
    """Mean and deviation of the raw pixels. The sums are about a pivot, so that a large mean costs no digits."""
    channels, rows = split.images.shape[3], np.unique(split.rows)
    pivot = split.images[rows[0], 0, 0].astype(np.float64)
    sums, squares = np.zeros(channels), np.zeros(channels)
    for block in blocks(split.images, rows):
        offsets = np.subtract(block.reshape(-1, channels).T, pivot[:, None], order="C")  # [C, pixels]
        sums += offsets.sum(axis=1)
        squares += np.square(offsets, out=offsets).sum(axis=1)
    count = len(rows) * math.prod(split.images.shape[1:3])
    return pivot + sums / count, np.sqrt(np.maximum(squares / count - (sums / count) ** 2, 0))
