"""The units that a step is planned in."""

from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from fusefleet.kernels.codegen.buffer import Buffer
from fusefleet.kernels.codegen.kernel import Kernel
from fusefleet.kernels.convolution.passes import BothGradients, Pass
from fusefleet.kernels.sinks import Sink
from fusefleet.kernels.sources import Tensor

Phase = Literal["forward", "backward", "weight_gradient", "update"]


@dataclass(frozen=True)
class Operation:
    """A kernel, or a conv pass that becomes a few kernels once its algorithm is chosen."""

    work: Kernel | Pass
    layer: str
    phase: Phase
    result: Tensor | Buffer | None = None  # where the guard looks after an alarm
    finishes: tuple[str, ...] = ()  # the parameters whose gradients it completes
    moments: str | None = None  # the BN whose moments are ready to be summed over the ranks after this
    synchronise: np.ndarray | None = None  # summed over the ranks after it, before anything else runs
    word: str | None = None  # what `check` calls the sums that it takes
    is_repeat: bool = False  # a forward operation that is run again in backward, to save memory
    members: tuple["Operation", ...] = ()  # the tasks, as the layers planned them, that were fused to make it

    @property
    def sink(self) -> Sink | None:
        return getattr(self.work, "sink", None)

    def with_sink(self, sink: Sink) -> "Operation":
        work: Any = self.work
        if isinstance(work, BothGradients):
            return replace(self, work=replace(work, of_inputs=replace(work.of_inputs, sink=sink)))
        return replace(self, work=replace(work, sink=sink), result=sink.target)
