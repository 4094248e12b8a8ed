"""Sources: tensors, and expressions over them that a kernel evaluates as it reads. This is the kernels' prologue.

A norm's output, its activation and its input gradient are sources, so none of them is stored.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from fusefleet.kernels.codegen.buffer import Buffer
from fusefleet.kernels.codegen.emitter import Emitter, Lanes
from fusefleet.kernels.codegen.values import Index, Pointer, Value, round_up
from fusefleet.kernels.primitives import PRIMITIVES

Reader = Callable[[Index], Value]  # from a pixel's number, counted through the batch


def padded(channels: int) -> int:
    """The length of a row of per-channel numbers. It is the same at every vector width."""
    return round_up(channels, 16)


class Source:
    """A tensor or an expression. Python's arithmetic operators and `<` on sources build expressions."""

    def reader(self, k: Emitter, lanes: Lanes) -> Reader:
        """Loads what these channels need once, and gives the function that reads them at a pixel."""
        raise NotImplementedError

    @property
    def terms(self) -> tuple[Source, ...]:
        """Each distinct subexpression once, with arguments before their users, and this source last."""
        return (self,)

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        """The tensors that it reads in full. They all have its shape."""
        return ()

    @property
    def shape(self) -> tuple[int, int, int]:
        """(height, width, channels), if it reads a tensor in full."""
        first = self.tensors[0]
        return first.height, first.width, first.channels

    def __add__(self, other: Source | float) -> Source:
        return apply("add", self, other)

    def __sub__(self, other: Source | float) -> Source:
        return apply("sub", self, other)

    def __rsub__(self, other: float) -> Source:
        return apply("sub", other, self)

    def __mul__(self, other: Source | float) -> Source:
        return apply("mul", self, other)

    def __truediv__(self, other: Source | float) -> Source:
        return apply("div", self, other)

    def __rtruediv__(self, other: float) -> Source:
        return apply("div", other, self)

    def __lt__(self, other: Source | float) -> Source:
        return apply("less", self, other)

    def __gt__(self, other: Source | float) -> Source:
        return apply("less", other, self)


@dataclass(frozen=True)
class Tensor(Source):
    """[batch, height, width, channels]: dense, or else a `slice` of a dense one's channels.

    A volume's planes lie one below the other, so its `height` counts the rows of them all.
    """

    buffer: Buffer
    height: int
    width: int
    channels: int
    others: int = 0  # channels of the buffer that are not this tensor's
    first: int = 0
    step: int = 0  # for a grouped conv: the channels by which it advances from one bundle to the next

    @classmethod
    def new(cls, capacity: int, height: int, width: int, channels: int, dtype: str = "f32") -> Tensor:
        return cls(Buffer(capacity * height * width * channels, dtype), height, width, channels)

    @property
    def pitch(self) -> int:
        return self.channels + self.others

    def slice(self, first: int, channels: int, step: int = 0) -> Tensor:
        return replace(self, channels=channels, others=self.pitch - channels, first=self.first + first, step=step)

    def overlaps(self, other: Tensor) -> bool:
        apart = self.first >= other.first + other.channels or other.first >= self.first + self.channels
        return self.buffer is other.buffer and not apart

    def at(self, k: Emitter, pixel: Index, channel: Index = 0) -> Pointer:
        start = k[self.buffer] + self.first + (k.bundle * self.step if self.step else 0)
        return start + channel + pixel * self.pitch

    def reader(self, k: Emitter, lanes: Lanes) -> Reader:
        return lambda pixel: k.load(self.at(k, pixel, lanes.channel), lanes.mask)

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return (self,)


@dataclass(frozen=True)
class Constant(Source):
    value: float

    def reader(self, k: Emitter, lanes: Lanes) -> Reader:
        return lambda _: k.vector().like(self.value)


ZERO = Constant(0.0)


@dataclass(frozen=True)
class Apply(Source):
    """One of the `PRIMITIVES`, applied to other sources."""

    op: str
    args: tuple[Source, ...]

    def reader(self, k: Emitter, lanes: Lanes) -> Reader:
        evaluator = Evaluator(k, lanes, [self], k.check)
        return lambda pixel: evaluator.value(self, pixel, {})

    @cached_property
    def terms(self) -> tuple[Source, ...]:
        return (*dict.fromkeys(term for arg in self.args for term in arg.terms), self)

    @cached_property
    def tensors(self) -> tuple[Tensor, ...]:
        return tuple(dict.fromkeys(tensor for arg in self.args for tensor in arg.tensors))

    @cached_property
    def size(self) -> int:
        """The number of nodes in the expression's tree, counting repeats."""
        return 1 + sum(arg.size if isinstance(arg, Apply) else 1 for arg in self.args)

    @cached_property
    def _hash(self) -> int:
        return hash((self.op, self.args))

    def __hash__(self) -> int:
        return self._hash


def apply(op: str, *args: Source | float) -> Source:
    return Apply(op, tuple(arg if isinstance(arg, Source) else Constant(float(arg)) for arg in args))


