"""Each layer in float64, as its output and the function from dy to (input gradients, parameter gradients by name)."""

import math
import zlib

import numpy as np

from fusefleet.configs import graph as nodes
from fusefleet.kernels.convolution.shape import ConvShape, Extent
from fusefleet.trainer.plan.layers.axes import entries
from tests.kernels import reference

FUNCTIONS = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "less": np.less,
    "select": np.where,
    "max": np.maximum,
    "clip": np.clip,
    "exp": np.exp,
    "log": np.log,
    "sqrt": np.sqrt,
    "erf": np.vectorize(math.erf),
    "sigmoid": lambda x: 0.5 + 0.5 * np.tanh(x / 2),
    "tanh": np.tanh,
}


def plain_layer(node, state, inputs, training, keys=None):
    x = inputs[0]
    match node:
        case nodes.Pointwise():
            return pointwise(node, state, inputs, keys if training else None)
        case nodes.Norm():
            return norm(node, state, x, training)
        case nodes.Weighted():
            return convolve(node, state, x)
        case nodes.Concat():
            cuts = np.cumsum([part.shape[-1] for part in inputs[:-1]])
            return np.concatenate(inputs, -1), lambda dy: (np.split(dy, cuts, -1), {})
        case nodes.Slice():
            return picked(x, lambda v: v[..., node.first : node.first + node.shape[0]])
        case nodes.Rearrange():
            order = (0, *(1 + axis for axis in node.order))
            viewed = np.moveaxis(np.arange(x.size).reshape(x.shape), -1, 1).reshape(-1, *node.view)
            return picked(x, lambda _: np.moveaxis(viewed.transpose(order).reshape(-1, *node.shape), 1, -1))
        case nodes.ChannelPool():
            counted = x == x.max(-1, keepdims=True) if node.kind == "max" else np.ones_like(x)
            shares = counted / counted.sum(-1, keepdims=True)
            return (x * shares).sum(-1, keepdims=True), lambda dy: ([dy * shares], {})
        case nodes.AdaptiveMaxPool() | nodes.Pool(kind="max"):
            return picked(x, lambda places: largest(node, x, places))
    axes = [matrix(node, axis, size) for axis, size in enumerate(x.shape[1:-1])]
    return along_each(axes, x), lambda dy: ([along_each([one.T for one in axes], dy)], {})


def along_each(matrices, x):
    for axis, one in enumerate(matrices, 1):
        x = np.moveaxis(np.tensordot(one, x, (1, axis)), 0, axis)
    return x


def by_channel(values):
    return values.reshape(-1, values.shape[-1]).sum(0)


def matrix(node, axis, size):
    """[outputs, inputs]. test_axes.py checks these weights on their own."""
    outputs, inputs, weights = entries(node, axis, size)
    dense = np.zeros((node.shape[1 + axis], size))
    np.add.at(dense, (outputs, inputs), weights)
    return dense


def picked(x, pick):
    """A layer whose every output is one of its inputs. `pick` does to their places what it does to them."""
    places = pick(np.arange(x.size).reshape(x.shape))
    return x.ravel()[places], lambda dy: ([np.bincount(places.ravel(), dy.ravel(), x.size).reshape(x.shape)], {})


