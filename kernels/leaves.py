"""Leaves of expressions that are not full tensors: values by channel, sample or pixel, scalars and dropout masks."""

from dataclasses import dataclass

from fusefleet.kernels.codegen.buffer import Buffer
from fusefleet.kernels.codegen.emitter import Emitter, Lanes
from fusefleet.kernels.codegen.values import F32, I32, Index, Value
from fusefleet.kernels.sources import Reader, Source, Tensor, padded


@dataclass(frozen=True)
class PerChannel(Source):
    """One number for each channel, from `start` on."""

    buffer: Buffer
    start: int = 0

    def reader(self, k: Emitter, lanes: Lanes) -> Reader:
        value = k.load(k[self.buffer] + self.start + lanes.channel, lanes.mask)
        return lambda _: value


def rows_of(buffer: Buffer, channels: int) -> list[PerChannel]:
    """A `PerChannel` for each row of a [rows, padded(channels)] buffer."""
    return [PerChannel(buffer, start) for start in range(0, buffer.size, padded(channels))]


@dataclass(frozen=True)
class Scalar(Source):
    buffer: Buffer

    def reader(self, k: Emitter, lanes: Lanes) -> Reader:
        value = k.scalar(k[self.buffer]).splat(k.lanes)
        return lambda _: value


@dataclass(frozen=True)
class Broadcast(Source):
    """A tensor with one pixel, one channel or both, read as if it had `area` pixels and every channel."""

    tensor: Tensor
    area: int

    @property
    def by_sample(self) -> bool:
        return self.tensor.height * self.tensor.width < self.area

    def reader(self, k: Emitter, lanes: Lanes) -> Reader:
        if not self.by_sample:
            return lambda pixel: self._load(k, lanes, pixel)
        if lanes.sample is None:
            return lambda pixel: self._load(k, lanes, pixel // self.area)
        value = self._load(k, lanes, lanes.sample)
        return lambda _: value

    def _load(self, k: Emitter, lanes: Lanes, place: Index) -> Value:
        if self.tensor.channels > 1:
            return self.tensor.reader(k, lanes)(place)
        value = k.scalar(self.tensor.at(k, place))
        return (value if value.is_float else (value.to(I32) << 16).bits(F32)).splat(k.lanes)


@dataclass(frozen=True)
class DropoutMask(Source):
    """Whether dropout keeps a value. A hash of its position and its sample's key decides, so no mask is stored."""

    keys: Buffer  # int32, for each sample
    salt: int
    rate: float
    by: str  # what is dropped as one: a `value`, a `channel` of a sample, or a `sample`
    area: int
    channels: int

    def reader(self, k: Emitter, lanes: Lanes) -> Reader:
        def draw(sample: Index, place: Index) -> Value:
            if self.by == "sample":
                index = k.constant(self.salt).to(I32)
            else:
                index = k.lane_numbers() + k.constant(place * self.channels + lanes.channel + self.salt).to(I32)
            word = _mixed(_mixed(index) ^ k.scalar(k[self.keys] + sample)) >> 8
            return (word >= round(self.rate * 2**24)).splat(k.lanes)

        if self.by == "value":
            return lambda pixel: draw(pixel // self.area, pixel % self.area)
        if lanes.sample is None:
            return lambda pixel: draw(pixel // self.area, 0)
        kept = draw(lanes.sample, 0)
        return lambda _: kept


def _mixed(word: Value) -> Value:
    """The last step of MurmurHash3, in which each bit comes to depend on all."""
    word = (word ^ (word >> 16)) * (0x85EBCA6B - 2**32)
    word = (word ^ (word >> 13)) * (0xC2B2AE35 - 2**32)
    return word ^ (word >> 16)
