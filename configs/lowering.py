"""The primitive nodes that one layer of a spec stands for, with their shapes inferred and checked."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import reduce
from operator import floordiv, gt, mul

from fusefleet.configs import ops
from fusefleet.configs.errors import InputError
from fusefleet.configs.expressions import ACTIVATIONS, Expression, X, drop, operand, parameter, total
from fusefleet.configs.graph import (
    AdaptiveMaxPool,
    AnyNode,
    Concat,
    Conv,
    ConvTranspose,
    Frame,
    Linear,
    Node,
    Norm,
    Pair,
    PerAxis,
    Pointwise,
    Pool,
    Resize,
    RunningTensors,
    Slice,
    single_pixel,
)
from fusefleet.configs.graph_check import suits_winograd
from fusefleet.configs.sections.model import BatchNormSpec

_PER_AXIS = ("kernel", "stride", "padding", "dilation", "output_padding", "bn_stride", "size", "scale", "multiple")


def lower(
    layer: ops.Layer, sources: list[Node], find: Callable[[str], Node], defaults: BatchNormSpec, classes: int
) -> list[AnyNode]:
    """The layer's nodes, of which the last gives its output. A pad or crop that changes nothing has no nodes."""
    if isinstance(layer, ops.AddLayer):
        nodes: list[AnyNode] = [_add(layer.name, sources)]
    elif isinstance(layer, ops.MultiplyLayer):
        nodes = [_multiply(layer.name, sources)]
    elif isinstance(layer, ops.ConcatLayer):
        nodes = [_concat(layer.name, sources)]
    elif len(sources) == 1:
        nodes = list(_from_one(_with_axes(layer, len(sources[0].shape) - 1), sources[0], find, defaults, classes))
    else:
        raise InputError(f"it takes one input, not {len(sources)}")
    is_conv = isinstance(layer, ops.ConvLayer | ops.ConvBnLayer)
    if layer.init and layer.init.name == "whiten" and not (is_conv and _reads_the_images(nodes)):
        raise InputError("`init: whiten` is for a conv that reads `input`, with no groups and no dilation")
    if layer.stop_gradient:
        nodes[0] = replace(nodes[0], stop_gradient=True)
    return nodes


def _with_axes(layer: ops.Layer, axes: int) -> ops.Layer:
    """The layer with each size given for `axes` axes. The spec stores a single number as a pair."""
    spread = {}
    for key in _PER_AXIS:
        given = getattr(layer, key, None)
        if not isinstance(given, tuple) or len(given) == axes:
            continue
        if len(given) > axes:
            raise InputError(f"its `{key}` has three axes, but its input is an image; give one number or two")
        if given[0] != given[1]:
            raise InputError(f"its `{key}` has two axes, but its input is a volume; give one number or three")
        spread[key] = given[:1] * axes
    return layer.model_copy(update=spread)


def _reads_the_images(nodes: list[AnyNode]) -> bool:
    conv = next(node for node in nodes if isinstance(node, Conv))
    return (conv.inputs, conv.groups, max(conv.dilation)) == (("input",), 1, 1)


