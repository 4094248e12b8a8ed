"""Dice's first phase: each sample's sums, and from them its loss and the factors of its gradient.

For one sample and class, the loss is 1 − (2 Σ p t + s) / (Σ p + Σ t + s), as in MONAI.
"""

from dataclasses import dataclass

from fusefleet.kernels.codegen.buffer import Buffer
from fusefleet.kernels.codegen.emitter import Emitter
from fusefleet.kernels.codegen.values import F32, F64, ceil_div, minimum
from fusefleet.kernels.loss import COUNTED, TARGET, Labels, LossRow, Pixels, evaluated
from fusefleet.kernels.sources import Source, Tensor

BLOCK = 2048  # pixels in each partial sum. It is fixed, so that the result does not depend on the threads
_SMOOTH = 1e-5


@dataclass(frozen=True)
class DiceSums:
    logits: Tensor
    labels: Labels
    softmax: bool
    probability: Source
    sums: Buffer  # [batch, blocks, classes, 2]: Σ p t, and Σ (p + t)

    def emit(self, k: Emitter) -> None:
        pixels = Pixels(k, self.logits, self.labels, self.softmax)
        blocks, size = ceil_div(pixels.area, BLOCK), 2 * pixels.classes
        cells, counted = k.scratch(size * k.lanes), self.probability * COUNTED
        for item in k.share(k.batch * blocks):
            start = item % blocks * BLOCK
            k.clear(cells, size * k.lanes)
            for place in k.range(start, minimum(start + BLOCK, pixels.area), k.lanes):
                pixels.load(item // blocks * pixels.area + place, minimum(pixels.area - place, k.lanes))
                for index in k.range(pixels.classes):
                    known = pixels.terms(index)
                    for row, source in enumerate((self.probability * TARGET, counted + TARGET)):
                        cell = cells + (2 * index + row) * k.lanes
                        k.store(cell, k.load(cell) + pixels.mask.choose(evaluated(k, source, known), 0))
            for index in k.range(size):
                k.store(k[self.sums] + item * size + index, k.reduce("fadd", k.load(cells + index * k.lanes)))


@dataclass(frozen=True)
class DiceFactors:
    area: int
    classes: int
    sums: Buffer
    factors: Buffer  # the same table as `Loss.factors`
    scale: Buffer  # one number that multiplies the slopes
    losses: Buffer  # for each sample
    slopes: Buffer  # [batch, 2, classes]: `HIT` and `MISS`

    def emit(self, k: Emitter) -> None:
        blocks, classes = ceil_div(self.area, BLOCK), self.classes
        for sample in k.share(k.batch):
            loss = k.variable(k.constant(0, F64))
            for index in k.range(classes):
                overlap, size = k.variable(k.constant(0, F64)), k.variable(k.constant(_SMOOTH, F64))
                for block in k.range(blocks):
                    at = k[self.sums] + ((sample * blocks + block) * classes + index) * 2
                    overlap.value += k.scalar(at).to(F64)
                    size.value += k.scalar(at + 1).to(F64)
                weight = k.scalar(k[self.factors] + LossRow.DICE * classes + index).to(F64)
                dice = (overlap.value * 2 + _SMOOTH) / size.value
                loss.value += weight * (1 - dice)
                step = weight * k.scalar(k[self.scale]).to(F64) / size.value
                k.store(k[self.slopes] + sample * (2 * classes) + index, (step * -2).to(F32))
                k.store(k[self.slopes] + sample * (2 * classes) + classes + index, (step * dice).to(F32))
            k.store(k[self.losses] + sample, loss.value.to(F32))
