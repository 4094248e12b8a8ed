"""Measures what a pool's cores can do at most: arithmetic from registers, and a stream from memory."""

from dataclasses import dataclass

from fusefleet.kernels.codegen.buffer import Buffer
from fusefleet.kernels.codegen.emitter import Emitter
from fusefleet.kernels.codegen.kernel import Kernel
from fusefleet.kernels.codegen.values import I32
from fusefleet.kernels.elementwise import Copy
from fusefleet.kernels.microkernels import UNITS
from fusefleet.kernels.microkernels.base import GROUP, Product
from fusefleet.kernels.runtime.memory import allocate
from fusefleet.kernels.runtime.pool import ThreadPool
from fusefleet.kernels.runtime.program import Program
from fusefleet.kernels.sinks import Sink
from fusefleet.kernels.sources import Tensor

_ROUNDS = 1 << 20


@dataclass(frozen=True)
class Peak:
    flops: float  # float32 operations a second
    bandwidth: float  # bytes read and written a second
    bf16_flops: float  # on the bf16 unit, or 0 if there is none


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


@dataclass(frozen=True)
class _MultiplyPairs:
    """One tile, with the same operands at every step."""

    steps: int

    def emit(self, k: Emitter) -> None:
        unit, side = UNITS[k.target.isa.bf16_unit], 2 * GROUP
        words = k.scratch(side * GROUP, "bf16x2")
        for offset in k.range(0, side * GROUP, k.lanes):  # two bf16 near 1, since multiplying zeros may draw less power
            k.store(words + offset, k.vector(0x3F7D_3F83, I32))
        product = Product(
            rows=2,
            steps=self.steps,
            a=words,
            a_pitch=GROUP,
            a_group=GROUP * GROUP,
            a_offset=lambda step: step * (unit.depth // 2) % GROUP,
            b=[words, words + GROUP],
            b_pitch=side,
            b_step=0,
            c=k.scratch(side * side),
            c_pitch=side,
        )
        with unit.session(k):
            unit.multiply(k, product, lambda _: None)


def measure_peak(pool: ThreadPool) -> Peak:
    isa = pool.compiler.target.isa
    chains = isa.registers - 4
    arithmetic = _seconds(pool, [_Multiply(Buffer.over(allocate(isa.registers * isa.lanes)), chains)], 1)
    megabytes = max(256, 8 * pool.threads)  # well past any cache
    # Copy both ways, since pages that were never written all map to the one zero page.
    here, there = (Tensor.new(megabytes, 64, 64, 64) for _ in range(2))
    copying = _seconds(pool, [Copy(here, Sink(there)), Copy(there, Sink(here))], megabytes)
    flops = 2 * _ROUNDS * chains * isa.lanes * pool.threads / arithmetic
    return Peak(flops, 4 * here.buffer.nbytes / copying, _bf16_flops(pool) if isa.bf16_unit else 0)


def _bf16_flops(pool: ThreadPool) -> float:
    side, steps = 2 * GROUP, _ROUNDS // 16
    operations = 2 * side * side * UNITS[pool.compiler.target.isa.bf16_unit].depth * steps
    return operations * pool.threads / _seconds(pool, [_MultiplyPairs(steps)], 1)


def _seconds(pool: ThreadPool, kernels: list[Kernel], batch: int) -> float:
    program = Program(pool, kernels)
    return min(program.seconds(batch) for _ in range(5))
