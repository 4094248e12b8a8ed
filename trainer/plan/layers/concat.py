"""Each input is a slice of the output's channels. A layer that is stored anyway writes straight into its slice."""

from fusefleet.configs.graph import Concat
from fusefleet.kernels.sources import Joined, Source
from fusefleet.trainer.plan.algebra import CHEAP, cost, sliced
from fusefleet.trainer.plan.builder import PlanBuilder

# Limits on a gradient that is left unstored. Dropout's masks cannot be sliced, but always exceed the second.
_MOST_TENSORS, _MOST_INSTRUCTIONS = 5, 32


def forward(b: PlanBuilder, node: Concat) -> None:
    if b.stays_in_parts(node):
        b.values[node.name] = Joined(tuple(_cheap(b, name) for name in node.inputs))
        return
    b.values[node.name] = whole = b.joined(node)
    for name, part in b.slices(node, whole):
        if b.values[name] != part:
            b.store(b.values[name], node.name, part)


def _cheap(b: PlanBuilder, name: str) -> Source:
    value = b.values[name]
    return value if len(value.tensors) == 1 and cost(value) <= CHEAP else b.stored(name)


def backward(b: PlanBuilder, node: Concat) -> None:
    """Each channel goes to one input, so nothing is evaluated twice. A dense block stores only every few sums."""
    gradient = b.gradient(node, _MOST_TENSORS, _MOST_INSTRUCTIONS)
    for name, part in b.slices(node, b.tensor(node.name)):
        b.add_gradient(node, name, sliced(gradient, part.first, part.channels))
