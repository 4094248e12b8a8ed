"""A data set's volumes. Each is resampled and normalised once, into the cache, and patches are cut from there."""

import math
import threading
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fusefleet.checkpoints.format import Preprocessing
from fusefleet.trainer.data.files.cache import ImageCache
from fusefleet.trainer.data.masks.values import ENTRY, OPAQUE
from fusefleet.trainer.data.source import Progress
from fusefleet.trainer.data.volumes.cases import ScanCase
from fusefleet.trainer.data.volumes.preparing import prepare, prepare_labels, prepared_shape
from fusefleet.trainer.data.volumes.scan import slabs
from fusefleet.trainer.data.volumes.survey import ScanFacts, is_worth_caching, key_of, peak_bytes, places_of, share_out

_KEPT_BYTES = 256 << 20  # of memory for prepared volumes that the disk cache does not hold
_CENTRES = 256  # candidate patch centres for each value in a mask
_MAX_CENTRED = 256  # only this many values get centres; a mask with more holds instance ids


class Prepared(NamedTuple):
    voxels: np.ndarray  # float32 [D, H, W, C]
    centres: np.ndarray  # int32 [values, _CENTRES, 3]: some voxels of each of the mask's values; -1 if it has none
    labels: np.ndarray  # [D, H, W]: indices into the case's own list of values. Without a mask, it is empty.


class Volumes:
    """An `ImageSource` of both the scans and their masks. `facts` may lack the rows that a quick look skips."""

    kind = "volumes"

    def __init__(self, cases: Sequence[ScanCase], facts: Mapping[int, ScanFacts], rule: Preprocessing) -> None:
        self.cases, self.facts, self.rule = cases, facts, rule
        self.channels, self.dtype = cases[0].scan.channels, cases[0].scan.dtype
        self._shapes = [prepared_shape(case.scan, rule) for case in cases]
        self._kept: OrderedDict[int, Prepared] = OrderedDict()
        self._lock = threading.Lock()

    @property
    def private_bytes(self) -> int:
        prepared = [math.prod(shape) * (4 * self.channels + 1) for shape in self._shapes]
        return max(map(peak_bytes, self.cases)) + max(prepared) + min(sum(prepared), _KEPT_BYTES)

    def sizes(self, rows: np.ndarray) -> np.ndarray:
        return np.array([self._shapes[row] for row in rows], np.int64)

    def own_sizes(self, rows: np.ndarray) -> np.ndarray:
        return np.array([self.cases[row].scan.shape for row in rows], np.int64)

    def names(self, rows: np.ndarray) -> list[str]:
        return [self.cases[row].name for row in rows]

    def describe(self, row: int) -> str:
        return (self.cases[row].mask or self.cases[row].scan).name

    def digests(self, rows: np.ndarray, progress: Progress) -> np.ndarray:
        return np.array([self.facts[row].digest for row in rows], np.uint64)

    def entries(self, rows: np.ndarray, progress: Progress) -> np.ndarray:
        found = [
            (row, *pair) for row in rows for pair in zip(self.facts[row].values, self.facts[row].counts, strict=True)
        ]
        entries = np.zeros(len(found), ENTRY)
        entries["row"], entries["value"], entries["pixels"] = np.transpose(found)
        entries["colour"], entries["solid"], entries["alpha"] = entries["value"], entries["pixels"], OPAQUE
        return entries

    def class_table(self, entries: np.ndarray, classes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return classes, np.searchsorted(entries["row"], np.arange(len(self.cases)))

    def contents(self, rows: np.ndarray, progress: Progress) -> Iterator[np.ndarray]:
        yield np.array([(self.facts[row].digest, self.facts[row].mask_digest) for row in rows], np.uint64)
        yield self.sizes(rows)

    def fill_cache(self, progress: Progress) -> list[str]:
        """Prepares as many volumes as the cache has room for. Returns a warning if the others will be slow to read."""
        if not (cache := self._cache):
            return []
        has_room = True

        def is_done(row: int) -> bool:
            return not has_room or cache.holds(self._keys[row], self._bytes(row))

        def make(row: int) -> None:
            nonlocal has_room
            arrays = self._prepare(row)
            with self._lock, cache.writing(self._keys[row]) as write:
                for array in (array.reshape(-1) for array in arrays):
                    for piece in slabs(array.shape):
                        write(array[piece].data)
            has_room = is_done(row) and has_room

        share_out(self.cases, self._keys, cache, is_done, make, progress)
        if has_room or (size := sum(map(self._bytes, range(len(self.cases))))) <= _KEPT_BYTES:
            return []
        return [
            f"the cache in {cache.folder} has no room for {size / 1e9:,.1f} GB of volumes, so some are read again for "
            "each patch, which is slow; raise FUSEFLEET_IMAGE_CACHE_GB, or set FUSEFLEET_IMAGE_CACHE to a larger disk"
        ]

    def prepared(self, row: int) -> Prepared:
        """Thread-safe. A cached volume is memory-mapped, so that only the part under a patch is read."""
        with self._lock:
            if kept := self._kept.get(row):
                self._kept.move_to_end(row)
                return kept
            cache = self._cache
        if cache:
            with suppress(OSError, ValueError):
                stored = np.asarray(np.memmap(cache.path(self._keys[row]), np.uint8, "r", shape=self._bytes(row)))
                ends = np.cumsum([math.prod(shape) * dtype.itemsize for shape, dtype in self._layout(row)])
                parts = zip(np.split(stored, ends[:-1]), self._layout(row), strict=True)
                return Prepared(*(part.view(dtype).reshape(shape) for part, (shape, dtype) in parts))
        made = self._prepare(row)
        with self._lock:
            self._kept[row] = made
            while len(self._kept) > 1 and len(self._kept) * self._bytes(row) > _KEPT_BYTES:
                self._kept.popitem(last=False)
        return made

    @cached_property
    def _keys(self) -> list[str]:
        own = {key: value for key, value in asdict(self.rule).items() if key in ("normalise", "clip")}
        return [key_of(case, shape, own) for case, shape in zip(self.cases, self._shapes, strict=True)]

    @cached_property
    def _cache(self) -> ImageCache | None:
        return ImageCache(self._keys, self.cases[0].scan.files[0]) if is_worth_caching(self.cases[0]) else None

    def _layout(self, row: int) -> list[tuple[tuple[int, ...], np.dtype]]:
        """The shape and the type of each part of `Prepared`."""
        shape, values = self._shapes[row], len(self.facts[row].values)
        return [
            ((*shape, self.channels), np.dtype(np.float32)),
            ((min(values, _MAX_CENTRED), _CENTRES, 3), np.dtype(np.int32)),
            (shape if values else (0, 0, 0), np.dtype(np.uint8 if values <= 256 else np.uint16)),
        ]

    def _bytes(self, row: int) -> int:
        return sum(math.prod(shape) * dtype.itemsize for shape, dtype in self._layout(row))

    def _prepare(self, row: int) -> Prepared:
        case, shape, values = self.cases[row], self._shapes[row], self.facts[row].values
        labels = prepare_labels(case.mask_values(), shape, values) if case.mask else np.zeros((0, 0, 0), np.uint8)
        centres = np.full(self._layout(row)[1][0], -1, np.int32)
        for place, own in enumerate(centres):
            if len(found := places_of(labels == place, shape, _CENTRES)):
                own[:] = found[np.arange(_CENTRES) % len(found)]
        made = Prepared(prepare(case.voxels(), shape, self.rule), centres, labels)
        for array in made:
            array.flags.writeable = False  # like a mapped file, so that numba compiles one version for both
        return made
