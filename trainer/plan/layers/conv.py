from dataclasses import replace

from fusefleet.configs.graph import Conv, Convolving, Norm, Shape, Weighted
from fusefleet.kernels.convolution.layer import ConvProblem
from fusefleet.kernels.convolution.passes import BothGradients, Forward, InputGradient, WeightGradient
from fusefleet.kernels.convolution.shape import ConvShape, Extent
from fusefleet.kernels.leaves import PerChannel
from fusefleet.kernels.sinks import RESULT, Sink
from fusefleet.kernels.sources import Source, Tensor
from fusefleet.kernels.totals import AddUp, Merge
from fusefleet.trainer.plan.algebra import CHEAP, cost
from fusefleet.trainer.plan.builder import PlanBuilder
from fusefleet.trainer.plan.layers.norm import removes_bias
from fusefleet.trainer.plan.operations import Operation
from fusefleet.trainer.plan.storing import gradient_tensors


def forward(b: PlanBuilder, node: Conv) -> None:
    apply(b, node, layer_of(b, node, b.shape(node.inputs[0]), node.shape), b.values[node.inputs[0]])


def backward(b: PlanBuilder, node: Conv) -> None:
    dy, (before,) = b.gradient(node, gradient_tensors(node)), node.inputs
    dx = b.tensor(before) if b.flow.onward(node) else None
    differentiate(b, node, layer_of(b, node, b.shape(before), node.shape), b.values[before], dy, dx)
    if dx:
        b.add_stored_gradient(node, before, dx)


def layer_of(b: PlanBuilder, node: Convolving, x: Shape, y: Shape) -> ConvProblem:
    axes = list(map(Extent, x[1:], node.kernel, node.stride, node.padding, node.dilation))
    shape = ConvShape.over(axes, x[0], y[0], node.groups)
    instructions = cost(b.values[node.inputs[0]]) if isinstance(node, Conv) else 0
    # Only gradients may be less exact. A transposed conv's forward pass runs as an input gradient, so it is excluded.
    rough = b.setup.bf16 and isinstance(node, Conv)
    return ConvProblem(shape, node.algorithm, b.setup.bf16, instructions // 2 if instructions > CHEAP else 0, rough)


def biased_output(b: PlanBuilder, node: Weighted) -> Sink:
    if node.bias is None:
        return b.output(node.name)
    value = RESULT + PerChannel(b.parameter(node, node.bias))
    b.words[value] = node.name, "bias"
    return replace(b.output(node.name), value=value)


def apply(b: PlanBuilder, node: Weighted, layer: ConvProblem, x: Source) -> None:
    sink = biased_output(b, node)
    work = Forward(layer, x, b.parameters.buffers[node.weight], sink, b.take_update(node.weight))
    b.tasks.append(Operation(work, node.name, "forward", sink.target))


def differentiate(b: PlanBuilder, node: Weighted, layer: ConvProblem, x: Source, dy: Source, dx: Tensor | None) -> None:
    differentiate_bias(b, node, dy)
    inputs = InputGradient(layer, dy, b.parameters.buffers[node.weight], Sink(dx)) if dx else None
    if learning := b.learning(node.weight):
        weights = WeightGradient(layer, x, dy, learning[0])
        b.tasks.append(
            Operation(BothGradients(inputs, weights) if inputs else weights, node.name, "weight_gradient", *learning)
        )
    elif inputs:
        b.tasks.append(Operation(inputs, node.name, "backward", dx))


def differentiate_bias(b: PlanBuilder, node: Weighted, dy: Source) -> None:
    if not (learning := b.learning(node.bias)):
        return
    gradient, readers = learning[0], b.readers[node.name]
    if node.name not in b.outputs and all(isinstance(one, Norm) and removes_bias(b, one) for one in readers):
        b.tasks.append(Operation(AddUp(gradient.size, (), gradient), node.name, "weight_gradient", *learning))
    else:
        merge = Merge(tuple(b.sums(node, node.shape, dy, word="bias_grad")), gradient)
        b.tasks.append(Operation(merge, node.name, "weight_gradient", *learning))
