"""The layer graph: primitive layers in running order, a table of their tensors, and named outputs.

It is plain data. pydantic turns it into JSON and back, and tells the nodes apart by their `op`.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Annotated, Literal

from pydantic import Field

from fusefleet.configs.expressions import Expression

Pair = tuple[int, int]  # (height, width)
PerAxis = tuple[int, ...]  # (height, width), or in a graph of volumes (depth, height, width)
Shape = tuple[int, ...]  # of one sample: its channels, then its size. All of a graph's nodes have the same axes.

CONSTANT = "fusefleet.constant."  # the prefix of tensors that are not in the converted module's state dict


@dataclass(frozen=True, kw_only=True)
class Parameter:
    """A tensor of the state dict. Any number of nodes may name it, and one that none names is kept as it is."""

    name: str
    shape: tuple[int, ...]  # PyTorch's; a node reads the same values, in the same order, in the shape that it needs
    dtype: Literal["float32", "int64"] = "float32"
    frozen: bool = False  # it gets no gradient and no update; true of running statistics and other buffers
    lr_mult: float = 1
    decay_mult: float = 1
    aliases: tuple[str, ...] = ()  # the state dict's other names for a tied tensor


@dataclass(frozen=True, kw_only=True)
class Node:
    name: str  # unique
    inputs: tuple[str, ...]  # earlier nodes; exactly one, unless its class says otherwise
    shape: Shape
    stop_gradient: bool = False  # the node learns, but passes no gradient to its inputs

    @property
    def parameters(self) -> tuple[str, ...]:
        """The rows of the table that it reads, apart from running statistics."""
        return ()

    @property
    def rows(self) -> tuple[str, ...]:
        """All the rows of the table that it names."""
        running = self.running if isinstance(self, Norm) else None
        statistics = (running.mean, running.variance, running.count) if running else ()
        return (*self.parameters, *filter(None, statistics))


@dataclass(frozen=True, kw_only=True)
class Input(Node):
    """The images. Its name is `input`, and it has no inputs."""

    op: Literal["input"] = "input"


@dataclass(frozen=True, kw_only=True)
class Weighted(Node):
    weight: str
    bias: str | None = None

    @property
    def parameters(self) -> tuple[str, ...]:
        return (self.weight, self.bias) if self.bias else (self.weight,)


@dataclass(frozen=True, kw_only=True)
class Convolving(Weighted):
    kernel: PerAxis
    stride: PerAxis = (1, 1)
    padding: tuple[Pair, ...] = ((0, 0), (0, 0))  # zeros, (low, high) for each axis; a `Frame` pads in other ways
    dilation: PerAxis = (1, 1)
    groups: int = 1
    algorithm: Literal["auto", "direct", "winograd"] = "auto"


@dataclass(frozen=True, kw_only=True)
class Conv(Convolving):
    """With a 1×1 kernel, it is also a linear layer on each pixel."""

    op: Literal["conv"] = "conv"


@dataclass(frozen=True, kw_only=True)
class ConvTranspose(Convolving):
    """The input gradient of the conv that maps `shape` to its input's, so `shape` holds its output padding."""

    op: Literal["conv_transpose"] = "conv_transpose"


@dataclass(frozen=True, kw_only=True)
class Linear(Weighted):
    """Flattens its input in the order of channels, planes, rows and columns. Its output is a single pixel."""

    op: Literal["linear"] = "linear"


@dataclass(frozen=True, kw_only=True)
class Pointwise(Node):
    """An expression of one or more inputs.

    Each input has the node's channels or only one, and the node's pixels or only one. A single one is broadcast.
    """

    op: Literal["pointwise"] = "pointwise"
    function: str  # what reports call it, such as `relu`, `add` or `dropout`; it has no effect on the values
    expression: Expression

    @property
    def parameters(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(term.name for term in self.expression.terms() if term.op == "parameter"))


