"""A transposed conv is the conv from its output to its input, with the passes in each other's places."""

from fusefleet.configs.graph import ConvTranspose
from fusefleet.kernels.convolution.passes import Forward, InputGradient, WeightGradient
from fusefleet.kernels.sinks import Sink
from fusefleet.trainer.plan.builder import PlanBuilder
from fusefleet.trainer.plan.layers.conv import biased_output, differentiate_bias, layer_of
from fusefleet.trainer.plan.operations import Operation


def forward(b: PlanBuilder, node: ConvTranspose) -> None:
    sink, layer = biased_output(b, node), layer_of(b, node, node.shape, b.shape(node.inputs[0]))
    work = InputGradient(layer, b.values[node.inputs[0]], b.parameter(node, node.weight), sink)
    b.tasks.append(Operation(work, node.name, "forward", sink.target))


def backward(b: PlanBuilder, node: ConvTranspose) -> None:
    dy, (before,) = b.gradient(node), node.inputs
    layer = layer_of(b, node, node.shape, b.shape(before))
    differentiate_bias(b, node, dy)
    if learning := b.learning(node.weight):
        work = WeightGradient(layer, dy, b.values[before], learning[0])
        b.tasks.append(Operation(work, node.name, "weight_gradient", *learning))
    if b.flow.onward(node):
        dx = b.tensor(before)
        b.tasks.append(
            Operation(Forward(layer, dy, b.parameters.buffers[node.weight], Sink(dx)), node.name, "backward", dx)
        )
        b.add_stored_gradient(node, before, dx)
