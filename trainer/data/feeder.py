"""Loads the next batch during a step, on as many threads as the step has."""

import math
import os
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cached_property
from typing import Self

import numpy as np

from fusefleet.configs.sections.augment import Augmentation
from fusefleet.trainer.data.dataset import JobData, Split
from fusefleet.trainer.data.loader import fill
from fusefleet.trainer.data.sampling import share
from fusefleet.trainer.data.source import ArraySource

_PIECE_VALUES = 1 << 18  # a smaller piece is not worth handing to a thread
_MOVES = ("flip", "vflip", "pad_crop")


def threads_on(count: int, cpus: Sequence[int]) -> ThreadPoolExecutor:
    """A pool of threads that may run on any of `cpus`. By default they would inherit their creator's single core."""
    return ThreadPoolExecutor(count, "loader", lambda: os.sched_setaffinity(0, cpus) if cpus else None)


def pieces_for(samples: int, values_each: int, threads: int) -> int:
    """Among how many threads to divide a batch that a step is waiting for."""
    return max(min(threads, samples * values_each // _PIECE_VALUES, samples), 1)


class Feeder:
    """Fills `targets`, which are the arrays that `fill` takes."""

    def __init__(
        self,
        data: JobData,
        split: Split,
        targets: Sequence[np.ndarray],
        augment: Sequence[Augmentation] = (),
        threads: int = 1,
        cpus: Sequence[int] = (),
    ) -> None:
        self._data, self._split, self._targets, self._augment, self._threads = data, split, targets, augment, threads
        data.preprocessing  # noqa: B018  (measured now, so that no two threads do it)
        # An array that is only flipped or shifted loads as fast as a prefetched batch copies, so it is not prefetched.
        self._is_direct = (
            isinstance(split.images, ArraySource)
            and split.images.array.shape[1:3] == targets[0].shape[1:3]
            and all(step.name in _MOVES for step in augment)
        )
        self._workers = threads_on(threads, cpus)
        self._expected: tuple[int, bytes] | None = None
        self._pieces: list[Future[None]] = []

    def expect(self, samples: np.ndarray, epoch: int = 0) -> None:
        """Starts to prefetch the samples that `load` will probably be asked for next."""
        if self._is_direct or self._expected == (epoch, samples.tobytes()):
            return
        wait(self._pieces)
        count = min(self._threads, math.ceil(len(samples) * self._targets[0][0].size / _PIECE_VALUES), len(samples))
        self._expected, self._pieces = (epoch, samples.tobytes()), []
        for places in (share(np.arange(len(samples)), piece, count) for piece in range(count)):
            spares = [spare[places[0] :] for spare in self._spares]
            self._pieces.append(self._workers.submit(self._fill, samples[places], epoch, spares))

    def load(self, samples: np.ndarray, epoch: int = 0) -> None:
        if self._is_direct:
            return self._divide(len(samples), lambda part: self._fill(samples[part], epoch, self._rows(part)))
        self.expect(samples, epoch)
        for piece in self._pieces:
            piece.result()
        self._divide(len(samples), self._copy)

    def close(self) -> None:
        self._workers.shutdown(cancel_futures=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @cached_property
    def _spares(self) -> list[np.ndarray]:
        return [np.empty_like(target) for target in self._targets]

    def _divide(self, samples: int, work: Callable[[slice], None]) -> None:
        """Divides `work` between this thread and the pool, since the step's other cores are idle meanwhile."""
        count = pieces_for(samples, self._targets[0][0].size, self._threads)
        mine, *parts = (slice(samples * piece // count, samples * (piece + 1) // count) for piece in range(count))
        others = [self._workers.submit(work, part) for part in parts]
        try:
            work(mine)
        finally:
            wait(others)
        for other in others:
            other.result()

    def _rows(self, part: slice) -> list[np.ndarray]:
        return [target[part] for target in self._targets]

    def _copy(self, part: slice) -> None:
        for rows, spare in zip(self._rows(part), self._spares, strict=True):
            rows[...] = spare[part]

    def _fill(self, samples: np.ndarray, epoch: int, arrays: Sequence[np.ndarray]) -> None:
        fill(self._data, self._split, samples, *arrays, epoch=epoch, augment=self._augment)
