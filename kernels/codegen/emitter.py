"""Builds one kernel: `void kernel(arguments, context, thread, scratch)`.

`for i in k.range(n)` and `with k.when(flag)` run their bodies once, in Python, and emit a loop or a branch.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from enum import IntEnum

import numpy as np
from llvmlite import ir

from fusefleet.kernels.codegen.bf16 import Widened, narrowed
from fusefleet.kernels.codegen.buffer import Buffer
from fusefleet.kernels.codegen.target import Target
from fusefleet.kernels.codegen.values import (
    F32,
    F64,
    I1,
    I32,
    I64,
    ITEM_BYTES,
    LINE,
    PTR,
    STORED,
    Index,
    Pointer,
    Value,
    Variable,
    round_up,
)

NOT_FINITE, OUT_OF_BOUNDS = 1, 2  # the bits of a call's alarm
_SIGNATURE = ir.FunctionType(ir.VoidType(), [PTR, PTR, I64, PTR])


class Context(IntEnum):
    """The int64 words that every kernel can read."""

    THREADS = 0
    BATCH = 1
    NEXT_POLL = 2  # on the monotonic clock, in nanoseconds
    POLL = 3  # a C function that keeps messages moving; 0 if there is none, and on all threads but the first
    POLL_GAP = 4  # nanoseconds from the end of one poll to the next


@dataclass(frozen=True)
class Lanes:
    """One vector's worth of channels. Those outside `mask` do not exist: they read as 0 and are not written."""

    channel: Index
    mask: Value | None
    sample: Index | None = None  # set if all the pixels that will be read are known to lie in this one sample


