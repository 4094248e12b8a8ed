"""From a spec's layers to the graph of primitive nodes, with every shape inferred and checked."""

import math
from collections.abc import Iterator, Mapping

from fusefleet.configs import ops
from fusefleet.configs.errors import InputError
from fusefleet.configs.fields import suggest
from fusefleet.configs.graph import (
    Add,
    BatchNorm,
    Conv,
    Graph,
    Input,
    Linear,
    Node,
    Pair,
    Pool,
    Relu,
    Shape,
    tensor_shapes,
)
from fusefleet.configs.models import builtin_layers
from fusefleet.configs.sections.model import BatchNormSpec, ModelSpec

MAX_ELEMENTS = 2**31 - 1  # in one sample's activation, and in all of a model's tensors together


def build_graph(model: ModelSpec, input_shape: Shape, classes: int) -> Graph:
    """`input_shape` is one image's (channels, height, width)."""
    image = Input(name="input", inputs=(), shape=input_shape)
    nodes: dict[str, Node] = {"input": image}
    outputs: dict[str, Node] = {"input": image}  # by layer name; a conv_bn's is the last of its nodes
    above = "input"
    for layer in model.layers or builtin_layers(str(model.arch)):
        try:
            if layer.name in outputs:
                raise InputError("this name is taken; give each layer its own")
            sources = [_find(name, outputs) for name in ((above,) if layer.inputs is None else layer.inputs)]
            for node in _lower(layer, sources, outputs, model.batch_norm, classes):
                if node.name in nodes:
                    raise InputError(f"`{node.name}` is also the name of a part of a conv_bn; rename one of the two")
                if math.prod(node.shape) > MAX_ELEMENTS:
                    raise InputError(f"its output of {_show(node.shape)} is over the limit of {MAX_ELEMENTS:,} values")
                nodes[node.name] = outputs[layer.name] = node
        except InputError as error:
            raise InputError(f"layer `{layer.name}` ({layer.op}): {error}") from None
        above = layer.name
    graph = Graph(tuple(nodes.values()))
    _check_whole(graph, outputs, classes)
    return graph


def _find(name: str, outputs: Mapping[str, Node]) -> Node:
    if name not in outputs:
        raise InputError(f"no layer above it is called `{name}`; {suggest(name, outputs)}")
    return outputs[name]


def _lower(
    layer: ops.Layer, sources: list[Node], outputs: Mapping[str, Node], defaults: BatchNormSpec, classes: int
) -> Iterator[Node]:
    if isinstance(layer, ops.AddLayer):
        yield _add(layer.name, sources)
        return
    if len(sources) != 1:
        raise InputError(f"it takes one input, not {len(sources)}")
    x = sources[0]
    match layer:
        case ops.ConvLayer():
            yield _conv(layer.name, layer, x, classes, bias=layer.bias)
        case ops.BatchNormLayer():
            yield _batch_norm(layer.name, layer, x, defaults)
        case ops.ConvBnLayer():
            yield (x := _conv(f"{layer.name}.conv", layer, x, classes, bias=False))
            yield (x := _batch_norm(f"{layer.name}.bn", layer, x, defaults))
            if layer.residual is not None:
                yield (x := _add(f"{layer.name}.add", [x, _find(layer.residual, outputs)]))
            if layer.relu:
                yield Relu(name=f"{layer.name}.relu", inputs=(x.name,), shape=x.shape)
        case ops.ReluLayer():
            yield Relu(name=layer.name, inputs=(x.name,), shape=x.shape)
        case ops.PoolLayer():
            yield _pool(layer, x)
        case ops.GlobalAvgPoolLayer():
            size, shape = x.shape[1:], (x.shape[0], 1, 1)
            yield Pool(
                name=layer.name, inputs=(x.name,), shape=shape, kind="avg", kernel=size, stride=size, padding=(0, 0)
            )
        case ops.LinearLayer():
            features = classes if layer.features == "classes" else layer.features
            yield Linear(name=layer.name, inputs=(x.name,), shape=(features, 1, 1), bias=layer.bias)


