"""The one pass that decodes a list of files. It records facts about each, and caches the pixels while there is room.

Files go in shards. A shard's key is a hash of its files' paths, sizes and times, so a changed file makes a new one.
Each file decides by itself whether it ends a shard, so adding or removing one leaves the other shards as they were.
"""

import hashlib
import os
import time
import zlib
from collections.abc import Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
import PIL

from fusefleet.trainer.data.files.cache import ImageCache
from fusefleet.trainer.data.files.decoding import checksums, decode
from fusefleet.trainer.data.files.form import Form
from fusefleet.trainer.data.files.raw import SHARED_BYTES, UnreadableError
from fusefleet.trainer.data.masks.values import ENTRY
from fusefleet.trainer.data.source import Progress, white

RECORD = np.dtype(
    [
        ("shard", "<i4"),
        ("offset", "<i8"),  # of its bytes within the shard
        ("bytes", "<i8"),  # 0 if it is unreadable
        ("size", "<i4", 2),
        ("own_size", "<i4", 2),
        ("channels", "<i2"),
        ("type", "S1"),  # numpy's letter
        ("is_turned", "?"),  # by its EXIF orientation
        ("file_bytes", "<i8"),
        ("file_crc", "<u4"),
        ("pixel_crc", "<u4"),
        ("digest", "<u8"),  # the same for copies of an image, whatever size it is kept at
        ("extremes", "<f8", 2),
        ("memory", "<i8"),  # that decoding it may take
        ("details", "<i4"),  # the number of its details: MOMENTS for each channel of an image, or a mask's entries
    ]
)
MOMENTS = np.dtype([("mean", "<f8"), ("variance", "<f8")])
_VERSION = 2  # of what decoding makes of a file
_SHARD_FILES, _SHARD_BYTES = 512, 32 << 20  # a shard's mean length, in files or in their sizes
_MAX_THREADS = 8  # more would only queue for the GIL
_CLAIM_TIMEOUT_S = 60  # how long to wait for another process's claim on a shard, since that process may be stuck
WAITING_BYTES = SHARED_BYTES // 4  # for decoded images not yet written; a larger image is decoded alone

Decoded = tuple[
    np.ndarray, np.ndarray, np.ndarray | str
]  # a record, details, and pixels or what is wrong with the file


@dataclass(frozen=True, eq=False)
class Survey:
    records: np.ndarray  # a RECORD for each file
    problems: dict[int, str]  # by row
    keys: list[str]  # by shard
    cache: ImageCache
    by_shard: dict[str, np.ndarray] = field(default_factory=dict)  # the files' details

    @cached_property
    def details(self) -> np.ndarray:
        """All files' details, concatenated in the files' order."""
        return np.concatenate([self.by_shard[key] for key in self.keys])

    @cached_property
    def starts(self) -> np.ndarray:
        """Where each file's details begin."""
        return np.cumsum(self.records["details"], dtype=np.int64) - self.records["details"]


def decoding_threads() -> int:
    return min(len(os.sched_getaffinity(0)), _MAX_THREADS)


def survey(folder: Path, paths: np.ndarray, form: Form, progress: Progress) -> Survey:
    """Decodes the files, or loads their records from the cache. Concurrent processes share the work by shard."""
    shards = list(_shards(folder, paths, form, progress))
    keys = [key for key, _ in shards]
    result = Survey(np.zeros(len(paths), RECORD), {}, keys, ImageCache(keys, folder))
    threads = decoding_threads()
    with ThreadPoolExecutor(threads, "decoder") as workers:
        surveyor = _Surveyor(folder, paths, form, progress, result, workers, 4 * threads)
        pending, moved_at = dict(enumerate(shards)), time.monotonic()
        while pending:
            for number, (key, rows) in list(pending.items()):
                with result.cache.claim(key) as is_mine:
                    if not is_mine and time.monotonic() - moved_at < _CLAIM_TIMEOUT_S:
                        continue
                    if not surveyor.load_cached(key, rows):
                        surveyor.decode(key, rows)
                result.records["shard"][rows.start : rows.stop] = number
                del pending[number]
                moved_at = time.monotonic()
            if pending:
                surveyor.advance(0)
                time.sleep(0.05)
    return result


