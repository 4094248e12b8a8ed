"""Model files that need no PyTorch to make."""

import json
import random
from contextlib import suppress
from functools import cache

import numpy as np

from fusefleet.checkpoints.format import Preprocessing
from fusefleet.checkpoints.model_file import ModelFile, write_model_file
from fusefleet.configs import graph as g
from fusefleet.configs.errors import InputError
from fusefleet.configs.expressions import ACTIVATIONS, X, Y, drop, parameter
from fusefleet.configs.graph_check import dump_graph, parse_graph
from fusefleet.configs.layers import build_graph
from fusefleet.configs.sections.model import ModelSpec
from tests.trainer.fleets import SMALL

_SETTINGS = "zeros circular replicate nearest area bicubic max pixel sample batch winograd less select clip"
RULE = Preprocessing(input_shape=(3, 8, 8), scale=1 / 255, mean=(0.4, 0.5, 0.6), std=(0.2, 0.3, 0.25))


def _with_tensors(graph):
    draws = np.random.default_rng(0)
    tensors = {
        row.name: np.array(draws.uniform(-0.3, 0.3, row.shape) + (len(row.shape) == 1), row.dtype)
        for row in graph.parameters
    }
    return ModelFile(graph=graph, tensors=tensors, rule=RULE)


@cache
def small():
    """For 5 classes. It has the layers that other tests train, so its kernels are in the cache."""
    return _with_tensors(build_graph(ModelSpec(**SMALL), RULE.input_shape, 5))


@cache
def every_node():
    nodes, rows = [g.Input(name="input", inputs=(), shape=RULE.input_shape)], []

    def add(kind, name, shape, /, *others, **fields):
        nodes.append(kind(name=name, inputs=(nodes[-1].name, *others), shape=shape, **fields))
        rows.extend(g.rows_for(nodes[-1], nodes[-2].shape))

    running = g.RunningTensors(mean="norm.running_mean", variance="norm.running_var", count="norm.num_batches_tracked")
    add(g.Conv, "conv", (8, 8, 8), weight="conv.weight", bias="conv.bias", kernel=(3, 3), padding=((1, 1), (1, 1)))
    add(g.Norm, "norm", (8, 8, 8), eps=1e-5, weight="norm.weight", bias="norm.bias", running=running)
    add(g.Pointwise, "silu", (8, 8, 8), function="silu", expression=ACTIVATIONS["silu"](X))
    add(g.ChannelPool, "mean", (1, 8, 8), kind="avg")
    add(g.Pointwise, "gate", (8, 8, 8), "silu", function="multiply", expression=drop(X * Y, 0.1) * parameter("scale"))
    add(g.Slice, "slice", (4, 8, 8), first=2)
    add(g.Resize, "resize", (4, 11, 9), mode="bilinear")
    add(g.Frame, "frame", (4, 6, 11), start=(-1, -1), stride=(2, 1), outside="reflect")
    add(g.Pool, "pool", (4, 4, 6), kind="avg", kernel=(3, 3), stride=(2, 2), padding=((1, 1), (1, 1)))
    add(g.ConvTranspose, "up", (2, 8, 12), weight="up.weight", kernel=(2, 2), stride=(2, 2), groups=2)
    add(g.Norm, "groups", (2, 8, 12), eps=1e-5, over="sample", groups=2)
    add(g.Concat, "join", (4, 8, 12), "up")
    add(g.Rearrange, "shuffle", (4, 8, 12), view=(2, 2, 96), order=(1, 0, 2))
    add(g.AdaptiveMaxPool, "largest", (4, 3, 5))
    add(g.Linear, "fc", (5, 1, 1), weight="fc.weight")
    return _with_tensors(g.Graph(tuple(nodes), tuple(rows), (g.Output(name="0", node="fc"),)))


def write_model(path, model=None):
    write_model_file(path, model or every_node())
    return path


def mutated(count, seed):
    """Of `count` graphs that each have a value or two of `every_node` changed, the distinct ones that are accepted."""
    original, draws, accepted = every_node().graph, random.Random(seed), {}
    text = dump_graph(original)
    words = ["", *(node.name for node in original.nodes), *original.table, *(node.op for node in original.nodes)]
    words += _SETTINGS.split()

    def places(value):
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield value, key
            yield from places(inner) if isinstance(inner, dict | list) else ()

    for _ in range(count):
        document = json.loads(text)
        spots = list(places(draws.choice(document["nodes"])))
        for holder, key in draws.sample(spots, draws.choice((1, 1, 2))):
            old = holder[key]
            if isinstance(old, bool):
                holder[key] = not old
            elif isinstance(old, int | float):
                holder[key] = draws.choice((old + 1, old - 1, 2 * old, 0, -1, 3, 7, 2**31, 2**70, 1e39, 0.5))
            elif isinstance(old, str):
                holder[key] = draws.choice(words)
            else:
                holder[key] = draws.choice((None, [], [1.5, 1.2], old, draws.choice(words)))
        with suppress(InputError):
            accepted[parse_graph(json.dumps(document).encode())] = None
    return list(accepted)
