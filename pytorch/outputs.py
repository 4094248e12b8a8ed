"""From what a module returns to the graph's outputs, which are always logits."""

from collections.abc import Mapping
from typing import Any

import torch

from fusefleet.configs import expressions as ex
from fusefleet.configs.errors import InputError
from fusefleet.configs.graph import Node, Output, Pointwise, Pool, Resize
from fusefleet.pytorch.builder import GraphBuilder
from fusefleet.pytorch.layout import Traced
from fusefleet.pytorch.values import Value

_TINY = 1e-30  # in place of a probability of 0


def named_tensors(returned: Any, ndim: int) -> dict[str, torch.Tensor]:
    """The tensors that a module returned, named by dict key or else by position. `ndim` is that of its input."""
    if isinstance(returned, Mapping):
        found = {str(key): one for key, one in returned.items() if isinstance(one, torch.Tensor)}
    else:
        is_stack = isinstance(returned, torch.Tensor) and returned.ndim == ndim + 1  # as in MONAI's deep supervision
        leaves = returned.unbind(1) if is_stack else torch.utils._pytree.tree_leaves(returned)
        found = {str(at): one for at, one in enumerate(one for one in leaves if isinstance(one, torch.Tensor))}
    if not found:
        raise InputError(f"the module returns a {type(returned).__name__}; it must return a tensor, or several")
    return found


def output_for(graph: GraphBuilder, name: str, value: Value, is_first: bool) -> Output:
    """A final softmax or sigmoid is removed, since the loss applies its own."""
    graph.path = ""
    node, is_sigmoid = graph.node(value), False
    if found := graph.logits_of.get(value.node.name):
        node, is_sigmoid = graph.node(Traced(found[1], value.index)), found[0] == "sigmoid"
    elif (kind := _activation_before_resize(graph, value.node)) in ("softmax", "sigmoid"):
        is_sigmoid = kind == "sigmoid"
        logits = ex.log(ex.clamp(ex.X, _TINY, None))
        logits = logits - ex.log(ex.clamp(1 - ex.X, _TINY, None)) if is_sigmoid else logits
        node = graph.add(Pointwise, [node], node.shape, function="logits", expression=logits)
    return Output(name=name, node=node.name, loss_weight=float(is_first), sigmoid=is_sigmoid)


def _activation_before_resize(graph: GraphBuilder, node: Node) -> str | None:
    """If this node only resizes or pools the result of a softmax or a sigmoid, the name of that function."""
    while isinstance(node, Resize | Pool):
        node = graph.nodes[node.inputs[0]]
    return graph.logits_of[node.name][0] if node.name in graph.logits_of else None
