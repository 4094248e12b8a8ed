"""The built-in models whose levels follow from the input's size and spacing.

The rules are those of nnU-Net (Isensee et al., Nature Methods 2021).
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from fusefleet.configs.sections.model import Level, ModelSpec

MIN_SIDE = 4  # of the smallest map
_MAX_LEVELS, _MAX_FILTERS = 6, 256
_MANY_CLASSES = 12

Keys = dict[str, Any]  # of one layer


def first_filters(classes: int) -> int:
    """The first level's width. 16 filters take a quarter of the time of nnU-Net's 32, so a CPU learns more an hour."""
    return 32 if classes > _MANY_CLASSES else 16


def plan_levels(size: Sequence[int], spacing: Sequence[float], filters: int) -> tuple[Level, ...]:
    """An axis that is twice as coarse as the finest is neither convolved nor halved until the others have caught up."""
    axes, sides, levels = range(len(size)), list(size), list[Level]()
    steps, kernel, stride = list(spacing or [1] * len(size)), [1] * len(size), [1] * len(size)
    while len(levels) < _MAX_LEVELS:
        kernel = [3 if step < 2 * min(steps) else was for step, was in zip(steps, kernel, strict=True)]
        width = min(filters << len(levels), _MAX_FILTERS)
        levels.append(Level.model_validate({"filters": width, "kernel": kernel, "stride": stride}))
        if not (long := [axis for axis in axes if sides[axis] >= 2 * MIN_SIDE]):
            break
        finest = min(steps[axis] for axis in long)
        stride = [2 if axis in long and steps[axis] < 2 * finest else 1 for axis in axes]
        if stride.count(2) == 1 and sides[stride.index(2)] < 3 * MIN_SIDE:  # not worth a level
            break
        sides = [-(-side // by) for side, by in zip(sides, stride, strict=True)]
        steps = [step * by for step, by in zip(steps, stride, strict=True)]
    return tuple(levels)


def total_stride(levels: Sequence[Level]) -> list[int]:
    return [math.prod(strides) for strides in zip(*(level.stride for level in levels), strict=True)]


def fitting_size(size: Sequence[int], spacing: Sequence[float]) -> list[int]:
    """`size` rounded up to a multiple of its levels' total stride. Repeats if that makes room for another level."""
    multiple = total_stride(plan_levels(size, spacing, 1))
    rounded = [-(-side // by) * by for side, by in zip(size, multiple, strict=True)]
    return rounded if rounded == list(size) else fitting_size(rounded, spacing)


def levels_of(model: ModelSpec, size: Sequence[int], spacing: Sequence[float], classes: int) -> tuple[Level, ...]:
    return model.levels or plan_levels(size, spacing, first_filters(classes))


def as_layers(model: ModelSpec, levels: Sequence[Level], size: Sequence[int]) -> ModelSpec:
    """The planned model as an explicit list of `layers`, such as a user could have written."""
    layers = _resnet3d(levels) if model.arch == "resnet3d" else _unet(levels, size)
    keys = model.model_dump(exclude={"arch", "levels"}, exclude_none=True)
    return ModelSpec.model_validate(keys | {"layers": list(layers)})


def supervision(model: ModelSpec) -> tuple[float, ...]:
    """The outputs' loss weights for deep supervision. Each output counts half as much as the next larger one."""
    halves = [0.5**number for number in range(1 + sum(layer.output for layer in model.layers or ()))]
    return tuple(weight / sum(halves) for weight in halves)


def _conv(name: str, level: Level, *, strided: bool) -> Keys:
    keys = {"name": name, "op": "conv", "filters": level.filters, "kernel": level.kernel, "bias": False}
    return keys | {"padding": [side // 2 for side in level.kernel]} | ({"stride": level.stride} if strided else {})


def _two_convs(name: str, level: Level, *, strided: bool) -> Iterator[Keys]:
    for index in range(2):
        yield _conv(f"{name}.conv{index}", level, strided=strided and not index)
        yield {"name": f"{name}.norm{index}", "op": "instance_norm", "affine": True}
        yield {"name": f"{name}.act{index}", "op": "leaky_relu"}


def _unet(levels: Sequence[Level], size: Sequence[int]) -> Iterator[Keys]:
    """Every level of the decoder but its smallest gives an output (deep supervision)."""
    multiple = total_stride(levels)
    is_padded = any(side % by for side, by in zip(size, multiple, strict=True))
    if is_padded:
        yield {"name": "pad", "op": "pad", "multiple": multiple}
    for number, level in enumerate(levels):
        yield from _two_convs(f"encoder.{number}", level, strided=True)
    below = f"encoder.{len(levels) - 1}.act1"
    for number in reversed(range(len(levels) - 1)):
        level, stride = levels[number], levels[number + 1].stride
        up = {"filters": level.filters, "kernel": stride, "stride": stride}
        yield {"name": f"up.{number}", "op": "conv_transpose", "inputs": below} | up
        yield {"name": f"join.{number}", "op": "concat", "inputs": [f"encoder.{number}.act1", f"up.{number}"]}
        yield from _two_convs(f"decoder.{number}", level, strided=False)
        below = f"decoder.{number}.act1"
    head = {"op": "conv", "filters": "classes", "kernel": 1}
    for number in () if is_padded else range(1, len(levels) - 2):  # a padded map would not align with its labels
        yield {"name": f"head.{number}", "inputs": f"decoder.{number}.act1", "output": True} | head
    yield {"name": "head", "inputs": below} | head
    if is_padded:
        yield {"name": "crop", "op": "crop", "like": "input"}


def _resnet3d(levels: Sequence[Level]) -> Iterator[Keys]:
    """One label for a whole volume. Batch norm keeps the brightness that instance norm would take away."""
    for number, level in enumerate(levels):
        name, block = f"level.{number}", {"op": "conv_bn", "relu": True}
        for index in range(3 if number else 1):
            keys = _conv(f"{name}.{index}", level, strided=not index) | block
            del keys["bias"]
            yield keys | ({"residual": f"{name}.0"} if index == 2 else {})
    yield {"name": "pool", "op": "global_avg_pool"}
    yield {"name": "fc", "op": "linear", "features": "classes"}
