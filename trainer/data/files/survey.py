"""The one pass that decodes a list of files: into the cache while it has room, and for the facts about them anyway.

Files go in shards. A shard's key is a hash of its files' paths, sizes and times, so a changed file makes a new one.
Each file decides by itself whether it ends a shard, so adding or removing one leaves the other shards as they were.
"""

import hashlib
import os
import time
import zlib
from collections.abc import Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import PIL

from fusefleet.trainer.data.files.cache import Cache
from fusefleet.trainer.data.files.decoding import Form, UnreadableError, checksum, decode
from fusefleet.trainer.data.source import Progress, white

RECORD = np.dtype(
    [
        ("shard", "<i4"),
        ("offset", "<i8"),  # of its bytes within the shard
        ("bytes", "<i8"),  # 0 if it is unreadable
        ("size", "<i4", 2),
        ("own_size", "<i4", 2),
        ("channels", "u1"),
        ("type", "S1"),  # numpy's letter
        ("file_crc", "<u4"),
        ("pixel_crc", "<u4"),
        ("mean", "<f4", 3),  # of an image's channels, with white as 1
        ("variance", "<f4", 3),
        ("labels", "<i4", 2),  # a mask's lowest and highest, without the ignored one
    ]
)
_VERSION = 1  # of what decoding makes of a file
_SHARD_FILES, _SHARD_BYTES = 512, 32 << 20  # a shard's mean length, in files or in their sizes
_MAX_THREADS = 8  # more would only queue for the GIL
_PATIENCE_S = 60  # for a process that has claimed a shard, and may be stuck

Decoded = tuple[np.ndarray, np.ndarray | str]  # a record, and the pixels or what is wrong with the file


@dataclass(frozen=True, eq=False)
class Survey:
    records: np.ndarray  # a RECORD for each file
    problems: dict[int, str]  # by row
    keys: list[str]  # by shard
    cache: Cache


def survey(folder: Path, paths: np.ndarray, form: Form, progress: Progress) -> Survey:
    """Processes that do this at once share the work, by claiming shards."""
    shards = list(_shards(folder, paths, form, progress))
    keys = [key for key, _ in shards]
    result = Survey(np.zeros(len(paths), RECORD), {}, keys, Cache(keys, folder))
    threads = min(len(os.sched_getaffinity(0)), _MAX_THREADS)
    with ThreadPoolExecutor(threads, "decoder") as workers:
        surveyor = _Surveyor(folder, paths, form, progress, result, workers, 4 * threads)
        pending, moved_at = dict(enumerate(shards)), time.monotonic()
        while pending:
            for number, (key, rows) in list(pending.items()):
                with result.cache.claim(key) as is_mine:
                    if not is_mine and time.monotonic() - moved_at < _PATIENCE_S:
                        continue
                    if not surveyor.recall(key, rows):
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

    def advance(self, files: int) -> None:
        self.done += files
        self.progress("decoding", self.done, len(self.paths))

    def recall(self, key: str, rows: range) -> bool:
        """Takes the shard's records from the cache, unless decoding it again would gain something."""
        cache = self.result.cache
        if (index := cache.index(key)) is None:
            return False
        records = np.frombuffer(index, RECORD)
        if not cache.holds(key, size := int(records["bytes"].sum())) and cache.make_room(size):
            return False
        problems = {}
        for place in np.flatnonzero(records["bytes"] == 0):  # the fault may have been the disk's, and be over
            if not isinstance(problem := self._decode(rows[place])[1], str):
                return False
            problems[rows[place]] = problem
            self.advance(0)
        self.result.records[rows.start : rows.stop] = records
        self.result.problems.update(problems)
        self.advance(len(rows))
        return True

    def decode(self, key: str, rows: range) -> None:
        records, cache, offset = self.result.records, self.result.cache, 0
        with cache.writing(key) as write:
            for start in range(0, len(rows), self.at_once):
                some = rows[start : start + self.at_once]
                for row, (record, pixels) in zip(some, self.workers.map(self._decode, some), strict=True):
                    record["offset"], offset = offset, offset + int(record["bytes"])
                    records[row] = record
                    if isinstance(pixels, str):
                        self.result.problems[row] = pixels
                    else:
                        write(pixels.data)
                    self.advance(1)
        cache.write_index(key, records[rows.start : rows.stop].tobytes())

    def _decode(self, row: int) -> Decoded:
        record, path = np.zeros((), RECORD), self.folder / os.fsdecode(self.paths[row])
        try:
            pixels, record["own_size"] = decode(path, self.form)
            record["file_crc"] = checksum(path)
        except (UnreadableError, OSError) as error:
            return record, getattr(error, "strerror", None) or str(error)
        record["bytes"], record["size"], record["channels"] = pixels.nbytes, pixels.shape[:2], pixels.shape[2]
        record["type"], record["pixel_crc"] = pixels.dtype.char, zlib.crc32(pixels.data)
        if self.form.is_mask:
            counted = pixels != self.form.ignore_label
            record["labels"] = pixels.min(where=counted, initial=0), pixels.max(where=counted, initial=0)
        else:
            step = max(pixels.shape[0] * pixels.shape[1] >> 20, 1)  # a million pixels tell enough
            planes = pixels[::step].reshape(-1, pixels.shape[2]).T.astype(np.float32, order="C")
            planes /= white(pixels.dtype)
            with np.errstate(all="ignore"):  # the guard names a float image that is not finite
                record["mean"], record["variance"] = planes.mean(axis=1), planes.var(axis=1)
        return record, pixels
