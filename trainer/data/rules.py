"""How a job's images are resized: as its spec says, else as its starting weights had them."""

from dataclasses import replace

from fusefleet.checkpoints.format import Preprocessing
from fusefleet.configs.graph import Shape
from fusefleet.configs.sections.data import DataSpec


def choose_resizing(data: DataSpec, origin: Preprocessing | None, shape: Shape, is_native: bool) -> Preprocessing:
    """A rule that does not yet normalise. `is_native`: every image has the input's size already."""
    rule = Preprocessing(input_shape=shape, scale=1, mean=(), std=())
    if data.augments("random_crop") or (data.per_pixel and is_native):
        return replace(rule, resize="none")  # the model learns objects at their original scale, so never resize
    if origin and origin.resize == "crop" and not data.per_pixel and data.resize != "whole":
        return replace(rule, resize="crop", crop_fraction=origin.crop_fraction, interpolation=origin.interpolation)
    return replace(rule, resize=data.resize or "whole")
