"""The compiled loop in which the threads of a pool walk a list of calls together."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import IntEnum

from llvmlite import ir

from fusefleet.kernels.codegen.emitter import Context, Emitter
from fusefleet.kernels.codegen.values import I32, I64, Pointer, Value, ceil_div, minimum


class Control(IntEnum):
    """The int64 words that a pool's threads share. Those that they spin on have cache lines to themselves."""

    CALLS = 0  # the address of the first call: a function, its arguments, whether a barrier follows, and `PIECES` or 1
    COUNT = 1
    SPINS = 2  # how long to spin before yielding the core
    CLOCKS = 3  # the address of the times that `TimeShares` notes
    ROUND = 16  # raised by the first thread to start a walk
    ARRIVED = 32
    PASSED = 48  # barriers completed
    STATES = 64  # 32 words for each thread: its scratch address, the last round that it walked, and the offsets below


STATE_WORDS = 32
GROUP = 8  # neighbouring threads, which meet first at a barrier, on a counter in their first thread's state
PIECES = 4  # pieces in each thread's share of a call, for work stealing
_CONTEXT = 2  # the thread's own copy of the `Context`
_GROUP_ARRIVED = 16
_TAKEN = 24  # how many of the thread's pieces have been begun: two counters, one in use while the other is cleared
_IDLE_YIELDS = 20_000  # some milliseconds; then a waiting thread returns to Python, to sleep


@dataclass(frozen=True)
class StartRound:
    """Starts a round: one walk through a list of calls by all the threads."""

    def emit(self, k: Emitter) -> None:
        k.builder.atomic_rmw("add", (k.arguments + Control.ROUND).raw, I64(1), "seq_cst")


@dataclass(frozen=True)
class Walk:
    """The first thread walks one round. The others stay for further rounds, until none comes for a while."""

    def emit(self, k: Emitter) -> None:
        control = k.arguments
        state = control + (k.thread * STATE_WORDS + Control.STATES)
        with _denormals_flushed(k), k.forever() as leave:
            leave(~_wait_for_change(k, control + Control.ROUND, k.scalar(state + 1), _IDLE_YIELDS))
            calls, count = k.pointer(control + Control.CALLS, "i64"), k.scalar(control + Control.COUNT)
            leave(count.equals(0))  # the pool is closing
            k.store(state + 1, k.scalar(state + 1) + 1)
            for word in (Context.BATCH, Context.POLL, Context.POLL_GAP):
                given = k.scalar(k.context + word)
                k.store(state + _CONTEXT + word, k.thread.equals(0).choose(given, 0) if word == Context.POLL else given)
            for index in k.range(count):
                call = calls + index * 4
                pieces, turn = k.scalar(call + 3), _acquire(k, control + Control.PASSED) % 2
                k.store(state + _CONTEXT + Context.THREADS, k.threads * pieces)
                with k.when(pieces.equals(1)):
                    _run(k, call, state, k.thread)
                with k.when(pieces > 1):
                    _run_and_steal(k, call, state, turn)
                with k.when((k.scalar(call + 2) > 0) | (index + 1).equals(count)):
                    k.store(state + _TAKEN + (1 - turn), k.constant(0))
                    _barrier(k, control)
            leave(k.thread.equals(0))


def _run(k: Emitter, call: Pointer, state: Pointer, share: Value) -> None:
    arguments, scratch = k.pointer(call + 1, "i64"), k.pointer(state, "u8")
    k.call_address(k.scalar(call), arguments.raw, (state + _CONTEXT).raw, share.raw, scratch.raw)


def _run_and_steal(k: Emitter, call: Pointer, state: Pointer, turn: Value) -> None:
    """Runs this thread's own pieces, and then those that the others in its group have not begun."""
    first = k.thread // GROUP * GROUP
    members = minimum(k.threads - first, GROUP)
    for distance in k.range(members):
        owner = first + (k.thread - first + distance) % members
        taken = k.arguments + (owner * STATE_WORDS + Control.STATES + _TAKEN + turn)
        with k.forever() as leave:
            # Read first: unlike an atomic add, a read leaves the line in its owner's cache.
            leave(_acquire(k, taken) >= PIECES)
            piece = Value(k.builder, k.builder.atomic_rmw("add", taken.raw, I64(1), "monotonic"))
            leave(piece >= PIECES)
            _run(k, call, state, owner * PIECES + piece)


