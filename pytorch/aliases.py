"""What an in-place operator does to the other views of its target's memory."""

import torch

from fusefleet.configs.graph import Concat
from fusefleet.pytorch.builder import GraphBuilder
from fusefleet.pytorch.layout import Traced, Unsupported, ravel
from fusefleet.pytorch.values import Value


def after_write(graph: GraphBuilder, view: torch.Tensor, old: Value, target: torch.Tensor, new: Value) -> Value:
    """The value of `view` after an in-place write. `old` was its value, `new` is `target`'s, and None is a constant."""
    addresses = torch.arange(target.untyped_storage().nbytes() // target.element_size())
    ours, theirs = (addresses.as_strided(one.shape, one.stride(), one.storage_offset()) for one in (view, target))
    written = torch.full(addresses.shape, -1, dtype=torch.int32)
    written[theirs] = new.index if isinstance(new, Traced) else 0
    index = written[ours]
    if (index < 0).all():
        return old
    if (index >= 0).all() and (new is None or isinstance(new, Traced)):
        return new and Traced(new.node, index)
    if not (isinstance(old, Traced) and isinstance(new, Traced) and old.node.shape[1:] == new.node.shape[1:]):
        raise Unsupported("it overwrites a part of a tensor")

    # The view now draws on two nodes, so it becomes a view of both together.
    first, (second, *size) = old.node.shape[0], new.node.shape
    both = graph.add(Concat, [old.node, new.node], (first + second, *size))

    def within_both(x: Traced, offset: int) -> torch.Tensor:
        sample, channel, *place = x.coordinates
        return ravel([sample, offset + channel, *place], both.shape)

    return Traced(both, torch.where(index < 0, within_both(old, 0), within_both(Traced(new.node, index), first)))
