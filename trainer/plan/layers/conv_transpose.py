"""A transposed conv is the conv from its output to its input, with the passes in each other's places."""

from dataclasses import replace

from fusefleet.configs.graph import ConvTranspose
from fusefleet.kernels.convolution.passes import Forward, InputGradient, WeightGradient
from fusefleet.trainer.plan.builder import Builder, Task
from fusefleet.trainer.plan.layers.conv import differentiate_bias, layer_of


def forward(b: Builder, node: ConvTranspose) -> None:
    sink = replace(b.output(node.name), bias=b.update(node, "bias") if node.bias else None)
    layer = layer_of(b, node, node.shape, b.shape(node.inputs[0]))
    work = InputGradient(layer, b.values[node.inputs[0]], b.update(node, "weight"), sink)
    b.tasks.append(Task(work, node.name, "forward", sink.target))


def backward(b: Builder, node: ConvTranspose) -> None:
    dy, (before,), name = b.gradient(node), node.inputs, f"{node.name}.weight"
    layer = layer_of(b, node, node.shape, b.shape(before))
    differentiate_bias(b, node, dy)
    if gradient := b.parameters.gradients.get(name):
        work = WeightGradient(layer, dy, b.values[before], gradient)
        b.tasks.append(Task(work, node.name, "weight_gradient", gradient, finishes=(name,)))
    if b.flow.onward(node):
        sink = b.contribution(before, dy)
        b.tasks.append(Task(Forward(layer, dy, b.parameters.buffers[name], sink), node.name, "backward", sink.target))
