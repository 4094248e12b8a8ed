"""The kernels that make up each pass of a convolution, for a given choice."""

from dataclasses import dataclass, replace
from typing import ClassVar

from fusefleet.kernels.codegen.kernel import Buffer, Kernel, describe
from fusefleet.kernels.convolution.accumulators import Accumulators, Collect
from fusefleet.kernels.convolution.bundles import Regroup, bundle_sizes, for_each_bundle, one_bundle
from fusefleet.kernels.convolution.choices import (
    Machine,
    depthwise_choices,
    direct_choices,
    weight_choices,
    winograd_choices,
    within,
)
from fusefleet.kernels.convolution.depthwise import MOST_TAPS, CollectDepthwise, Correlating, Depthwise, Filtering
from fusefleet.kernels.convolution.direct import Direct
from fusefleet.kernels.convolution.direct_weights import DirectWeights
from fusefleet.kernels.convolution.geometry import Gather
from fusefleet.kernels.convolution.layer import Layer
from fusefleet.kernels.convolution.packing import Pack, packed_buffer
from fusefleet.kernels.convolution.scheme import Scheme
from fusefleet.kernels.convolution.shape import Choice
from fusefleet.kernels.convolution.stems import StackPixels, StackWeights, is_stem, stacked
from fusefleet.kernels.convolution.winograd import Correlation, Winograd, WinogradWeights
from fusefleet.kernels.sinks import Sink
from fusefleet.kernels.solver import Update
from fusefleet.kernels.sources import Bundled, Source, Tensor, padded


class Pass:
    """A subclass says how it runs as a dense conv and as a depthwise one. Any other groups run as dense bundles."""

    name: ClassVar[str]
    layer: Layer

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        """All that it reads or writes for each sample."""
        raise NotImplementedError

    def choices(self, machine: Machine) -> list[Choice]:
        shape = self.layer.shape
        if shape.groups == 1:
            if is_stem(shape) and self.layer.algorithm == "auto" and (ways := self._stacked_choices(machine)):
                return [*(replace(choice, stacked=True) for choice in ways), self._dense_choices(machine)[0]]
            return self._dense_choices(machine)
        if shape.is_depthwise and shape.taps <= MOST_TAPS and self.layer.algorithm != "winograd":
            return depthwise_choices((Gather.forward if isinstance(self, Forward) else Gather.backward)(shape), machine)
        return [
            replace(choice, bundle=groups)
            for groups in bundle_sizes(shape, machine.isa.lanes)
            for choice in self._bundle(groups, Buffer(0), Buffer(0))._dense_choices(machine)[:1]
        ]

    def kernels(self, choice: Choice, machine: Machine) -> list[Kernel]:
        if choice.depthwise:
            return self._depthwise(choice, machine)
        if not choice.bundle:
            return (self._stacked if choice.stacked else self._dense)(choice, machine)
        shape = self.layer.shape
        count, size = shape.groups // choice.bundle, one_bundle(shape, choice.bundle).weights
        weights, gradient = Buffer(size), Buffer(size)
        wider = {weights: Buffer(count * size), gradient: Buffer(count * size)}
        one = self._bundle(choice.bundle, weights, gradient)._dense(choice, machine)
        kernels = for_each_bundle(one, count, describe(self)[1], wider)
        if isinstance(self, Forward | InputGradient | BothGradients):
            kernels.insert(0, Regroup(shape, choice.bundle, self.weights, wider[weights], to_dense=True))
        if isinstance(self, WeightGradient | BothGradients):
            kernels.append(Regroup(shape, choice.bundle, self.gradient, wider[gradient], to_dense=False))
        return [self.update, *kernels] if isinstance(self, Forward) and self.update else kernels

    def _bundle_layer(self, groups: int) -> Layer:
        return replace(self.layer, shape=one_bundle(self.layer.shape, groups))

    def _bundle(self, groups: int, weights: Buffer, gradient: Buffer) -> "Pass":
        """The dense pass of one bundle, on these dense weights or into this dense gradient."""
        raise NotImplementedError

    def _dense_choices(self, machine: Machine) -> list[Choice]:
        raise NotImplementedError

    def _dense(self, choice: Choice, machine: Machine) -> list[Kernel]:
        raise NotImplementedError

    def _depthwise(self, choice: Choice, machine: Machine) -> list[Kernel]:
        raise NotImplementedError

    def _stacked_choices(self, machine: Machine) -> list[Choice]:
        return []

    def _stacked(self, choice: Choice, machine: Machine) -> list[Kernel]:
        raise NotImplementedError

    def _stack(self, x: Source, machine: Machine) -> tuple[StackPixels, Layer, Buffer]:
        """A stem's stacked input, the layer that reads it, and room for its weights or their gradient."""
        shape = stacked(self.layer.shape)
        pixels = StackPixels(self.layer.shape, x, Tensor.new(machine.batch, *shape.size, shape.channels))
        return pixels, replace(self.layer, shape=shape), Buffer(shape.weights)


