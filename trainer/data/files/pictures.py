"""Image files as an `ImageSource`: read from the cache, or decoded again if the cache had no room for them."""

import os
import zlib
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

from fusefleet.configs.errors import InputError
from fusefleet.trainer.data.files.decoding import convert, decode
from fusefleet.trainer.data.files.form import Form
from fusefleet.trainer.data.files.raw import SHARED_BYTES, UnreadableError
from fusefleet.trainer.data.files.survey import WAITING_BYTES, Survey, decoding_threads, survey
from fusefleet.trainer.data.files.tree import shown
from fusefleet.trainer.data.source import Progress, quietly


class Pictures:
    """The cache keeps each file's own channels and type. Reading converts them to `channels` and `dtype`."""

    kind = "files"

    def __init__(self, folder: Path, paths: Sequence[str], form: Form, progress: Progress = quietly) -> None:
        self.folder, self.form, self._progress = folder, form, progress
        self._paths = np.array([os.fsencode(path) for path in paths])  # far smaller than a list
        self.channels = 1
        self.dtype: np.dtype = np.dtype(np.uint8)
        self.gains: dict[bytes, float] = {}  # by a file's type: the factor that scales its values to `dtype`

    @cached_property
    def survey(self) -> Survey:
        return survey(self.folder, self._paths, self.form, self._progress)

    @property
    def private_bytes(self) -> int:
        """The memory that decoding takes, which may be needed again at any time."""
        records, threads = self.survey.records, decoding_threads()
        decoding, waiting = int(records["memory"].max()), int(records["bytes"].max())
        at_once = max(decoding, min(threads * decoding, SHARED_BYTES))
        return at_once + max(waiting, min(4 * threads * waiting, WAITING_BYTES))

    def sizes(self, rows: np.ndarray) -> np.ndarray:
        return self.survey.records["size"][rows].astype(np.int64)

    def own_sizes(self, rows: np.ndarray) -> np.ndarray:
        return self.survey.records["own_size"][rows].astype(np.int64)

    def names(self, rows: np.ndarray) -> list[str]:
        return [shown(path) for path in self._paths[rows]]

    def describe(self, row: int) -> str:
        return shown(self.path(row))

    def path(self, row: int) -> Path:
        return self.folder / os.fsdecode(self._paths[row])

    def read(self, rows: np.ndarray, bands: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        cache, keys, records = self.survey.cache, self.survey.keys, self.survey.records[rows]
        line_bytes = records["bytes"] // np.maximum(records["size"][:, 0], 1)
        offsets, lengths = records["offset"] + bands[:, 0] * line_bytes, (bands[:, 1] - bands[:, 0]) * line_bytes
        is_alike = (records["channels"] == self.channels) & (records["type"] == self.dtype.char.encode())
        pieces, decoded = [], (-1, np.empty(0))  # an image's tiles are consecutive, so the last decode is kept
        places = zip(records["shard"].tolist(), offsets.tolist(), lengths.tolist(), is_alike.tolist(), strict=True)
        for n, (shard, offset, length, alike) in enumerate(places):
            if not (piece := cache.read(keys[shard], offset, length)):
                if decoded[0] != rows[n]:
                    decoded = rows[n], self._decode_again(rows[n])
                piece = decoded[1][bands[n, 0] : bands[n, 1]].tobytes()
            if not alike:
                pixels = np.frombuffer(piece, records["type"][n].decode())
                pixels = pixels.reshape(-1, records["size"][n, 1], records["channels"][n])
                piece = convert(pixels, self.channels, self.dtype, self.gains.get(records["type"][n], 1)).tobytes()
            pieces.append(piece)
        counts = np.array([len(piece) for piece in pieces], np.int64) // self.dtype.itemsize
        return np.frombuffer(b"".join(pieces), self.dtype), np.cumsum(counts) - counts

    def moments(self, rows: np.ndarray, progress: Progress) -> tuple[np.ndarray, np.ndarray]:
        records = self.survey.records[rows]
        weights = records["size"].prod(axis=1, dtype=np.float64)
        gains = np.ones((len(rows), 1))
        for letter, gain in self.gains.items():
            gains[records["type"] == letter] = gain
        # A grey image among coloured ones has its one channel three times.
        places = self.survey.starts[rows, None] + np.minimum(np.arange(self.channels), records["channels"][:, None] - 1)
        means, variances = (
            self.survey.details["mean"][places] * gains,
            self.survey.details["variance"][places] * gains**2,
        )
        mean = np.average(means, 0, weights)
        return mean, np.sqrt(np.average(variances + (means - mean) ** 2, 0, weights))

    def digests(self, rows: np.ndarray, progress: Progress) -> np.ndarray:
        return self.survey.records["digest"][rows]

    def entries(self, rows: np.ndarray, progress: Progress) -> np.ndarray:
        records, entries = self.survey.records, self.survey.details.copy()
        entries["row"] = np.repeat(np.arange(len(records)), records["details"])
        return entries[np.isin(entries["row"], rows)]

    def class_table(self, entries: np.ndarray, classes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A stored pixel is an index into its file's entries, so each row starts at its first entry."""
        return classes, np.searchsorted(entries["row"], np.arange(len(self._paths)))

    def contents(self, rows: np.ndarray, progress: Progress) -> Iterator[np.ndarray]:
        """Checksums of the files and not of their pixels, which another release of Pillow may round differently."""
        yield self.survey.records["file_crc"][rows]

    def _decode_again(self, row: int) -> np.ndarray:
        path, record = self.path(row), self.survey.records[row]
        try:
            pixels = decode(path, self.form).pixels
        except UnreadableError as error:
            raise InputError(f"{path} cannot be read: {error}") from None
        found = zlib.crc32(pixels.data), pixels.nbytes, *pixels.shape
        if found != (record["pixel_crc"], record["bytes"], *record["size"], record["channels"]):
            raise InputError(f"{path} has changed since the job began; put it back and resume, or start a new job")
        return pixels
