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
    frozen: bool = False  # its tensors get no gradient and no update
    stop_gradient: bool = False  # it learns, but its inputs get nothing from it
    lr_mult: tuple[float, float] = (1, 1)  # for a conv's or linear's weight; for biases and BN
    decay_mult: tuple[float, float] = (1, 1)


@dataclass(frozen=True, kw_only=True)
class Input(Node):
    """The images. Its name is `input`."""


@dataclass(frozen=True, kw_only=True)
class Convolving(Node):
    kernel: Pair
    stride: Pair
    padding: tuple[Pair, Pair]  # (low, high) for each axis
    dilation: Pair
    bias: bool
    groups: int = 1
    algorithm: Literal["auto", "direct", "winograd"] = "auto"


@dataclass(frozen=True, kw_only=True)
class Conv(Convolving):
    pass


@dataclass(frozen=True, kw_only=True)
class ConvTranspose(Convolving):
    """The input gradient of the conv that maps `shape` to its input's, so `shape` holds its output padding."""


@dataclass(frozen=True, kw_only=True)
class Linear(Node):
    bias: bool


@dataclass(frozen=True, kw_only=True)
class BatchNorm(Node):
    eps: float
    momentum: float
    debias: bool = False
    sync: bool | Literal["auto"] = "auto"
    fix_gamma: bool = False
    use_global_stats: bool = False  # true of a frozen one


@dataclass(frozen=True, kw_only=True)
class Relu(Node):
    ceiling: float | None = None  # 6 for relu6


@dataclass(frozen=True, kw_only=True)
class Dropout(Node):
    rate: float


@dataclass(frozen=True, kw_only=True)
class Concat(Node):
    """Two or more inputs of one size, joined along the channels."""


@dataclass(frozen=True, kw_only=True)
class Upsample(Node):
    """Bilinear is PyTorch's, without `align_corners`."""

    scale: Pair
    mode: Literal["nearest", "bilinear"]


@dataclass(frozen=True, kw_only=True)
class Frame(Node):
    """Pixel (i, j) is the input's (i × stride, j × stride), or 0 past its edge: a pad, a crop, or a BN's stride."""

    stride: Pair = (1, 1)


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
        if isinstance(node, Convolving | Linear):
            source = nodes[node.inputs[0]].shape
            if isinstance(node, Linear):
                tensors[f"{node.name}.weight"] = (channels, math.prod(source))
            else:
                first, second = (channels, source[0]) if isinstance(node, Conv) else (source[0], channels)
                tensors[f"{node.name}.weight"] = (first, second // node.groups, *node.kernel)
            if node.bias:
                tensors[f"{node.name}.bias"] = (channels,)
        elif isinstance(node, BatchNorm):
            for part in ("weight", "bias", "running_mean", "running_var"):
                tensors[f"{node.name}.{part}"] = (channels,)
            tensors[f"{node.name}.num_batches_tracked"] = ()
    return tensors
