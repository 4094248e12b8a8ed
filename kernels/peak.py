"""Measures what a pool's cores can do at most: arithmetic from registers, and a stream from memory."""

from dataclasses import dataclass

from fusefleet.kernels.codegen.emitter import Emitter
from fusefleet.kernels.codegen.kernel import Buffer, Kernel
from fusefleet.kernels.elementwise import Copy
from fusefleet.kernels.runtime.memory import allocate
from fusefleet.kernels.runtime.pool import Pool
from fusefleet.kernels.runtime.program import Program
from fusefleet.kernels.sinks import Sink
from fusefleet.kernels.sources import Tensor

_ROUNDS = 1 << 20


@dataclass(frozen=True)
class Peak:
    flops: float  # float32 operations a second
    bandwidth: float  # bytes read and written a second


@dataclass(frozen=True)
class _Multiply:
    seeds: Buffer
    chains: int

    def emit(self, k: Emitter) -> None:
        factor, *starts = (k.load(k[self.seeds] + i * k.lanes) for i in range(self.chains + 1))
        totals = [k.variable(start) for start in starts]
        for _ in k.range(_ROUNDS):
            for total in totals:
                total.value = k.fma(factor, factor, total.value)
        results = k.scratch(self.chains * k.lanes)
        for i, total in enumerate(totals):
            k.store(results + i * k.lanes, total.value)


def measure_peak(pool: Pool) -> Peak:
    isa = pool.compiler.target.isa
    chains = isa.registers - 4
    arithmetic = _seconds(pool, [_Multiply(Buffer.over(allocate(isa.registers * isa.lanes)), chains)], 1)
    megabytes = max(256, 8 * pool.threads)  # well past any cache
    # There and back, since pages that were never written would all be one page.
    here, there = (Tensor.new(megabytes, 64, 64, 64) for _ in range(2))
    copying = _seconds(pool, [Copy(here, Sink(there)), Copy(there, Sink(here))], megabytes)
    return Peak(2 * _ROUNDS * chains * isa.lanes * pool.threads / arithmetic, 4 * here.buffer.nbytes / copying)


def _seconds(pool: Pool, kernels: list[Kernel], batch: int) -> float:
    program = Program(pool, kernels)
    return min(program.seconds(batch) for _ in range(5))
