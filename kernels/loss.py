"""Cross-entropy at each pixel, with its gradient. A vector is one class at several pixels."""

import math
from dataclasses import dataclass

from fusefleet.kernels.codegen.emitter import Emitter
from fusefleet.kernels.codegen.kernel import Buffer
from fusefleet.kernels.codegen.values import F32, I32, Pointer, Value, ceil_div, maximum, minimum
from fusefleet.kernels.sources import Tensor

IGNORED = -1  # the label of a pixel that does not count


@dataclass(frozen=True)
class Learning:
    """What training adds. The target for class c is weight[c] × ((1 − smoothing) × share[c] + smoothing / classes)."""

    gradient: Tensor
    scale: Buffer  # one number that multiplies the gradient
    weights: Buffer  # written for each pixel: its label's class weight, which PyTorch's mean divides by
    class_weights: Buffer
    smoothing: float = 0
    mixed_labels: Buffer | None = None  # mixup's second labels
    mixed_shares: Buffer | None = None  # for each sample


@dataclass(frozen=True)
class CrossEntropy:
    """Labels are only compared, never used as addresses, so a wrong one cannot read out of bounds."""

    logits: Tensor
    labels: Buffer
    losses: Buffer  # for each pixel
    predictions: Buffer  # for each pixel, the first class with the largest logit
    learning: Learning | None = None
    sigmoid: bool = False  # in place of a softmax: the mean of each class's own binary cross-entropy

    def emit(self, k: Emitter) -> None:
        height, width, classes = self.logits.shape
        logits, targets = k.scratch(classes * k.lanes), k.scratch(classes * k.lanes)
        pixels = k.batch * (height * width)
        for item in k.share(ceil_div(pixels, k.lanes)):
            first = item * k.lanes
            count = minimum(pixels - first, k.lanes)
            mask = k.lane_numbers() < count.to(I32)
            for lane in k.range(k.lanes):  # past the end, the last pixel again
                row = self.logits.at(k, first + minimum(lane, count - 1))
                for index in k.range(classes):
                    k.store(logits + index * k.lanes + lane, k.scalar(row + index))

            top, best = k.variable(k.vector(-math.inf)), k.variable(k.vector(0, I32))
            for index in k.range(classes):
                logit = k.load(logits + index * k.lanes)
                best.value = (logit > top.value).choose(index.to(I32), best.value)
                top.value = maximum(top.value, logit)
            k.store(k[self.predictions] + first, best.value, mask)

            is_valid = self._targets(k, targets, first, mask)
            loss = self._binary(k, logits, targets) if self.sigmoid else self._softmax(k, logits, targets, top.value)
            losses = is_valid.choose(loss, math.nan)
            k.check(losses)
            k.store(k[self.losses] + first, losses, mask)

            if self.learning:
                for lane in k.range(count):
                    row = self.learning.gradient.at(k, first + lane)
                    for index in k.range(classes):
                        k.store(row + index, k.scalar(logits + index * k.lanes + lane))

    def _softmax(self, k: Emitter, logits: Pointer, targets: Pointer, top: Value) -> Value:
        """Gives the loss. In training, it leaves the gradient in place of the logits."""
        end = self.logits.shape[2] * k.lanes
        total, mass, loss = (k.variable(k.vector()) for _ in range(3))
        for index in k.range(0, end, k.lanes):
            gap, target = top - k.load(logits + index), k.load(targets + index)
            exponential = _exp(k, gap * -1)
            k.store(logits + index, exponential)
            total.value += exponential
            mass.value += target
            loss.value = k.fma(target, gap, loss.value)
        if self.learning:
            scale, ratio = k.scalar(k[self.learning.scale]), mass.value / total.value
            for index in k.range(0, end, k.lanes):
                k.store(logits + index, (k.load(logits + index) * ratio - k.load(targets + index)) * scale)
        return k.fma(mass.value, k.math("log", total.value), loss.value)

    def _binary(self, k: Emitter, logits: Pointer, targets: Pointer) -> Value:
        """The same, for a sigmoid of each logit."""
        classes = self.logits.shape[2]
        mass, loss = k.variable(k.vector()), k.variable(k.vector())
        for index in k.range(0, classes * k.lanes, k.lanes):
            mass.value += k.load(targets + index)
        for index in k.range(0, classes * k.lanes, k.lanes):
            logit, target = k.load(logits + index), k.load(targets + index)
            small = _exp(k, minimum(logit, logit * -1))
            loss.value += mass.value * (maximum(logit, 0) + k.math("log", small + 1)) - target * logit
            if self.learning:
                probability = (logit < 0).choose(small, 1) / (small + 1)
                k.store(
                    logits + index,
                    (probability * mass.value - target) * k.scalar(k[self.learning.scale]) * (1 / classes),
                )
        return loss.value * (1 / classes)

    def _targets(self, k: Emitter, targets: Pointer, first: Value, mask: Value) -> Value:
        """Writes each class's target, and gives where the labels are valid."""
        learning, (height, width, classes) = self.learning, self.logits.shape
        choices = [(k.load(k[self.labels] + first, mask), k.vector(1))]  # (labels, their shares)
        if learning and learning.mixed_labels and learning.mixed_shares:
            shares = k.scratch(k.lanes)
            for lane in k.range(k.lanes):
                sample = minimum((first + lane) // (height * width), k.batch - 1)
                k.store(shares + lane, k.scalar(k[learning.mixed_shares] + sample))
            choices = [
                (choices[0][0], 1 - k.load(shares)),
                (k.load(k[learning.mixed_labels] + first, mask), k.load(shares)),
            ]

        counted = sum(((labels > IGNORED).choose(share, 0) for labels, share in choices), k.vector())
        weights = k.variable(k.vector())
        for index in k.range(classes):
            target = sum((labels.equals(index.to(I32)).choose(share, 0) for labels, share in choices), k.vector())
            if learning:
                weight = k.scalar(k[learning.class_weights] + index)
                weights.value = k.fma(weight, target, weights.value)
                target = (target * (1 - learning.smoothing) + counted * (learning.smoothing / classes)) * weight
            k.store(targets + index * k.lanes, target)
        if learning:
            k.store(k[learning.weights] + first, weights.value, mask)
        valid = [(labels >= IGNORED) & (labels < classes) for labels, _ in choices]
        return valid[0] & valid[-1]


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