def _from_one(
    layer: ops.Layer, x: Node, find: Callable[[str], Node], defaults: BatchNormSpec, classes: int
) -> Iterator[AnyNode]:
    name, inputs, channels, size, pixel = layer.name, (x.name,), x.shape[0], x.shape[1:], single_pixel(x.shape)
    match layer:
        case ops.ConvLayer() | ops.ConvTransposeLayer():
            yield _conv(name, layer, x, classes, bias=layer.bias)
        case ops.BatchNormLayer():
            yield from _batch_norm(name, layer, x, defaults, layer.stride)
        case ops.ConvBnLayer():
            yield from _conv_bn(layer, x, find, defaults, classes)
        case ops.ReluLayer() | ops.ActivationLayer():
            yield _pointwise(name, x, layer.op, ACTIVATIONS[layer.op](X))
        case ops.GeluLayer():
            yield _pointwise(name, x, layer.op, ACTIVATIONS["gelu_tanh" if layer.approximate == "tanh" else "gelu"](X))
        case ops.LeakyReluLayer():
            yield _pointwise(name, x, layer.op, ACTIVATIONS["leaky_relu"](X, layer.slope))
        case ops.PreluLayer():
            yield _pointwise(name, x, layer.op, ACTIVATIONS["leaky_relu"](X, parameter(f"{name}.weight")))
        case ops.EluLayer():
            yield _pointwise(name, x, layer.op, ACTIVATIONS["elu"](X, layer.alpha))
        case ops.NormKeys():
            yield _norm(layer, x)
        case ops.SliceLayer():
            if not layer.start < (stop := layer.stop or channels) <= channels:
                raise InputError(f"its input has {channels} channels, so it cannot keep {layer.start} up to {stop}")
            yield Slice(name=name, inputs=inputs, shape=(stop - layer.start, *size), first=layer.start)
        case ops.PoolLayer():
            yield _pool(layer, x)
        case ops.GlobalAvgPoolLayer():
            yield _average(name, x, pixel)
        case ops.GlobalMaxPoolLayer():
            yield AdaptiveMaxPool(name=name, inputs=inputs, shape=(channels, *pixel))
        case ops.AdaptiveAvgPoolLayer():
            yield _average(name, x, layer.size)
        case ops.ResizeLayer():
            yield _resize(layer, x, layer.size or find(str(layer.like)).shape[1:], layer.align_corners)
        case ops.UpsampleLayer():
            yield _resize(layer, x, tuple(map(mul, size, layer.scale)), align_corners=False)
        case ops.PadLayer():
            yield from _frame(layer, x, tuple(n + -n % unit for n, unit in zip(size, layer.multiple, strict=True)))
        case ops.CropLayer():
            kept = find(layer.like).shape[1:]
            if any(map(gt, kept, size)):
                raise InputError(f"its input of {show(size)} is smaller than `{layer.like}`, which is {show(kept)}")
            yield from _frame(layer, x, kept)
        case ops.DropoutLayer():
            yield _pointwise(name, x, "dropout", drop(X, layer.rate))
        case ops.DropPathLayer():
            yield _pointwise(name, x, layer.op, drop(X, layer.rate, "sample"))
        case ops.LinearLayer():
            features = classes if layer.features == "classes" else layer.features
            bias = f"{name}.bias" if layer.bias else None
            yield Linear(name=name, inputs=inputs, shape=(features, *pixel), weight=f"{name}.weight", bias=bias)
        case _:  # with no nodes, the layer would silently do nothing
            raise NotImplementedError(f"`{layer.op}` has no case in {__name__}")


def _pointwise(name: str, x: Node, function: str, expression: Expression) -> Pointwise:
    return Pointwise(name=name, inputs=(x.name,), shape=x.shape, function=function, expression=expression)


def _norm(layer: ops.NormKeys, x: Node) -> Norm:
    groups = layer.groups if isinstance(layer, ops.GroupNormLayer) else x.shape[0] if layer.op == "instance_norm" else 1
    if x.shape[0] % groups:
        raise InputError(f"{groups} groups must divide its {x.shape[0]} channels")
    return Norm(
        name=layer.name,
        inputs=(x.name,),
        shape=x.shape,
        over="pixel" if layer.op == "layer_norm" else "sample",
        groups=groups,
        eps=layer.eps,
        weight=f"{layer.name}.weight" if layer.affine else None,
        bias=f"{layer.name}.bias" if layer.affine else None,
    )


def _resize(layer: ops.ResizeLayer | ops.UpsampleLayer, x: Node, size: PerAxis, align_corners: bool) -> Resize:
    if layer.mode == "bicubic" and len(size) > 2:
        raise InputError("`bicubic` is for images; for a volume use `trilinear`")
    mode = "bilinear" if layer.mode == "trilinear" else layer.mode
    return Resize(name=layer.name, inputs=(x.name,), shape=(x.shape[0], *size), mode=mode, align_corners=align_corners)


def _average(name: str, x: Node, size: PerAxis) -> AnyNode:
    shape, window = (x.shape[0], *size), tuple(map(floordiv, x.shape[1:], size))
    if tuple(map(mul, window, size)) != x.shape[1:]:
        return Resize(name=name, inputs=(x.name,), shape=shape, mode="area")
    padding = ((0, 0),) * len(size)
    return Pool(name=name, inputs=(x.name,), shape=shape, kind="avg", kernel=window, stride=window, padding=padding)


