"""Intel's AMX. It has eight registers of 16 rows by 16 words, and multiplies two of them into a third in 16 cycles."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from llvmlite import ir

from fusefleet.kernels.codegen.emitter import Emitter
from fusefleet.kernels.codegen.values import I8, I64, Pointer, Value
from fusefleet.kernels.microkernels.base import GROUP, Microkernel, Product
from fusefleet.kernels.microkernels.vector import plain_dot

_REGISTERS = 8
# What `ldtilecfg` reads: palette 1, then 64 bytes in each register's rows, then 16 rows in each register.
_CONFIGURATION = [1, 0, 0x0040_0040_0040_0040, 0x0040_0040_0040_0040, 0, 0, 0x1010_1010_1010_1010, 0]


class Amx(Microkernel):
    depth, cycles, overlaps = 32, 0.6, True

    @contextmanager
    def session(self, k: Emitter) -> Iterator[None]:
        if _uses_hardware(k):
            k.call("llvm.x86.ldtilecfg", ir.VoidType(), k.table(_CONFIGURATION).raw)
        yield
        if _uses_hardware(k):  # or the operating system would save 8 KiB at each context switch
            k.call("llvm.x86.tilerelease", ir.VoidType())

    def multiply(self, k: Emitter, product: Product, meanwhile: Callable[[Value], None]) -> None:
        tiles, p = _Tiles(k) if _uses_hardware(k) else _PlainTiles(k), product
        cells = [(i, j) for i in range(p.rows) for j in range(len(p.b))]
        places = [p.c + (i * GROUP * p.c_pitch + j * GROUP) for i, j in cells]
        # The sums take the first registers. A load waits for its register's last use, so operands rotate in the rest.
        spare = range(len(cells), _REGISTERS)
        for_b = min(len(p.b), len(spare) - min(p.rows, 2))
        of_b, of_a = spare[:for_b], spare[for_b:]
        assert p.rows == 1 or for_b == len(p.b), "B must stay in its registers for each group of rows"

        if p.add is not False:
            with k.when(p.add):
                for register, place in enumerate(places):
                    tiles.load(register, place, p.c_pitch)
        if p.add is not True:
            with k.when(True if p.add is False else ~p.add):
                for register in range(len(cells)):
                    tiles.zero(register)
        for turn in k.range(p.steps + 1):
            with k.when(turn < p.steps):
                a = p.a + p.a_offset(turn)
                for register, (i, j) in enumerate(cells):
                    if j == 0:
                        tiles.load(of_a[i % len(of_a)], a + i * p.a_group, p.a_pitch, "a" in p.streamed)
                    if i == 0:
                        tiles.load(of_b[j % len(of_b)], p.b[j] + turn * p.b_step, p.b_pitch, "b" in p.streamed)
                    tiles.multiply(register, of_a[i % len(of_a)], of_b[j % len(of_b)])
            with k.when(turn.equals(p.steps)):  # one more `meanwhile` follows, while these stores finish
                for register, place in enumerate(places):
                    tiles.store(register, place, p.c_pitch)
            meanwhile(turn)


def _uses_hardware(k: Emitter) -> bool:
    """Whether to emit real AMX instructions. Bounds checks need the plain lowering."""
    return k.target.is_native and not k.target.bounds


class _Tiles:
    def __init__(self, k: Emitter) -> None:
        self.k = k

    def zero(self, register: int) -> None:
        self.k.call("llvm.x86.tilezero", ir.VoidType(), I8(register))

    def load(self, register: int, at: Pointer, pitch: int, streamed: bool = False) -> None:
        name = "llvm.x86.tileloaddt164" if streamed else "llvm.x86.tileloadd64"
        self.k.call(name, ir.VoidType(), I8(register), at.raw, I64(4 * pitch))

    def store(self, register: int, at: Pointer, pitch: int) -> None:
        self.k.call("llvm.x86.tilestored64", ir.VoidType(), I8(register), at.raw, I64(4 * pitch))

    def multiply(self, total: int, a: int, b: int) -> None:
        self.k.call("llvm.x86.tdpbf16ps", ir.VoidType(), I8(total), I8(a), I8(b))


class _PlainTiles(_Tiles):
    """Emulates the same instructions, with the tile registers in memory."""

    def __init__(self, k: Emitter) -> None:
        super().__init__(k)
        self._memory = k.scratch(_REGISTERS * GROUP * GROUP, "bf16x2")

    def _at(self, register: int, dtype: str = "bf16x2") -> Pointer:
        return (self._memory + register * GROUP * GROUP).view(dtype)

    def _rows(self) -> Iterator[Value]:
        """Loops over a tile register's rows, with vectors as wide as a row."""
        with self.k.widened(GROUP):
            yield from self.k.range(GROUP)

    def zero(self, register: int) -> None:
        for row in self._rows():
            self.k.store(self._at(register, "f32") + row * GROUP, self.k.vector())

    def load(self, register: int, at: Pointer, pitch: int, streamed: bool = False) -> None:
        for row in self._rows():
            self.k.store(self._at(register, at.dtype) + row * GROUP, self.k.load(at + row * pitch))

    def store(self, register: int, at: Pointer, pitch: int) -> None:
        for row in self._rows():
            self.k.store(at + row * pitch, self.k.load(self._at(register, at.dtype) + row * GROUP))

    def multiply(self, total: int, a: int, b: int) -> None:
        k = self.k
        for word in k.range(GROUP):
            for row in self._rows():
                sums, value = self._at(total, "f32") + row * GROUP, k.scalar(self._at(a) + row * GROUP + word)
                k.store(sums, plain_dot(k, value.splat(GROUP), k.load(self._at(b) + word * GROUP), k.load(sums)))