@dataclass(frozen=True)
class Forward(Pass):
    layer: Layer
    x: Source
    weights: Buffer
    sink: Sink
    update: Update | None = None

    name = "forward"

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return self.x.tensors + self.sink.tensors

    def _bundle(self, groups: int, weights: Buffer, gradient: Buffer) -> "Forward":
        layer = self._bundle_layer(groups)
        return Forward(
            layer, Bundled(self.x, layer.shape.channels), weights, replace(self.sink, bundle=layer.shape.filters)
        )

    def _dense_choices(self, machine: Machine) -> list[Choice]:
        return _gathering_choices(self.layer, False, machine)

    def _dense(self, choice: Choice, machine: Machine) -> list[Kernel]:
        shape = self.layer.shape
        packed = packed_buffer(shape, False, choice, machine.isa.lanes)
        pack = Pack(shape, False, choice, self.weights, packed, self.layer.bf16, self.update)
        if choice.winograd:
            return [pack, Winograd(Scheme(shape, choice.winograd), choice, self.x, packed, self.sink)]
        return [pack, Direct(Gather.forward(shape), choice, self.x, packed, self.sink)]

    def _depthwise(self, choice: Choice, machine: Machine) -> list[Kernel]:
        kernel = Depthwise(self.layer.shape, False, choice, self.x, Filtering(self.weights, self.layer.bf16, self.sink))
        return [self.update, kernel] if self.update else [kernel]

    def _stacked_choices(self, machine: Machine) -> list[Choice]:
        return winograd_choices(Scheme(stacked(self.layer.shape), 4), machine)

    def _stacked(self, choice: Choice, machine: Machine) -> list[Kernel]:
        pixels, layer, weights = self._stack(self.x, machine)
        kernels: list[Kernel] = [StackWeights(self.layer.shape, self.weights, weights, to_stacked=True), pixels]
        kernels += Forward(layer, pixels.target, weights, self.sink)._dense(choice, machine)
        return [self.update, *kernels] if self.update else kernels


@dataclass(frozen=True)
class InputGradient(Pass):
    """Also the forward pass of a transposed conv."""

    layer: Layer
    dy: Source
    weights: Buffer
    sink: Sink

    name = "input_gradient"

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return self.dy.tensors + self.sink.tensors

    def _bundle(self, groups: int, weights: Buffer, gradient: Buffer) -> "InputGradient":
        layer = self._bundle_layer(groups)
        return InputGradient(
            layer, Bundled(self.dy, layer.shape.filters), weights, replace(self.sink, bundle=layer.shape.channels)
        )

    def _dense_choices(self, machine: Machine) -> list[Choice]:
        return _gathering_choices(self.layer, True, machine)

    def _dense(self, choice: Choice, machine: Machine, correlation: Correlation | None = None) -> list[Kernel]:
        shape = self.layer.shape
        packed = packed_buffer(shape, True, choice, machine.isa.lanes)
        pack = Pack(shape, True, choice, self.weights, packed, self.layer.bf16)
        if choice.winograd:
            scheme = Scheme(shape, choice.winograd, backward=True)
            return [pack, Winograd(scheme, choice, self.dy, packed, self.sink, correlation)]
        return [pack, Direct(Gather.backward(shape), choice, self.dy, packed, self.sink)]

    @property
    def filtering(self) -> Filtering:
        return Filtering(self.weights, self.layer.bf16, self.sink)

    def _depthwise(self, choice: Choice, machine: Machine) -> list[Kernel]:
        return [Depthwise(self.layer.shape, True, choice, self.dy, self.filtering)]


