"""Moves arrays between the caller's layouts and the kernels'. Every result is a new array."""

import math

import numpy as np
from numpy.typing import DTypeLike

from fusefleet.kernels.codegen.buffer import Buffer
from fusefleet.kernels.codegen.values import LINE
from fusefleet.kernels.leaves import PerChannel, rows_of
from fusefleet.kernels.operators.runtime import Runtime
from fusefleet.kernels.sinks import MOMENT_ROWS, Partials, Total
from fusefleet.kernels.sources import Source, Tensor, padded
from fusefleet.kernels.transpose import Transpose

Array = np.ndarray

_WORTH_A_KERNEL = 1 << 15  # elements; numpy transposes fewer in the time that it takes to wake the threads


def empty(shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """Like `np.empty`, but aligned to a cache line."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.empty(size + LINE, np.uint8)
    return memory[-memory.ctypes.data % LINE :][:size].view(dtype).reshape(shape)


def copied(array: Array) -> Array:
    result = empty(array.shape, array.dtype)
    result[...] = array
    return result


def to_last(rt: Runtime, array: Array, axis: int = 1) -> Array:
    """A copy of `array`, with `axis` moved to the end."""
    moved = np.moveaxis(array, axis, -1)
    result = empty(moved.shape, array.dtype)
    if not _try_transpose(rt, array, result, array.shape[axis], math.prod(array.shape[axis + 1 :])):
        result[...] = moved
    return result


def from_last(rt: Runtime, array: Array, axis: int = 1) -> Array:
    """A copy with the last axis moved to `axis`. The result is for the caller: dense, and the owner of its memory."""
    moved = np.moveaxis(array, -1, axis)
    result = np.empty(moved.shape, array.dtype)
    if not _try_transpose(rt, array, result, math.prod(array.shape[axis:-1]), array.shape[-1]):
        result[...] = moved
    return result


def _try_transpose(rt: Runtime, source: Array, target: Array, rows: int, columns: int) -> bool:
    """Transposes with the kernel and returns True, or returns False to leave the work to numpy."""
    if source.size < _WORTH_A_KERNEL or 1 in (rows, columns) or not source.flags.c_contiguous:
        return False
    sizes = np.array([rows, columns], np.int64)
    rt.run(Transpose(*map(Buffer.over, (sizes, source, target))), source.size // (rows * columns))
    return True


def tensor(array: Array, size: tuple[int, int] = (1, 1)) -> Tensor:
    """Wraps a dense channels-last array as maps of `size`. By default a pixel is a sample, so all sizes share code."""
    return Tensor(Buffer.over(array), *size, array.shape[-1])


def pixels(array: Array) -> int:
    return math.prod(array.shape[:-1])


def channel_rows(*rows: Array) -> list[PerChannel]:
    """Numbers for each channel, as leaves of expressions."""
    table = np.zeros((len(rows), padded(len(rows[0]))), np.float32)
    table[:, : len(rows[0])] = rows
    return rows_of(Buffer.over(table), len(rows[0]))


class ChannelSums:
    """Where each thread's sink leaves its float64 sums."""

    def __init__(self, rt: Runtime, channels: int, moments: bool = False) -> None:
        self._values = np.zeros((rt.threads, MOMENT_ROWS if moments else 1, padded(channels)))
        self._partials = Partials(Buffer.over(self._values), channels, moments)

    def of(self, source: Source) -> Total:
        return Total(source, self._partials)

    def totals(self) -> Array:
        """The sums over all threads, as [rows, channels]."""
        return self._values.sum(0)[:, : self._partials.channels]
