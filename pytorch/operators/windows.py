"""Padding, pooling and resizing."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fusefleet.configs.graph import AdaptiveMaxPool, Frame, Node, Pair, PerAxis, Pool, Resize
from fusefleet.pytorch.builder import GraphBuilder
from fusefleet.pytorch.layout import ResultLayout, Traced, Unsupported, by_position
from fusefleet.pytorch.operators.moving import concatenate
from fusefleet.pytorch.operators.table import converts, per_axis
from fusefleet.pytorch.values import Value

_INDICES = Unsupported("its indices are used")
_ADAPTIVE = ("adaptive_avg_pool", "_adaptive_avg_pool", "adaptive_max_pool")
_MODES = {
    "upsample_nearest2d": "nearest",
    "_upsample_nearest_exact2d": "nearest-exact",
    "upsample_bilinear2d": "bilinear",
    "upsample_bicubic2d": "bicubic",
    "upsample_nearest3d": "nearest",
    "_upsample_nearest_exact3d": "nearest-exact",
    "upsample_trilinear3d": "bilinear",
}


@dataclass(frozen=True)
class MinusInfPadded:
    """A map with a border of minus infinity, which only a max pool can read."""

    inner: Traced
    margins: list[Pair]
    shape: tuple[int, ...]


@converts("pad", "constant_pad_nd")
def pad(
    graph: GraphBuilder, x: Value, pad: Sequence[int], result: torch.Tensor, mode: str = "constant", value: Any = None
) -> Value:
    if not isinstance(x, Traced):
        raise Unsupported("it pads weights")
    sides = [(0, 0)] * len(x.shape) + list(zip(pad[::2], pad[1::2], strict=True))[::-1]
    batch, channels, *margins = sides[-len(x.shape) :] + [(0, 0)] * (len(x.shape) < 2)
    if any(batch) or len(margins) > graph.axes or (any(channels) and (mode != "constant" or min(channels) < 0)):
        raise Unsupported("it pads other axes than the spatial ones")
    if value == -math.inf and min(map(min, margins), default=0) >= 0 and not any(channels):
        placement = by_position(x.shape, graph.axes)
        return MinusInfPadded(Traced(graph.node(x), placement.index), margins, tuple(result.shape))
    if any(map(any, margins)):
        placement = by_position((*x.shape[:2], *result.shape[2:]), graph.axes)
        x = graph.apply("sub", lambda a: a - value, x) if value else x
        fields = {"start": [-low for low, _ in margins], "outside": "zeros" if mode == "constant" else mode}
        x = Traced(graph.add(Frame, [graph.node(x)], placement.shape, **fields), placement.index)
        x = graph.apply("add", lambda a: a + value, x) if value else x
    before, after = (torch.full((x.shape[0], count, *x.shape[2:]), float(value or 0)) for count in channels)
    return concatenate(graph, [before, x, after], 1)


@converts("max_pool2d", "max_pool2d_with_indices", "max_pool3d", "max_pool3d_with_indices")
def max_pool(
    graph: GraphBuilder, name: str, x: Value, kernel_size: Any, stride: Any, padding: Any, dilation: Any, result: Any
) -> Value:
    axes = _axes_of(name, x)
    if max(per_axis(dilation, axes)) > 1:
        raise Unsupported("it is dilated")
    margins = [(side, side) for side in per_axis(padding, axes)]
    if isinstance(x, MinusInfPadded):
        margins = [(low + own[0], high + own[1]) for (low, high), own in zip(x.margins, margins, strict=True)]
        x = x.inner
    window = per_axis(kernel_size, axes), per_axis(stride or kernel_size, axes)
    y = _pool(graph, x, result, "max", *window, padding=margins)
    return y if isinstance(result, torch.Tensor) else (y, _INDICES)


@converts("avg_pool2d", "avg_pool3d")
def avg_pool(
    graph: GraphBuilder,
    name: str,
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
    axes = _axes_of(name, x)
    margins = tuple((side, side) for side in per_axis(padding, axes))
    fields = {"padding": margins, "count_padding": count_include_pad or not any(padding)}
    return _pool(graph, x, result, "avg", per_axis(kernel_size, axes), per_axis(stride or kernel_size, axes), **fields)


def _pool(
    graph: GraphBuilder, x: Value, result: Any, kind: str, kernel: PerAxis, stride: PerAxis, **fields: Any
) -> Traced:
    node, placement = _maps(graph, x, result)
    if max(*kernel, *stride) > 1:
        node = graph.add(Pool, [node], placement.shape, kind=kind, kernel=kernel, stride=stride, **fields)
    return Traced(node, placement.index)


@converts(*(f"{pool}{axes}d" for pool in _ADAPTIVE for axes in (1, 2, 3)))
def adaptive_pool(graph: GraphBuilder, name: str, x: Value, result: Any) -> Value:
    _axes_of(name, x)
    (source, placement), kind = _maps(graph, x, result), "max" if "max" in name else "avg"
    window, odd = zip(*map(divmod, source.shape[1:], placement.shape[1:]), strict=True)
    if not any(odd):
        y = _pool(graph, x, result, kind, window, window)
    elif kind == "max":
        y = Traced(graph.add(AdaptiveMaxPool, [source], placement.shape), placement.index)
    else:
        y = Traced(graph.add(Resize, [source], placement.shape, mode="area"), placement.index)
    return (y, _INDICES) if kind == "max" else y


@converts(*_MODES)
def resize(
    graph: GraphBuilder,
    name: str,
    x: Value,
    result: torch.Tensor,
    align_corners: bool = False,
    scale_factors: Sequence[float] | None = None,
    scales_d: float | None = None,
    scales_h: float | None = None,
    scales_w: float | None = None,
) -> Value:
    axes, (source, placement) = _axes_of(name, x), _maps(graph, x, result)
    if placement.shape == source.shape:
        return Traced(source, placement.index)
    given = scale_factors or (scales_d, scales_h, scales_w)[-axes:]
    scale = (*given, *[1.0] * (graph.axes - axes)) if all(given) else None
    is_ratio = scale == tuple(new / old for new, old in zip(placement.shape[1:], source.shape[1:], strict=True))
    fields = {"mode": _MODES[name], "align_corners": align_corners, "scale": None if is_ratio else scale}
    return Traced(graph.add(Resize, [source], placement.shape, **fields), placement.index)


def _axes_of(name: str, x: Value) -> int:
    """The number of spatial axes of an operator such as `avg_pool3d`. Its input must have exactly that many."""
    axes = int(name.removesuffix("_with_indices")[-2])
    if len(x.shape) != 2 + axes:
        raise Unsupported(f"its input is not a batch of channels with {axes} spatial axes")
    return axes


def _maps(graph: GraphBuilder, x: Value, result: Any) -> tuple[Node, ResultLayout]:
    """The input's node, and the result's layout."""
    return graph.node(x), by_position((result if isinstance(result, torch.Tensor) else result[0]).shape, graph.axes)
