from fusefleet.configs.graph import Relu
from fusefleet.kernels.sources import Rectified
from fusefleet.trainer.plan.builder import Builder


def forward(b: Builder, node: Relu) -> None:
    b.define(node, Rectified(b.values[node.inputs[0]], ceiling=node.ceiling))


def backward(b: Builder, node: Relu) -> None:
    b.contribute(node.inputs[0], b.gradient(node))
