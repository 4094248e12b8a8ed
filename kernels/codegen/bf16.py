"""Conversions between float32 and bf16, by the CPU's own instructions where it has them."""

from typing import Protocol

from llvmlite import ir

from fusefleet.kernels.codegen.target import Target
from fusefleet.kernels.codegen.values import F32, I1, I16, I32, Value


class EmitterLike(Protocol):
    """What these conversions need of the emitter, whose loads and stores use them."""

    builder: ir.IRBuilder
    target: Target

    def call(self, name: str, result: ir.Type, *arguments: ir.Value) -> Value: ...


class _Bfloat(ir.Type):
    """LLVM's `bfloat` type, which llvmlite lacks."""

    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Bfloat)

    def __hash__(self) -> int:
        return hash(_Bfloat)


BFLOAT = _Bfloat()


class Widened(Value):
    """A float32 widened from a bf16. It keeps the bf16's bits, so storing it as bf16 again needs no rounding."""

    def __init__(self, k: EmitterLike, bits: Value) -> None:
        if _is_native(k) and bits.lanes in (16, 32):
            halves = [_permuted(k, bits, first) for first in range(0, bits.lanes, 16)]
            wide = halves[0] if len(halves) == 1 else halves[0].shuffle(halves[1], list(range(32)))
        else:
            wide = (bits.to(I32) << 16).bits(F32)
        super().__init__(k.builder, wide.raw)
        self.narrow = bits


def narrowed(k: EmitterLike, value: Value) -> Value:
    """The bits of the nearest bf16, with ties to even. A NaN stays a NaN."""
    if isinstance(value, Widened):
        return value.narrow
    if _is_native(k) and value.lanes == 32:
        low, high = (value.shuffle(value, list(range(first, first + 16))).raw for first in (0, 16))
        return k.call("llvm.x86.avx512bf16.cvtne2ps2bf16.512", ir.VectorType(BFLOAT, 32), high, low).bits(I16)
    if _is_native(k) and value.lanes:
        return value.to(BFLOAT).bits(I16)
    word = value.bits(I32)
    return (value.equals(value).choose(word + ((word >> 16) & 1) + 0x7FFF, 0x7FC00000) >> 16).to(I16)


def rounded(k: EmitterLike, value: Value) -> Value:
    """`value` rounded to the precision of bf16, but still a float32."""
    return Widened(k, narrowed(k, value))


def words(halves: Value) -> Value:
    """Reinterprets each two neighbouring 16-bit lanes as one 32-bit word."""
    return Value(halves.builder, halves.builder.bitcast(halves.raw, ir.VectorType(I32, halves.lanes // 2)))


def pairs(low: Value, high: Value) -> Value:
    """Interleaves two vectors of 16-bit lanes: word i holds lane i of `low` and lane i of `high`."""
    return words(low.shuffle(high, [lane + half * low.lanes for lane in range(low.lanes) for half in (0, 1)]))


def paired_halves(k: EmitterLike, both: Value) -> Value:
    """Rounds a float32 vector to bf16 in one conversion, and gives the `pairs` of its two halves."""
    bits, half = narrowed(k, both), both.lanes // 2
    return pairs(*(bits.shuffle(bits, list(range(first, first + half))) for first in (0, half)))


def _is_native(k: EmitterLike) -> bool:
    return bool(k.target.isa.bf16_unit) and k.target.is_native


def _permuted(k: EmitterLike, bits: Value, first: int) -> Value:
    """Widens 16 lanes in one AVX-512 instruction, where LLVM would take two or three."""
    halves, wide = ir.VectorType(I16, 32), ir.VectorType(F32, 16)
    picks, upper = halves([first + lane // 2 for lane in range(32)]), ir.VectorType(I1, 32)([0, 1] * 16)
    whole = bits.shuffle(Value(k.builder, bits.raw.type(ir.Undefined)), list(range(32)))
    # The mask leaves zeros in the lower half of each word.
    text, kind = "vpermw $1, $2, $0 {$3} {z}", ir.FunctionType(wide, [halves, halves, upper.type])
    call = k.builder.asm(kind, text, "=v,v,v,^Yk", [whole.raw, picks, upper], side_effect=False)
    for attribute in ("nounwind", "readnone"):
        call.attributes.add(attribute)
    return Value(k.builder, call)
