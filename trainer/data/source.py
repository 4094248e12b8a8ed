"""Where a split's pixels come from: an array here, image files in `files`, or scans in `volumes`."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import xxhash

from fusefleet.configs.errors import InputError
from fusefleet.trainer.data.masks.values import count_values

Progress = Callable[[str, int, int], None]  # phase, done, total

_BLOCK_VALUES = 1 << 18  # a pass over an array copies no more than this at once
_MAX_SPAN = 1 << 24


def quietly(phase: str, done: int, total: int) -> None:
    """A `Progress` that reports nothing."""


def white(dtype: np.dtype) -> int:
    """The value of white in this type, which is scaled to 1."""
    return 1 if dtype.kind == "f" else int(np.iinfo(dtype).max)


class ImageSource(Protocol):
    """Images or masks, numbered by row. They have one type and one number of channels, but any sizes."""

    @property
    def channels(self) -> int: ...

    @property
    def dtype(self) -> np.dtype: ...

    @property
    def kind(self) -> str:
        """The source's format, which goes into the fingerprint along with `contents`."""

    @property
    def private_bytes(self) -> int:
        """The memory that each rank spends on its pixels."""

    def sizes(self, rows: np.ndarray) -> np.ndarray:
        """int64 [N, 2]: heights and widths; for volumes [N, 3], with their depths first."""

    def own_sizes(self, rows: np.ndarray) -> np.ndarray:
        """Like `sizes`, but before decoding resized the images."""

    def names(self, rows: np.ndarray) -> list[str]:
        """What the user calls these images."""

    def describe(self, row: int) -> str:
        """One image's name, for a message."""

    def digests(self, rows: np.ndarray, progress: Progress) -> np.ndarray:
        """uint64 [N]: a hash of each image, which its copies share."""

    def entries(self, rows: np.ndarray, progress: Progress) -> np.ndarray:
        """For masks: an `ENTRY` for each value in each of these rows, which must be sorted."""

    def class_table(self, entries: np.ndarray, classes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For masks: `Masks.table` and `Masks.starts`, given each entry's class."""

    def contents(self, rows: np.ndarray, progress: Progress) -> Iterator[np.ndarray]:
        """Arrays that change if any of these images does."""


class PlaneSource(ImageSource, Protocol):
    """A source of 2-D images, which the loader reads by lines."""

    def read(self, rows: np.ndarray, bands: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Read-only flat values, and where in them each image's lines from `bands[n, 0]` to `bands[n, 1]` start."""

    def moments(self, rows: np.ndarray, progress: Progress) -> tuple[np.ndarray, np.ndarray]:
        """Each channel's mean and deviation."""


@dataclass(frozen=True, eq=False)
class ArraySource:
    array: np.ndarray  # [M, H, W, C], C order, perhaps a mapped file
    name: str = "the array"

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
        values.flags.writeable = False  # like a mapped file, so that numba compiles one version for both
        return values, (rows * height + bands[:, 0]) * (width * channels)

    def names(self, rows: np.ndarray) -> list[str]:
        return [str(row) for row in rows]

    def describe(self, row: int) -> str:
        return f"{self.name}: sample {row}"

    def moments(self, rows: np.ndarray, progress: Progress) -> tuple[np.ndarray, np.ndarray]:
        pivot = self.array[rows[0], 0, 0].astype(np.float64)  # subtracted, so that a large mean costs no precision
        sums, squares = np.zeros(self.channels), np.zeros(self.channels)
        for block in self.contents(rows, progress):
            offsets = np.subtract(block.reshape(-1, self.channels).T, pivot[:, None], order="C")  # [C, pixels]
            sums += offsets.sum(axis=1)
            squares += np.square(offsets, out=offsets).sum(axis=1)
        count = len(rows) * math.prod(self.array.shape[1:3])
        return pivot + sums / count, np.sqrt(np.maximum(squares / count - (sums / count) ** 2, 0))

    def digests(self, rows: np.ndarray, progress: Progress) -> np.ndarray:
        images = (image for block in self.contents(rows, progress) for image in block)
        return np.fromiter(map(xxhash.xxh3_64_intdigest, images), np.uint64, len(rows))

    def entries(self, rows: np.ndarray, progress: Progress) -> np.ndarray:
        tables, done = [], 0
        for block in self.contents(rows, progress):
            tables.append(table := count_values(block[..., 0])[0])
            table["row"], done = rows[done + table["row"]], done + len(block)
        return np.concatenate(tables)

    def class_table(self, entries: np.ndarray, classes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """One table for all rows. It spans the values that have a class, and any other value is ignored."""
        values, counted = entries["value"][classes >= 0], classes[classes >= 0]
        low, high = values.min(initial=0), values.max(initial=0)
        if high - low > _MAX_SPAN:
            raise InputError(
                f"the masks' values run from {low} to {high}; keep them within {_MAX_SPAN:,} of each other"
            )
        table = np.full(high - low + 1, -1, np.int32)
        table[values - low] = counted
        return table, np.broadcast_to(-low, len(self.array))

    def contents(self, rows: np.ndarray, progress: Progress) -> Iterator[np.ndarray]:
        count = max(_BLOCK_VALUES // math.prod(self.array.shape[1:]), 1)
        for start in range(0, len(rows), count):
            progress("loading", start, len(rows))
            yield self.array[rows[start : start + count]]
