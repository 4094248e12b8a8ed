"""The facts that one pass over a case finds. They are cached, so that each file is surveyed only once."""

import json
import math
import os
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass

import numpy as np
import xxhash

from fusefleet.configs.errors import InputError
from fusefleet.system.topology import read_memory, read_topology
from fusefleet.trainer.data.draws import uniform
from fusefleet.trainer.data.files.cache import ImageCache
from fusefleet.trainer.data.source import Progress
from fusefleet.trainer.data.volumes.cases import ScanCase
from fusefleet.trainer.data.volumes.preparing import moments
from fusefleet.trainer.data.volumes.scan import slabs

_VERSION = 1  # of what the cache holds
_SAMPLED = 1000  # voxels whose intensities are sampled from each case
_MAX_VALUES = 1 << 16  # in one mask
_MAX_THREADS = 8


@dataclass(frozen=True, kw_only=True)
class ScanFacts:
    digest: int  # of the upright voxels
    mean: list[float]  # by channel, as are the next three
    std: list[float]
    low: list[float]
    high: list[float]
    intensities: list[list[float]]  # [voxel][channel], of some labelled voxels, or of any if there is no mask
    mask_digest: int
    values: list[int]  # in the mask, in order
    counts: list[int]


def survey(case: ScanCase) -> ScanFacts:
    voxels, digest, mask_digest = case.voxels(), xxhash.xxh3_64(), xxhash.xxh3_64()
    lows, highs = [], []
    for slab in slabs(voxels.shape):
        block = np.ascontiguousarray(voxels[slab], np.float32)
        digest.update(block.data)
        planes = np.moveaxis(block, 3, 0)
        lows.append([plane.min() for plane in planes])
        highs.append([plane.max() for plane in planes])
    counts: dict[int, int] = {}
    places = places_of(None, voxels.shape[:3], _SAMPLED)
    if case.mask:
        mask = case.mask_values()
        for slab in slabs(mask.shape):
            flat = mask[slab].ravel()
            starts = np.flatnonzero(np.r_[True, flat[1:] != flat[:-1]])  # a mask has few runs of one value
            mask_digest.update(np.stack([starts, flat[starts].astype(np.int64)]).data)
            values, which = np.unique(flat[starts], return_inverse=True)
            for value, count in zip(
                values.tolist(), np.bincount(which, np.diff(starts, append=len(flat))), strict=True
            ):
                counts[value] = counts.get(value, 0) + int(count)
            if len(counts) > _MAX_VALUES:
                raise InputError(f"{case.mask.name} holds over {_MAX_VALUES:,} different values; is it a mask?")
        places = places_of(mask, mask.shape, _SAMPLED)
    mean, std = moments(voxels)
    return ScanFacts(
        digest=digest.intdigest(),
        mean=mean.tolist(),
        std=std.tolist(),
        low=np.min(lows, axis=0).tolist(),
        high=np.max(highs, axis=0).tolist(),
        intensities=voxels[tuple(places.T)].astype(np.float32).tolist(),
        mask_digest=mask_digest.intdigest(),
        values=sorted(counts),
        counts=[counts[value] for value in sorted(counts)],
    )


def places_of(mask: np.ndarray | None, shape: tuple[int, ...], count: int) -> np.ndarray:
    """int64 [N, 3]: up to `count` voxels from all over the mask's labelled part, or else from all over the volume."""
    parts = list(slabs(shape))
    sizes = [np.prod(shape)] if mask is None else [np.count_nonzero(mask[slab]) for slab in parts]
    count = min(count, total := int(sum(sizes)))
    picks = ((np.arange(count) + uniform(0, "voxels", 0, np.arange(count), 1)[0]) * total / max(count, 1)).astype(int)
    if mask is not None:
        found = []
        for slab, end, size in zip(parts, np.cumsum(sizes), sizes, strict=True):
            own = picks[(end - size <= picks) & (picks < end)] - (end - size)
            found.append(np.flatnonzero(mask[slab])[own] + slab.start * shape[1] * shape[2])
        picks = np.concatenate(found)
    return np.stack(np.unravel_index(picks, shape), axis=1)


def key_of(case: ScanCase, *more: object) -> str:
    """A case's cache key. It changes with any of the case's files, with how they are read, and with `more`."""
    scans = [case.scan, case.mask] if case.mask else [case.scan]
    stats = [(os.path.realpath(file), os.stat(file)) for scan in scans for file in scan.files]
    files = [(path, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for path, stat in stats]
    reading = [(scan.name.rpartition("/")[2], scan.shape, scan.channels, scan.spacing) for scan in scans]
    return xxhash.xxh3_128_hexdigest(ascii((_VERSION, files, reading, case.fill_nan, more)).encode())


def survey_all(cases: Sequence[ScanCase], progress: Progress) -> list[ScanFacts]:
    """Surveys each case through the cache, except for small arrays, which are quicker to read again."""
    if not is_worth_caching(cases[0]):
        facts: list[ScanFacts] = []
        for case in cases:
            progress("loading", len(facts), len(cases))
            facts.append(survey(case))
        return facts
    keys, found = list(map(key_of, cases)), dict[int, ScanFacts]()
    cache = ImageCache(keys, cases[0].scan.files[0])

    def is_done(row: int) -> bool:
        if stored := cache.index(keys[row]):
            found[row] = ScanFacts(**json.loads(stored))
        return bool(stored)

    def make(row: int) -> None:
        found[row] = survey(cases[row])
        cache.write_index(keys[row], json.dumps(asdict(found[row])).encode())

    share_out(cases, keys, cache, is_done, make, progress)
    return [found[row] for row in range(len(cases))]


def is_worth_caching(case: ScanCase) -> bool:
    return case.scan.save is not None or math.prod(case.scan.shape) > 1 << 20


def peak_bytes(case: ScanCase) -> int:
    """Roughly the most memory that reading and preparing the case takes."""
    return math.prod(case.scan.shape) * (case.scan.channels * (2 * case.scan.dtype.itemsize + 4) + 8)


def share_out(
    cases: Sequence[ScanCase],
    keys: Sequence[str],
    cache: ImageCache,
    is_done: Callable[[int], bool],
    make: Callable[[int], None],
    progress: Progress,
) -> None:
    """Calls `make` for each case that is not done, on a few threads. Processes that share the cache share the work."""
    done, left, stopped = 0, list(range(len(cases))), threading.Event()

    def attempt(row: int) -> bool:
        if stopped.is_set() or is_done(row):
            return True
        with cache.claim(keys[row]) as is_mine:
            if is_mine and not is_done(row):
                make(row)
            return is_mine

    threads = min(_MAX_THREADS, read_topology().usable_cores, read_memory() // 4 // max(map(peak_bytes, cases)))
    with ThreadPoolExecutor(max(threads, 1), "loader") as workers:
        try:
            while left:
                rows, left = left, []
                for row, is_finished in zip(rows, workers.map(attempt, rows), strict=True):
                    left += [] if is_finished else [row]
                    progress("loading", done := done + is_finished, len(cases))
                time.sleep(0.1 if left else 0)
        finally:
            stopped.set()
