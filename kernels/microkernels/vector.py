"""The bf16 units that sum in vector registers: x86's dot product, and Arm's small matrix product."""

from collections.abc import Callable, Sequence
from itertools import chain

from llvmlite import ir

from fusefleet.kernels.codegen.bf16 import BFLOAT
from fusefleet.kernels.codegen.emitter import Emitter
from fusefleet.kernels.codegen.values import F32, Pointer, Value, Variable
from fusefleet.kernels.microkernels.base import GROUP, Microkernel, Product

Cells = list[list[Variable]]


def plain_dot(k: Emitter, a: Value, b: Value, total: Value) -> Value:
    """total + the two products of each word's pair of bf16."""
    total = k.fma((a & -0x10000).bits(F32), (b & -0x10000).bits(F32), total)
    return k.fma((a << 16).bits(F32), (b << 16).bits(F32), total)


def dot(k: Emitter, a: Value, b: Value, total: Value) -> Value:
    """As `plain_dot`, but with AVX-512's `vdpbf16ps` where the CPU has it."""
    if not k.target.is_native:
        return plain_dot(k, a, b, total)
    return k.call("llvm.x86.avx512bf16.dpbf16ps.512", total.raw.type, total.raw, _as_bfloat(k, b), _as_bfloat(k, a))


class _InRegisters(Microkernel):
    """The registers hold only a piece of a tile, so the pieces are summed one after another."""

    def piece(self, groups: int) -> tuple[int, int]:
        """The rows and columns of a piece, in a tile with `groups` groups of columns."""
        raise NotImplementedError

    def step(self, k: Emitter, p: Product, a: Pointer, b: Sequence[Pointer], cells: Cells) -> None:
        """`b` has a pointer for each vector of columns."""
        raise NotImplementedError

    def rearranged(self, tile: list[list[Value]]) -> list[list[Value]]:
        """Converts a tile from rows of vectors to the unit's own order, or back: it is its own inverse."""
        return tile

    def multiply(self, k: Emitter, product: Product, meanwhile: Callable[[Value], None]) -> None:
        p, (rows, columns) = product, self.piece(len(product.b))
        across = len(p.b) * GROUP // columns
        pieces = p.rows * GROUP // rows * across
        for piece in k.range(pieces):
            row, column = piece // across * rows, piece % across * columns
            a = p.a + row // GROUP * p.a_group + row % GROUP * p.a_pitch
            groups = p.b if across == 1 else [_pick(k, p.b, column // GROUP) + column % GROUP]
            b = [groups[offset // GROUP] + offset % GROUP for offset in range(0, columns, k.lanes)]
            corner = p.c + row * p.c_pitch + column
            places = [[corner + (r * p.c_pitch + v * k.lanes) for v in range(len(b))] for r in range(rows)]
            cells = [[k.variable(k.vector()) for _ in line] for line in places]
            for step in k.range(p.steps):
                with k.when((step % pieces).equals(piece)):
                    meanwhile(step)
                self.step(k, p, a + p.a_offset(step), [start + step * p.b_step for start in b], cells)
            tile = self.rearranged([[cell.value for cell in line] for line in cells])
            for place, value in zip(chain(*places), chain(*tile), strict=True):
                k.store(place, value if p.add is False else _added(k, p.add, place, value))
        meanwhile(k.constant(p.steps))


def _pick(k: Emitter, pointers: Sequence[Pointer], index: Value) -> Pointer:
    distance = k.constant(0)
    for number, pointer in enumerate(pointers[1:], 1):
        distance = index.equals(number).choose(pointer.address - pointers[0].address, distance)
    return (pointers[0].view("u8") + distance).view(pointers[0].dtype)


def _added(k: Emitter, add: Value | bool, place: Pointer, value: Value) -> Value:
    total = k.load(place) + value
    return total if isinstance(add, bool) else add.choose(total, value)


def _as_bfloat(k: Emitter, words: Value) -> ir.Value:
    return k.builder.bitcast(words.raw, ir.VectorType(BFLOAT, 2 * words.lanes))


class Dot(_InRegisters):
    """AVX-512's `vdpbf16ps`: one word of A, in every lane, by a row of B."""

    depth, cycles = 8, 4.5

    def piece(self, groups: int) -> tuple[int, int]:
        return {1: 16, 2: 8, 3: 8, 4: 4}[groups], groups * GROUP

    def step(self, k: Emitter, p: Product, a: Pointer, b: Sequence[Pointer], cells: Cells) -> None:
        a = k.in_register(a)
        for word in range(self.depth // 2):
            columns = [k.load(start + word * p.b_pitch) for start in b]
            for row, line in enumerate(cells):
                value = k.scalar(a + (row * p.a_pitch + word)).splat(k.lanes)
                for column, cell in zip(columns, line, strict=True):
                    cell.value = dot(k, value, column, cell.value)


class Mmla(_InRegisters):
    """Arm's `bfmmla`: two rows by two columns, two words deep. A vector of sums is such a square, row by row."""

    depth, cycles = 8, 6

    def piece(self, groups: int) -> tuple[int, int]:
        return 8, 8

    def step(self, k: Emitter, p: Product, a: Pointer, b: Sequence[Pointer], cells: Cells) -> None:
        for word in range(0, self.depth // 2, 2):
            pairs = [[k.load(start + (word + i) * p.b_pitch) for i in (0, 1)] for start in b]
            columns = [
                [first.shuffle(second, picks) for picks in ([0, 4, 1, 5], [2, 6, 3, 7])] for first, second in pairs
            ]
            for row in range(0, len(cells), 2):
                upper, lower = (k.load(a + (row + i) * p.a_pitch) for i in (0, 1))
                rows = upper.shuffle(lower, [word, word + 1, word + 4, word + 5])
                for v, halves in enumerate(columns):
                    for half, two in enumerate(halves):
                        cell = cells[row + half][v]
                        cell.value = self._mmla(k, rows, two, cell.value)

    def rearranged(self, tile: list[list[Value]]) -> list[list[Value]]:
        return [
            [left.shuffle(right, picks) for left, right in zip(tile[row], tile[row + 1], strict=True)]
            for row in range(0, len(tile), 2)
            for picks in ([0, 1, 4, 5], [2, 3, 6, 7])
        ]

    @staticmethod
    def _mmla(k: Emitter, a: Value, b: Value, total: Value) -> Value:
        if k.target.is_native:
            return k.call("llvm.aarch64.neon.bfmmla", total.raw.type, total.raw, _as_bfloat(k, a), _as_bfloat(k, b))
        for word in (0, 1):
            rows, columns = [word, word, word + 2, word + 2], [word, word + 2] * 2
            total = plain_dot(k, a.shuffle(a, rows), b.shuffle(b, columns), total)
        return total