@dataclass(frozen=True, kw_only=True)
class RunningTensors:
    """The rows of the table that hold a batch norm's running statistics, and how they move."""

    mean: str
    variance: str
    count: str | None = None  # `num_batches_tracked`
    momentum: float = 0.1
    debias: bool = False  # with a momentum of 0, this is the plain average: PyTorch's `momentum=None`


@dataclass(frozen=True, kw_only=True)
class Norm(Node):
    """(x − mean) / √(variance + eps) × weight + bias, with a weight and a bias for each channel.

    | `over`   | one mean and variance for each | in PyTorch                                                  |
    |----------|--------------------------------|-------------------------------------------------------------|
    | `batch`  | channel                        | batch norm                                                  |
    | `sample` | sample and group of channels   | group norm; with a group for each channel, instance norm    |
    | `pixel`  | sample and pixel               | layer norm of the channels                                  |
    """

    op: Literal["norm"] = "norm"
    over: Literal["batch", "sample", "pixel"] = "batch"
    groups: int = 1  # only for `over="sample"`; it must divide the channels
    eps: float
    weight: str | None = None
    bias: str | None = None
    running: RunningTensors | None = None  # only for `over="batch"`; if None, inference uses batch statistics
    use_global_stats: bool = False  # training uses the running statistics too, and leaves them as they are
    sync: bool | Literal["auto"] = "auto"
    fix_gamma: bool = False  # its weight is kept at 1

    @property
    def parameters(self) -> tuple[str, ...]:
        return tuple(name for name in (self.weight, self.bias) if name)


@dataclass(frozen=True, kw_only=True)
class Concat(Node):
    """Two or more inputs of one size, joined along the channels."""

    op: Literal["concat"] = "concat"


@dataclass(frozen=True, kw_only=True)
class Slice(Node):
    """As many of its input's channels as its shape has, from `first` on."""

    op: Literal["slice"] = "slice"
    first: int


@dataclass(frozen=True, kw_only=True)
class Rearrange(Node):
    """`x.reshape(view).permute(order).reshape(shape)` of each sample, as PyTorch lays it out.

    It is a flatten, a channel shuffle, a pixel shuffle or a transpose.
    """

    op: Literal["rearrange"] = "rearrange"
    view: tuple[int, ...]
    order: tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class Resize(Node):
    """PyTorch's `interpolate`, to the size in its shape. The mode `area` is adaptive average pooling.

    Of a volume, `bilinear` is trilinear, and there is no `bicubic`.
    """

    op: Literal["resize"] = "resize"
    mode: Literal["nearest", "nearest-exact", "bilinear", "bicubic", "area"]
    align_corners: bool = False
    scale: tuple[float, ...] | None = None  # a `scale_factor`, which PyTorch uses in place of the sizes' ratio


@dataclass(frozen=True, kw_only=True)
class Frame(Node):
    """Along each axis, pixel i is the input's i × stride + start: a pad, a crop, or a stride."""

    op: Literal["frame"] = "frame"
    stride: PerAxis = (1, 1)
    start: PerAxis = (0, 0)  # negative to pad
    outside: Literal["zeros", "reflect", "replicate", "circular"] = "zeros"  # what lies past the input's edges

    def picks(self, axis: int, size: int) -> list[int]:
        """For each output pixel along an axis, its index among the input's `size` pixels, or -1 for a zero."""
        places = (self.start[axis] + at * self.stride[axis] for at in range(self.shape[1 + axis]))
        if self.outside == "reflect":
            return [size - 1 - abs(size - 1 - abs(at)) for at in places]
        if self.outside == "replicate":
            return [min(max(at, 0), size - 1) for at in places]
        return [at % size if self.outside == "circular" or 0 <= at < size else -1 for at in places]


