import math
from dataclasses import replace

from fusefleet.configs.graph import AdaptiveMaxPool, Pool
from fusefleet.kernels.leaves import Broadcast
from fusefleet.kernels.pooling import AdaptiveWindow, PoolBackward, PoolForward, Window
from fusefleet.kernels.sinks import RESULT, Sink
from fusefleet.trainer.plan.builder import PlanBuilder, depths
from fusefleet.trainer.plan.layers import resample


def forward(b: PlanBuilder, node: Pool | AdaptiveMaxPool) -> None:
    (before,), window = node.inputs, _window(b, node)
    if isinstance(node, Pool) and _is_uneven(b, node):
        resample.forward(b, node)
    elif _squeezes(b, node):
        sink = replace(b.output(node.name), value=RESULT * (1 / window.area))
        b.sample_sums(node, b.shape(before), b.values[before], sink, "pool_sums")
    else:
        winners = None if _averages(node) else b.tensor(node.name, window.winner_dtype)
        x, sink = b.checked(before) if winners else b.values[before], b.output(node.name)
        b.saved[node.name] = (winners,)
        b.run(PoolForward(window, x, sink, winners, depths(b.shape(before), node.shape)), node.name, sink.target)


def backward(b: PlanBuilder, node: Pool | AdaptiveMaxPool) -> None:
    (before,), window = node.inputs, _window(b, node)
    if isinstance(node, Pool) and _is_uneven(b, node):
        resample.backward(b, node)
    elif _is_global_average(b, node):
        spread = Broadcast(b.stored_gradient(node), window.area) * (1 / window.area)
        b.add_gradient(node, before, spread if _squeezes(b, node) else b.store(spread, node.name, b.tensor(before)))
    else:
        dy, dx, (winners,) = b.gradient(node), b.tensor(before), b.saved[node.name]
        b.run(PoolBackward(window, dy, Sink(dx), winners, depths(node.shape, b.shape(before))), node.name, dx)
        b.add_stored_gradient(node, before, dx)


def _window(b: PlanBuilder, node: Pool | AdaptiveMaxPool) -> Window:
    if isinstance(node, AdaptiveMaxPool):
        return AdaptiveWindow.between(b.shape(node.inputs[0])[1:], node.shape[1:])
    return Window(node.kernel, node.stride, tuple(low for low, _ in node.padding))


def _averages(node: Pool | AdaptiveMaxPool) -> bool:
    return isinstance(node, Pool) and node.kind == "avg"


def _is_global_average(b: PlanBuilder, node: Pool | AdaptiveMaxPool) -> bool:
    whole = Window(b.shape(node.inputs[0])[1:], _window(b, node).stride, (0,) * len(node.shape[1:]))
    return _averages(node) and _window(b, node) == whole and math.prod(node.shape[1:]) == 1


def _squeezes(b: PlanBuilder, node: Pool | AdaptiveMaxPool) -> bool:
    """Whether it is a global average of a map that other layers read too, as in squeeze-and-excitation.

    Such maps are large, so the threads share each one.
    """
    return _is_global_average(b, node) and len(b.readers[node.inputs[0]]) > 1


def _is_uneven(b: PlanBuilder, node: Pool) -> bool:
    """Whether it is an average whose windows do not all count their whole area."""
    sizes = b.shape(node.inputs[0])[1:]
    for size, outputs, kernel, stride, (low, high) in zip(
        sizes, node.shape[1:], node.kernel, node.stride, node.padding, strict=True
    ):
        past = (outputs - 1) * stride + kernel - low - size
        if node.kind == "avg" and (past > high if node.count_padding else low > 0 or past > 0):
            return True
    return False