def select(flag: Source, yes: Source | float, no: Source | float) -> Source:
    return apply("select", flag, yes, no)


def checked(source: Source) -> Source:
    """`source` with a check by the guard, for use before a primitive that could hide an Inf."""
    return apply("check", source)


def vector_cycles(sources: Iterable[Source]) -> int:
    """Roughly how long it takes to evaluate and store one vector of each."""
    terms = {term for source in sources for term in source.terms}
    return 2 + sum(PRIMITIVES[term.op].cost if isinstance(term, Apply) else 1 for term in terms) // 2


class Evaluator:
    """Emits expressions for one vector of channels. Its constructor loads the values that do not vary by pixel."""

    def __init__(self, k: Emitter, lanes: Lanes, sources: Iterable[Source], check: Callable[[Value], None]) -> None:
        self._k, self._mask, self._check = k, lanes.mask, check
        leaves = dict.fromkeys(term for source in sources for term in source.terms if not isinstance(term, Apply))
        self._readers = {leaf: leaf.reader(k, lanes) for leaf in leaves}

    def value(self, source: Source, pixel: Index, known: dict[Source, Value]) -> Value:
        """`known` holds the values already emitted at this pixel, and the new ones are added to it."""
        if source not in known:
            is_leaf = not isinstance(source, Apply)
            known[source] = self._readers[source](pixel) if is_leaf else self._applied(source, pixel, known)
        return known[source]

    def plus(self, total: Value, source: Source, pixel: Index, known: dict[Source, Value]) -> Value:
        """total + source. If `source` is a product, this is one fused multiply-add."""
        if isinstance(source, Apply) and source.op == "mul":
            a, b = (self.value(arg, pixel, known) for arg in source.args)
            return self._k.fma(a, b, total)
        return total + self.value(source, pixel, known)

    def _applied(self, source: Source, pixel: Index, known: dict[Source, Value]) -> Value:
        assert isinstance(source, Apply)
        if source.op == "add":
            a, b = source.args
            a, b = (b, a) if isinstance(a, Apply) and a.op == "mul" else (a, b)
            return self.plus(self.value(a, pixel, known), b, pixel, known)
        value = PRIMITIVES[source.op].emit(self._k, *(self.value(arg, pixel, known) for arg in source.args))
        if source.op == "check":
            self._check(value)
        return self.masked(source, value)

    def masked(self, source: Apply, value: Value) -> Value:
        """Lanes past the last channel must stay finite."""
        if self._mask is not None and source.op in ("div", "log", "sqrt", "exp"):
            return self._mask.choose(value, 0)
        return value


@dataclass(frozen=True)
class Place:
    """One vector of channels at one pixel, and the values there that are emitted already."""

    evaluator: Evaluator
    pixel: Index
    known: dict[Source, Value] = field(default_factory=dict)

    def value(self, source: Source) -> Value:
        return self.evaluator.value(source, self.pixel, self.known)


def values_at(k: Emitter, source: Source, places: Sequence[Place]) -> list[Value]:
    """Evaluates a source at several places. Long primitives are interleaved, which is up to twice as fast."""
    for term in source.terms:
        if isinstance(term, Apply) and PRIMITIVES[term.op].is_long and term not in places[0].known:
            values = PRIMITIVES[term.op].emit_each(k, [place.value(term.args[0]) for place in places])
            for place, value in zip(places, values, strict=True):
                place.known[term] = place.evaluator.masked(term, value)
    return [place.value(source) for place in places]


@dataclass(frozen=True)
class Joined(Source):
    """The channels of several sources, one after another. No vector may reach from one of them into the next."""

    parts: tuple[Source, ...]

    def reader(self, k: Emitter, lanes: Lanes) -> Reader:
        readers, channel = [], k.constant(lanes.channel)
        for part in self.parts:
            is_here = (channel >= 0) & (channel < part.shape[2])
            readers.append((is_here, part.reader(k, Lanes(is_here.choose(channel, 0), None, lanes.sample))))
            channel -= part.shape[2]

        def read(pixel: Index) -> Value:
            found = k.variable(k.vector())
            for is_here, own in readers:
                with k.when(is_here):
                    found.value = own(pixel)
            return found.value

        return read

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        """The tensors of all parts. Each has only its own part's channels, not the joined shape."""
        return tuple(dict.fromkeys(tensor for part in self.parts for tensor in part.tensors))

    @property
    def shape(self) -> tuple[int, int, int]:
        return *self.parts[0].shape[:2], sum(part.shape[2] for part in self.parts)


@dataclass(frozen=True)
class Bundled(Source):
    """The `channels` of `inner` that belong to a grouped conv's current bundle."""

    inner: Source
    channels: int

    def reader(self, k: Emitter, lanes: Lanes) -> Reader:
        return self.inner.reader(k, replace(lanes, channel=lanes.channel + k.bundle * self.channels))

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return tuple(tensor.slice(0, self.channels, self.channels) for tensor in self.inner.tensors)
