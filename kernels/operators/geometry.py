"""A convolution over 1, 2 or 3 axes, from the caller's arguments."""

import math
from dataclasses import dataclass, replace

import numpy as np

from fusefleet.kernels.convolution.layer import ConvProblem
from fusefleet.kernels.convolution.shape import ConvShape, Extent
from fusefleet.kernels.operators import arguments
from fusefleet.kernels.operators.arguments import Array, Padding, PerAxis


@dataclass(frozen=True)
class Geometry:
    """A conv's geometry. A transposed conv is described by the conv whose input gradient it computes."""

    batch: int
    channels: int
    filters: int
    groups: int
    axes: tuple[Extent, ...]
    algorithm: str
    dtype: np.dtype

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.batch, self.channels, *(axis.size for axis in self.axes)

    @property
    def output_shape(self) -> tuple[int, ...]:
        return self.batch, self.filters, *(axis.output for axis in self.axes)

    @property
    def weight_shape(self) -> tuple[int, ...]:
        return self.filters, self.channels // self.groups, *(axis.kernel for axis in self.axes)

    @property
    def shape(self) -> ConvShape:
        return ConvShape.over(self.axes, self.channels, self.filters, self.groups)

    @property
    def input_map(self) -> tuple[int, int]:
        """The rows and columns of the kernels' tensor."""
        return self.shape.depth.size * self.shape.size[0], self.shape.size[1]

    @property
    def output_map(self) -> tuple[int, int]:
        return self.shape.depth.output * self.shape.output[0], self.shape.output[1]

    @property
    def layer(self) -> ConvProblem:
        return ConvProblem(self.shape, self.algorithm, bf16=self.dtype != np.float32)


def conv_geometry(
    x: Array, weight: Array, stride: PerAxis, padding: Padding, dilation: PerAxis, groups: int, algorithm: str
) -> Geometry:
    axes, groups = _axes(x, weight, stride, padding, dilation), arguments.whole("groups", groups, 1)
    if x.shape[1] % groups or len(weight) % groups:
        raise ValueError(f"groups: expected a divisor of {x.shape[1]} channels and {len(weight)} filters, got {groups}")
    if weight.shape[1] * groups != x.shape[1]:
        expected = (len(weight), x.shape[1] // groups, *weight.shape[2:])
        raise ValueError(
            f"weight: expected shape {expected} (filters, channels / groups, kernel) for x of shape {x.shape} and "
            f"groups={groups}, got {weight.shape}"
        )
    axes = tuple(_same(axis) for axis in axes) if isinstance(padding, str) else axes
    if any(axis.output < 1 for axis in axes):
        reach, padded = tuple(a.reach for a in axes), tuple(a.size + sum(a.padding) for a in axes)
        raise ValueError(f"x: expected a padded size of at least the dilated kernel's {reach}, got {padded}")
    return _checked(Geometry(len(x), x.shape[1], len(weight), groups, axes, algorithm, x.dtype))


def transposed_geometry(
    x: Array,
    weight: Array,
    stride: PerAxis,
    padding: Padding,
    output_padding: PerAxis,
    dilation: PerAxis,
    groups: int,
    algorithm: str,
) -> Geometry:
    axes, groups = _axes(x, weight, stride, padding, dilation), arguments.whole("groups", groups, 1)
    extras = arguments.per_axis("output_padding", output_padding, len(axes), 0)
    if len(weight) != x.shape[1]:
        raise ValueError(
            f"weight: expected shape {(x.shape[1], *weight.shape[1:])} (channels, filters / groups, kernel) for x of "
            f"shape {x.shape}, got {weight.shape}"
        )
    if x.shape[1] % groups:
        raise ValueError(f"groups: expected a divisor of {x.shape[1]} channels, got {groups}")
    if any(extra >= max(axis.stride, axis.dilation) for extra, axis in zip(extras, axes, strict=True)):
        limits = tuple(max(axis.stride, axis.dilation) for axis in axes)
        raise ValueError(f"output_padding: expected less than the stride or dilation, {limits}, got {extras}")
    if isinstance(padding, str):
        if any(extras):
            raise ValueError(f'output_padding: expected 0, since "same" fixes the size of y, got {extras}')
        axes = tuple(_same(replace(axis, size=axis.size * axis.stride)) for axis in axes)
    else:
        axes = tuple(
            replace(a, size=(a.size - 1) * a.stride + a.reach - sum(a.padding) + extra)
            for a, extra in zip(axes, extras, strict=True)
        )
    if any(axis.size < 1 for axis in axes):
        sizes = tuple(axis.size for axis in axes)
        raise ValueError(f"padding: expected one that leaves some of y, got {padding!r}, which makes its size {sizes}")
    return _checked(Geometry(len(x), weight.shape[1] * groups, x.shape[1], groups, axes, algorithm, x.dtype))


def _axes(x: Array, weight: Array, stride: PerAxis, padding: Padding, dilation: PerAxis) -> tuple[Extent, ...]:
    x, weight = arguments.activation("x", x), arguments.array_of("weight", weight, np.float32)
    if not 3 <= x.ndim <= 5 or 0 in x.shape[1:]:
        raise ValueError(f"x: expected a batch, channels and 1, 2 or 3 spatial axes with pixels, got shape {x.shape}")
    if weight.ndim != x.ndim or not weight.size:
        raise ValueError(f"weight: expected {x.ndim} axes, none empty, for x of shape {x.shape}, got {weight.shape}")
    count = x.ndim - 2
    strides, dilations = (
        arguments.per_axis("stride", stride, count, 1),
        arguments.per_axis("dilation", dilation, count, 1),
    )
    margins = arguments.margins(padding, count) or ((0, 0),) * count
    return tuple(map(Extent, x.shape[2:], weight.shape[2:], strides, margins, dilations))


def _same(axis: Extent) -> Extent:
    total = max((math.ceil(axis.size / axis.stride) - 1) * axis.stride + axis.reach - axis.size, 0)
    return replace(axis, padding=(total // 2, total - total // 2))


def _checked(geometry: Geometry) -> Geometry:
    if geometry.algorithm not in ("auto", "direct", "winograd"):
        raise ValueError(f'algorithm: expected "auto", "direct" or "winograd", got {geometry.algorithm!r}')
    plane = geometry.shape
    if geometry.algorithm == "winograd" and not plane.suits_winograd:
        raise ValueError(
            'algorithm: for "winograd", expected a 3×3 kernel with stride 1 and dilation 1 on the last two axes, '
            f'got kernel {plane.kernel}, stride {plane.stride} and dilation {plane.dilation}; use "auto"'
        )
    return geometry
