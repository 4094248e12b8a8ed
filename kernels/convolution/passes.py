"""What each pass of a convolution reads and writes. `lowering` turns a pass into kernels."""

from dataclasses import dataclass

from fusefleet.kernels.codegen.buffer import Buffer
from fusefleet.kernels.convolution.layer import ConvProblem
from fusefleet.kernels.sinks import Sink
from fusefleet.kernels.solver import Update
from fusefleet.kernels.sources import Source, Tensor


@dataclass(frozen=True)
class Forward:
    layer: ConvProblem
    x: Source
    weights: Buffer
    sink: Sink
    update: Update | None = None

    name = "forward"

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        """All that it reads or writes for each sample."""
        return self.x.tensors + self.sink.tensors


@dataclass(frozen=True)
class InputGradient:
    """Also the forward pass of a transposed conv."""

    layer: ConvProblem
    dy: Source
    weights: Buffer
    sink: Sink

    name = "input_gradient"

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return self.dy.tensors + self.sink.tensors


@dataclass(frozen=True)
class WeightGradient:
    layer: ConvProblem
    x: Source
    dy: Source
    gradient: Buffer

    name = "weight_gradient"

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return self.x.tensors + self.dy.tensors


@dataclass(frozen=True)
class BothGradients:
    """Both gradients from one kernel that reads `dy` once. Each thread needs a copy of the weights' gradient."""

    of_inputs: InputGradient
    of_weights: WeightGradient

    name = "both_gradients"

    @property
    def halves(self) -> tuple[WeightGradient, InputGradient]:
        return self.of_weights, self.of_inputs

    @property
    def layer(self) -> ConvProblem:
        return self.of_inputs.layer

    @property
    def weights(self) -> Buffer:
        return self.of_inputs.weights

    @property
    def sink(self) -> Sink:
        return self.of_inputs.sink

    @property
    def gradient(self) -> Buffer:
        return self.of_weights.gradient

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return tuple(dict.fromkeys(self.of_inputs.tensors + self.of_weights.tensors))


Pass = Forward | InputGradient | WeightGradient | BothGradients