class Emitter:
    def __init__(self, name: str, target: Target, buffers: Sequence[Buffer] = ()) -> None:
        self.target, self.lanes = target, target.isa.lanes
        self.module = ir.Module(name)
        self.module.triple = target.triple
        function = ir.Function(self.module, _SIGNATURE, name)
        function.attributes.add("nounwind")
        self._prologue = ir.IRBuilder(function.append_basic_block())
        self._declared: dict[tuple[str, ir.Type, tuple[ir.Type, ...]], ir.Function] = {}
        self._body = function.append_basic_block()
        self.builder = ir.IRBuilder(self._body)
        self.arguments, self.context = (Pointer(self.builder, raw, "i64") for raw in function.args[:2])
        self._thread, self._fixed_shares = Value(self.builder, function.args[2]), False
        self._threads, self.batch = (self.scalar(self.context + word) for word in (Context.THREADS, Context.BATCH))
        self._scratch, self._scratch_bytes = Pointer(self.builder, function.args[3], "u8"), 0
        # The arguments are the address of the call's alarm, then each buffer's address, then each one's bytes.
        self._pointers = {
            b: self._bounded(
                self.pointer(self.arguments + i, b.dtype), self.scalar(self.arguments + (len(buffers) + i))
            )
            for i, b in enumerate(buffers, 1)
        }
        self._probes: dict[int, Variable] = {}  # the guard's accumulators, by number of lanes
        if target.bounds:  # an access out of bounds is recorded and redirected, so its test fails without a crash
            self._dummy = self.stack(ir.ArrayType(F64, 2 * self.lanes))
            self._out_of_bounds = self.variable(self.constant(0, I1))
        self.bundle: Index = 0  # the current bundle of a grouped conv; see `bundles`

    @property
    def thread(self) -> Value:
        """This thread's number. Reading it or `threads`, as per-thread sums do, turns off work stealing."""
        self._fixed_shares = True
        return self._thread

    @property
    def threads(self) -> Value:
        self._fixed_shares = True
        return self._threads

    def finish(self) -> ir.Module:
        """Ends the function, and exports `NAME_needs`: the bytes of scratch for a thread, and 1 for fixed shares."""
        for probe in (variable.value for variable in self._probes.values()):
            self._alarm(~self.reduce("and", probe.equals(probe)), NOT_FINITE)
        if self.target.bounds:
            self._alarm(self._out_of_bounds.value, OUT_OF_BOUNDS)
        self.builder.ret_void()
        self._prologue.branch(self._body)
        kind = ir.ArrayType(I64, 2)
        needs = ir.GlobalVariable(self.module, kind, f"{self.module.name}_needs")
        needs.initializer, needs.global_constant = kind([self._scratch_bytes, int(self._fixed_shares)]), True
        return self.module

    def _alarm(self, flag: Value, bit: int) -> None:
        with self.when(flag):
            self.builder.atomic_rmw("or", self.pointer(self.arguments, "i32").raw, I32(bit), "monotonic")

    # Values

    def constant(self, number: Index | float, kind: ir.Type = I64) -> Value:
        return number if isinstance(number, Value) else Value(self.builder, kind(number))

    def vector(self, number: float = 0, kind: ir.Type = F32) -> Value:
        return self.constant(number, kind).splat(self.lanes)

    def lane_numbers(self) -> Value:
        return Value(self.builder, ir.VectorType(I32, self.lanes)(list(range(self.lanes))))

    def variable(self, initial: Value) -> Variable:
        variable = Variable(self.builder, self._prologue.alloca(initial.raw.type))
        variable.value = initial
        return variable

    def call(self, name: str, result: ir.Type, *arguments: ir.Value) -> Value:
        """Calls an LLVM intrinsic (named without its type suffix) or a function of the C library."""
        kinds = tuple(argument.type for argument in arguments)
        if (function := self._declared.get((name, result, kinds))) is None:
            # LLVM gives an overloaded intrinsic its true suffix when it parses the module.
            function = ir.Function(self.module, ir.FunctionType(result, kinds), self.module.get_unique_name(name))
            self._declared[name, result, kinds] = function
        return Value(self.builder, self.builder.call(function, arguments))

    def fma(self, a: Value | float, b: Value, c: Value) -> Value:
        """a × b + c"""
        if a == 1:
            return b + c
        return self.call("llvm.fmuladd", c.raw.type, c.like(a).raw, c.like(b).raw, c.raw)

    def math(self, name: str, value: Value) -> Value:
        return self.call(f"llvm.{name}", value.raw.type, value.raw)

    def reduce(self, name: str, vector: Value) -> Value:
        start = [vector.element(0.0)] if name == "fadd" else []
        return self.call(f"llvm.vector.reduce.{name}", vector.element, *start, vector.raw)

    def check(self, value: Value) -> None:
        """Raises the call's alarm unless `value` is finite: 0 × value is NaN exactly when it is not."""
        if not self.target.guard:
            return
        if (probe := self._probes.get(self.lanes)) is None:
            slot = self._prologue.alloca(self.vector().raw.type)
            self._prologue.store(self.vector().raw, slot)
            probe = self._probes[self.lanes] = Variable(self.builder, slot)
        probe.value = self.fma(0, value, probe.value)

    @contextmanager
    def widened(self, channels: int) -> Iterator[None]:
        """Doubles the vector width for work on `channels` of bf16, where two vectors then fill a cache line.

        The two vectors are then converted and stored together.
        """
        isa, before = self.target.isa, self.lanes
        suits = isa.bf16_unit and isa.lanes == 16 and (round_up(channels, 16) % 32 == 0 or channels > 128)
        self.lanes = 2 * isa.lanes if suits else isa.lanes
        yield
        self.lanes = before

    # Memory

    def __getitem__(self, buffer: Buffer) -> Pointer:
        return self._pointers[buffer]

    def _bounded(self, at: Pointer, size: Index) -> Pointer:
        return replace(at, extent=(at.address, self.constant(size))) if self.target.bounds else at

    def _access(self, at: Pointer, count: Value | int) -> ir.Value:
        """The address at which to access `count` elements, or a mask's lanes. With `bounds`, it emits the check."""
        if not (at.extent and self.target.bounds):
            return at.raw
        if isinstance(count, Value):  # a mask: up to its last lane
            count = self.reduce("umax", count.choose(self.lane_numbers() + 1, 0)).to(I64)
        offset, size = at.address - at.extent[0], at.extent[1]
        stray = ((offset < 0) | (offset + count * ITEM_BYTES[at.dtype] > size)) & (self.constant(count) > 0)
        self._out_of_bounds.value |= stray
        return self.builder.select(stray.raw, self._dummy, at.raw)

    def pointer(self, at: Pointer, dtype: str) -> Pointer:
        """The address that is stored at `at`."""
        return Pointer(self.builder, self.builder.load(at.raw, typ=PTR), dtype)

    def in_register(self, at: Pointer) -> Pointer:
        """Pins an address to one register, or LLVM would use indexed addressing, on which x86 splits an FMA in two."""
        raw = self.builder.asm(ir.FunctionType(PTR, [PTR]), "", "=r,0", [at.raw], side_effect=False)
        return replace(at, raw=raw)

    def scratch(self, elements: int, dtype: str = "f32") -> Pointer:
        """Memory private to the thread, holding whatever the last kernel left."""
        start = self._scratch_bytes
        self._scratch_bytes += round_up(elements * ITEM_BYTES[dtype], LINE)
        return self._bounded((self._scratch + start).view(dtype), self._scratch_bytes - start)

    def stack(self, kind: ir.Type) -> ir.Value:
        return ir.FormattedConstant(PTR, self._prologue.alloca(kind).get_reference())

    def table(self, numbers: Sequence[int]) -> Pointer:
        kind = ir.ArrayType(I64, len(numbers))
        table = ir.GlobalVariable(self.module, kind, self.module.get_unique_name("table"))
        table.initializer, table.global_constant, table.linkage = kind(list(numbers)), True, "private"
        start = Pointer(self.builder, ir.FormattedConstant(PTR, table.get_reference()), "i64")
        return self._bounded(start, 8 * len(numbers))

    def factor(self, numbers: Sequence[float], index: Index) -> Value:
        """The float32 constant `numbers[index]`, in every lane."""
        words = self.table(np.array(numbers, np.float32).view(np.int32).tolist())
        return self.scalar(words + index).to(I32).bits(F32).splat(self.lanes)

    def scalar(self, at: Pointer) -> Value:
        return Value(self.builder, self.builder.load(self._access(at, 1), typ=STORED[at.dtype]))

    def load(self, at: Pointer, mask: Value | None = None) -> Value:
        """Loads a vector. bf16 is widened to float32."""
        kind = ir.VectorType(STORED[at.dtype], self.lanes)
        if mask is None:
            value = Value(self.builder, self.builder.load(self._access(at, self.lanes), typ=kind, align=1))
        else:
            value = self.call("llvm.masked.load", kind, self._access(at, mask), mask.raw, kind(None))
        return Widened(self, value) if at.dtype == "bf16" else value

    def store(self, at: Pointer, value: Value, mask: Value | None = None) -> None:
        value = narrowed(self, value) if at.dtype == "bf16" else value.to(STORED[at.dtype])
        if mask is None:
            self.builder.store(value.raw, self._access(at, value.lanes or 1), align=1)
        elif self.target.isa.quick_masks:
            self._masked_store(at, value, mask)
        else:  # masked stores are slow here, and most of a tensor's vectors need no mask
            with self.when(whole := self.reduce("and", mask)):
                self.builder.store(value.raw, self._access(at, value.lanes), align=1)
            with self.when(~whole & self.reduce("or", mask)):
                self._store_first_lanes(at, value, mask)

    def _store_first_lanes(self, at: Pointer, value: Value, mask: Value) -> None:
        """A mask is always a prefix, so each bit of its length stands for one plain store of that many lanes."""
        count, done = self.reduce("add", mask.choose(self.vector(1, I32), 0)).to(I64), self.constant(0)
        while (width := value.lanes // 2) > 0:
            low, high = (value.shuffle(value, list(range(first, first + width))) for first in (0, width))
            with self.when(is_stored := ~(count & width).equals(0)):
                self.builder.store(low.raw, self._access(at + done, width), align=1)
            value, done = is_stored.choose(high, low), done + (count & width)

    def _masked_store(self, at: Pointer, value: Value, mask: Value) -> None:
        # Hide the mask's value: with a constant mask of one lane, LLVM fails to narrow what it stores.
        if ITEM_BYTES[at.dtype] < 4:
            mask &= self._threads > 0
        self.call("llvm.masked.store", ir.VoidType(), value.raw, self._access(at, mask), mask.raw)

    def clear(self, at: Pointer, elements: int) -> None:
        """Writes zeros in whole vectors, so up to one vector past `elements`."""
        for offset in self.range(0, elements, self.lanes):
            self.store(at + offset, self.vector(0, I32 if at.dtype == "bf16x2" else F32))

    def prefetch(self, at: Pointer, to_write: bool = False) -> None:
        """Prefetches a line into L2, or with `to_write` nearer and exclusive to this core. Any address is safe."""
        self.call("llvm.prefetch", ir.VoidType(), at.raw, I32(int(to_write)), I32(2), I32(1))

    def channels(
        self, first: Index, vectors: int, total: int, step: int | None = None, sample: Index | None = None
    ) -> list[Lanes]:
        """The `Lanes` of `vectors` vectors from channel `first` on, masked if they can pass channel `total`.

        `first` is a multiple of `step`, which by default is the width of all the vectors together.
        """
        starts = [first + v * self.lanes for v in range(vectors)]
        if total % (step or vectors * self.lanes) == 0:
            return [Lanes(start, None, sample) for start in starts]
        return [Lanes(start, self.lane_numbers() < self.constant(total - start).to(I32), sample) for start in starts]

    # Control flow

    def range(self, *bounds: Index) -> Iterator[Value]:
        """As Python's `range`, with a positive step."""
        start, stop, step = (0, bounds[0], 1) if len(bounds) == 1 else (*bounds, 1)[:3]
        if isinstance(start, int) and isinstance(stop, int) and isinstance(step, int) and start + step >= stop:
            if start < stop:
                yield self.constant(start)
            return
        index = self.variable(self.constant(start))
        with self.when(index.value < stop):
            body, end = self.builder.append_basic_block(), self.builder.append_basic_block()
            self.builder.branch(body)
            self.builder.position_at_end(body)
            yield index.value
            index.value += step
            self.builder.cbranch((index.value < stop).raw, body, end)
            self.builder.position_at_end(end)

    def along(self, first: Value, last: Value, body: Callable[[Value, Value | None], None]) -> None:
        """Emits `body(offset, mask)` for each vector of the elements `first:last`."""
        whole = last - (last - first) % self.lanes
        for offset in self.range(first, whole, self.lanes):
            body(offset, None)
        with self.when(whole < last):
            body(whole, self.lane_numbers() < (last - whole).to(I32))

    @contextmanager
    def forever(self) -> Iterator[Callable[[Value], None]]:
        """Emits an endless loop. Yields a function that breaks out of the loop if its argument is true."""
        body, end = self.builder.append_basic_block(), self.builder.append_basic_block()

        def leave(flag: Value) -> None:
            rest = self.builder.append_basic_block()
            self.builder.cbranch(flag.raw, end, rest)
            self.builder.position_at_end(rest)

        self.builder.branch(body)
        self.builder.position_at_end(body)
        yield leave
        self.builder.branch(body)
        self.builder.position_at_end(end)

    @contextmanager
    def when(self, flag: Value | bool) -> Iterator[None]:
        if flag is True:
            yield
            return
        body, end = self.builder.append_basic_block(), self.builder.append_basic_block()
        self.builder.cbranch(self.constant(flag, I1).raw, body, end)
        self.builder.position_at_end(body)
        yield
        self.builder.branch(end)
        self.builder.position_at_end(end)

    def bundles(self, count: int, strides: Sequence[tuple[Buffer, int]]) -> Iterator[None]:
        """Loops over `self.bundle`. In each iteration, each of these buffers' pointers has advanced by its stride."""
        starts = dict(self._pointers)
        for bundle in self.range(count):
            self.bundle = bundle
            self._pointers = starts | {buffer: starts[buffer] + bundle * stride for buffer, stride in strides}
            yield
        self.bundle, self._pointers = 0, starts

    def span(self, count: Index) -> tuple[Value, Value]:
        """The bounds of this thread's share of `range(count)`; with work stealing, of one piece of a share."""
        return self._thread * count // self._threads, (self._thread + 1) * count // self._threads

    def share(self, count: Index) -> Iterator[Value]:
        """Loops over this thread's part of `range(count)`, polling as it goes."""
        for item in self.range(*self.span(count)):
            yield item
            self.poll()

    def poll(self) -> None:
        """On the first thread, lets messages in flight make progress if a poll is due. Checking reads the clock."""
        hook, due = self.context + Context.POLL, self.context + Context.NEXT_POLL
        with self.when(~self.scalar(hook).equals(0)):  # noqa: SIM117 (two branches)
            with self.when(self._now() >= self.scalar(due)):
                self.call_address(self.scalar(hook))
                self.store(due, self._now() + self.scalar(self.context + Context.POLL_GAP))

    def _now(self) -> Value:
        clock = Pointer(self.builder, self.stack(ir.ArrayType(I64, 2)), "i64")
        self.call("clock_gettime", I32, I32(time.CLOCK_MONOTONIC), clock.raw)
        return self.scalar(clock) * 10**9 + self.scalar(clock + 1)

    def call_address(self, address: Value, *arguments: ir.Value) -> None:
        kind = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
        self.builder.call(self.builder.inttoptr(address.raw, kind.as_pointer()), arguments)
