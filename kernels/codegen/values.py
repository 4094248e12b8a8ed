"""Values and pointers of generated code. Python's operators on them emit LLVM instructions.

No instruction carries fast-math flags, so LLVM neither reorders sums nor assumes that values are finite.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace
from typing import TypeVar

from llvmlite import ir

I1, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
F32, F64, PTR = ir.FloatType(), ir.DoubleType(), ir.PointerType()

# How each element type lies in memory. `bf16x2` is two bf16 in one word, as bf16 units take them.
STORED = {"f32": F32, "f64": F64, "bf16": I16, "u16": I16, "bf16x2": I32, "u8": I8, "i32": I32, "i64": I64}
ITEM_BYTES = {"f32": 4, "f64": 8, "bf16": 2, "u16": 2, "bf16x2": 4, "u8": 1, "i32": 4, "i64": 8}
LINE = 64  # bytes in a cache line


class _Splat(ir.Constant):
    """A constant vector of one value, printed as `splat`. llvmlite would print each lane."""

    def __init__(self, scalar: ir.Constant, lanes: int) -> None:
        self.type, self.constant = ir.VectorType(scalar.type, lanes), f"splat ({scalar})"

    def get_reference(self) -> str:
        return self.constant


@functools.cache
def _constant(element: ir.Type, number: str, lanes: int) -> ir.Constant:
    """Cached, as making and printing constants would take a third of code generation. Text keeps 0 and −0 apart."""
    scalar = element(int(number) if isinstance(element, ir.IntType) else float(number))
    return _Splat(scalar, lanes) if lanes else scalar


@functools.cache
def _picks(lanes: tuple[int, ...]) -> ir.Constant:
    return ir.VectorType(I32, len(lanes))(list(lanes))


class Value:
    """An integer, a float, a truth value, or a vector of one of those. Scalars broadcast."""

    def __init__(self, builder: ir.IRBuilder, raw: ir.Value) -> None:
        self.builder, self.raw = builder, raw

    @property
    def lanes(self) -> int:
        """0 for a scalar."""
        return getattr(self.raw.type, "count", 0)

    @property
    def element(self) -> ir.Type:
        return getattr(self.raw.type, "element", self.raw.type)

    @property
    def is_float(self) -> bool:
        return isinstance(self.element, ir.FloatType | ir.DoubleType)

    def like(self, other: Value | float) -> Value:
        """`other` with this value's lanes; a Python number takes its type too."""
        if isinstance(other, Value):
            return other.splat(self.lanes)
        number = float(other) if self.is_float else int(other)
        return Value(self.builder, _constant(self.element, repr(number), self.lanes))

    def splat(self, lanes: int) -> Value:
        if self.lanes or not lanes:
            return self
        if isinstance(self.raw, ir.Constant):
            return Value(self.builder, _Splat(self.raw, lanes))
        kind = ir.VectorType(self.raw.type, lanes)
        one = self.builder.insert_element(kind(ir.Undefined), self.raw, I32(0))
        return Value(self.builder, self.builder.shuffle_vector(one, one, _picks((0,) * lanes)))

    def shuffle(self, other: Value, picks: list[int]) -> Value:
        return Value(self.builder, self.builder.shuffle_vector(self.raw, other.raw, _picks(tuple(picks))))

    def lane(self, index: int) -> Value:
        return Value(self.builder, self.builder.extract_element(self.raw, I32(index)))

    def with_lane(self, index: int, scalar: Value) -> Value:
        return Value(self.builder, self.builder.insert_element(self.raw, scalar.raw, I32(index)))

    def to(self, element: ir.Type) -> Value:
        """The same number in another type. Integers widen as unsigned."""
        if element == self.element:
            return self
        if self.is_float:
            return self._cast("fpext" if element == F64 else "fptrunc", element)
        if element in (F32, F64):
            return self._cast("sitofp", element)
        return self._cast("zext" if element.width > self.element.width else "trunc", element)

    def bits(self, element: ir.Type) -> Value:
        """The same bits as another type."""
        return self._cast("bitcast", element)

    def choose(self, yes: Value | float, no: Value | float) -> Value:
        """`yes` where this is true, else `no`."""
        model = next((v for v in (yes, no) if isinstance(v, Value)), Value(self.builder, I64(0))).splat(self.lanes)
        return Value(self.builder, self.builder.select(self.raw, model.like(yes).raw, model.like(no).raw))

    def _cast(self, how: str, element: ir.Type) -> Value:
        kind = ir.VectorType(element, self.lanes) if self.lanes else element
        return Value(self.builder, getattr(self.builder, how)(self.raw, kind))

    def _operands(self, other: Value | float) -> tuple[ir.Value, ir.Value]:
        right = self.like(other)
        return self.splat(right.lanes).raw, right.raw

    def _apply(self, integer: str, real: str, other: Value | float) -> Value:
        return Value(self.builder, getattr(self.builder, real if self.is_float else integer)(*self._operands(other)))

    def _compare(self, sign: str, other: Value | float) -> Value:
        compare = self.builder.fcmp_ordered if self.is_float else self.builder.icmp_signed
        return Value(self.builder, compare(sign, *self._operands(other)))

    def __add__(self, other: Value | float) -> Value:
        return self if other == 0 else self._apply("add", "fadd", other)

    def __sub__(self, other: Value | float) -> Value:
        return self if other == 0 else self._apply("sub", "fsub", other)

    def __rsub__(self, other: float) -> Value:
        return self.like(other) - self

    def __mul__(self, other: Value | float) -> Value:
        return self if other == 1 else self._apply("mul", "fmul", other)

    def __truediv__(self, other: Value | float) -> Value:
        return self._apply("", "fdiv", other)

    def __rtruediv__(self, other: float) -> Value:
        return self.like(other) / self

    def __floordiv__(self, other: Index) -> Value:
        """Unsigned, like `%` and `>>`: the values must not be negative."""
        return self if other == 1 else self._apply("udiv", "", other)

    def __mod__(self, other: Index) -> Value:
        return self._apply("urem", "", other)

    def __lshift__(self, other: int) -> Value:
        return self._apply("shl", "", other)

    def __rshift__(self, other: int) -> Value:
        return self._apply("lshr", "", other)

    def __and__(self, other: Index) -> Value:
        return self._apply("and_", "", other)

    def __or__(self, other: Index) -> Value:
        return self._apply("or_", "", other)

    def __xor__(self, other: Index) -> Value:
        return self._apply("xor", "", other)

    def __invert__(self) -> Value:
        return self._apply("xor", "", -1)

    def __lt__(self, other: Value | float) -> Value:
        return self._compare("<", other)

    def __le__(self, other: Value | float) -> Value:
        return self._compare("<=", other)

    def __gt__(self, other: Value | float) -> Value:
        return self._compare(">", other)

    def __ge__(self, other: Value | float) -> Value:
        return self._compare(">=", other)

    def equals(self, other: Value | float) -> Value:
        return self._compare("==", other)

    def __bool__(self) -> bool:
        raise TypeError("this value exists only when the kernel runs: use Emitter.when or Value.choose")

    __radd__, __rmul__, __rand__ = __add__, __mul__, __and__


