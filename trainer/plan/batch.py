"""What goes into a step, and what comes out for each sample."""

import math
from collections.abc import Sequence

import numpy as np

from fusefleet.configs.graph import Graph, Output
from fusefleet.kernels.runtime.memory import allocate


class Head:
    """The labels and the loss of one of the model's outputs."""

    def __init__(self, graph: Graph, output: Output, capacity: int) -> None:
        self.node, self.loss_weight, self.size = output.node, output.loss_weight, graph[output.node].shape[1:]
        self.sigmoid, self.pixels = output.sigmoid, math.prod(self.size)
        self.scale = allocate(1)  # of one pixel's gradient

        def by_pixel(dtype: type[np.generic]) -> np.ndarray:
            return allocate(capacity * self.pixels, dtype).reshape(capacity, *(self.size if self.pixels > 1 else ()))

        self.labels, self.mixed_labels, self.predictions = (by_pixel(np.int32) for _ in range(3))
        self.losses, self.weights = by_pixel(np.float32), by_pixel(np.float32)

    def follow(self, first: "Head", count: int) -> None:
        """Takes the first output's labels, at the nearest pixel."""
        rows, columns = (np.arange(own) * theirs // own for own, theirs in zip(self.size, first.size, strict=True))
        for own, theirs in ((self.labels, first.labels), (self.mixed_labels, first.mixed_labels)):
            own.reshape(-1, *self.size)[:count] = theirs.reshape(-1, *first.size)[:count, rows[:, None], columns]


class Batch:
    def __init__(
        self,
        graph: Graph,
        capacity: int,
        class_weights: Sequence[float] | None = None,
        smoothing: float = 0,
        mixup: bool = False,
    ) -> None:
        (channels, height, width), (first, *others) = graph.nodes[0].shape, graph.outputs
        self.smoothing, self.mixup = smoothing, mixup
        self.images = allocate(capacity * height * width * channels).reshape(capacity, height, width, channels)
        self.keys = allocate(capacity, np.int32)  # for dropout
        self.class_weights, self.mixed_shares = allocate(graph.logits.shape[0]), allocate(capacity)
        self.class_weights[:] = 1 if class_weights is None else class_weights
        self.heads = [Head(graph, output, capacity) for output in (first, *(one for one in others if one.loss_weight))]

    def prepare(self, count: int, total: int) -> None:
        """For `count` samples of a step's `total`, once the first output's labels are filled."""
        for head in self.heads:
            head.scale[0] = head.loss_weight / (total * head.pixels)
        for head in self.heads[1:]:
            head.follow(self.heads[0], count)

    def sums(self, count: int) -> tuple[float, float]:
        """The loss, and what it is a mean over. Each output counts as if it had the first one's pixels."""
        first = self.heads[0]
        shares = (head.loss_weight * first.pixels / head.pixels for head in self.heads)
        losses = (head.losses[:count].sum(dtype=np.float64) for head in self.heads)
        loss = sum(share * loss for share, loss in zip(shares, losses, strict=True))
        return float(loss), float(first.weights[:count].sum(dtype=np.float64))
