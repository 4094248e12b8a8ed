"""The `data` section: where the samples come from, and how they are augmented."""

from typing import Annotated, Any, Literal, Self, get_args

from pydantic import AfterValidator, Field, model_validator

from fusefleet.configs.data_paths import with_common_folder
from fusefleet.configs.fields import (
    Count,
    CountOrAuto,
    Flag,
    Fraction,
    LocalPath,
    Margin,
    NameAlone,
    Number,
    OneOrMore,
    Pixels,
    Positive,
    Section,
    Size,
    Text,
    expect,
)
from fusefleet.configs.sections.reading import Columns, Layout, MaskFormat, MaskValues, PixelRange, PixelType, SplitSpec

MAX_CLASSES = 100_000
MAX_CHANNELS = 4096


def _rising(bounds: tuple[float, float]) -> tuple[float, float]:
    if bounds[0] > bounds[1]:
        raise ValueError("give the smaller number first")
    return bounds


_Area = Annotated[float, Field(strict=True, gt=0, le=1)]
_Ratio = Annotated[float, Field(strict=True, ge=0.01, le=100)]


class Flip(Section):
    """Mirror left to right (`flip`) or top to bottom (`vflip`), half of the time."""

    name: Literal["flip", "vflip"] = "flip"


class PadCrop(Section):
    """Pad each side with black, then crop back to size at a random place."""

    name: Literal["pad_crop"] = "pad_crop"
    padding: Margin = 4


class RandomCrop(Section):
    """Take a patch of `image_size` from a random place, at the image's full resolution."""

    name: Literal["random_crop"] = "random_crop"
    patches: CountOrAuto = "auto"


class RandomResizedCrop(Section):
    """Take a box of random area and shape, and resize it to `image_size`."""

    name: Literal["random_resized_crop"] = "random_resized_crop"
    scale: Annotated[tuple[_Area, _Area], AfterValidator(_rising)] = (0.08, 1.0)
    ratio: Annotated[tuple[_Ratio, _Ratio], AfterValidator(_rising)] = (3 / 4, 4 / 3)
    stretch: Flag = True


class ColorJitter(Section):
    """Scale the first three by factors within 1 ± their value, and turn the hue by up to ± that part of a circle."""

    name: Literal["color_jitter"] = "color_jitter"
    brightness: Fraction = 0.4
    contrast: Fraction = 0.4
    saturation: Fraction = 0.4
    hue: Annotated[float, Field(strict=True, ge=0, le=0.5)] = 0.0


class Cutout(Section):
    """Blank a square around a random pixel."""

    name: Literal["cutout"] = "cutout"
    size: Pixels | None = None  # by default, half of the shorter side


class Mixup(Section):
    """Blend with another sample, labels too, by a share drawn from Beta(alpha, alpha)."""

    name: Literal["mixup"] = "mixup"
    alpha: Annotated[float, Field(strict=True, ge=0.01, le=100)] = 0.2


Augmentation = Annotated[
    Flip | PadCrop | RandomCrop | RandomResizedCrop | ColorJitter | Cutout | Mixup,
    Field(discriminator="name"),
    NameAlone,
]


def _distinct(names: tuple[str, ...]) -> tuple[str, ...]:
    if len(set(names)) < max(len(names), 2):
        raise ValueError("name each class once")
    return names


_Classes = Annotated[
    Annotated[int, Field(strict=True, ge=1, le=MAX_CLASSES)] | Annotated[tuple[Text, ...], AfterValidator(_distinct)],
    expect(f"a whole number from 1 to {MAX_CLASSES}, or a list of two or more different names"),
]
_Found = Literal[
    "layout", "columns", "channels_first", "classes", "mask_values", "mask_format", "pixel_type", "pixel_range"
]
FOUND_KEYS = get_args(_Found)


class DataSpec(Section):
    """What is left as None comes from the data."""

    path: LocalPath | None = None
    builtin: Literal["fashion-mnist-sample", "fashion-mnist", "synthetic"] | None = None
    samples: Count | None = None
    task: Literal["classification", "segmentation"] = "classification"
    images: LocalPath | None = None
    masks: LocalPath | None = None
    layout: Literal["literal"] | Layout | None = None
    columns: Columns | None = None
    mask_values: MaskValues | None = None
    mask_format: MaskFormat | None = None
    ignore_label: Annotated[int, Field(strict=True, ge=-(2**31), lt=2**31)] = 255  # in masks
    image_size: Size | None = None
    resize: Literal["whole", "crop"] | None = None
    channels: Annotated[int, Field(strict=True, ge=1, le=MAX_CHANNELS)] | None = None  # not of arrays
    channels_first: Flag | None = None  # of arrays
    pages: Literal["auto", "channels", "first"] = "auto"
    transparency: Literal["auto", "white", "black", "drop", "channel"] = "auto"
    pixel_type: PixelType | None = None
    pixel_range: PixelRange | None = None
    classes: _Classes | None = None
    val_fraction: Annotated[float, Field(strict=True, ge=0, lt=1)] = 0.1
    split: SplitSpec = SplitSpec()
    shuffle: Flag = True
    augment: Annotated[tuple[Augmentation, ...], OneOrMore] = ()
    mean: Annotated[tuple[Number, ...], OneOrMore] | None = None
    std: Annotated[tuple[Positive, ...], OneOrMore] | None = None
    found: dict[_Found, Text] | None = None  # see `configs/found.py`

    @property
    def class_count(self) -> int | None:
        return len(self.classes) if isinstance(self.classes, tuple) else self.classes

    @property
    def class_names(self) -> tuple[str, ...] | None:
        return self.classes if isinstance(self.classes, tuple) else None

    @property
    def is_literal(self) -> bool:
        return self.layout == "literal"

    @property
    def per_pixel(self) -> bool:
        return self.task == "segmentation"

    def augments(self, name: str) -> bool:
        return any(step.name == name for step in self.augment)

    @model_validator(mode="before")
    @classmethod
    def _path_from_images(cls, given: Any) -> Any:
        return with_common_folder(given)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if (self.path is None) == (self.builtin is None):
            raise ValueError("give either `path` (your own data) or `builtin`")
        if self.samples is not None and self.builtin != "synthetic":
            raise ValueError("`samples` goes only with `builtin: synthetic`")
        if self.per_pixel and self.builtin not in (None, "synthetic"):
            raise ValueError(f"{self.builtin} has no masks, so its `task` is classification")
        if self.resize and (self.per_pixel or self.augments("random_crop")):
            raise ValueError("`resize` goes only with classification of whole images; leave it out")
        if self.builtin and (self.images or self.masks or self.columns or self.mask_values):
            raise ValueError("`images`, `masks`, `columns` and `mask_values` describe your own data, not `builtin`")
        if not self.per_pixel and (self.masks or self.mask_values):
            raise ValueError("`masks` and `mask_values` need `task: segmentation`")
        if len({step.name for step in self.augment}) < len(self.augment):
            raise ValueError("`augment` may name each augmentation only once")
        return self
