"""What goes into a step, and what comes out for each sample."""

import math
from collections.abc import Sequence

import numpy as np

from fusefleet.configs.graph import Graph, Output
from fusefleet.kernels.runtime.memory import allocate
from fusefleet.trainer.plan.losses import LossFormula, Objective


class Head:
    """The labels and the loss of one of the model's outputs."""

    def __init__(self, graph: Graph, output: Output, capacity: int, objective: Objective) -> None:
        logits, *size = graph[output.node].shape
        self.node, self.loss_weight, self.size, self.pixels = output.node, output.loss_weight, size, math.prod(size)
        self.formula = LossFormula(objective, logits, output.sigmoid)
        self.scale, self.dice_scale = allocate(1), allocate(1)  # of one pixel's gradient, and of Dice's part in it

        def by_pixel(dtype: type[np.generic]) -> np.ndarray:
            return allocate(capacity * self.pixels, dtype).reshape(capacity, *(size if self.pixels > 1 else ()))

        self.labels, self.mixed_labels, self.predictions = (by_pixel(np.int32) for _ in range(3))
        if objective.has_targets:
            self.labels = allocate(capacity * logits).reshape(capacity, logits)
        self.losses, self.weights, self.dice = by_pixel(np.float32), by_pixel(np.float32), allocate(capacity)

    def follow(self, first: "Head", count: int) -> None:
        """Takes the first output's labels, at the nearest pixel."""
        if self.size == first.size:
            self.labels[:count], self.mixed_labels[:count] = first.labels[:count], first.mixed_labels[:count]
            return
        pairs = [(self.labels, first.labels), (self.mixed_labels, first.mixed_labels)]
        for own, theirs in pairs[: 1 + self.formula.objective.mixing]:
            nearest = theirs[:count]
            for axis, (side, whole) in enumerate(zip(self.size, first.size, strict=True), 1):
                nearest = nearest.take(np.arange(side) * whole // side, axis)
            own.reshape(-1, *self.size)[:count] = nearest


class BatchBuffers:
    """A batch's buffers. The gradient gives each pixel of the first output a weight of 1; the update rescales it.

    One factor is not enough if the loss's terms are means over different things. Such a batch `needs_weights`: each
    output's total label weight, over all ranks and all parts of the batch, before the first part runs.
    """

    def __init__(
        self, graph: Graph, capacity: int, objective: Objective | None = None, watched: Sequence[str] = ()
    ) -> None:
        """The values of the `watched` layers are kept."""
        (first, *others), objective = graph.outputs, objective or Objective()

        def maps(name: str) -> np.ndarray:
            channels, *size = graph[name].shape
            return allocate(capacity * math.prod(size) * channels).reshape(capacity, *size, channels)

        self.images, self.watched = maps(graph.nodes[0].name), {name: maps(name) for name in watched}
        self.keys, self.mixed_shares = allocate(capacity, np.int32), allocate(capacity)  # the keys are dropout's
        outputs = first, *(one for one in others if one.loss_weight)
        self.heads = [Head(graph, output, capacity, objective) for output in outputs]
        self.needs_weights = objective.loss.name == "dice_ce" or len({head.pixels for head in self.heads}) > 1
        self._shares = [1.0] * len(self.heads)  # of each output's summed losses, in the sum that `sums` gives
        self._each = 0.0  # the first output's weight, for one sample

    def weigh(self, count: int) -> np.ndarray:
        """Each output's weight in the first `count` samples."""
        self._follow(count)
        weights, shares = np.zeros(len(self.heads)), self.mixed_shares[:count]
        for number, head in enumerate(self.heads):
            own = head.formula.weight_of(head.labels[:count].reshape(count, head.pixels))
            if head.formula.objective.mixing:
                own = own * (1 - shares) + shares * head.formula.weight_of(
                    head.mixed_labels[:count].reshape(count, head.pixels)
                )
            weights[number] = own.sum(dtype=np.float64)
        return weights

    def prepare(self, count: int, total: int, weights: np.ndarray | None = None) -> None:
        """Sets the loss's scales for `count` of a step's `total` samples. Fill the first output's labels before."""
        self._follow(count)
        given = [total * head.pixels for head in self.heads] if weights is None else weights.tolist()
        self._each = given[0] / total
        for number, (head, weight) in enumerate(zip(self.heads, given, strict=True)):
            self._shares[number] = head.loss_weight * given[0] / weight if weight else 0
            head.scale[0], head.dice_scale[0] = self._shares[number] / (total * self.heads[0].pixels), weight / total

    def sums(self, count: int) -> tuple[float, float]:
        """The summed loss, and the total weight that divides it to give the mean."""
        loss = 0.0
        for head, share in zip(self.heads, self._shares, strict=True):
            loss += share * float(head.losses[:count].sum(dtype=np.float64))
            if head.formula.has_dice:
                loss += head.loss_weight * self._each * float(head.dice[:count].sum(dtype=np.float64))
        return loss, float(self.heads[0].weights[:count].sum(dtype=np.float64))

    def _follow(self, count: int) -> None:
        for head in self.heads[1:]:
            head.follow(self.heads[0], count)