@dataclass(frozen=True)
class WeightGradient(Pass):
    layer: Layer
    x: Source
    dy: Source
    gradient: Buffer

    name = "weight_gradient"

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return self.x.tensors + self.dy.tensors

    def _bundle(self, groups: int, weights: Buffer, gradient: Buffer) -> "WeightGradient":
        layer = self._bundle_layer(groups)
        return WeightGradient(
            layer, Bundled(self.x, layer.shape.channels), Bundled(self.dy, layer.shape.filters), gradient
        )

    def _dense_choices(self, machine: Machine) -> list[Choice]:
        shape, bf16 = self.layer.shape, self.layer.bf16
        return self.layer.choices(
            lambda m: weight_choices(shape, m, machine, False), weight_choices(shape, 0, machine, bf16)
        )

    def _dense(self, choice: Choice, machine: Machine) -> list[Kernel]:
        layout = Accumulators(self.layer.shape, choice, machine.isa.lanes)
        sums = layout.buffer()
        collect = Collect(layout, sums, self.gradient)
        if choice.winograd:
            return [WinogradWeights(self.dy, Correlation(layout, self.x, sums)), collect]
        return [DirectWeights(layout, self.x, self.dy, sums), collect]

    def _depthwise(self, choice: Choice, machine: Machine, filtering: Filtering | None = None) -> list[Kernel]:
        shape = self.layer.shape
        sums = Buffer(machine.threads * shape.taps * padded(shape.channels), "f64")
        kernel = Depthwise(shape, True, choice, self.dy, filtering, Correlating(self.x, sums))
        return [kernel, CollectDepthwise(shape, sums, self.gradient)]

    def _stacked_choices(self, machine: Machine) -> list[Choice]:
        return weight_choices(stacked(self.layer.shape), 4, machine, False)

    def _stacked(self, choice: Choice, machine: Machine) -> list[Kernel]:
        pixels, layer, gradient = self._stack(self.x, machine)
        kernels = WeightGradient(layer, pixels.target, self.dy, gradient)._dense(choice, machine)
        return [pixels, *kernels, StackWeights(self.layer.shape, self.gradient, gradient, to_stacked=False)]


@dataclass(frozen=True)
class BothGradients(Pass):
    """Both in one kernel that reads `dy` once, where a thread's cache can hold the weights and their gradient."""

    of_inputs: InputGradient
    of_weights: WeightGradient

    name = "both_gradients"

    @property
    def halves(self) -> tuple[WeightGradient, InputGradient]:
        return self.of_weights, self.of_inputs

    @property
    def layer(self) -> Layer:  # type: ignore[override]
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

    def _bundle(self, groups: int, weights: Buffer, gradient: Buffer) -> "BothGradients":
        return BothGradients(
            self.of_inputs._bundle(groups, weights, gradient), self.of_weights._bundle(groups, weights, gradient)
        )

    def _dense_choices(self, machine: Machine) -> list[Choice]:
        shape, sizes = self.layer.shape, self.layer.winograd_sizes
        if not sizes or shape.stride != (1, 1):
            return []
        scheme = Scheme(shape, sizes[0], backward=True)
        fits = shape.channels * shape.filters * scheme.points * 4 <= machine.l2_bytes * 2 // 3
        return winograd_choices(scheme, machine, whole=True) if fits else []

    def _dense(self, choice: Choice, machine: Machine) -> list[Kernel]:
        inner = replace(within(self.layer.shape, choice, machine), splits=machine.threads)
        layout = Accumulators(self.layer.shape, inner, machine.isa.lanes, backward=True)
        correlation = Correlation(layout, self.of_weights.x, layout.buffer())
        collect = Collect(layout, correlation.sums, self.gradient)
        return [*self.of_inputs._dense(choice, machine, correlation), collect]

    def _depthwise(self, choice: Choice, machine: Machine) -> list[Kernel]:
        return self.of_weights._depthwise(choice, machine, self.of_inputs.filtering)


def _gathering_choices(layer: Layer, backward: bool, machine: Machine) -> list[Choice]:
    direct = direct_choices((Gather.backward if backward else Gather.forward)(layer.shape), machine, layer.bf16)
    return layer.choices(lambda m: winograd_choices(Scheme(layer.shape, m, backward), machine), direct)
