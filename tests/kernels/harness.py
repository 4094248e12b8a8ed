"""Runs kernels on arrays that are fenced by NaN, so that a stray read or write shows."""

import contextlib
import dataclasses
import functools

import ml_dtypes
import numpy as np

from fusefleet.kernels.codegen.compiler import Compiler
from fusefleet.kernels.codegen.kernel import Buffer
from fusefleet.kernels.codegen.target import ISAS
from fusefleet.kernels.convolution.choices import Machine
from fusefleet.kernels.microkernels.trial import proven_host
from fusefleet.kernels.runtime.pool import Pool
from fusefleet.kernels.runtime.program import Program
from fusefleet.kernels.sources import Tensor

BF16 = ml_dtypes.bfloat16
WIDTHS = ["avx512", "avx2", "neon"]
FENCE = 256


@functools.cache
def compiler(isa, l2_bytes, bounds):
    return Compiler(dataclasses.replace(proven_host()[0], isa=ISAS[isa], l2_bytes=l2_bytes, bounds=bounds))


class Rig:
    def __init__(self, pool):
        self.pool, self.target = pool, pool.compiler.target
        self.lanes = self.target.isa.lanes
        self._fences = []

    def machine(self, batch):
        return Machine(self.target.isa, self.target.l2_bytes, self.pool.threads, batch)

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
        program = Program(self.pool, kernels)
        program.arena[:] = 0xFF
        program.run(batch, 0, 0)
        for scratch in self.pool._scratch:
            scratch[:] = 0xFF
        program.run(batch)
        assert all((fence.view(np.uint8) == 0xFF).all() for fence in self._fences), "a kernel wrote out of bounds"
        return program.alarms


@contextlib.contextmanager
def rig(isa="avx512", threads=1, l2_bytes=1 << 20, bounds=False):
    with Pool(compiler(isa, l2_bytes, bounds), threads) as pool:
        yield Rig(pool)


def error(got, expected):
    """Relative to the largest value. NaN if any is."""
    got = got.buffer.array if isinstance(got, Tensor) else got.array if isinstance(got, Buffer) else got
    difference = np.abs(got.astype(np.float64).reshape(np.shape(expected)) - expected)
    return difference.max() / max(np.abs(expected).max(), 1e-30)
