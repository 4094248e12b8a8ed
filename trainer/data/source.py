"""Where a split's pixels come from: an array here, or image files in `files`."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np

Progress = Callable[[str, int, int], None]  # phase, done, total

_BLOCK_VALUES = 1 << 18  # a pass over an array copies no more than this at once


def quietly(phase: str, done: int, total: int) -> None:
    """Progress that nobody watches."""


def white(dtype: np.dtype) -> int:
    """The value that becomes 1."""
    return 1 if dtype.kind == "f" else int(np.iinfo(dtype).max)


class Source(Protocol):
    """Images or masks, numbered by row. They have one type and one number of channels, but any sizes."""

    @property
    def channels(self) -> int: ...

    @property
    def dtype(self) -> np.dtype: ...

    @property
    def kind(self) -> str:
        """What a fingerprint knows of it, besides `contents`."""

    @property
    def private_bytes(self) -> int:
        """The memory that each rank spends on its pixels."""

    def sizes(self, rows: np.ndarray) -> np.ndarray:
        """int64 [N, 2]: heights and widths."""

    def own_sizes(self, rows: np.ndarray) -> np.ndarray:
        """The same, before decoding resized them."""

    def read(self, rows: np.ndarray, bands: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Read-only flat values, and where in them each image's lines from `bands[n, 0]` to `bands[n, 1]` start."""

    def names(self, rows: np.ndarray) -> list[str]:
        """What the user calls them."""

    def moments(self, rows: np.ndarray, progress: Progress) -> tuple[np.ndarray, np.ndarray]:
        """Each channel's mean and deviation, with white as 1."""

    def contents(self, rows: np.ndarray, progress: Progress) -> Iterator[np.ndarray]:
        """Arrays that change if any of these images does."""


@dataclass(frozen=True, eq=False)
class ArraySource:
    array: np.ndarray  # [M, H, W, C], C order, perhaps a mapped file

    @property
    def channels(self) -> int:
        return int(self.array.shape[3])

    @property
    def dtype(self) -> np.dtype:
        return self.array.dtype

    @property
    def kind(self) -> str:
        return f"{self.array.shape[1:]} {self.dtype}"

    @property
    def private_bytes(self) -> int:
        owner = self.array
        while isinstance(owner.base, np.ndarray):
            owner = owner.base
        return 0 if isinstance(owner, np.memmap) else self.array.nbytes

    def sizes(self, rows: np.ndarray) -> np.ndarray:
        return np.full((len(rows), 2), self.array.shape[1:3], np.int64)

    own_sizes = sizes

    def read(self, rows: np.ndarray, bands: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        _, height, width, channels = self.array.shape
        values = self.array.reshape(-1)
        values.flags.writeable = False  # as a mapped file is, so that one compiled version serves both
        return values, (rows * height + bands[:, 0]) * (width * channels)

    def names(self, rows: np.ndarray) -> list[str]:
        return [str(row) for row in rows]

    def moments(self, rows: np.ndarray, progress: Progress) -> tuple[np.ndarray, np.ndarray]:
        pivot = self.array[rows[0], 0, 0].astype(np.float64)  # sums about it lose no digits to a large mean
        sums, squares = np.zeros(self.channels), np.zeros(self.channels)
        for block in self.contents(rows, progress):
            offsets = np.subtract(block.reshape(-1, self.channels).T, pivot[:, None], order="C")  # [C, pixels]
            sums += offsets.sum(axis=1)
            squares += np.square(offsets, out=offsets).sum(axis=1)
        count, scale = len(rows) * math.prod(self.array.shape[1:3]), 1 / white(self.dtype)
        return (pivot + sums / count) * scale, np.sqrt(np.maximum(squares / count - (sums / count) ** 2, 0)) * scale

    def contents(self, rows: np.ndarray, progress: Progress) -> Iterator[np.ndarray]:
        count = max(_BLOCK_VALUES // math.prod(self.array.shape[1:]), 1)
        for start in range(0, len(rows), count):
            progress("loading", start, len(rows))
            yield self.array[rows[start : start + count]]
