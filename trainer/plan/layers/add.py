from fusefleet.configs.graph import Add
from fusefleet.kernels.sources import Sum
from fusefleet.trainer.plan.builder import Builder


def forward(b: Builder, node: Add) -> None:
    b.define(node, Sum(tuple(b.values[name] for name in node.inputs)))


def backward(b: Builder, node: Add) -> None:
    gradient = b.gradient(node)
    for name in node.inputs:
        b.contribute(name, gradient)
