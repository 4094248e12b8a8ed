"""A linear layer is a 1×1 conv on its input's values, taken as the channels of one pixel."""

import math

from fusefleet.configs.graph import Linear
from fusefleet.kernels.convolution.layer import ConvProblem
from fusefleet.kernels.convolution.shape import ConvShape
from fusefleet.kernels.sources import Tensor
from fusefleet.trainer.plan.builder import PlanBuilder
from fusefleet.trainer.plan.layers import conv


def forward(b: PlanBuilder, node: Linear) -> None:
    x = _flat(b.stored(node.inputs[0], dense=True))
    conv.apply(b, node, _layer(b, node, x), x)


def backward(b: PlanBuilder, node: Linear) -> None:
    dy, (before,) = b.gradient(node), node.inputs
    x, dx = _flat(b.stored(before, dense=True)), b.tensor(before)
    conv.differentiate(b, node, _layer(b, node, x), x, dy, _flat(dx) if b.flow.onward(node) else None)
    b.add_gradient(node, before, dx)


def _flat(tensor: Tensor) -> Tensor:
    return Tensor(tensor.buffer, 1, 1, math.prod(tensor.shape))


def _layer(b: PlanBuilder, node: Linear, x: Tensor) -> ConvProblem:
    return ConvProblem(ConvShape((1, 1), x.channels, node.shape[0], (1, 1)), "direct", b.setup.bf16)
