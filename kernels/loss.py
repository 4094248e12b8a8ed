"""A loss at each pixel, with its gradient. Each vector holds one class at several pixels.

The loss is an expression of the `Term`s below, which is summed over the classes. `dice.py` has the sums that Dice
needs first.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum

from fusefleet.kernels.codegen.buffer import Buffer
from fusefleet.kernels.codegen.emitter import Emitter, Lanes
from fusefleet.kernels.codegen.values import F32, I32, Index, Value, ceil_div, maximum, minimum
from fusefleet.kernels.primitives import PRIMITIVES
from fusefleet.kernels.sources import Evaluator, Reader, Source, Tensor, apply

IGNORED = -1  # the label of a pixel that does not count


@dataclass(frozen=True)
class Term(Source):
    """A named input of a loss's expression, which the kernel supplies for one class at each pixel."""

    name: str

    def reader(self, k: Emitter, lanes: Lanes) -> Reader:
        return lambda _: k.vector()  # never emitted, since the kernel knows the value


SCORE = Term("score")  # the logit, or after a softmax the logarithm of the probability
TARGET = Term("target")  # 0 where the label is ignored or missing
COUNTED = Term("counted")  # 1, or 0 for an ignored or missing label; in between where two samples are mixed
POSITIVE, NEGATIVE = Term("positive"), Term("negative")  # the class's weights
HIT, MISS = Term("hit"), Term("miss")  # Dice's derivative by a probability is HIT × TARGET + MISS


class LossRow(IntEnum):
    """The rows of a loss's `factors`. Each row has a number for each class."""

    POSITIVE = 0
    NEGATIVE = 1
    DICE = 2


@dataclass(frozen=True)
class Labels:
    """int32 with a class for each pixel; or float32 with a target for each logit, which is NaN if it is missing."""

    values: Buffer
    mixed: Buffer | None = None  # the classes of a second sample
    shares: Buffer | None = None  # for each sample, the second sample's share of the mix


