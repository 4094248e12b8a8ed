"""How each type of layer is planned: a `forward` and a `backward` function of (builder, node)."""

from collections.abc import Callable
from typing import Any

from fusefleet.configs import graph
from fusefleet.trainer.plan.builder import PlanBuilder
from fusefleet.trainer.plan.layers import (
    channel_pool,
    concat,
    conv,
    conv_transpose,
    linear,
    norm,
    pointwise,
    pool,
    rearrange,
    resample,
    slicing,
)

Planner = Callable[[PlanBuilder, Any], None]

LAYERS: dict[type[graph.Node], tuple[Planner, Planner]] = {
    graph.AdaptiveMaxPool: (pool.forward, pool.backward),
    graph.ChannelPool: (channel_pool.forward, channel_pool.backward),
    graph.Concat: (concat.forward, concat.backward),
    graph.Conv: (conv.forward, conv.backward),
    graph.ConvTranspose: (conv_transpose.forward, conv_transpose.backward),
    graph.Frame: (resample.forward, resample.backward),
    graph.Linear: (linear.forward, linear.backward),
    graph.Norm: (norm.forward, norm.backward),
    graph.Pointwise: (pointwise.forward, pointwise.backward),
    graph.Pool: (pool.forward, pool.backward),
    graph.Rearrange: (rearrange.forward, rearrange.backward),
    graph.Resize: (resample.forward, resample.backward),
    graph.Slice: (slicing.forward, slicing.backward),
}
