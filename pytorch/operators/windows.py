"""Padding, pooling and resizing."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fusefleet.configs.graph import AdaptiveMaxPool, Frame, Node, Pair, Pool, Resize
from fusefleet.pytorch.builder import Builder
from fusefleet.pytorch.layout import Traced, Unsupported, by_position
from fusefleet.pytorch.operators.moving import concatenate
from fusefleet.pytorch.operators.table import converts, pair
from fusefleet.pytorch.values import Value, move

_INDICES = Unsupported("its indices are used")
_MODES = {
    "upsample_nearest2d": "nearest",
    "_upsample_nearest_exact2d": "nearest-exact",
    "upsample_bilinear2d": "bilinear",
    "upsample_bicubic2d": "bicubic",
}


@dataclass(frozen=True)
class PaddedBelowAll:
    """A map with a border of minus infinity, which only a max pool can read."""

    node: Node
    margins: tuple[Pair, Pair]
    shape: tuple[int, ...]


@converts("pad", "constant_pad_nd")
def pad(
    graph: Builder, x: Value, pad: Sequence[int], result: torch.Tensor, mode: str = "constant", value: Any = None
) -> Value:
    if not isinstance(x, Traced):
        raise Unsupported("it pads weights")
    sides = [(0, 0)] * len(x.shape) + list(zip(pad[::2], pad[1::2], strict=True))[::-1]
    batch, channels, rows, columns = [*sides[-len(x.shape) :], (0, 0), (0, 0), (0, 0)][:4]
    if any(batch) or len(x.shape) > 4 or (any(channels) and (mode != "constant" or min(channels) < 0)):
        raise Unsupported("it pads other axes than the rows and columns")
    if value == -math.inf and min(*rows, *columns) >= 0 and not any(channels):
        return PaddedBelowAll(graph.node(x), (rows, columns), tuple(result.shape))
    if any((*rows, *columns)):
        placement = by_position((*x.shape[:2], *result.shape[2:]))
        x = graph.apply("sub", lambda a: a - value, x) if value else x
        fields = {"start": (-rows[0], -columns[0]), "outside": "zeros" if mode == "constant" else mode}
        x = Traced(graph.add(Frame, [graph.node(x)], placement.shape, **fields), placement.index)
        x = graph.apply("add", lambda a: a + value, x) if value else x
    before, after = (torch.full((x.shape[0], count, *x.shape[2:]), float(value or 0)) for count in channels)
    return concatenate(graph, [before, x, after], 1)


@converts("max_pool2d", "max_pool2d_with_indices")
def max_pool(
    graph: Builder, x: Value, kernel_size: Any, stride: Any, padding: Any, dilation: Any, result: Any
) -> Value:
    if pair(dilation) != (1, 1):
        raise Unsupported("it is dilated")
    rows, columns = ((side, side) for side in pair(padding))
    if isinstance(x, PaddedBelowAll):
        rows, columns = (
            (low + own[0], high + own[1]) for (low, high), own in zip(x.margins, (rows, columns), strict=True)
        )
        x = Traced.of(x.node)
    y = _pool(graph, x, result, "max", pair(kernel_size), pair(stride or kernel_size), padding=(rows, columns))
    return y if isinstance(result, torch.Tensor) else (y, _INDICES)


@converts("avg_pool2d")
def avg_pool(
    graph: Builder,
    x: Value,
    kernel_size: Any,
    stride: Any,
    padding: Any,
    count_include_pad: bool,
    divisor_override: int | None,
    result: torch.Tensor,
) -> Value:
    if divisor_override:
        raise Unsupported("it has a `divisor_override`")
    margins = tuple((side, side) for side in pair(padding))
    fields = {"padding": margins, "count_padding": count_include_pad or not any(padding)}
    return _pool(graph, x, result, "avg", pair(kernel_size), pair(stride or kernel_size), **fields)


def _pool(graph: Builder, x: Value, result: Any, kind: str, kernel: Pair, stride: Pair, **fields: Any) -> Traced:
    source, shape = _maps(graph, x, result)
    if kernel == stride == (1, 1):
        return Traced.of(source)
    return Traced.of(graph.add(Pool, [source], shape, kind=kind, kernel=kernel, stride=stride, **fields))


@converts("adaptive_avg_pool2d", "_adaptive_avg_pool2d", "adaptive_max_pool2d")
def adaptive_pool(graph: Builder, name: str, x: Value, result: Any) -> Value:
    (source, shape), kind = _maps(graph, x, result), "max" if "max" in name else "avg"
    (height, odd_rows), (width, odd_columns) = map(divmod, source.shape[1:], shape[1:])
    if not (odd_rows or odd_columns):
        y = _pool(graph, x, result, kind, (height, width), (height, width))
    elif kind == "max":
        y = Traced.of(graph.add(AdaptiveMaxPool, [source], shape))
    else:
        y = Traced.of(graph.add(Resize, [source], shape, mode="area"))
    return (y, _INDICES) if kind == "max" else y


@converts("adaptive_avg_pool1d", "adaptive_max_pool1d")
def adaptive_pool_1d(graph: Builder, name: str, x: Value, result: Any) -> Value:
    is_max = "max" in name
    y = adaptive_pool(
        graph, name, move(x, lambda index: index[..., None]), (result[0] if is_max else result)[..., None]
    )
    found = move(y[0] if is_max else y, lambda index: index[..., 0])
    return (found, _INDICES) if is_max else found


@converts(*_MODES)
def resize(
    graph: Builder,
    name: str,
    x: Value,
    result: torch.Tensor,
    align_corners: bool = False,
    scale_factors: Sequence[float] | None = None,
    scales_h: float | None = None,
    scales_w: float | None = None,
) -> Value:
    source, shape = _maps(graph, x, result)
    if shape == source.shape:
        return Traced.of(source)
    scale = tuple(scale_factors) if scale_factors else (scales_h, scales_w) if scales_h and scales_w else None
    is_ratio = scale == (shape[1] / source.shape[1], shape[2] / source.shape[2])
    fields = {"mode": _MODES[name], "align_corners": align_corners, "scale": None if is_ratio else scale}
    return Traced.of(graph.add(Resize, [source], shape, **fields))


def _maps(graph: Builder, x: Value, result: Any) -> tuple[Node, tuple[int, ...]]:
    """The input's node, and the shape of the output's."""
    if len(x.shape) != 4:
        raise Unsupported("its input is not [batch, channels, height, width]")
    return graph.node(x), tuple((result if isinstance(result, torch.Tensor) else result[0]).shape[1:])
