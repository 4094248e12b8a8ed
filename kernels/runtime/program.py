"""A list of kernels, compiled and bound to memory, which a pool runs with no Python between them."""

import functools
import time
from collections.abc import Mapping, Sequence

import numpy as np

from fusefleet.kernels.codegen.buffer import Buffer
from fusefleet.kernels.codegen.compiler import Progress
from fusefleet.kernels.codegen.emitter import OUT_OF_BOUNDS
from fusefleet.kernels.codegen.kernel import ByChannel, Kernel, describe
from fusefleet.kernels.runtime.memory import allocate, place
from fusefleet.kernels.runtime.pool import ThreadPool
from fusefleet.kernels.runtime.stages import stages
from fusefleet.kernels.runtime.views import View, with_views
from fusefleet.kernels.runtime.walker import PIECES

_WORTH_STEALING = 1 << 16  # bytes for each thread that a call must have, for work stealing to pay


class Program:
    def __init__(
        self,
        pool: ThreadPool,
        kernels: Sequence[Kernel],
        in_place: Mapping[Buffer, Buffer] | None = None,
        arena: np.ndarray | None = None,
        progress: Progress | None = None,
    ) -> None:
        """`arena` is another program's, and is shared if large enough. Only one of the two may then run at a time."""
        self._pool = pool
        kernels = [with_views(kernel) for kernel in kernels]
        named = [describe(kernel)[1] for kernel in kernels]
        # This also keeps the buffers' arrays alive.
        self._uses = [[b.whole if isinstance(b, View) else b for b in buffers] for buffers in named]
        self.stages = list(stages(kernels, self._uses, in_place or {}, pool.threads))
        by_stage = [[buffer for index in stage for buffer in self._uses[index]] for stage in self.stages]
        self._offsets, size = place(by_stage, in_place or {})
        self.arena = arena if arena is not None and arena.size >= size else allocate(size, np.uint8)
        self.alarms = np.zeros(len(kernels), np.int32)  # a call sets its own when it makes a NaN or an Inf
        codes = pool.compiler.load(kernels, progress, pool.cpus[1:])
        self._scratch_bytes = max((code.scratch_bytes for code in codes), default=0)
        self._arguments = [
            np.array([alarm.ctypes.data, *(self.memory(b).ctypes.data for b in uses), *(b.nbytes for b in uses)])
            for alarm, uses in zip(self.alarms[:, None], named, strict=True)
        ]
        calls = zip(codes, self._arguments, strict=True)
        self._calls = np.array([(code.address, arguments.ctypes.data, False, 1) for code, arguments in calls], np.int64)
        for *_, last in self.stages:  # only a stage's last call can leave threads idle, so only it uses work stealing
            is_free = pool.threads > 1 and not codes[last].fixed_shares and not isinstance(kernels[last], ByChannel)
            is_large = sum(buffer.nbytes for buffer in named[last]) >= pool.threads * _WORTH_STEALING
            self._calls[last, 2:] = True, PIECES if is_free and is_large else 1

    def memory(self, buffer: Buffer) -> np.ndarray:
        """The buffer's bytes. Those in the arena mean something only while the buffer is live."""
        if isinstance(buffer, View):
            return self.memory(buffer.whole)[buffer.whole.nbytes - buffer.nbytes :]
        if buffer.array is not None:
            return buffer.array.reshape(-1).view(np.uint8)
        return self.arena[self._offsets[buffer] :][: buffer.nbytes]

    @functools.cached_property
    def first_uses(self) -> dict[Buffer, int]:
        """The first call that names each buffer."""
        return {buffer: index for index, uses in reversed(list(enumerate(self._uses))) for buffer in uses}

    def bound(self, buffer: Buffer) -> Buffer:
        """A buffer over the same memory, for use in another program's kernels."""
        return Buffer(buffer.size, buffer.dtype, self.memory(buffer)) if buffer in self._offsets else buffer

    def run(self, batch: int, start: int = 0, stop: int | None = None) -> None:
        """Runs the calls `start:stop` on the first `batch` samples."""
        calls = self._calls[start:stop]
        self._pool.reserve(self._scratch_bytes)
        self._pool.run(calls.ctypes.data, len(calls), batch)
        if self._pool.compiler.target.bounds and (stray := np.flatnonzero(self.alarms & OUT_OF_BOUNDS)).size:
            raise IndexError(f"call {stray[0]} went out of bounds")

    def seconds(self, batch: int, start: int = 0, stop: int | None = None) -> float:
        """Runs as `run` does, and gives the time that it took."""
        begun = time.perf_counter()
        self.run(batch, start, stop)
        return time.perf_counter() - begun

    def shares(self, batch: int, index: int) -> np.ndarray:
        """Runs one call with its threads' shares one after another, and gives the seconds of each."""
        self._pool.reserve(self._scratch_bytes)
        return self._pool.time_shares(self._calls[index:].ctypes.data, batch)
