"""Aligned memory, and the arena in which buffers that are never live together share their bytes."""

import contextlib
import itertools
import mmap
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import DTypeLike

from fusefleet.kernels.codegen.buffer import Buffer
from fusefleet.kernels.codegen.values import LINE, round_up

# An odd number of lines between buffers, so that tensors that are read in step do not conflict in cache sets.
_GAP = 17 * LINE
_WASTE = 0.04  # if placing the largest buffers first wastes more than this share, order of first use is tried too

_Lives = Mapping[Buffer, tuple[int, int]]  # the first call of each, and its last


def allocate(count: int, dtype: DTypeLike = np.float32) -> np.ndarray:
    """Aligned zeros in untouched pages: each page lands on the NUMA node of the thread that first writes it."""
    pages = mmap.mmap(-1, max(count * np.dtype(dtype).itemsize, 1), flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(pages, dtype, count)


def place(uses: Sequence[Sequence[Buffer]], in_place: Mapping[Buffer, Buffer]) -> tuple[dict[Buffer, int], int]:
    """Each buffer's offset in the arena, and the arena's size. `uses[i]` are the buffers of call i.

    `in_place[new]` is a buffer that `new` may overwrite, which it does if its first call is the other's last.
    """
    first: dict[Buffer, int] = {}
    last: dict[Buffer, int] = {}
    for index, buffers in enumerate(uses):
        for buffer in buffers:
            if buffer.array is None:
                first.setdefault(buffer, index)
                last[buffer] = index

    owner: dict[Buffer, Buffer] = {}
    for buffer in first:
        old = in_place.get(buffer)
        reuses = old in owner and last[old] == first[buffer] and (old.size, old.dtype) == (buffer.size, buffer.dtype)
        owner[buffer] = owner[old] if old is not None and reuses else buffer
    # Of buffers that overwrite each other, the last one sets the end.
    end = {root: last[buffer] for buffer, root in owner.items()}

    lives = {root: (first[root], end[root]) for root in end}
    offsets, total = _packed(lives, sorted(lives, key=lambda b: (-b.nbytes, first[b] - end[b])))
    if total > _most_live(lives, len(uses)) * (1 + _WASTE):
        in_order = _packed(lives, sorted(lives, key=first.__getitem__))
        offsets, total = min((offsets, total), in_order, key=lambda packing: packing[1])
    return {buffer: offsets[root] for buffer, root in owner.items()}, total


def _packed(lives: _Lives, order: Sequence[Buffer]) -> tuple[dict[Buffer, int], int]:
    """Places each buffer in turn in the lowest gap among the buffers that are live at the same time."""
    extents: dict[Buffer, tuple[int, int]] = {}
    for buffer in order:
        size, offset, (first, last) = round_up(buffer.nbytes, LINE) + _GAP, 0, lives[buffer]
        live = (extent for b, extent in extents.items() if lives[b][0] <= last and first <= lives[b][1])
        for start, stop in sorted(live):
            if offset + size <= start:
                break
            offset = max(offset, stop)
        extents[buffer] = (offset, offset + size)
    total = max((stop for _, stop in extents.values()), default=0)
    return {buffer: start for buffer, (start, _) in extents.items()}, total


def _most_live(lives: _Lives, calls: int) -> int:
    """The most bytes that are live at once, which is a lower bound on the arena's size."""
    changes = [0] * (calls + 1)
    for buffer, (first, last) in lives.items():
        changes[first] += buffer.nbytes
        changes[last + 1] -= buffer.nbytes
    return max(itertools.accumulate(changes))
