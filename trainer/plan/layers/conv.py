from dataclasses import replace

from fusefleet.configs.graph import Conv, Convolving, Linear, Node, Shape
from fusefleet.kernels.convolution.layer import Layer
from fusefleet.kernels.convolution.passes import BothGradients, Forward, InputGradient, WeightGradient
from fusefleet.kernels.convolution.shape import ConvShape
from fusefleet.kernels.elementwise import Copy
from fusefleet.kernels.normalisation import Merge
from fusefleet.kernels.sinks import Sink
from fusefleet.kernels.sources import Source
from fusefleet.trainer.plan.builder import Builder, Task


def forward(b: Builder, node: Conv) -> None:
    apply(b, node, layer_of(b, node, b.shape(node.inputs[0]), node.shape), b.values[node.inputs[0]])


def backward(b: Builder, node: Conv) -> None:
    dy, (before,) = b.gradient(node), node.inputs
    sink = b.contribution(before, dy) if b.flow.onward(node) else None
    differentiate(b, node, layer_of(b, node, b.shape(before), node.shape), b.values[before], dy, sink)


def layer_of(b: Builder, node: Convolving, x: Shape, y: Shape) -> Layer:
    shape = ConvShape(x[1:], x[0], y[0], node.kernel, node.stride, node.padding, node.dilation, node.groups)
    return Layer(shape, node.algorithm, b.setup.bf16)


def apply(b: Builder, node: Conv | Linear, layer: Layer, x: Source) -> None:
    sink = replace(b.output(node.name), bias=b.update(node, "bias") if node.bias else None)
    name = f"{node.name}.weight"
    work = Forward(layer, x, b.parameters.buffers[name], sink, b.updates.get(name))
    b.tasks.append(Task(work, node.name, "forward", sink.target))


def differentiate(b: Builder, node: Conv | Linear, layer: Layer, x: Source, dy: Source, dx: Sink | None) -> None:
    differentiate_bias(b, node, dy)
    name = f"{node.name}.weight"
    inputs = InputGradient(layer, dy, b.parameters.buffers[name], dx) if dx else None
    if gradient := b.parameters.gradients.get(name):
        weights = WeightGradient(layer, x, dy, gradient)
        work = BothGradients(inputs, weights) if inputs else weights
        b.tasks.append(Task(work, node.name, "weight_gradient", gradient, finishes=(name,)))
    elif inputs:
        b.tasks.append(Task(inputs, node.name, "backward", inputs.sink.target))


def differentiate_bias(b: Builder, node: Node, dy: Source) -> None:
    if gradient := b.parameters.gradients.get(name := f"{node.name}.bias"):
        filters = node.shape[0]
        partials = b.partials(1, filters)
        b.tasks.append(Task(Copy(dy, Sink(dy.tensors[0], sums=partials, stored=False)), node.name, "backward"))
        merge = Merge(filters, partials, 1, (0,), gradient)
        b.tasks.append(Task(merge, node.name, "weight_gradient", gradient, finishes=(name,)))
