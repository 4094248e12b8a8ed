import math

from fusefleet.configs.graph import ChannelPool
from fusefleet.kernels.leaves import Broadcast
from fusefleet.kernels.sinks import RESULT
from fusefleet.kernels.sources import select
from fusefleet.kernels.totals import AcrossChannels, Reduction
from fusefleet.trainer.plan.builder import PlanBuilder


def forward(b: PlanBuilder, node: ChannelPool) -> None:
    channels, y = b.shape(node.inputs[0])[0], b.tensor(node.name, "f32")
    if node.kind == "max":
        reduction = Reduction(x := b.stored(node.inputs[0]), y, largest=True)
        b.saved[node.name] = (x < Broadcast(y, y.height * y.width),)
    else:
        reduction = Reduction(b.values[node.inputs[0]], y, RESULT * (1 / channels))
    b.run(AcrossChannels(channels, (reduction,)), node.name, y)
    b.values[node.name] = y


def backward(b: PlanBuilder, node: ChannelPool) -> None:
    (before,), area = node.inputs, math.prod(node.shape[1:])
    channels, g = b.shape(before)[0], Broadcast(b.stored_gradient(node), area)
    if node.kind == "avg":
        b.add_gradient(node, before, g * (1 / channels))
        return
    (loses,), share = b.saved[node.name], b.tensor(node.name, "f32")
    b.run(AcrossChannels(channels, (Reduction(select(loses, 0, 1), share, g / RESULT),)), node.name, share)
    b.add_gradient(node, before, select(loses, 0, Broadcast(share, area)))
