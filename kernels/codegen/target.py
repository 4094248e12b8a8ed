"""All that differs between CPUs. A new CPU is a row of `ISAS`."""

import ctypes
import functools
from dataclasses import dataclass, replace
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
    bf16_unit: str = ""  # the microkernel that multiplies bf16; see `microkernels`


_AT_HWCAP2, _HWCAP2_BF16 = 26, 1 << 14  # how Linux tells a process of Arm's bf16 instructions
_AVX512 = ("avx512f", "avx512vl", "avx512bw", "avx512dq")

# The first row that a CPU satisfies is the one that it uses.
ISAS = {
    isa.name: isa
    for isa in (
        Isa("amx", (*_AVX512, "avx512bf16", "amx-tile", "amx-bf16"), 16, 32, (4, 2), True, "amx"),
        Isa("avx512-bf16", (*_AVX512, "avx512bf16"), 16, 32, (4, 2), True, "dot"),
        Isa("avx512", _AVX512, 16, 32, (4, 2), True),
        Isa("avx2", ("avx2", "fma"), 8, 16, (2, 3)),
        Isa("sse2", ("sse2",), 4, 16, (2,)),
        Isa("neon-bf16", ("bf16",), 4, 32, (4, 2), False, "mmla"),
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

    @functools.cached_property
    def is_native(self) -> bool:
        """Whether the CPU has the instructions that the code is shaped for."""
        return set(self.features.split(",")).issuperset(f"+{name}" for name in self.isa.needs)

    def without_unit(self) -> "Target":
        """This target on a later row of `ISAS`, as if the CPU lacked the features of its bf16 unit."""
        rows = list(ISAS.values())
        later = [isa for isa in rows[rows.index(self.isa) + 1 :] if set(isa.needs) < set(self.isa.needs)]
        lost = {f"+{name}" for name in set(self.isa.needs) - set(later[0].needs)}
        features = (f"-{name[1:]}" if name in lost else name for name in self.features.split(","))
        return replace(self, isa=later[0], features=",".join(features))


@functools.cache
def host() -> Target:
    """The target that this CPU's feature flags give. Kernels use `microkernels.trial.proven_host()`, which tests it."""
    features = binding.get_host_cpu_features()
    if binding.get_process_triple().startswith("aarch64"):  # LLVM does not detect Arm's bf16
        features["bf16"] = bool(ctypes.CDLL(None).getauxval(_AT_HWCAP2) & _HWCAP2_BF16)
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
