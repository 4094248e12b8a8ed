"""Each input is a slice of the output's channels. A layer that feeds nothing else writes straight into its slice."""

from fusefleet.configs.graph import Concat
from fusefleet.kernels.elementwise import Copy
from fusefleet.kernels.sinks import Sink
from fusefleet.kernels.sources import Tensor
from fusefleet.trainer.plan.builder import Builder, Task


def forward(b: Builder, node: Concat) -> None:
    b.values[node.name] = whole = b.joined(node)
    for name, part in b.slices(node, whole):
        if b.values[name] != part:
            b.tasks.append(Task(Copy(b.values[name], Sink(part)), node.name, "forward", part))


def backward(b: Builder, node: Concat) -> None:
    whole = b.gradient(node)
    if not isinstance(whole, Tensor):
        source, whole = whole, b.tensor(node.name)
        b.tasks.append(Task(Copy(source, Sink(whole)), node.name, "backward", whole))
    for name, part in b.slices(node, whole):
        b.contribute(name, part)
