"""The values of black and white in a set of images, and what follows from them.

A type says little: 12 bits are kept in 16, and floats may run to 1 or to 255. So the range is found from the values.
A picture's range starts at 0 and ends at the white of some bit depth. Any other range is a measurement's, such as CT
numbers or standardised values, and cannot be converted to or from.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from fusefleet.checkpoints.format import Preprocessing
from fusefleet.configs.errors import InputError
from fusefleet.configs.sections.data import DataSpec
from fusefleet.trainer.data.source import white

Range = tuple[float, float]

LARGEST = 1e30  # a value past this marks missing data
NOT_FINITE = "NaN or Inf, or a mark for missing data such as -3.4e38"

_DEPTHS = (8, 10, 12, 14, 16, 24, 31, 32, 63, 64)
_OVERSHOOT = 0.1  # how far floats may go past black or white, as a fraction; resizing and sharpening cause this


@dataclass(frozen=True)
class Values:
    """The type and the statistics of a set of images."""

    dtype: np.dtype
    low: float
    high: float
    mean: float
    std: float

    @property
    def range(self) -> Range:
        if self.dtype == np.uint8:
            return 0.0, 255.0
        if self.dtype.kind == "f":
            for top in (1.0, 255.0):
                if self.low >= -_OVERSHOOT * top and top // 4 <= self.high <= (1 + _OVERSHOOT) * top:
                    return 0.0, top
        if self.low < 0 or (self.dtype.kind == "f" and not 255 < self.high <= 65535):
            return _rounded(self.low), _rounded(max(self.high, self.low + 1e-3 * abs(self.low)))
        top = next(2.0**depth - 1 for depth in _DEPTHS if self.high <= 2.0**depth - 1)
        return 0.0, top if self.dtype.kind == "f" else min(top, float(white(self.dtype)))

    def __str__(self) -> str:
        return f"{self.dtype} from {self.low:.4g} to {self.high:.4g}"


def _rounded(value: float) -> float:
    return float(f"{value:.6g}")


def is_picture(bounds: Range) -> bool:
    return bounds[0] == 0 and math.log2(bounds[1] + 1).is_integer()


def type_range(dtype: np.dtype) -> Range:
    return 0.0, float(white(dtype))


def choose_range(values: Values, data: DataSpec, where: str) -> Range:
    """The spec's pixel range, which must fit the images; or if the spec has none, the range found from them."""
    if data.pixel_type not in (None, values.dtype.name):
        raise InputError(f"data.pixel_type: the images in {where} are {values.dtype}; leave the key out")
    if not isinstance(data.pixel_range, tuple):
        return type_range(values.dtype) if data.pixel_range else values.range
    low, high = data.pixel_range
    if abs(values.mean - (low + high) / 2) > 0.51 * (high - low):  # a range that was found has been rounded
        raise InputError(
            f"data.pixel_range: the images in {where} are {values}, mostly outside it; "
            f"leave the key out, or set {_key(values.range)}"
        )
    return data.pixel_range


def refuse_other_scale(train: Values, val: Values, data: DataSpec, where: str) -> None:
    """Refuses splits whose scales differ greatly, as when only the training images were divided by 255."""
    sizes = [(max(abs(one.low), abs(one.high)), abs(one.mean) + one.std) for one in (train, val)]
    is_apart = any(all(a > 8 * b > 0 for a, b in zip(*pair, strict=True)) for pair in (sizes, sizes[::-1]))
    if is_apart and train.dtype == val.dtype and data.pixel_range is None:
        raise InputError(
            f"{where}: the training images are {train}, but the validation images {val}. Bring them to one scale, "
            f"or if they are meant so, set {_key(train.range)}"
        )


