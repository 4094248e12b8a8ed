"""How each type of layer is planned: a `forward` and a `backward` function of (builder, node)."""

from collections.abc import Callable
from typing import Any

from fusefleet.configs import graph
from fusefleet.trainer.plan.builder import Builder
from fusefleet.trainer.plan.layers import (
    add,
    batch_norm,
    concat,
    conv,
    conv_transpose,
    dropout,
    linear,
    pool,
    relu,
    resample,
)

Planner = Callable[[Builder, Any], None]

LAYERS: dict[type[graph.Node], tuple[Planner, Planner]] = {
    graph.Add: (add.forward, add.backward),
    graph.BatchNorm: (batch_norm.forward, batch_norm.backward),
    graph.Concat: (concat.forward, concat.backward),
    graph.Conv: (conv.forward, conv.backward),
    graph.ConvTranspose: (conv_transpose.forward, conv_transpose.backward),
    graph.Dropout: (dropout.forward, dropout.backward),
    graph.Frame: (resample.forward, resample.backward),
    graph.Linear: (linear.forward, linear.backward),
    graph.Pool: (pool.forward, pool.backward),
    graph.Relu: (relu.forward, relu.backward),
    graph.Upsample: (resample.forward, resample.backward),
}
