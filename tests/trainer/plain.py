"""A graph run layer by layer in float64, and what tests need to set it beside the engine."""

import dataclasses
import json

import numpy as np

from fusefleet.configs import graph as nodes
from fusefleet.configs.layers import build_graph
from fusefleet.configs.spec import parse_spec
from fusefleet.kernels import reference
from fusefleet.kernels.codegen.target import ISAS, host
from fusefleet.kernels.convolution.shape import ConvShape
from fusefleet.kernels.pooling import Window
from fusefleet.trainer.engine import Settings


def conv(name, op="conv", **keys):
    return {"name": name, "op": op, "filters": 17, "kernel": 3, "padding": 1, **keys}


def layer(name, op, *inputs, **keys):
    return {"name": name, "op": op, **({"inputs": list(inputs)} if inputs else {}), **keys}


HEAD = [layer("gap", "global_avg_pool"), layer("fc", "linear", features="classes")]


def make_graph(model, shape=(3, 9, 11), per_pixel=False):
    return build_graph(
        parse_spec(json.dumps({"model": model, "data": {"builtin": "synthetic"}})).model, shape, 5, per_pixel=per_pixel
    )


def random_state(graph, rng):
    def values(name, shape):
        if len(shape) > 1:
            return rng.standard_normal(shape) / np.sqrt(np.prod(shape[1:]))
        return rng.uniform(0.5, 1.5, shape) if name.endswith(("weight", "var")) else rng.normal(0, 0.2, shape)

    return {name: np.float32(values(name, shape)) for name, shape in nodes.tensor_shapes(graph).items() if shape}


def plain_layer(node, state, inputs, training):
    """Its output, and the function from dy to (input gradients, parameter gradients)."""
    x, weight, bias = inputs[0], state.get(f"{node.name}.weight"), state.get(f"{node.name}.bias", 0)
    match node:
        case nodes.Relu():
            return np.clip(x, 0, node.ceiling), lambda dy: ([dy * (x > 0) * (x < (node.ceiling or np.inf))], {})
        case nodes.Concat():
            cuts = np.cumsum([part.shape[3] for part in inputs[:-1]])
            return np.concatenate(inputs, 3), lambda dy: (np.split(dy, cuts, 3), {})
        case nodes.Frame() | nodes.Upsample():
            mode, factors = ("frame", node.stride) if isinstance(node, nodes.Frame) else (node.mode, node.scale)
            axes = [reference.resampling(mode, factors[a], x.shape[1 + a], node.shape[1 + a]) for a in (0, 1)]
            y = np.einsum("ih,jw,nhwc->nijc", *axes, x, optimize=True)
            return y, lambda dy: ([np.einsum("ih,jw,nijc->nhwc", *axes, dy, optimize=True)], {})
        case nodes.Add():
            return sum(inputs), lambda dy: ([dy] * len(inputs), {})
        case nodes.Pool():
            pool = Window(node.kernel, node.stride, node.padding), node.kind, x
            return reference.pool(*pool), lambda dy: ([reference.pool_backward(*pool, dy)], {})
        case nodes.BatchNorm():
            return plain_batch_norm(node, state, x, training)
    is_transposed = isinstance(node, nodes.ConvTranspose)
    size, channels = (node.shape[1:], node.shape[0]) if is_transposed else (x.shape[1:3], x.shape[3])
    geometry = (node.kernel, node.stride, node.padding, node.dilation, node.groups) if weight.ndim == 4 else (size,)
    shape = ConvShape(size, channels, len(weight), *geometry)
    inside = weight.reshape(len(weight), -1, *shape.kernel).transpose(2, 3, 1, 0)

    def back(dy):
        dx, dweight = reference.conv_backward(shape, *((dy, inside, x) if is_transposed else (x, inside, dy)))
        own = {"weight": dweight.transpose(3, 2, 0, 1).reshape(weight.shape)}
        dx = reference.conv(shape, dy, inside) if is_transposed else dx
        return [dx], own | ({"bias": dy.sum((0, 1, 2))} if node.bias else {})

    if is_transposed:
        return reference.conv_backward(shape, np.zeros((len(x), *size, channels)), inside, x)[0] + bias, back
    return reference.conv(shape, x, inside) + bias, back


def plain_batch_norm(node, state, x, training):
    gamma, beta = 1 if node.fix_gamma else state[f"{node.name}.weight"], state[f"{node.name}.bias"]
    is_fixed = node.use_global_stats or not training
    inv_std = 1 / np.sqrt(state[f"{node.name}.running_var"] + np.float64(node.eps))
    normalised = (x - state[f"{node.name}.running_mean"]) * inv_std

    def back(dy):
        fixed = dy * gamma * inv_std, (dy * normalised).sum((0, 1, 2)), dy.sum((0, 1, 2))
        dx, dgamma, dbeta = fixed if is_fixed else reference.batch_norm_backward(x, gamma, node.eps, dy)
        return [dx], {"bias": dbeta} | ({} if node.fix_gamma else {"weight": dgamma})

    return normalised * gamma + beta if is_fixed else reference.batch_norm(x, gamma, beta, node.eps), back


def plain_step(graph, state, images, labels, training=True, weights=np.ones(5), smoothing=0):  # noqa: B008
    """(mean loss, gradients, every layer's output)"""
    values, backs, last = {"input": images.astype(np.float64)}, {}, graph.nodes[-1].name
    for node in graph.nodes[1:]:
        values[node.name], backs[node.name] = plain_layer(node, state, [values[n] for n in node.inputs], training)
    labels = labels.reshape(values[last].shape[:3])
    losses, dlogits = reference.cross_entropy(values[last], labels, weights, smoothing)
    mass = weights[labels[labels >= 0]].sum()
    flowing, gradients = {last: dlogits / mass}, {}
    for node in reversed(graph.nodes[1:] if training else ()):
        if node.name in flowing:
            onward, own = backs[node.name](flowing[node.name])
            gradients |= {f"{node.name}.{kind}": value for kind, value in own.items() if not node.frozen}
            for name, value in () if node.stop_gradient else zip(node.inputs, onward, strict=True):
                flowing[name] = flowing.get(name, 0) + value
    return losses.sum() / mass, gradients, values


def fill(engine, rng, count):
    engine.images[:], engine.labels[:] = np.nan, -2
    engine.images[:count] = rng.standard_normal(engine.images[:count].shape)
    engine.labels[:count] = rng.integers(0 if engine.labels.ndim == 1 else -1, 5, engine.labels[:count].shape)
    return engine.images[:count], engine.labels[:count]


def joined(tensors, names):
    return np.concatenate([np.ravel(tensors[name]) for name in names])


def settings(isa="avx512", bounds=False, **keys):
    return Settings(
        **{"capacity": 7, "reproducible": True, **keys},
        target=dataclasses.replace(host(), isa=ISAS[isa], bounds=bounds),
    )