def _conv_bn(
    layer: ops.ConvBnLayer, x: Node, find: Callable[[str], Node], defaults: BatchNormSpec, classes: int
) -> list[AnyNode]:
    nodes = [_conv(f"{layer.name}.conv", layer, x, classes, bias=False)]
    nodes += _batch_norm(f"{layer.name}.bn", layer, nodes[0], defaults, layer.bn_stride)
    if layer.residual is not None:
        residual = find(layer.residual)
        add = _add(f"{layer.name}.add", [nodes[-1], residual])
        if layer.stop_gradient:  # The add itself must still pass its gradient to the BN.
            stop = f"{layer.name}.residual"
            nodes.insert(0, replace(_corner(stop, residual, residual.shape[1:]), stop_gradient=True))
            nodes[1] = replace(nodes[1], stop_gradient=True)
            add = replace(add, inputs=(add.inputs[0], stop))
        nodes.append(add)
    if layer.relu:
        nodes.append(_pointwise(f"{layer.name}.relu", nodes[-1], "relu", ACTIVATIONS["relu"](X)))
    return nodes


def _conv(name: str, layer: ops.ConvKeys, x: Node, classes: int, *, bias: bool) -> AnyNode:
    filters = classes if layer.filters == "classes" else layer.filters
    if x.shape[0] % layer.groups or filters % layer.groups:
        raise InputError(f"{layer.groups} groups must divide both its {x.shape[0]} channels and its {filters} filters")
    reach = tuple(gap * (taps - 1) + 1 for gap, taps in zip(layer.dilation, layer.kernel, strict=True))
    axes = list(enumerate(x.shape[1:]))
    if isinstance(layer, ops.ConvTransposeLayer):
        size, padding = zip(*(_spread(layer, axis, side, reach[axis]) for axis, side in axes), strict=True)
    else:
        padding = tuple(_margins(layer, axis, side, reach[axis]) for axis, side in axes)
        size = _slide(x, reach, layer.stride, padding)
    node = (ConvTranspose if isinstance(layer, ops.ConvTransposeLayer) else Conv)(
        name=name,
        inputs=(x.name,),
        shape=(filters, *size),
        kernel=layer.kernel,
        stride=layer.stride,
        padding=padding,
        dilation=layer.dilation,
        weight=f"{name}.weight",
        bias=f"{name}.bias" if bias else None,
        groups=layer.groups,
        algorithm=layer.algorithm,
    )
    if layer.algorithm == "winograd" and not suits_winograd(node):
        raise InputError("winograd needs a 3×3 kernel, stride 1, dilation 1 and padding of at most 2; use `auto`")
    return node


def _margins(layer: ops.ConvKeys, axis: int, size: int, reach: int) -> Pair:
    """A conv's low and high padding along an axis of `size` pixels."""
    if layer.padding == "same":
        total = max((math.ceil(size / layer.stride[axis]) - 1) * layer.stride[axis] + reach - size, 0)
        return total // 2, total - total // 2
    given = layer.padding[axis]
    return (given, given) if isinstance(given, int) else given


def _spread(layer: ops.ConvTransposeLayer, axis: int, size: int, reach: int) -> tuple[int, Pair]:
    """A transposed conv's output size along an axis, and the padding of the conv that maps that back to `size`."""
    stride, extra = layer.stride[axis], layer.output_padding[axis]
    if layer.padding == "same":
        if extra:
            raise InputError("with `same` its output is `stride` times its input; remove `output_padding`")
        return size * stride, _margins(layer, axis, size * stride, reach)
    low, high = _margins(layer, axis, size, reach)
    output = (size - 1) * stride + reach - low - high + extra
    excess = max(extra - (stride - 1), 0)  # taken off the padding, or that conv would get an extra window
    if extra >= max(stride, layer.dilation[axis]) or excess > high:
        raise InputError(f"its `output_padding` of {extra} is too large; keep it below the stride of {stride}")
    if output < 1:
        raise InputError(f"its padding of {low} and {high} leaves no output from {size} pixels; use less padding")
    return output, (low, high - excess)


def _pool(layer: ops.PoolLayer, x: Node) -> Pool:
    padding = tuple((margin, margin) for margin in layer.padding)
    return Pool(
        name=layer.name,
        inputs=(x.name,),
        shape=(x.shape[0], *_slide(x, layer.kernel, layer.stride, padding)),
        kind="max" if layer.op == "max_pool" else "avg",
        kernel=layer.kernel,
        stride=layer.stride,
        padding=padding,
    )


