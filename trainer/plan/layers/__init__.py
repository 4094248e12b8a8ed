"""How each type of layer is planned: a `forward` and a `backward` function of (builder, node)."""

from collections.abc import Callable
from typing import Any

from fusefleet.configs import graph
from fusefleet.trainer.plan.builder import Builder
from fusefleet.trainer.plan.layers import add, batch_norm, conv, linear, pool, relu

Planner = Callable[[Builder, Any], None]

LAYERS: dict[type[graph.Node], tuple[Planner, Planner]] = {
    graph.Add: (add.forward, add.backward),
    graph.BatchNorm: (batch_norm.forward, batch_norm.backward),
    graph.Conv: (conv.forward, conv.backward),
    graph.Linear: (linear.forward, linear.backward),
    graph.Pool: (pool.forward, pool.backward),
    graph.Relu: (relu.forward, relu.backward),
}
