"""Sources: tensors, and cheap expressions over them that a kernel evaluates as it reads.

This is the kernels' prologue. BN's output, its ReLU and its input gradient are sources, so none is ever stored.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from fusefleet.kernels.codegen.emitter import Emitter, Lanes
from fusefleet.kernels.codegen.kernel import Buffer
from fusefleet.kernels.codegen.values import I32, Index, Pointer, Value, bf16_pair, ceil_div, maximum, minimum, round_up

Reader = Callable[[Index], Value]  # from a pixel's number, counted through the batch


def padded(channels: int) -> int:
    """The length of a row of per-channel numbers. It is the same at every vector width."""
    return round_up(channels, 16)


def per_channel(k: Emitter, rows: Buffer, row: int, channels: int, lanes: Lanes) -> Value:
    """From `rows`: [any, padded(channels)]."""
    return k.load(k[rows] + row * padded(channels) + lanes.channel, lanes.mask)


class Source:
    def reader(self, k: Emitter, lanes: Lanes) -> Reader:
        """Loads what these channels need once, and gives the function that reads them at a pixel."""
        raise NotImplementedError

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        """The tensors that it reads. They all have its shape."""
        raise NotImplementedError

    @property
    def shape(self) -> tuple[int, int, int]:
        """(height, width, channels)"""
        first = self.tensors[0]
        return first.height, first.width, first.channels


@dataclass(frozen=True)
class Tensor(Source):
    """[batch, height, width, channels]: dense, or else a `slice` of a dense one's channels."""

    buffer: Buffer
    height: int
    width: int
    channels: int
    others: int = 0  # channels of the buffer that are not this tensor's
    first: int = 0
    step: int = 0  # channels that it moves on by, with each bundle of a grouped conv

    @classmethod
    def new(cls, capacity: int, height: int, width: int, channels: int, dtype: str = "f32") -> Tensor:
        return cls(Buffer(capacity * height * width * channels, dtype), height, width, channels)

    @property
    def pitch(self) -> int:
        return self.channels + self.others

    def slice(self, first: int, channels: int, step: int = 0) -> Tensor:
        return replace(self, channels=channels, others=self.pitch - channels, first=self.first + first, step=step)

    def locate(self, pixel: Value) -> tuple[Value, Value, Value]:
        """(image, row, column)"""
        return pixel // (self.height * self.width), pixel // self.width % self.height, pixel % self.width

    def at(self, k: Emitter, pixel: Index, channel: Index = 0) -> Pointer:
        start = k[self.buffer] + self.first + (k.bundle * self.step if self.step else 0)
        return start + channel + pixel * self.pitch

    def reader(self, k: Emitter, lanes: Lanes) -> Reader:
        return lambda pixel: k.load(self.at(k, pixel, lanes.channel), lanes.mask)

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return (self,)


@dataclass(frozen=True)
class Affine(Source):
    """The sum of each term times its own row of `factors`, plus the row after those if `shifted`."""

    terms: tuple[Source, ...]
    factors: Buffer
    shifted: bool = True

    def reader(self, k: Emitter, lanes: Lanes) -> Reader:
        rows = [per_channel(k, self.factors, r, self.shape[2], lanes) for r in range(len(self.terms) + self.shifted)]
        *scales, shift = rows if self.shifted else [*rows, k.vector()]
        terms = [term.reader(k, lanes) for term in self.terms]

        def read(pixel: Index) -> Value:
            total = shift
            for scale, term in zip(scales, terms, strict=True):
                total = k.fma(scale, term(pixel), total)
            return total

        return read

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return tuple(tensor for term in self.terms for tensor in term.tensors)


@dataclass(frozen=True)
class Sum(Source):
    terms: tuple[Source, ...]

    def reader(self, k: Emitter, lanes: Lanes) -> Reader:
        first, *rest = (term.reader(k, lanes) for term in self.terms)
        return lambda pixel: sum((term(pixel) for term in rest), first(pixel))

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return tuple(tensor for term in self.terms for tensor in term.tensors)


@dataclass(frozen=True)
class _Wrapping(Source):
    inner: Source

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return self.inner.tensors


@dataclass(frozen=True)
class Rectified(_Wrapping):
    """ReLU. `checked` shows the guard what goes in, for values that no other kernel has seen."""

    checked: bool = False
    ceiling: float | None = None

    def reader(self, k: Emitter, lanes: Lanes) -> Reader:
        inner = self.inner.reader(k, lanes)

        def read(pixel: Index) -> Value:
            value = inner(pixel)
            if self.checked:
                k.check(value)
            return rectify(value, self.ceiling)

        return read


def rectify(value: Value, ceiling: float | None) -> Value:
    """Keeps a NaN."""
    value = maximum(value, 0)
    return value if ceiling is None else minimum(value.like(ceiling), value)


@dataclass(frozen=True)
class Dropped(_Wrapping):
    """Dropout. Whether a value stays is a hash of its place and its sample's key, so no mask is stored."""

    keys: Buffer  # int32, for each sample
    salt: int
    rate: float

    def reader(self, k: Emitter, lanes: Lanes) -> Reader:
        inner, (height, width, channels) = self.inner.reader(k, lanes), self.shape

        def read(pixel: Index) -> Value:
            sample, place = k.constant(pixel) // (height * width), k.constant(pixel) % (height * width)
            index = k.lane_numbers() + (place * channels + lanes.channel + self.salt).to(I32)
            draw = _mixed(_mixed(index) ^ k.scalar(k[self.keys] + sample)) >> 8
            gain = 1 / (1 - self.rate) if self.rate < 1 else 0
            return (draw >= round(self.rate * 2**24)).choose(inner(pixel) * gain, 0)

        return read


def _mixed(word: Value) -> Value:
    """The last step of MurmurHash3, in which each bit comes to depend on all."""
    word = (word ^ (word >> 16)) * (0x85EBCA6B - 2**32)
    word = (word ^ (word >> 13)) * (0xC2B2AE35 - 2**32)
    return word ^ (word >> 16)


@dataclass(frozen=True)
class Bundled(_Wrapping):
    """The `channels` of a grouped conv's present bundle."""

    channels: int

    def reader(self, k: Emitter, lanes: Lanes) -> Reader:
        return self.inner.reader(k, Lanes(lanes.channel + k.bundle * self.channels, lanes.mask))

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return tuple(tensor.slice(0, self.channels, self.channels) for tensor in self.inner.tensors)


@dataclass(frozen=True)
class Paired(_Wrapping):
    """Each image of the batch's first half in one word with its twin in the second, for the bf16 dot product."""

    def reader(self, k: Emitter, lanes: Lanes) -> Reader:
        inner, area = self.inner.reader(k, lanes), self.shape[0] * self.shape[1]

        def read(pixel: Index) -> Value:
            twin = ceil_div(k.batch, 2) * area + pixel
            exists = twin < k.batch * area
            return bf16_pair(inner(pixel), exists.choose(inner(exists.choose(twin, pixel)), 0))

        return read
