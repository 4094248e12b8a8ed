"""All that differs between CPUs. A new CPU is a row of `ISAS`."""

import functools
from dataclasses import dataclass
from pathlib import Path

from llvmlite import binding


@dataclass(frozen=True)
class Isa:
    name: str
    needs: tuple[str, ...]  # LLVM's names for CPU features
    lanes: int  # float32 values in a vector
    registers: int
    tile_vectors: tuple[int, ...]  # widths of register tile worth trying, the usual best first
    quick_masks: bool = False  # a masked store is as fast as a plain one
    bf16_dot: str | None = None  # the intrinsic that multiplies pairs of bf16 into float32 sums


_AVX512 = ("avx512f", "avx512vl", "avx512bw", "avx512dq")

# The first row that a CPU satisfies is the one that it uses.
ISAS = {
    isa.name: isa
    for isa in (
        Isa("avx512-bf16", (*_AVX512, "avx512bf16"), 16, 32, (4, 2), True, "llvm.x86.avx512bf16.dpbf16ps.512"),
        Isa("avx512", _AVX512, 16, 32, (4, 2), True),
        Isa("avx2", ("avx2", "fma"), 8, 16, (2, 3)),
        Isa("sse2", ("sse2",), 4, 16, (2,)),
        Isa("neon", (), 4, 32, (4, 2)),
    )
}


@dataclass(frozen=True)
class Target:
    """What code is shaped for (`isa`, `l2_bytes`) and compiled for (the rest).

    LLVM splits vectors that are too wide, so any shape runs on any CPU; the tests rely on that.
    """

    isa: Isa
    l2_bytes: int
    triple: str
    cpu: str
    features: str
    guard: bool = True  # off only to measure what the guard costs
    bounds: bool = False  # for tests: an access outside its buffer is an error

    def has(self, needs: tuple[str, ...]) -> bool:
        return set(self.features.split(",")).issuperset(f"+{name}" for name in needs)


@functools.cache
def host() -> Target:
    features = binding.get_host_cpu_features()
    isa = next(isa for isa in ISAS.values() if all(features.get(name) for name in isa.needs))
    return Target(isa, _l2_bytes(), binding.get_process_triple(), binding.get_host_cpu_name(), features.flatten())


def _l2_bytes() -> int:
    for cache in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        try:
            if (cache / "level").read_text().strip() == "2":
                return min(int((cache / "size").read_text().strip().removesuffix("K")), 2048) << 10
        except (OSError, ValueError):
            break
    return 512 << 10