def _conv(name: str, layer: ops.ConvLayer | ops.ConvBnLayer, x: Node, classes: int, *, bias: bool) -> Conv:
    reach = (layer.dilation[0] * (layer.kernel[0] - 1) + 1, layer.dilation[1] * (layer.kernel[1] - 1) + 1)

    def pad(axis: int) -> Pair:
        if layer.padding == "same":
            size, stride = x.shape[1 + axis], layer.stride[axis]
            total = max((math.ceil(size / stride) - 1) * stride + reach[axis] - size, 0)
            return total // 2, total - total // 2
        given = layer.padding[axis]
        return (given, given) if isinstance(given, int) else given

    padding = (pad(0), pad(1))
    suits_winograd = layer.kernel == (3, 3) and layer.stride == layer.dilation == (1, 1) and max(*pad(0), *pad(1)) <= 2
    if layer.algorithm == "winograd" and not suits_winograd:
        raise InputError("winograd needs a 3×3 kernel, stride 1, dilation 1 and padding of at most 2; use `auto`")
    return Conv(
        name=name,
        inputs=(x.name,),
        shape=(classes if layer.filters == "classes" else layer.filters, *_slide(x, reach, layer.stride, padding)),
        kernel=layer.kernel,
        stride=layer.stride,
        padding=padding,
        dilation=layer.dilation,
        bias=bias,
        algorithm=layer.algorithm,
    )


def _pool(layer: ops.PoolLayer, x: Node) -> Pool:
    rows, columns = layer.padding
    return Pool(
        name=layer.name,
        inputs=(x.name,),
        shape=(x.shape[0], *_slide(x, layer.kernel, layer.stride, ((rows, rows), (columns, columns)))),
        kind="max" if layer.op == "max_pool" else "avg",
        kernel=layer.kernel,
        stride=layer.stride,
        padding=layer.padding,
    )


def _slide(x: Node, window: Pair, stride: Pair, padding: tuple[Pair, Pair]) -> Pair:
    """The number of places that a window takes along each axis of `x`."""
    height, width = x.shape[1] + sum(padding[0]), x.shape[2] + sum(padding[1])
    if window[0] > height or window[1] > width:
        raise InputError(
            f"its {_show(window)} window is larger than its input, which is {height}×{width} with padding; "
            "use a smaller kernel, more padding or larger images"
        )
    return (height - window[0]) // stride[0] + 1, (width - window[1]) // stride[1] + 1


def _batch_norm(name: str, layer: ops.BatchNormLayer | ops.ConvBnLayer, x: Node, defaults: BatchNormSpec) -> BatchNorm:
    return BatchNorm(
        name=name,
        inputs=(x.name,),
        shape=x.shape,
        eps=defaults.eps if layer.eps is None else layer.eps,
        momentum=defaults.momentum if layer.momentum is None else layer.momentum,
    )


def _add(name: str, terms: list[Node]) -> Add:
    if len(terms) < 2:
        raise InputError("it needs two or more `inputs`")
    if len({term.shape for term in terms}) > 1:
        shapes = ", ".join(f"`{term.name}` is {_show(term.shape)}" for term in terms)
        raise InputError(f"only tensors of one shape can be added, but {shapes}")
    return Add(name=name, inputs=tuple(term.name for term in terms), shape=terms[0].shape)


def _check_whole(graph: Graph, outputs: Mapping[str, Node], classes: int) -> None:
    *earlier, last = outputs
    if outputs[last].shape != (classes, 1, 1):
        raise InputError(
            f"the last layer, `{last}`, gives {_show(outputs[last].shape)}, but {classes} classes need {classes}×1×1; "
            "end with `{name: fc, op: linear, features: classes}`"
        )
    used = {name for node in graph.nodes for name in node.inputs}
    for name in earlier:
        if outputs[name].name not in used:
            raise InputError(f"layer `{name}` feeds no later layer; remove it, or name it in another's `inputs`")
    sizes = {name: math.prod(shape) for name, shape in tensor_shapes(graph).items()}
    if not sizes:
        raise InputError("the model has nothing to learn; add a conv or linear layer")
    if sum(sizes.values()) > MAX_ELEMENTS:
        raise InputError(
            f"the model has {sum(sizes.values()):,} weights, over the limit of {MAX_ELEMENTS:,}; "
            f"its largest tensor is `{max(sizes, key=sizes.__getitem__)}`"
        )


def _show(shape: tuple[int, ...]) -> str:
    return "×".join(map(str, shape))
