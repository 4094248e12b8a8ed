"""The kernels that make up each pass of a convolution, for a given choice."""

from dataclasses import dataclass, replace

from fusefleet.kernels.codegen.kernel import Buffer, Kernel
from fusefleet.kernels.conv.accumulators import Accumulators, Collect
from fusefleet.kernels.conv.choices import Machine, direct_choices, weight_choices, winograd_choices, within
from fusefleet.kernels.conv.direct import Direct
from fusefleet.kernels.conv.direct_weights import DirectWeights
from fusefleet.kernels.conv.geometry import Gather
from fusefleet.kernels.conv.packing import Pack, packed_buffer
from fusefleet.kernels.conv.shape import Choice, ConvShape
from fusefleet.kernels.conv.winograd import Correlation, Winograd, WinogradWeights
from fusefleet.kernels.sinks import Sink
from fusefleet.kernels.solver import Sgd
from fusefleet.kernels.sources import Source


@dataclass(frozen=True)
class Layer:
    shape: ConvShape
    algorithm: str = "auto"  # or direct, or winograd
    bf16: bool = False

    def __post_init__(self) -> None:
        if self.algorithm == "winograd" and not self.shape.suits_winograd:
            raise ValueError("Winograd needs a 3×3 kernel with stride 1 and dilation 1")

    @property
    def winograd_sizes(self) -> list[int]:
        """The values of m worth trying, the likeliest first."""
        shape = self.shape
        if self.algorithm == "direct" or not shape.suits_winograd:
            return []
        if self.algorithm == "auto" and min(shape.channels, shape.filters) < 8:  # the transforms would cost more
            return []
        return [2] if max(shape.output) <= 2 else [4, 2] if max(shape.output) <= 10 else [4]

    @property
    def reversed_padding(self) -> tuple[int, int]:
        return 2 - self.shape.padding[0][0], 2 - self.shape.padding[1][0]

    def choices(self, gather: Gather, machine: Machine) -> list[Choice]:
        winograd = [choice for m in self.winograd_sizes for choice in winograd_choices(gather, m, machine)]
        return self.combine(winograd, direct_choices(gather, machine, self.bf16))

    def combine(self, winograd: list[Choice], direct: list[Choice]) -> list[Choice]:
        """Winograd nearly always wins where it applies, so one direct choice is enough beside it."""
        return list(
            dict.fromkeys(winograd if self.algorithm == "winograd" else winograd + direct[: 1 if winograd else None])
        )


@dataclass(frozen=True)
class Forward:
    layer: Layer
    x: Source
    weights: Buffer
    sink: Sink
    update: Sgd | None = None

    name = "forward"

    def choices(self, machine: Machine) -> list[Choice]:
        return self.layer.choices(Gather.forward(self.layer.shape), machine)

    def kernels(self, choice: Choice, machine: Machine) -> list[Kernel]:
        shape = self.layer.shape
        gather = Gather.forward(shape)
        packed = packed_buffer(gather, choice, machine.isa.lanes)
        pack = Pack(shape, False, choice, self.weights, packed, self.layer.bf16, self.update)
        if choice.winograd:
            return [pack, Winograd(choice, (shape.padding[0][0], shape.padding[1][0]), self.x, packed, self.sink)]
        return [pack, Direct(gather, choice, self.x, packed, self.sink)]


@dataclass(frozen=True)
class InputGradient:
    layer: Layer
    dy: Source
    weights: Buffer
    sink: Sink

    name = "input_gradient"

    def choices(self, machine: Machine) -> list[Choice]:
        return self.layer.choices(Gather.backward(self.layer.shape), machine)

    def kernels(self, choice: Choice, machine: Machine, correlation: Correlation | None = None) -> list[Kernel]:
        gather = Gather.backward(self.layer.shape)
        packed = packed_buffer(gather, choice, machine.isa.lanes)
        pack = Pack(self.layer.shape, True, choice, self.weights, packed, self.layer.bf16)
        if choice.winograd:
            return [pack, Winograd(choice, self.layer.reversed_padding, self.dy, packed, self.sink, correlation)]
        return [pack, Direct(gather, choice, self.dy, packed, self.sink)]


@dataclass(frozen=True)
class WeightGradient:
    layer: Layer
    x: Source
    dy: Source
    gradient: Buffer

    name = "weight_gradient"

    def choices(self, machine: Machine) -> list[Choice]:
        layer = self.layer
        winograd = [choice for m in layer.winograd_sizes for choice in weight_choices(layer.shape, m, machine, False)]
        return layer.combine(winograd, weight_choices(layer.shape, 0, machine, layer.bf16))

    def kernels(self, choice: Choice, machine: Machine) -> list[Kernel]:
        layout = Accumulators(self.layer.shape, choice, machine.isa.lanes)
        sums = layout.buffer()
        collect = Collect(layout, sums, self.gradient)
        if choice.winograd:
            return [WinogradWeights(self.layer.reversed_padding, self.dy, Correlation(layout, self.x, sums)), collect]
        return [DirectWeights(layout, self.x, self.dy, sums), collect]


@dataclass(frozen=True)
class BothGradients:
    """Both in one Winograd kernel, where a thread's cache can hold the weights and their gradient together."""

    inputs: InputGradient
    weights: WeightGradient

    name = "both_gradients"

    @property
    def halves(self) -> tuple[WeightGradient, InputGradient]:
        return self.weights, self.inputs

    @property
    def layer(self) -> Layer:
        return self.inputs.layer

    def choices(self, machine: Machine) -> list[Choice]:
        shape, gather = self.layer.shape, Gather.backward(self.layer.shape)
        if shape.channels * shape.filters * 36 * 4 > machine.l2_bytes * 2 // 3:
            return []
        return [c for m in self.layer.winograd_sizes[:1] for c in winograd_choices(gather, m, machine, whole=True)]

    def kernels(self, choice: Choice, machine: Machine) -> list[Kernel]:
        inner = replace(within(self.layer.shape, choice, machine), splits=machine.threads)
        layout = Accumulators(self.layer.shape, inner, machine.isa.lanes)
        correlation = Correlation(layout, self.weights.x, layout.buffer())
        collect = Collect(layout, correlation.sums, self.weights.gradient)
        return [*self.inputs.kernels(choice, machine, correlation), collect]


Pass = Forward | InputGradient | WeightGradient | BothGradients
