"""The size and format to which an image file is decoded."""

from dataclasses import dataclass, replace
from typing import Literal

from fusefleet.checkpoints.format import Preprocessing
from fusefleet.configs.graph import Pair
from fusefleet.configs.sections.data import DataSpec


@dataclass(frozen=True, kw_only=True)
class Form:
    """With `resize="shrink"`, an image keeps its aspect ratio, and its shorter side is at most `max(size)`."""

    size: Pair = (1, 1)
    resize: Literal["whole", "crop", "none", "shrink"] = "none"
    crop_fraction: float = 1.0
    interpolation: str = "bilinear"
    grey: bool = False  # else an image keeps its channels
    pages: str = "auto"
    transparency: str = "auto"
    is_mask: bool = False

    def for_masks(self) -> "Form":
        return replace(self, grey=False, transparency="auto", is_mask=True)

    def at_own_size(self) -> "Form":
        return replace(self, size=(1, 1), resize="none", crop_fraction=1.0, interpolation="bilinear")


def form_of(rule: Preprocessing, data: DataSpec, *, grey: bool) -> Form:
    form = Form(grey=grey, pages=data.pages, transparency=data.transparency)
    if rule.resize == "none":
        return form
    size, fraction = rule.plane, rule.crop_fraction
    return replace(form, size=size, resize=rule.resize, crop_fraction=fraction, interpolation=rule.interpolation)