def normalisation(
    rule: Preprocessing, data: DataSpec, origin: Preprocessing | None, values: Values, bounds: Range
) -> Preprocessing:
    """`rule` with its scale and range. Its `mean` and `std` are empty if they are to be measured."""
    channels, dtype = rule.input_shape[0], values.dtype
    # A type of 32 or 64 bits is only a container, and its maximum says nothing of the values.
    scale = 1 / (max(map(abs, bounds)) if dtype.kind != "f" and dtype.itemsize > 2 else white(dtype))
    mean: tuple[float, ...]
    std: tuple[float, ...]
    mean, std = ((0.0,), (1.0,)) if dtype.kind == "f" else ((), ())
    if origin and (dtype.kind != "f" or (is_picture(bounds) and data.pixel_range != "type")):
        mean, std = _inherited(origin, scale, bounds) or (mean, std)
        # A few saturated pixels can give a dim scan a range of which it uses almost nothing.
        is_dim = dtype != np.uint8 and 32 * values.std < bounds[1] - bounds[0] and data.pixel_range is None
        if is_dim and origin.pixel_type != dtype.name:
            mean = std = ()
    return replace(
        rule,
        scale=scale,
        mean=_for_each_channel("mean", data.mean, mean, channels),
        std=_for_each_channel("std", data.std, std, channels),
        pixel_type=dtype.name,
        pixel_range=bounds,
    )


def _inherited(
    origin: Preprocessing, scale: float, bounds: Range
) -> tuple[tuple[float, ...], tuple[float, ...]] | None:
    """The mean and deviation that give black and white the inputs that they had under `origin`."""
    old = origin.pixel_range or (0.0, 1 / origin.scale)
    if math.isclose(origin.scale, scale) and (np.allclose(old, bounds) or not is_picture(old)):
        return origin.mean, origin.std
    if not is_picture((old[0], round(old[1]))):
        return None
    stretch = (bounds[1] - bounds[0]) * scale / (old[1] * origin.scale)
    return tuple(mean * stretch + bounds[0] * scale for mean in origin.mean), tuple(std * stretch for std in origin.std)


def _for_each_channel(
    key: str, given: tuple[float, ...] | None, default: tuple[float, ...], channels: int
) -> tuple[float, ...]:
    if given is not None and len(given) not in (1, channels):
        raise InputError(f"data.{key}: give one number, or one for each of the {channels} channels, not {len(given)}")
    values = given or default
    return values if len(values) in (0, channels) else (sum(values) / len(values),) * channels


def for_values(rule: Preprocessing, values: Values, given: Range | None = None) -> tuple[Preprocessing, str | None]:
    """A trained model's rule, adapted to new images, and a remark if their range had to be guessed.

    `given` is their range, if the user has stated it. Images that cannot be brought to the model's range are refused.
    """
    trained, own = rule.pixel_range, given or values.range
    if trained is None:  # floats, in a checkpoint that does not record their range
        remark = f"these {values.dtype} images are scaled to 0..1, but this model's range is not recorded"
        return (rule, None) if values.dtype.kind == "f" else (replace(rule, scale=1 / own[1]), remark)
    if given is None and _is_like(values, rule):
        return rule, None
    if given is None and not (is_picture(trained) and is_picture(own)):
        raise InputError(
            f"this model was trained on {rule.pixel_type} from {trained[0]:.4g} to {trained[1]:.4g}, and these images "
            f"are {values}. Convert them, or say which of their values match those two, as in --set {_key(own)}"
        )
    stretch = (trained[1] - trained[0]) / (own[1] - own[0])
    shift = (trained[0] - own[0] * stretch) * rule.scale
    converted = replace(rule, scale=rule.scale * stretch, mean=tuple(mean - shift for mean in rule.mean))
    is_guess = given is None and own != type_range(values.dtype)
    remark = f"these images are {values}, so {own[1]:.0f} is taken for white; to say otherwise, --set {_key(own)}"
    return converted, remark if is_guess else None


def _is_like(values: Values, rule: Preprocessing) -> bool:
    """Whether the values may come from the same source as the training images, and so need no conversion."""
    assert rule.pixel_range and rule.pixel_type
    (low, high), trained = rule.pixel_range, np.dtype(rule.pixel_type)
    if not is_picture((low, high)):  # a measurement's unit does not change with its type
        is_same_kind = (values.dtype.kind == "f") == (trained.kind == "f") or high - low > 255
        return values.dtype != np.uint8 and is_same_kind and 2 * low - high <= values.mean <= 2 * high - low
    if values.dtype.kind == "f" == trained.kind:
        return values.mean <= high and not (high > 1 and values.range == (0, 1)) and values.low >= -high / 4
    return values.dtype == trained and values.mean <= high


def _key(bounds: Range) -> str:
    return f"'data.pixel_range=[{bounds[0]:.10g}, {bounds[1]:.10g}]'"