Index = Value | int
N = TypeVar("N", int, Value, Index)


def ceil_div(count: N, size: int) -> N:
    return (count + (size - 1)) // size


def round_up(count: int, multiple: int) -> int:
    return ceil_div(count, multiple) * multiple


def even_share(count: int, most: int) -> int:
    """The size of the fewest equal pieces, none over `most`, that cover `count`."""
    return ceil_div(count, ceil_div(count, most))


def minimum(a: Value, b: Value | float) -> Value:
    return (a < b).choose(a, b)


def maximum(a: Value, b: Value | float) -> Value:
    """Keeps a NaN in `a`."""
    return (a < b).choose(b, a)


@dataclass(frozen=True)
class Pointer:
    builder: ir.IRBuilder
    raw: ir.Value
    dtype: str
    extent: tuple[Value, Value] | None = None  # with bounds checks: the address and the bytes of what it points into

    def __add__(self, elements: Index) -> Pointer:
        if elements == 0:
            return self
        offset = elements.raw if isinstance(elements, Value) else I64(elements)
        return replace(self, raw=self.builder.gep(self.raw, [offset], source_etype=STORED[self.dtype]))

    @property
    def address(self) -> Value:
        return Value(self.builder, self.builder.ptrtoint(self.raw, I64))

    def view(self, dtype: str) -> Pointer:
        return replace(self, dtype=dtype)


class Variable:
    """A value that loops and branches may change. LLVM keeps it in a register."""

    def __init__(self, builder: ir.IRBuilder, slot: ir.Value) -> None:
        self._builder, self._slot = builder, slot

    @property
    def value(self) -> Value:
        return Value(self._builder, self._builder.load(self._slot))

    @value.setter
    def value(self, new: Value) -> None:
        self._builder.store(new.raw, self._slot)
