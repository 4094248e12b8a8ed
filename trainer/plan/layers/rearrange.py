"""A flatten, a shuffle or a transpose: a view if no value moves in memory, and else a gather."""

import math

import numpy as np

from fusefleet.configs.graph import Rearrange, Shape
from fusefleet.kernels.codegen.buffer import Buffer
from fusefleet.kernels.resampling import Permute
from fusefleet.kernels.sinks import Sink
from fusefleet.kernels.sources import Tensor
from fusefleet.trainer.plan.builder import PlanBuilder, laid_out


def forward(b: PlanBuilder, node: Rearrange) -> None:
    x, origins = b.stored(node.inputs[0]), _origins(b, node)
    if view := _view(x, origins, node.shape):
        b.values[node.name] = view
    else:
        _gather(b, node, x, origins, b.output(node.name))


def backward(b: PlanBuilder, node: Rearrange) -> None:
    g, origins, (before,) = b.stored_gradient(node), np.argsort(_origins(b, node)), node.inputs
    if view := _view(g, origins, b.shape(before)):
        b.add_gradient(node, before, view)
    else:
        _gather(b, node, g, origins, Sink(dx := b.tensor(before)))
        b.add_stored_gradient(node, before, dx)


def _origins(b: PlanBuilder, node: Rearrange) -> np.ndarray:
    """For each output value, the index of the input value that it copies. Both are in channels-last order."""
    channels, *size = b.shape(node.inputs[0])
    places = np.moveaxis(np.arange(channels * math.prod(size)).reshape(*size, channels), -1, 0)
    return np.moveaxis(places.reshape(node.view).transpose(node.order).reshape(node.shape), 0, -1).ravel()


def _view(x: Tensor, origins: np.ndarray, shape: Shape) -> Tensor | None:
    stays = not x.others and np.array_equal(origins, np.arange(math.prod(shape)))
    return Tensor(x.buffer, *laid_out(shape)) if stays else None


def _gather(b: PlanBuilder, node: Rearrange, x: Tensor, origins: np.ndarray, sink: Sink) -> None:
    pixels, channels = np.divmod(origins.reshape(-1, sink.target.channels), x.channels)
    by_pixel = x.shape == sink.shape and (np.arange(len(pixels)) == pixels.T).all() and (channels == channels[0]).all()
    offsets = channels[0] if by_pixel else pixels * x.pitch + channels
    b.run(Permute(Buffer.over(offsets.astype(np.int32).ravel()), bool(by_pixel), x, sink), node.name, sink.target)
