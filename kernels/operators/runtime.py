"""The threads and the cache of plans that all operator calls in a process share, one call at a time."""

import atexit
import functools
import os
import threading
from collections import OrderedDict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from fusefleet.kernels.codegen.buffer import Buffer
from fusefleet.kernels.codegen.compiler import Compiler
from fusefleet.kernels.codegen.kernel import Kernel, describe
from fusefleet.kernels.codegen.target import Target
from fusefleet.kernels.convolution.lowering import kernels_for
from fusefleet.kernels.convolution.passes import Pass
from fusefleet.kernels.microkernels.trial import proven_host
from fusefleet.kernels.runtime.pool import ThreadPool
from fusefleet.kernels.runtime.program import Program
from fusefleet.kernels.tuner import Tuner
from fusefleet.system.topology import affinity, read_topology

MAX_PLANS = 1024
MAX_PLAN_BYTES = 512 << 20  # of packed weights and their gradients' sums
_WORTH_TIMING = 1e8  # flops; a smaller pass would never win back the time of compiling its other choices


class ReusableProgram(Program):
    """A program that holds none of the caller's arrays, and runs on any arrays of the same sizes."""

    def __init__(self, pool: ThreadPool, kernels: Sequence[Kernel], buffers: Sequence[Buffer]) -> None:
        super().__init__(pool, kernels)
        self._slots = [
            (arguments, slot, buffers.index(buffer))
            for arguments, uses in zip(self._arguments, self._uses, strict=True)
            for slot, buffer in enumerate(uses, 1)
            if buffer in buffers
        ]
        self._uses = [[buffer for buffer in uses if buffer not in buffers] for uses in self._uses]

    def run_on(self, buffers: Sequence[Buffer], batch: int) -> None:
        addresses = [self.memory(buffer).ctypes.data for buffer in buffers]
        for arguments, slot, index in self._slots:
            arguments[slot] = addresses[index]
        self.run(batch)


class Runtime:
    def __init__(self, target: Target, threads: int) -> None:
        # Unpinned, since the caller's thread is the pool's first, and other libraries' threads want the cores too.
        self.pool, self.threads = ThreadPool(_compiler(target), threads), threads
        self.plans: OrderedDict[Hashable, ReusableProgram] = OrderedDict()  # the least recently used first

    def run(self, work: Kernel | Pass, batch: int) -> None:
        """Every buffer of `work` must be over an array. An empty batch leaves them all as they are."""
        if not batch:
            return
        text, buffers = describe(work)
        key = text, batch, *(buffer.size for buffer in buffers)
        if key not in self.plans:
            self.plans[key] = ReusableProgram(self.pool, self._kernels(work, batch), buffers)
            self._trim()
        self.plans.move_to_end(key)
        self.plans[key].run_on(buffers, batch)

    def _kernels(self, work: Kernel | Pass, batch: int) -> list[Kernel]:
        if not isinstance(work, Pass):
            return [work]
        tuner = Tuner(self.pool, batch, timed=work.layer.shape.flops * batch >= _WORTH_TIMING)
        return [
            kernel for part, choice in tuner.choose(work) or () for kernel in kernels_for(part, choice, tuner.machine)
        ]

    def _trim(self) -> None:
        size = sum(plan.arena.size for plan in self.plans.values())
        while len(self.plans) > 1 and (len(self.plans) > MAX_PLANS or size > MAX_PLAN_BYTES):
            size -= self.plans.popitem(last=False)[1].arena.size


@functools.cache
def _compiler(target: Target) -> Compiler:
    return Compiler(target)


class _Shared:
    """The process's runtime. It is made anew for another affinity mask, and in a forked child, which has no threads."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.runtime: Runtime | None = None
        self.made_for: Hashable = None
        self.forced: tuple[Target, int] | None = None

    def get(self) -> Runtime:
        wanted = self.forced or affinity()
        if self.runtime is None or wanted != self.made_for:
            self.close()
            self.runtime, self.made_for = (
                Runtime(*(self.forced or (proven_host()[0], read_topology().usable_cores))),
                wanted,
            )
        return self.runtime

    def close(self) -> None:
        with self.lock:
            runtime, self.runtime = self.runtime, None
            if runtime is not None:
                runtime.pool.close()

    def forget(self) -> None:
        self.lock, self.runtime = threading.RLock(), None


_shared = _Shared()
atexit.register(_shared.close)
os.register_at_fork(
    before=lambda: _shared.lock.acquire(), after_in_parent=lambda: _shared.lock.release(), after_in_child=_shared.forget
)


@contextmanager
def shared_runtime() -> Iterator[Runtime]:
    # The kernels pass a NaN or an Inf on without a warning, so numpy's part of the work must too.
    with _shared.lock, np.errstate(all="ignore"):
        try:
            yield _shared.get()
        except BaseException:  # such as Ctrl-C, which may have left the threads in the middle of a program
            _shared.close()
            raise


@contextmanager
def running_on(target: Target, threads: int) -> Iterator[None]:
    """For tests: the operators use this target and so many threads."""
    before, _shared.forced = _shared.forced, (target, threads)
    try:
        yield
    finally:
        _shared.forced = before
        _shared.close()
