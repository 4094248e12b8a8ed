"""How a job's images are resized and normalised: as its spec says, else as its starting weights had them."""

import math
from dataclasses import replace

import numpy as np

from fusefleet.checkpoints.format import Preprocessing
from fusefleet.configs.errors import InputError
from fusefleet.configs.graph import Pair
from fusefleet.configs.sections.data import DataSpec
from fusefleet.trainer.data.source import white


def choose_rule(
    data: DataSpec, origin: Preprocessing | None, size: Pair, channels: int, dtype: np.dtype, is_native: bool
) -> Preprocessing:
    """Its `mean` and `std` are empty if they are to be measured. `is_native`: every image has `size` already."""
    mean = _for_each_channel("mean", data.mean, origin.mean if origin else (), channels, dtype)
    std = _for_each_channel("std", data.std, origin.std if origin else (), channels, dtype)
    rule = Preprocessing(input_shape=(channels, *size), scale=1 / white(dtype), mean=mean, std=std)
    if data.augments("random_crop") or (data.per_pixel and is_native):
        return replace(rule, resize="none")  # the model learns things at their own scale, and must be shown them so
    if origin and origin.resize == "crop" and not data.per_pixel and data.resize != "whole":
        return replace(rule, resize="crop", crop_fraction=origin.crop_fraction, interpolation=origin.interpolation)
    return replace(rule, resize=data.resize or "whole")


def for_pixels(rule: Preprocessing, dtype: np.dtype) -> Preprocessing:
    """A trained model's rule, for images of another type than it learnt from."""
    # A wider or signed type was a container for the values, and says nothing of what white is.
    is_picture = any(math.isclose(rule.scale * top, 1) for top in (1, 255, 65535))
    return replace(rule, scale=1 / white(dtype)) if is_picture else rule


def _for_each_channel(
    key: str, given: tuple[float, ...] | None, inherited: tuple[float, ...], channels: int, dtype: np.dtype
) -> tuple[float, ...]:
    if dtype.kind == "f":
        if given is not None:
            raise InputError(f"data.{key}: float images are used as they are; leave the key out, or store integers")
        return (float(key == "std"),) * channels
    if given is not None and len(given) not in (1, channels):
        raise InputError(f"data.{key}: give one number, or one for each of the {channels} channels, not {len(given)}")
    if given is None and inherited and dtype.itemsize > 2 and inherited[0] > 1e-3:
        raise InputError(
            f"these {dtype} images would be divided by {white(dtype):.3g}, which does not suit the starting weights' "
            f"{key}; store them as uint8 or uint16, or set `data.mean` and `data.std`"
        )
    values = given or inherited
    return values if len(values) in (0, channels) else (sum(values) / len(values),) * channels
