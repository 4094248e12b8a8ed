"""A graph run layer by layer in float64, and what tests need to set it beside the engine."""

import dataclasses
import json

import numpy as np

from fusefleet.configs import graph as nodes
from fusefleet.configs.layers import build_graph
from fusefleet.configs.spec import parse_spec
from fusefleet.kernels.codegen.target import ISAS
from fusefleet.kernels.microkernels.trial import proven_host
from fusefleet.trainer.engine import EngineSettings
from tests.kernels import reference
from tests.trainer.plain_layers import plain_layer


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
    weights = {node.weight for node in graph.nodes if isinstance(node, nodes.Weighted)}

    def values(name, shape):
        if name in weights:
            return rng.standard_normal(shape) / np.sqrt(np.prod(shape[1:]))
        return rng.uniform(0.5, 1.5, shape) if name.endswith(("weight", "var")) else rng.normal(0, 0.2, shape)

    return {row.name: np.float32(values(row.name, row.shape)) for row in graph.parameters if row.dtype == "float32"}


def plain_step(graph, state, images, labels, training=True, weights=np.ones(5), smoothing=0, keys=None):  # noqa: B008
    """(mean loss, gradients, every layer's output). `keys` are the samples' own, for dropout."""
    values, backs, loss, flowing, gradients = {"input": images.astype(np.float64)}, {}, 0, {}, {}
    for node in graph.nodes[1:]:
        inputs = [values[name] for name in node.inputs]
        values[node.name], backs[node.name] = plain_layer(node, state, inputs, training, keys)
    labels = labels.reshape(values[graph.logits.name].shape[:-1])
    for output in (output for output in graph.outputs[: None if training else 1] if output.loss_weight):
        sizes = zip(graph[output.node].shape[1:], labels.shape[1:], strict=True)
        own = labels[np.ix_(range(len(labels)), *(np.arange(own) * whole // own for own, whole in sizes))]
        losses, dlogits = reference.cross_entropy(values[output.node], own, weights, smoothing)
        mass = weights[own[own >= 0]].sum()
        share = output.loss_weight / mass if mass else 0
        loss, flowing[output.node] = loss + losses.sum() * share, flowing.get(output.node, 0) + dlogits * share
    for node in reversed(graph.nodes[1:] if training else ()):
        if node.name in flowing:
            onward, own = backs[node.name](flowing[node.name])
            for name, value in own.items():
                if name and not graph.table[name].frozen:
                    gradients[name] = gradients.get(name, 0) + value.reshape(graph.table[name].shape)
            for name, value in () if node.stop_gradient else zip(node.inputs, onward, strict=True):
                flowing[name] = flowing.get(name, 0) + value
    return loss, gradients, values


def fill(engine, rng, count):
    engine.images[:], engine.labels[:] = np.nan, -2
    engine.images[:count] = rng.standard_normal(engine.images[:count].shape)
    engine.labels[:count] = rng.integers(0 if engine.labels.ndim == 1 else -1, 5, engine.labels[:count].shape)
    return engine.images[:count], engine.labels[:count]


def joined(tensors, names):
    return np.concatenate([np.ravel(tensors[name]) for name in names])


def settings(isa="avx512", bounds=False, **keys):
    return EngineSettings(
        **{"capacity": 7, "reproducible": True, **keys},
        target=dataclasses.replace(proven_host()[0], isa=ISAS[isa], bounds=bounds),
    )