@dataclass(frozen=True)
class TimeShares:
    """One thread runs each thread's share of one call in turn, and notes the time before each and at the end."""

    def emit(self, k: Emitter) -> None:
        control = k.arguments
        call, clocks = (k.pointer(control + word, "i64") for word in (Control.CALLS, Control.CLOCKS))
        scratch = k.pointer(control + Control.STATES, "u8")  # the first thread's, warm as each core's own would be
        with _denormals_flushed(k):
            k.store(clocks, k._now())
            for thread in k.range(k.threads):
                k.call_address(k.scalar(call), k.pointer(call + 1, "i64").raw, k.context.raw, thread.raw, scratch.raw)
                k.store(clocks + thread + 1, k._now())


def _acquire(k: Emitter, word: Pointer) -> Value:
    return Value(k.builder, k.builder.load_atomic(word.raw, "acquire", 8, typ=I64))


def _wait_for_change(k: Emitter, word: Pointer, old: Value, yields: int) -> Value:
    """Spins, then yields, until the word is no longer `old`. Gives false if it is unchanged after `yields` yields."""
    tries, spins = k.variable(k.constant(0)), k.scalar(k.arguments + Control.SPINS)
    with k.forever() as leave:
        leave(~_acquire(k, word).equals(old) | (tries.value > spins + yields))
        tries.value += 1
        with k.when(tries.value > spins):
            k.call("sched_yield", I32)
        if k.target.triple.startswith("x86"):
            k.call("llvm.x86.sse2.pause", ir.VoidType())
    return ~_acquire(k, word).equals(old)


def _barrier(k: Emitter, control: Pointer) -> None:
    passed, first = control + Control.PASSED, k.thread // GROUP * GROUP
    before = _acquire(k, passed)
    with (
        _if_last_to_arrive(
            k, control + (first * STATE_WORDS + Control.STATES + _GROUP_ARRIVED), minimum(k.threads - first, GROUP)
        ),
        _if_last_to_arrive(k, control + Control.ARRIVED, ceil_div(k.threads, GROUP)),
    ):
        k.builder.atomic_rmw("add", passed.raw, I64(1), "release")
    _wait_for_change(k, passed, before, 1 << 62)


@contextmanager
def _if_last_to_arrive(k: Emitter, counter: Pointer, expected: Value) -> Iterator[None]:
    """Counts this thread in. The last to arrive clears the counter, and runs the body."""
    with k.when(Value(k.builder, k.builder.atomic_rmw("add", counter.raw, I64(1), "acq_rel")).equals(expected - 1)):
        k.store(counter, k.constant(0))
        yield


@contextmanager
def _denormals_flushed(k: Emitter) -> Iterator[None]:
    """Flushes denormals to zero in the block. They are a hundred times slower, and decaying gradients reach them."""
    if k.target.triple.startswith("x86"):
        slot = k.stack(I32)
        k.call("llvm.x86.sse.stmxcsr", ir.VoidType(), slot)
        word = Pointer(k.builder, slot, "i32")
        mode = k.scalar(word)
        k.store(word, mode | 0x8040)  # flush to zero, denormals are zero
        k.call("llvm.x86.sse.ldmxcsr", ir.VoidType(), slot)
        yield
        k.store(word, mode)
        k.call("llvm.x86.sse.ldmxcsr", ir.VoidType(), slot)
    else:
        mode = k.call("llvm.aarch64.get.fpcr", I64)
        k.call("llvm.aarch64.set.fpcr", ir.VoidType(), (mode | 1 << 24).raw)
        yield
        k.call("llvm.aarch64.set.fpcr", ir.VoidType(), mode.raw)