def _shards(folder: Path, paths: np.ndarray, form: Form, progress: Progress) -> Iterator[tuple[str, range]]:
    top = os.fsencode(os.path.realpath(folder))
    common = hashlib.sha256(f"{_VERSION} {RECORD} {PIL.__version__} {form} {top!r}".encode())
    digest, first = common.copy(), 0
    for row, path in enumerate(paths):
        try:
            status = os.stat(os.path.join(top, path))
            size, times = status.st_size, (status.st_mtime_ns, status.st_ctime_ns)
        except OSError:
            size, times = 0, (0, 0)
        digest.update(b"%s\0%d %d %d\0" % (path, size, *times))
        if zlib.crc32(path) < 2**32 * max(1 / _SHARD_FILES, size / _SHARD_BYTES) or row == len(paths) - 1:
            progress("loading", row, len(paths))
            yield digest.hexdigest()[:32], range(first, row + 1)
            digest, first = common.copy(), row + 1


@dataclass
class _Surveyor:
    folder: Path
    paths: np.ndarray
    form: Form
    progress: Progress
    result: Survey
    workers: Executor
    at_once: int  # no more decoded images than this are in memory
    done: int = 0
    largest: int = 0  # of the decoded images so far, in bytes

    def advance(self, files: int) -> None:
        self.done += files
        self.progress("decoding", self.done, len(self.paths))

    def load_cached(self, key: str, rows: range) -> bool:
        """Loads the shard's records from the cache. Returns False if the shard should be decoded again."""
        cache = self.result.cache
        if (index := cache.index(key)) is None:
            return False
        records = np.frombuffer(index, RECORD, len(rows))
        if not cache.holds(key, size := int(records["bytes"].sum())) and cache.make_room(size):
            return False
        problems = {}
        for place in np.flatnonzero(records["bytes"] == 0):  # retry unreadable files, since the fault may have passed
            if not isinstance(problem := self._decode(rows[place])[2], str):
                return False
            problems[rows[place]] = problem
            self.advance(0)
        self.result.records[rows.start : rows.stop] = records
        self.result.by_shard[key] = np.frombuffer(index[records.nbytes :], self._detail)
        self.result.problems.update(problems)
        self.advance(len(rows))
        return True

    def decode(self, key: str, rows: range) -> None:
        records, cache, offset, left, details = self.result.records, self.result.cache, 0, rows, []
        with cache.writing(key) as write:
            while left:
                count = min(max(WAITING_BYTES // (self.largest or WAITING_BYTES), 1), self.at_once)
                some, left = left[:count], left[count:]
                for row, (record, own, pixels) in zip(some, self.workers.map(self._decode, some), strict=True):
                    record["offset"], offset = offset, offset + int(record["bytes"])
                    records[row], self.largest = record, max(self.largest, int(record["bytes"]))
                    details.append(own.tobytes())
                    if isinstance(pixels, str):
                        self.result.problems[row] = pixels
                    else:
                        write(pixels.data)
                    del pixels  # before the next one is decoded
                    self.advance(1)
        self.result.by_shard[key] = np.frombuffer(content := b"".join(details), self._detail)
        cache.write_index(key, records[rows.start : rows.stop].tobytes() + content)

    @property
    def _detail(self) -> np.dtype:
        return ENTRY if self.form.is_mask else MOMENTS

    def _decode(self, row: int) -> Decoded:
        record, path = np.zeros((), RECORD), self.folder / os.fsdecode(self.paths[row])
        try:
            picture = decode(path, self.form)
            (record["file_crc"], file_digest), record["file_bytes"] = checksums(path), path.stat().st_size
        except (UnreadableError, OSError) as error:
            return record, np.zeros(0, self._detail), getattr(error, "strerror", None) or str(error)
        pixels = picture.pixels
        details = picture.entries if self.form.is_mask else _moments(pixels)
        record["bytes"], record["size"], record["channels"] = pixels.nbytes, pixels.shape[:2], pixels.shape[2]
        record["type"], record["pixel_crc"] = pixels.dtype.char, zlib.crc32(pixels.data)
        record["own_size"], record["is_turned"], record["extremes"] = (
            picture.own_size,
            picture.is_turned,
            picture.extremes,
        )
        record["digest"], record["memory"], record["details"] = (
            picture.digest or file_digest,
            picture.memory,
            len(details),
        )
        return record, details, pixels


def _moments(pixels: np.ndarray) -> np.ndarray:
    moments, step = np.empty(pixels.shape[2], MOMENTS), max(pixels.size // 3 >> 20, 1)  # a million pixels tell enough
    planes = pixels[::step].reshape(-1, pixels.shape[2]).T.astype(np.float32, order="C")
    with np.errstate(all="ignore"):  # an image that is not finite is named later
        planes /= (scale := np.float32(white(pixels.dtype)))  # so that no square overflows
        moments["mean"], moments["variance"] = planes.mean(axis=1), planes.var(axis=1)
    moments["mean"] *= float(scale)
    moments["variance"] *= float(scale) ** 2
    return moments
