"""A persistent pool of pinned threads. The thread that creates the pool is its thread 0."""

import ctypes
import functools
import os
import threading
from collections.abc import Callable, Sequence
from typing import Self

import numpy as np

from fusefleet.kernels.codegen.compiler import Compiler
from fusefleet.kernels.codegen.emitter import Context
from fusefleet.kernels.runtime.memory import allocate
from fusefleet.kernels.runtime.walker import STATE_WORDS, Control, StartRound, TimeShares, Walk

_KERNEL = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p)


class ThreadPool:
    def __init__(self, compiler: Compiler, threads: int, cpus: Sequence[int] = ()) -> None:
        self.compiler, self.threads, self.cpus = compiler, threads, cpus
        self._start_round, self._walk = (_KERNEL(code.address) for code in compiler.load([StartRound(), Walk()]))
        self._control = allocate(Control.STATES + STATE_WORDS * threads, np.int64)
        self._states = self._control[Control.STATES :].reshape(threads, STATE_WORDS)
        self._context = allocate(len(Context), np.int64)
        self._addresses = self._control.ctypes.data, self._context.ctypes.data
        self._context[Context.THREADS] = threads
        self._control[Control.SPINS] = 2000 if cpus else 50  # an unpinned thread may be keeping another off its core
        self._scratch: list[np.ndarray] = []
        self._wake = threading.Condition()
        self._closed = False
        self._helpers = [threading.Thread(target=self._serve, args=(t,), daemon=True) for t in range(1, threads)]
        for helper in self._helpers:
            helper.start()
        self._unpinned = os.sched_getaffinity(0) if cpus else None
        self._pin(0)

    def reserve(self, scratch_bytes: int) -> None:
        if not self._scratch or self._scratch[0].size < scratch_bytes:
            self._scratch = [allocate(scratch_bytes, np.uint8) for _ in range(self.threads)]
            self._states[:, 0] = [scratch.ctypes.data for scratch in self._scratch]

    def release(self) -> None:
        """Gives the scratch memory back."""
        self._scratch = []

    def poll_with(self, function: int, gap_s: float = 0) -> None:
        """Has thread 0 call the C function at this address between tiles, `gap_s` apart. An address of 0 stops that."""
        self._context[Context.POLL], self._context[Context.POLL_GAP] = function, int(gap_s * 1e9)

    def run(self, calls: int, count: int, batch: int) -> None:
        """Runs `count` calls from the address `calls`."""
        if count:
            self._context[Context.BATCH] = batch
            self._start(calls, count)
            self._walk(*self._addresses, 0, None)

    def time_shares(self, call: int, batch: int) -> np.ndarray:
        """Runs the call at the address `call` on this thread alone, and gives the seconds of each thread's share."""
        clocks = np.zeros(self.threads + 1, np.int64)
        self._context[Context.BATCH] = batch
        self._control[Control.CALLS], self._control[Control.CLOCKS] = call, clocks.ctypes.data
        self._time_shares(*self._addresses, 0, None)
        return np.diff(clocks) / 1e9

    def close(self) -> None:
        self._closed = True
        self._start(0, 0)
        for helper in self._helpers:
            helper.join(timeout=5)  # an interrupt at the start of a run can leave a helper stuck at a barrier
        if self._unpinned:
            os.sched_setaffinity(0, self._unpinned)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @functools.cached_property
    def _time_shares(self) -> Callable[..., None]:
        return _KERNEL(self.compiler.load([TimeShares()])[0].address)

    def _start(self, calls: int, count: int) -> None:
        self._control[Control.CALLS], self._control[Control.COUNT] = calls, count
        with self._wake:
            self._start_round(*self._addresses, 0, None)
            self._wake.notify_all()

    def _pin(self, thread: int) -> None:
        if self.cpus:
            os.sched_setaffinity(0, {self.cpus[thread]})

    def _serve(self, thread: int) -> None:
        self._pin(thread)
        while not self._closed:
            self._walk(*self._addresses, thread, None)
            with self._wake:
                self._wake.wait_for(lambda: self._control[Control.ROUND] != self._states[thread, 1])