def largest(node, x, places):
    def window(axis, i):
        if isinstance(node, nodes.AdaptiveMaxPool):
            ratio = x.shape[1 + axis], node.shape[1 + axis]
            return slice(i * ratio[0] // ratio[1], math.ceil((i + 1) * ratio[0] / ratio[1]))
        start = i * node.stride[axis] - node.padding[axis][0]
        return slice(max(start, 0), start + node.kernel[axis])

    winners = np.empty((len(x), *node.shape[1:], x.shape[-1]), int)
    for place in np.ndindex(node.shape[1:]):
        box = [window(axis, i) for axis, i in enumerate(place)]
        values, own = (v[:, *box].reshape(len(x), -1, x.shape[-1]) for v in (x, places))
        winners[:, *place] = np.take_along_axis(own, values.argmax(1)[:, None], 1)[:, 0]
    return winners


def evaluate(expression, operands, drop=lambda term, x: x):
    """`operands` holds the inputs by number, and the parameters by name."""
    args = [evaluate(arg, operands, drop) for arg in expression.args]
    if expression.op in FUNCTIONS:
        return FUNCTIONS[expression.op](*args)
    if expression.op == "drop":
        return drop(expression, *args)
    return expression.value if expression.op == "constant" else operands[expression.name or int(expression.value)]


def pointwise(node, state, inputs, keys):
    """Its gradients are central differences, so they owe nothing to the planner's table of derivatives."""
    operands = dict(enumerate(inputs)) | {name: np.float64(np.ravel(state[name])) for name in node.parameters}
    shape = (len(inputs[0]), *node.shape[1:], node.shape[0])

    def drop(term, x):
        return x if keys is None else x * kept(node, term, keys) / (1 - term.value)

    def at(key, step):
        return np.broadcast_to(evaluate(node.expression, operands | {key: operands[key] + step}, drop), shape)

    def gradient(key, dy):
        own = (1,) * (len(shape) - operands[key].ndim) + operands[key].shape
        whole = dy * (at(key, 1e-8) - at(key, -1e-8)) / 2e-8
        return whole.sum(tuple(axis for axis in range(len(shape)) if own[axis] == 1), keepdims=True)

    return at(0, 0), lambda dy: (
        [gradient(index, dy) for index in range(len(inputs))],
        {name: gradient(name, dy) for name in node.parameters},
    )


def kept(node, term, keys):
    def mixed(word):
        word = (word ^ (word >> 16)) * np.uint32(0x85EBCA6B)
        word = (word ^ (word >> 13)) * np.uint32(0xC2B2AE35)
        return word ^ (word >> 16)

    channels, *size = node.shape
    shape = {"value": (*size, channels), "channel": (channels,), "sample": (1,)}[term.name]
    places = np.arange(math.prod(shape), dtype=np.uint32).reshape(shape) + np.uint32(zlib.crc32(node.name.encode()))
    return mixed(mixed(places) ^ keys.view(np.uint32).reshape(-1, *[1] * len(node.shape))) >> 8 >= round(
        term.value * 2**24
    )


def norm(node, state, x, training):
    gamma = state[node.weight] if node.weight and not node.fix_gamma else 1
    axes = {"batch": (0, 1), "sample": (1, 3), "pixel": (2, 3)}[node.over]

    def mean(values):
        grouped = values.reshape(len(x), -1, node.groups, x.shape[-1] // node.groups)
        return np.broadcast_to(grouped.mean(axes, keepdims=True), grouped.shape).reshape(x.shape)

    is_fixed = node.running and (node.use_global_stats or not training)
    centre = state[node.running.mean] if is_fixed else mean(x)
    variance = state[node.running.variance] if is_fixed else mean((x - centre) ** 2)
    inv_std = 1 / np.sqrt(variance + np.float64(node.eps))
    normalised = (x - centre) * inv_std

    def back(dy):
        g = dy * gamma
        dx = inv_std * (g if is_fixed else g - mean(g) - normalised * mean(g * normalised))
        dgamma = {} if node.fix_gamma else {node.weight: by_channel(dy * normalised)}
        return [dx], {node.bias: by_channel(dy)} | dgamma

    return normalised * gamma + state.get(node.bias, 0), back


def convolve(node, state, x):
    weight, bias = state[node.weight], state.get(node.bias, 0)
    is_transposed, is_linear = isinstance(node, nodes.ConvTranspose), isinstance(node, nodes.Linear)
    size, channels = (node.shape[1:], node.shape[0]) if is_transposed else (x.shape[1:-1], x.shape[-1])
    window = (size,) if is_linear else (node.kernel, node.stride, node.padding, node.dilation)
    shape = ConvShape.over(list(map(Extent, size, *window)), channels, len(weight), getattr(node, "groups", 1))
    inside = weight.reshape(len(weight), -1, shape.taps).T

    def back(dy):
        dx, dweight = reference.conv_backward(shape, *((dy, inside, x) if is_transposed else (x, inside, dy)))
        dx = reference.conv(shape, dy, inside).reshape(x.shape) if is_transposed else dx
        return [dx], {node.weight: dweight.T, node.bias: by_channel(dy)}

    if is_transposed:
        return reference.conv_backward(shape, np.zeros((len(x), *size, channels)), inside, x)[0] + bias, back
    return reference.conv(shape, x, inside).reshape(len(x), *node.shape[1:], node.shape[0]) + bias, back
