"""The `data` section: where the samples come from, and how they are augmented."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from fusefleet.configs.fields import (
    Count,
    Flag,
    LocalPath,
    Margin,
    NameAlone,
    Number,
    OneOrMore,
    Positive,
    Section,
    Size,
)

MAX_CLASSES = 100_000


class Flip(Section):
    """Mirror left to right, half of the time."""

    name: Literal["flip"] = "flip"


class PadCrop(Section):
    """Pad each side with black, then crop back to size at a random place."""

    name: Literal["pad_crop"] = "pad_crop"
    padding: Margin = 4


Augmentation = Annotated[Flip | PadCrop, Field(discriminator="name"), NameAlone]


class DataSpec(Section):
    """What is left as None comes from the data."""

    path: LocalPath | None = None
    builtin: Literal["fashion-mnist-sample", "fashion-mnist", "synthetic"] | None = None
    samples: Count | None = None
    task: Literal["classification", "segmentation"] = "classification"
    ignore_label: Annotated[int, Field(strict=True, ge=-(2**31), lt=2**31)] = 255  # in masks
    image_size: Size | None = None
    classes: Annotated[int, Field(strict=True, ge=1, le=MAX_CLASSES)] | None = None
    val_fraction: Annotated[float, Field(strict=True, ge=0, lt=1)] = 0.1
    shuffle: Flag = True
    augment: Annotated[tuple[Augmentation, ...], OneOrMore] = ()
    mean: Annotated[tuple[Number, ...], OneOrMore] | None = None
    std: Annotated[tuple[Positive, ...], OneOrMore] | None = None

    @property
    def per_pixel(self) -> bool:
        return self.task == "segmentation"

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if (self.path is None) == (self.builtin is None):
            raise ValueError("give either `path` (your own data) or `builtin`")
        if self.samples is not None and self.builtin != "synthetic":
            raise ValueError("`samples` goes only with `builtin: synthetic`")
        if self.per_pixel and self.builtin not in (None, "synthetic"):
            raise ValueError(f"{self.builtin} has no masks, so its `task` is classification")
        if len({step.name for step in self.augment}) < len(self.augment):
            raise ValueError("`augment` may name each augmentation only once")
        return self
