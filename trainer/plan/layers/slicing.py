"""A slice of channels is a view, of a tensor or of an expression."""

from fusefleet.configs.graph import Slice
from fusefleet.trainer.plan.algebra import can_slice, sliced
from fusefleet.trainer.plan.builder import PlanBuilder


def forward(b: PlanBuilder, node: Slice) -> None:
    whole = b.values[node.inputs[0]]
    value = sliced(whole if can_slice(whole) else b.stored(node.inputs[0]), node.first, node.shape[0])
    if whole in b.finite:
        b.finite.add(value)
    b.define(node, value, "slice")


def backward(b: PlanBuilder, node: Slice) -> None:
    b.add_channel_gradient(node.inputs[0], range(node.first, node.first + node.shape[0]), b.gradient(node))