@dataclass(frozen=True, kw_only=True)
class Pool(Node):
    """Global average pooling is an `avg` pool whose kernel is the whole map.

    Its shape says how many windows there are, so with `ceil_mode` the last one reaches past the padding. Every window
    covers some of the input. Padding never wins a max, and what is past the padding never counts in an average.
    """

    op: Literal["pool"] = "pool"
    kind: Literal["max", "avg"]
    kernel: PerAxis
    stride: PerAxis
    padding: tuple[Pair, ...] = ((0, 0), (0, 0))  # (low, high) for each axis
    count_padding: bool = True


@dataclass(frozen=True, kw_only=True)
class AdaptiveMaxPool(Node):
    op: Literal["adaptive_max_pool"] = "adaptive_max_pool"


@dataclass(frozen=True, kw_only=True)
class ChannelPool(Node):
    """The mean or the maximum over each pixel's channels. Equal maxima share the gradient, as in `amax`."""

    op: Literal["channel_pool"] = "channel_pool"
    kind: Literal["max", "avg"]


AnyNode = (
    Input
    | Conv
    | ConvTranspose
    | Linear
    | Pointwise
    | Norm
    | Concat
    | Slice
    | Rearrange
    | Resize
    | Frame
    | Pool
    | AdaptiveMaxPool
    | ChannelPool
)


@dataclass(frozen=True, kw_only=True)
class Output:
    name: str
    node: str
    loss_weight: float = 1  # with 0, no loss applies to it
    sigmoid: bool = False  # each class is scored by its own sigmoid, and not by a softmax of them all


@dataclass(frozen=True)
class Graph:
    """The first node is the input, and every node is an output or feeds a later one."""

    nodes: tuple[Annotated[AnyNode, Field(discriminator="op")], ...]
    parameters: tuple[Parameter, ...]  # the whole state dict
    outputs: tuple[Output, ...]  # the first is the prediction

    def __getitem__(self, name: str) -> AnyNode:
        return self._by_name[name]

    @property
    def logits(self) -> AnyNode:
        return self[self.outputs[0].node]

    @cached_property
    def table(self) -> dict[str, Parameter]:
        return {parameter.name: parameter for parameter in self.parameters}

    @cached_property
    def _by_name(self) -> dict[str, AnyNode]:
        return {node.name: node for node in self.nodes}


def single_pixel(shape: Shape) -> PerAxis:
    """A size of 1 along each of this shape's spatial axes."""
    return (1,) * (len(shape) - 1)


def pruned(graph: Graph) -> Graph:
    """The graph without the nodes that lead to none of its outputs."""
    needed = {"input", *(output.node for output in graph.outputs)}
    for node in reversed(graph.nodes):
        needed.update(node.inputs if node.name in needed else ())
    return replace(graph, nodes=tuple(node for node in graph.nodes if node.name in needed))


def tensor_shapes(graph: Graph) -> dict[str, tuple[int, ...]]:
    """The model's PyTorch state dict, as shapes."""
    return {parameter.name: parameter.shape for parameter in graph.parameters}


def rows_for(node: Node, source: Shape) -> list[Parameter]:
    """The rows that a node needs, in their usual shapes. `source` is the shape of its first input."""
    channels = node.shape[0]
    shapes: dict[str, tuple[int, ...]] = dict.fromkeys(node.parameters, (channels,))
    if isinstance(node, Linear):
        shapes[node.weight] = (channels, math.prod(source))
    elif isinstance(node, Convolving):
        first, second = (channels, source[0]) if isinstance(node, Conv) else (source[0], channels)
        shapes[node.weight] = (first, second // node.groups, *node.kernel)
    rows = [Parameter(name=name, shape=shape) for name, shape in shapes.items()]
    if isinstance(node, Norm) and (running := node.running):
        rows += [Parameter(name=name, shape=(channels,), frozen=True) for name in (running.mean, running.variance)]
        rows += [Parameter(name=running.count, shape=(), dtype="int64", frozen=True)] if running.count else []
    return rows