def _slide(x: Node, window: PerAxis, stride: PerAxis, padding: tuple[Pair, ...]) -> PerAxis:
    """The number of places that a window takes along each axis of `x`."""
    padded = tuple(side + sum(margins) for side, margins in zip(x.shape[1:], padding, strict=True))
    if any(map(gt, window, padded)):
        raise InputError(
            f"its {show(window)} window is larger than its input, which is {show(padded)} with padding; "
            "use a smaller kernel, more padding or larger images"
        )
    return tuple((side - taps) // step + 1 for side, taps, step in zip(padded, window, stride, strict=True))


def _batch_norm(
    name: str, layer: ops.BatchNormKeys, x: Node, defaults: BatchNormSpec, stride: PerAxis
) -> Iterator[AnyNode]:
    yield Norm(
        name=name,
        inputs=(x.name,),
        shape=x.shape,
        eps=defaults.eps if layer.eps is None else layer.eps,
        weight=f"{name}.weight",
        bias=f"{name}.bias",
        running=RunningTensors(
            mean=f"{name}.running_mean",
            variance=f"{name}.running_var",
            count=f"{name}.num_batches_tracked",
            momentum=defaults.momentum if layer.momentum is None else layer.momentum,
            debias=layer.debias,
        ),
        sync=defaults.sync if layer.sync is None else layer.sync,
        fix_gamma=layer.fix_gamma,
        use_global_stats=layer.use_global_stats,
    )
    if max(stride) > 1:
        shape = (x.shape[0], *map(floordiv, x.shape[1:], stride))
        if 0 in shape:
            raise InputError(f"a BN stride of {show(stride)} keeps no pixel of a {show(x.shape[1:])} map")
        yield Frame(name=f"{layer.name}.stride", inputs=(name,), shape=shape, stride=stride, start=(0,) * len(stride))


def _frame(layer: ops.Layer, x: Node, size: PerAxis) -> Iterator[AnyNode]:
    if size != x.shape[1:] or layer.stop_gradient:
        yield _corner(layer.name, x, size)


def _corner(name: str, x: Node, size: PerAxis) -> Frame:
    """Pads or crops the far end of each axis."""
    stride, start = single_pixel(x.shape), (0,) * len(size)
    return Frame(name=name, inputs=(x.name,), shape=(x.shape[0], *size), stride=stride, start=start)


def _add(name: str, terms: list[Node]) -> Pointwise:
    _check_alike(terms, {term.shape for term in terms}, "only tensors of one shape can be added")
    inputs = tuple(term.name for term in terms)
    return Pointwise(name=name, inputs=inputs, shape=terms[0].shape, function="add", expression=total(len(terms)))


def _multiply(name: str, factors: list[Node]) -> Pointwise:
    channels, size = max(one.shape[0] for one in factors), max(one.shape[1:] for one in factors)
    shapes = {
        (channels if own == 1 else own, *(size if max(rest) == 1 else rest))
        for own, *rest in (one.shape for one in factors)
    }
    _check_alike(factors, shapes, "factors must have one shape, apart from a single channel or a single pixel")
    inputs, product = tuple(one.name for one in factors), reduce(mul, map(operand, range(len(factors))))
    return Pointwise(name=name, inputs=inputs, shape=(channels, *size), function="multiply", expression=product)


def _concat(name: str, parts: list[Node]) -> Concat:
    _check_alike(parts, {part.shape[1:] for part in parts}, "only maps of one height and width can be joined")
    shape = (sum(part.shape[0] for part in parts), *parts[0].shape[1:])
    return Concat(name=name, inputs=tuple(part.name for part in parts), shape=shape)


def _check_alike(inputs: list[Node], distinct: set[tuple[int, ...]], rule: str) -> None:
    if len(inputs) < 2:
        raise InputError("it needs two or more `inputs`")
    if len(distinct) > 1:
        raise InputError(f"{rule}, but " + ", ".join(f"`{node.name}` is {show(node.shape)}" for node in inputs))


def show(shape: tuple[int, ...]) -> str:
    return "×".join(map(str, shape))
