"""The layer graph: primitive layers in running order, each with the shape of its output."""

import math
from dataclasses import dataclass
from typing import Literal

Pair = tuple[int, int]  # (height, width)
Shape = tuple[int, int, int]  # (channels, height, width) of one sample


@dataclass(frozen=True, kw_only=True)
class Node:
    name: str  # unique, and the prefix of its tensors: NAME.weight
    inputs: tuple[str, ...]
    shape: Shape


@dataclass(frozen=True, kw_only=True)
class Input(Node):
    """The images. Its name is `input`."""


@dataclass(frozen=True, kw_only=True)
class Conv(Node):
    kernel: Pair
    stride: Pair
    padding: tuple[Pair, Pair]  # (low, high) for each axis
    dilation: Pair
    bias: bool
    algorithm: Literal["auto", "direct", "winograd"] = "auto"


@dataclass(frozen=True, kw_only=True)
class Linear(Node):
    bias: bool


@dataclass(frozen=True, kw_only=True)
class BatchNorm(Node):
    eps: float
    momentum: float


@dataclass(frozen=True, kw_only=True)
class Relu(Node):
    pass


@dataclass(frozen=True, kw_only=True)
class Add(Node):
    """The sum of two or more inputs of one shape."""


@dataclass(frozen=True, kw_only=True)
class Pool(Node):
    """Global average pooling is an `avg` pool whose kernel is the whole map. Padding counts in an average."""

    kind: Literal["max", "avg"]
    kernel: Pair
    stride: Pair
    padding: Pair


@dataclass(frozen=True)
class Graph:
    """The first node is the input, the last gives the logits, and every other one feeds a later one."""

    nodes: tuple[Node, ...]

    def __getitem__(self, name: str) -> Node:
        return {node.name: node for node in self.nodes}[name]


def tensor_shapes(graph: Graph) -> dict[str, tuple[int, ...]]:
    """The model's PyTorch state dict, as shapes."""
    nodes = {node.name: node for node in graph.nodes}
    tensors: dict[str, tuple[int, ...]] = {}
    for node in graph.nodes:
        channels = node.shape[0]
        if isinstance(node, Conv | Linear):
            source = nodes[node.inputs[0]].shape
            each = (source[0], *node.kernel) if isinstance(node, Conv) else (math.prod(source),)
            tensors[f"{node.name}.weight"] = (channels, *each)
            if node.bias:
                tensors[f"{node.name}.bias"] = (channels,)
        elif isinstance(node, BatchNorm):
            for part in ("weight", "bias", "running_mean", "running_var"):
                tensors[f"{node.name}.{part}"] = (channels,)
            tensors[f"{node.name}.num_batches_tracked"] = ()
    return tensors
