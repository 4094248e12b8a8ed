"""Aligned memory, and the arena in which buffers that are never live together share their bytes."""

import contextlib
import mmap
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import DTypeLike

from fusefleet.kernels.codegen.kernel import Buffer
from fusefleet.kernels.codegen.values import LINE, round_up

# An odd number of lines between buffers, so that tensors walked in step do not fight over cache sets.
_GAP = 17 * LINE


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
    end = {root: last[buffer] for buffer, root in owner.items()}  # a chain's last link comes last

    # Largest first, each into the lowest gap among the buffers that are live with it.
    extents: dict[Buffer, tuple[int, int]] = {}
    for buffer in sorted(end, key=lambda b: (-b.nbytes, first[b] - end[b])):
        size, offset = round_up(buffer.nbytes, LINE) + _GAP, 0
        live = (extent for b, extent in extents.items() if first[b] <= end[buffer] and first[buffer] <= end[b])
        for start, stop in sorted(live):
            if offset + size <= start:
                break
            offset = max(offset, stop)
        extents[buffer] = (offset, offset + size)
    total = max((stop for _, stop in extents.values()), default=0)
    return {buffer: extents[root][0] for buffer, root in owner.items()}, total