class Pixels:
    """One vector of pixels in a thread's scratch, class by class. A single logit is the second of two classes."""

    def __init__(self, k: Emitter, logits: Tensor, labels: Labels, softmax: bool) -> None:
        self.k, self._logits, self._labels, self._softmax = k, logits, labels, softmax
        self.area, self.classes = logits.height * logits.width, logits.channels
        self.scores, self.odds, self._targets = (k.scratch(self.classes * k.lanes) for _ in range(3))

    def load(self, first: Value, count: Value) -> None:
        k, labels = self.k, self._labels
        self.mask, has_targets = k.lane_numbers() < count.to(I32), labels.values.dtype == "f32"
        for lane in k.range(k.lanes):  # past the end, the last pixel again
            pixel = first + minimum(lane, count - 1)
            for index in k.range(self.classes):
                k.store(self.scores + index * k.lanes + lane, k.scalar(self._logits.at(k, pixel, index)))
                if has_targets:
                    target = k.scalar(k[labels.values] + pixel * self.classes + index)
                    k.store(self._targets + index * k.lanes + lane, target)
        self._choices = [] if has_targets else self._classes_at(first)

        top, best = k.variable(k.vector(-math.inf)), k.variable(k.vector(0, I32))
        for index in k.range(self.classes):
            logit = k.load(self.scores + index * k.lanes)
            best.value = (logit > top.value).choose(index.to(I32), best.value)
            top.value = maximum(top.value, logit)
        self.best = (top.value > 0).to(I32) if self.classes == 1 and not self._softmax else best.value
        if self._softmax:
            total = k.variable(k.vector())
            for offset in k.range(0, self.classes * k.lanes, k.lanes):
                k.store(self.scores + offset, gap := k.load(self.scores + offset) - top.value)
                k.store(self.odds + offset, odds := _exp(k, gap))
                total.value += odds
            self.total, self._log_total = total.value, PRIMITIVES["log"].emit(k, total.value)

    def terms(self, index: Value) -> dict[Source, Value]:
        """The values of the `Term`s for the class `index`."""
        k, score = self.k, self.k.load(self.scores + index * self.k.lanes)
        if self._choices:
            own = (index + (self.classes == 1 and not self._softmax)).to(I32)
            target = sum((labels.equals(own).choose(share, 0) for labels, share in self._choices), k.vector())
            counted = sum(((labels > IGNORED).choose(share, 0) for labels, share in self._choices), k.vector())
        else:
            given = k.load(self._targets + index * k.lanes)
            target, counted = given.equals(given).choose(given, 0), given.equals(given).choose(k.vector(1), 0)
        if not self._softmax:
            return {SCORE: score, TARGET: target, COUNTED: counted}
        probability = k.load(self.odds + index * k.lanes) * (1 / self.total)
        return {SCORE: score - self._log_total, apply("exp", SCORE): probability, TARGET: target, COUNTED: counted}

    def where_valid(self, value: Value) -> Value:
        """`value`, or NaN where a label is no class. Labels are only compared, so none causes a read out of bounds."""
        for labels, _ in self._choices:
            count = self.classes if self._softmax else max(self.classes, 2)
            value = ((labels >= IGNORED) & (labels < count)).choose(value, math.nan)
        return value

    def _classes_at(self, first: Value) -> list[tuple[Value, Value]]:
        """(labels, their share of the mix) for a vector of pixels: one pair, or two where samples are mixed."""
        k, labels = self.k, self._labels
        own = k.load(k[labels.values] + first, self.mask)
        if not (labels.mixed and labels.shares):
            return [(own, k.vector(1))]
        shares = k.scratch(k.lanes)
        for lane in k.range(k.lanes):
            k.store(shares + lane, k.scalar(k[labels.shares] + minimum((first + lane) // self.area, k.batch - 1)))
        return [(own, 1 - k.load(shares)), (k.load(k[labels.mixed] + first, self.mask), k.load(shares))]


def evaluated(k: Emitter, source: Source, known: dict[Source, Value]) -> Value:
    return Evaluator(k, Lanes(0, None), [source], k.check).value(source, 0, known)


@dataclass(frozen=True)
class LossGradient:
    """What a `Loss` also needs and writes in training."""

    gradient: Tensor
    slope: Source  # the loss's derivative by `SCORE`
    scale: Buffer  # one number that multiplies the gradient
    weight: Source  # its sum over the classes and the pixels is the divisor of the mean loss
    weights: Buffer  # receives `weight`, summed over the classes, for each pixel
    dice: Buffer | None = None  # [batch, 2, classes]: `HIT` and `MISS`


@dataclass(frozen=True)
class Loss:
    logits: Tensor
    labels: Labels
    softmax: bool
    value: Source
    factors: Buffer  # [LossRow, classes]
    losses: Buffer  # for each pixel
    predictions: Buffer  # for each pixel, the first class with the largest logit
    learning: LossGradient | None = None

    def emit(self, k: Emitter) -> None:
        pixels, learning = Pixels(k, self.logits, self.labels, self.softmax), self.learning
        # Dice has factors for each sample, so a vector must then stay within one sample.
        samples, length = (k.batch, pixels.area) if learning and learning.dice else (1, k.batch * pixels.area)
        vectors = ceil_div(k.constant(length), k.lanes)
        for item in k.share(vectors * samples):
            sample, start = item // vectors, item % vectors * k.lanes
            first, count = sample * length + start, minimum(length - start, k.lanes)
            pixels.load(first, count)
            k.store(k[self.predictions] + first, pixels.best, pixels.mask)
            loss, weight, slopes = (k.variable(k.vector()) for _ in range(3))
            for index in k.range(pixels.classes):
                known = {**pixels.terms(index), **self._factors(k, sample, index)}
                loss.value += evaluated(k, self.value, known)
                if learning:
                    weight.value += evaluated(k, learning.weight, known)
                    k.store(pixels.scores + index * k.lanes, slope := evaluated(k, learning.slope, known))
                    slopes.value += slope
            k.check(losses := pixels.mask.choose(pixels.where_valid(loss.value), 0))
            k.store(k[self.losses] + first, losses, pixels.mask)
            if learning:
                k.store(k[learning.weights] + first, weight.value, pixels.mask)
                self._write_gradient(k, learning, pixels, slopes.value, first, count)

    def _factors(self, k: Emitter, sample: Index, index: Value) -> Mapping[Source, Value]:
        classes = self.logits.channels
        places = {
            POSITIVE: k[self.factors] + LossRow.POSITIVE * classes,
            NEGATIVE: k[self.factors] + LossRow.NEGATIVE * classes,
        }
        if self.learning and self.learning.dice:
            own = k[self.learning.dice] + sample * (2 * classes)
            places |= {HIT: own, MISS: own + classes}
        return {term: k.scalar(at + index).splat(k.lanes) for term, at in places.items()}

    def _write_gradient(
        self, k: Emitter, learning: LossGradient, pixels: Pixels, slopes: Value, first: Value, count: Value
    ) -> None:
        """Writes the logits' gradient from each class's slope, in `pixels.scores`, and from their sum, `slopes`."""
        ratio = slopes / pixels.total if self.softmax else None
        for offset in k.range(0, pixels.classes * k.lanes, k.lanes):
            slope = k.load(pixels.scores + offset)
            slope = slope if ratio is None else slope - k.load(pixels.odds + offset) * ratio
            k.store(pixels.scores + offset, slope * k.scalar(k[learning.scale]))
        for lane in k.range(count):
            row = learning.gradient.at(k, first + lane)
            for index in k.range(pixels.classes):
                k.store(row + index, k.scalar(pixels.scores + index * k.lanes + lane))


def _exp(k: Emitter, x: Value) -> Value:
    """For x ≤ 0, as 2^n × e^r with |r| ≤ ln 2 / 2. LLVM's own would call the C library for each lane."""
    rounder = 1.5 * 2**23  # adding it leaves the nearest whole number in the low bits
    clamped = maximum(x, -87)
    shifted = clamped * math.log2(math.e) + rounder
    n = shifted - rounder
    rest = clamped - n * (355 / 512) - n * (math.log(2) - 355 / 512)  # the first product is exact
    series = k.vector(1 / math.factorial(7))
    for power in reversed(range(7)):
        series = k.fma(series, rest, k.vector(1 / math.factorial(power)))
    return (x < -87).choose(0, series * ((shifted.bits(I32) + 127) << 23).bits(F32))
