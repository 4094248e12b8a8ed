"""What goes into a step, and what comes out for each sample."""

import math
from collections.abc import Sequence

import numpy as np

from fusefleet.configs.graph import Graph
from fusefleet.kernels.runtime.memory import allocate


class Batch:
    def __init__(
        self,
        graph: Graph,
        capacity: int,
        class_weights: Sequence[float] | None = None,
        smoothing: float = 0,
        mixup: bool = False,
    ) -> None:
        (channels, height, width), (classes, *size) = graph.nodes[0].shape, graph.nodes[-1].shape
        self.smoothing, self.mixup, self.pixels = smoothing, mixup, math.prod(size)
        self.images = allocate(capacity * height * width * channels).reshape(capacity, height, width, channels)
        self.keys = allocate(capacity, np.int32)  # for dropout
        self.scale = allocate(1)  # of one pixel's gradient
        self.class_weights, self.mixed_shares = allocate(classes), allocate(capacity)
        self.class_weights[:] = 1 if class_weights is None else class_weights

        def by_pixel(dtype: type[np.generic]) -> np.ndarray:
            return allocate(capacity * self.pixels, dtype).reshape(capacity, *(size if self.pixels > 1 else ()))

        self.labels, self.mixed_labels, self.predictions = (by_pixel(np.int32) for _ in range(3))
        self.losses, self.weights = by_pixel(np.float32), by_pixel(np.float32)
