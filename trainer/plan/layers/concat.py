"""Each input is a slice of the output's channels. A layer that is stored anyway writes straight into its slice."""

from fusefleet.configs.graph import Concat
from fusefleet.trainer.plan.builder import Builder


def forward(b: Builder, node: Concat) -> None:
    b.values[node.name] = whole = b.joined(node)
    for name, part in b.slices(node, whole):
        if b.values[name] != part:
            b.store(b.values[name], node.name, part)


def backward(b: Builder, node: Concat) -> None:
    for name, part in b.slices(node, b.stored_gradient(node)):
        b.contribute(node, name, part)
