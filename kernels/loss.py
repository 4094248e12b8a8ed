"""Softmax cross-entropy, with its gradient."""

import math
from dataclasses import dataclass

from fusefleet.kernels.codegen.emitter import Emitter
from fusefleet.kernels.codegen.kernel import Buffer
from fusefleet.kernels.codegen.values import F32, I32, I64, maximum
from fusefleet.kernels.sources import Tensor


@dataclass(frozen=True)
class CrossEntropy:
    """Labels are only compared, never used as addresses, so a wrong one cannot read out of bounds."""

    logits: Tensor  # [batch, 1, 1, classes]
    labels: Buffer
    losses: Buffer  # for each sample
    predictions: Buffer  # for each sample, the first class with the largest logit
    gradient: Tensor | None = None
    weight: Buffer | None = None  # one number that scales the gradient: 1 / the global batch

    def emit(self, k: Emitter) -> None:
        classes = self.logits.channels
        for sample in k.share(k.batch):
            label = k.scalar(k[self.labels] + sample)
            row = self.logits.at(k, sample)

            top, best = k.variable(k.constant(-math.inf, F32)), k.variable(k.constant(0))
            picked = k.variable(k.constant(math.nan, F32))
            for index in k.range(classes):
                logit = k.scalar(row + index)
                best.value = (logit > top.value).choose(index, best.value)
                top.value = maximum(top.value, logit)
                picked.value = index.equals(label.to(I64)).choose(logit, picked.value)

            total = k.variable(k.constant(0, F32))
            exponentials = k.scratch(classes)
            for index in k.range(classes):
                exponential = k.math("exp", k.scalar(row + index) - top.value)
                k.store(exponentials + index, exponential)
                total.value += exponential

            loss = k.math("log", total.value) + (top.value - picked.value)
            k.check(loss)
            k.store(k[self.losses] + sample, loss)
            k.store(k[self.predictions] + sample, best.value)
            if self.gradient and self.weight:
                weight = k.scalar(k[self.weight])
                for index in k.range(classes):
                    share = k.scalar(exponentials + index) / total.value
                    share = index.to(I32).equals(label).choose(share - 1, share)
                    k.store(self.gradient.at(k, sample, index), share * weight)
