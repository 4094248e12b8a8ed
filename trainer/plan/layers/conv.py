from dataclasses import replace

from fusefleet.configs.graph import Conv, Linear
from fusefleet.kernels.batch_norm import Merge
from fusefleet.kernels.conv.passes import BothGradients, Forward, InputGradient, Layer, WeightGradient
from fusefleet.kernels.conv.shape import ConvShape
from fusefleet.kernels.elementwise import Copy
from fusefleet.kernels.sinks import Sink
from fusefleet.kernels.sources import Source
from fusefleet.trainer.plan.builder import Builder, Task


def forward(b: Builder, node: Conv) -> None:
    apply(b, node, _layer(b, node), b.values[node.inputs[0]])


def backward(b: Builder, node: Conv) -> None:
    dy, (before,) = b.gradient(node), node.inputs
    sink = b.contribution(before, dy) if b.wants_gradient(before) else None
    differentiate(b, node, _layer(b, node), b.values[before], dy, sink)


def _layer(b: Builder, node: Conv) -> Layer:
    channels, height, width = b.graph[node.inputs[0]].shape
    shape = ConvShape((height, width), channels, node.shape[0], node.kernel, node.stride, node.padding, node.dilation)
    return Layer(shape, node.algorithm, b.setup.bf16)


def apply(b: Builder, node: Conv | Linear, layer: Layer, x: Source) -> None:
    sink = replace(b.output(node.name), bias=b.update(node, "bias") if node.bias else None)
    solver = b.parameters[name := f"{node.name}.weight"]
    work = Forward(layer, x, solver.weights, sink, solver if b.setup.training else None)
    b.tasks.append(Task(work, node.name, "forward", sink.target, updates=name if b.setup.training else None))


def differentiate(b: Builder, node: Conv | Linear, layer: Layer, x: Source, dy: Source, dx: Sink | None) -> None:
    if node.bias:
        name, filters = f"{node.name}.bias", layer.shape.filters
        partials, gradient = b.partials(1, filters), b.parameters[name].gradient
        b.tasks.append(Task(Copy(dy, Sink(dy.tensors[0], sums=partials, stored=False)), node.name, "backward"))
        merge = Merge(filters, partials, 1, (0,), gradient)
        b.tasks.append(Task(merge, node.name, "weight_gradient", gradient, finishes=(name,)))
    solver = b.parameters[name := f"{node.name}.weight"]
    weights = WeightGradient(layer, x, dy, solver.gradient)
    work = weights if dx is None else BothGradients(InputGradient(layer, dy, solver.weights, dx), weights)
    b.tasks.append(Task(work, node.name, "weight_gradient", solver.gradient, finishes=(name,)))
