"""Runs kernels on arrays that are fenced by NaN, so that a stray read or write shows."""

import contextlib
import dataclasses
import functools

import ml_dtypes
import numpy as np

from fusefleet.kernels.codegen.buffer import Buffer
from fusefleet.kernels.codegen.compiler import Compiler
from fusefleet.kernels.codegen.target import ISAS
from fusefleet.kernels.convolution.choices import Machine
from fusefleet.kernels.microkernels.trial import proven_host
from fusefleet.kernels.runtime.pool import ThreadPool
from fusefleet.kernels.runtime.program import Program
from fusefleet.kernels.sources import Tensor

BF16 = ml_dtypes.bfloat16
WIDTHS = ["avx512", "avx2", "neon"]
FENCE = 256

compiler = functools.cache(Compiler)
emulator = None  # see `aarch64.py`


class Rig:
    def __init__(self, pool):
        self.pool, self.target, self.threads, self._fences = pool, pool.compiler.target, pool.threads, []

    @property
    def lanes(self):
        return self.target.isa.lanes

    def machine(self, batch):
        return Machine(self.target.isa, self.target.l2_bytes, self.threads, batch)

    def buffer(self, values, dtype=np.float32):
        values = np.asarray(values)
        fenced = np.full((values.size + 2 * FENCE) * np.dtype(dtype).itemsize, 0xFF, np.uint8).view(dtype)
        self._fences += [fenced[:FENCE], fenced[-FENCE:]]
        inner = fenced[FENCE:-FENCE].reshape(values.shape)
        inner[...] = values
        return Buffer.over(inner)

    def tensor(self, values, dtype=np.float32):
        return Tensor(self.buffer(values, dtype), *values.shape[1:])

    def empty(self, *shape, dtype=np.float32):
        return self.tensor(np.full(shape, np.nan), dtype)

    def run(self, kernels, batch):
        """Gives the alarms."""
        alarms = self._execute(kernels, batch)
        assert all((fence.view(np.uint8) == 0xFF).all() for fence in self._fences), "a kernel wrote out of bounds"
        return alarms

    def _execute(self, kernels, batch):
        program = Program(self.pool, kernels)
        program.arena[:] = 0xFF
        program.run(batch, 0, 0)
        for scratch in self.pool._scratch:
            scratch[:] = 0xFF
        program.run(batch)
        return program.alarms


@contextlib.contextmanager
def rig(isa="avx512", threads=1, l2_bytes=1 << 20, bounds=False):
    if emulator:
        yield emulator.rig(isa, threads, l2_bytes, bounds)
        return
    target = dataclasses.replace(proven_host()[0], isa=ISAS[isa], l2_bytes=l2_bytes, bounds=bounds)
    with ThreadPool(compiler(target), threads) as pool:
        yield Rig(pool)


def error(got, expected):
    """Relative to the largest value. NaN if any is."""
    got = got.buffer.array if isinstance(got, Tensor) else got.array if isinstance(got, Buffer) else got
    difference = np.abs(got.astype(np.float64).reshape(np.shape(expected)) - expected)
    return difference.max() / max(np.abs(expected).max(), 1e-30)
