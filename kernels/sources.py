"""Sources: tensors, and cheap expressions over them that a kernel evaluates as it reads.

This is the kernels' prologue. BN's output, its ReLU and its input gradient are sources, so none is ever stored.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from fusefleet.kernels.codegen.emitter import Emitter, Lanes
from fusefleet.kernels.codegen.kernel import Buffer
from fusefleet.kernels.codegen.values import Index, Pointer, Value, bf16_pair, ceil_div, maximum, round_up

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
    """[batch, height, width, channels], dense."""

    buffer: Buffer
    height: int
    width: int
    channels: int

    @classmethod
    def new(cls, capacity: int, height: int, width: int, channels: int, dtype: str = "f32") -> Tensor:
        return cls(Buffer(capacity * height * width * channels, dtype), height, width, channels)

    def at(self, k: Emitter, pixel: Index, channel: Index = 0) -> Pointer:
        return k[self.buffer] + channel + pixel * self.channels

    def reader(self, k: Emitter, lanes: Lanes) -> Reader:
        return lambda pixel: k.load(self.at(k, pixel, lanes.channel), lanes.mask)

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return (self,)


@dataclass(frozen=True)
class Affine(Source):
    """The sum of each term times its own row of `factors`, plus the row after those."""

    terms: tuple[Source, ...]
    factors: Buffer

    def reader(self, k: Emitter, lanes: Lanes) -> Reader:
        *scales, shift = (per_channel(k, self.factors, r, self.shape[2], lanes) for r in range(len(self.terms) + 1))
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
class Rectified(Source):
    """ReLU. `checked` shows the guard what goes in, for values that no other kernel has seen."""

    inner: Source
    checked: bool = False

    def reader(self, k: Emitter, lanes: Lanes) -> Reader:
        inner = self.inner.reader(k, lanes)

        def read(pixel: Index) -> Value:
            value = inner(pixel)
            if self.checked:
                k.check(value)
            return maximum(value, 0)

        return read

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return self.inner.tensors


@dataclass(frozen=True)
class Paired(Source):
    """Each image of the batch's first half in one word with its twin in the second, for the bf16 dot product."""

    inner: Source

    def reader(self, k: Emitter, lanes: Lanes) -> Reader:
        inner, area = self.inner.reader(k, lanes), self.shape[0] * self.shape[1]

        def read(pixel: Index) -> Value:
            twin = ceil_div(k.batch, 2) * area + pixel
            exists = twin < k.batch * area
            return bf16_pair(inner(pixel), exists.choose(inner(exists.choose(twin, pixel)), 0))

        return read

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return self.inner.tensors
