"""The `data` section: where the samples come from, and how they are augmented."""

from typing import Annotated, Any, Literal, Self, get_args

from pydantic import AfterValidator, Field, model_validator

from fusefleet.configs.data_paths import with_common_folder
from fusefleet.configs.fields import (
    Count,
    Flag,
    Fraction,
    LocalPath,
    Number,
    OneOrMore,
    Positive,
    Section,
    Sides,
    Text,
    expect,
)
from fusefleet.configs.sections.augment import Augmentation
from fusefleet.configs.sections.reading import Columns, Layout, MaskFormat, MaskValues, PixelRange, PixelType, SplitSpec
from fusefleet.configs.tasks import TASKS, TaskKind, task_kind

MAX_CLASSES = 100_000
MAX_CHANNELS = 4096


def _distinct(names: tuple[str, ...]) -> tuple[str, ...]:
    if len(set(names)) < max(len(names), 1):
        raise ValueError("name each class once")
    return names


_Classes = Annotated[
    Annotated[int, Field(strict=True, ge=1, le=MAX_CLASSES)] | Annotated[tuple[Text, ...], AfterValidator(_distinct)],
    expect(f"a whole number from 1 to {MAX_CLASSES}, or a list of different names"),
]
_Step = Annotated[float, Field(strict=True, ge=1e-9, le=1e6)]
_Spacing = Annotated[tuple[_Step, _Step, _Step], expect("[depth, height, width] in mm, each above 0")]
_Way = Literal["dataset", "zscore", "ct"]
_Normalise = Annotated[
    _Way | Annotated[tuple[_Way, ...], Field(min_length=1)],
    expect("`dataset`, `zscore` or `ct`, or one for each channel"),
]
_Found = Literal[
    "task", "layout", "columns", "channels_first", "classes", "mask_values", "mask_format", "pixel_type", "pixel_range",
    "volumes", "image_size", "spacing", "normalise",
]  # fmt: skip
FOUND_KEYS = get_args(_Found)


class DataSpec(Section):
    """What is left as None comes from the data."""

    path: LocalPath | None = None
    builtin: Literal["fashion-mnist-sample", "fashion-mnist", "synthetic"] | None = None
    samples: Count | None = None
    task: Literal[*TASKS] | None = None  # type: ignore[valid-type]
    images: LocalPath | None = None
    masks: LocalPath | None = None
    layout: Literal["literal"] | Layout | None = None
    columns: Columns | None = None
    mask_values: MaskValues | None = None
    mask_format: MaskFormat | None = None
    ignore_label: Annotated[int, Field(strict=True, ge=-(2**31), lt=2**31)] = 255  # in masks
    image_size: Sides | None = None
    volumes: Flag | None = None
    spacing: _Spacing | None = None
    normalise: _Normalise | None = None
    foreground_share: Fraction | None = None
    fill_nan: Number | None = None
    resize: Literal["whole", "crop"] | None = None
    channels: Annotated[int, Field(strict=True, ge=1, le=MAX_CHANNELS)] | None = None  # only for image files
    channels_first: Flag | None = None  # only for arrays
    pages: Literal["auto", "channels", "first", "depth"] = "auto"
    transparency: Literal["auto", "white", "black", "drop", "channel"] = "auto"
    pixel_type: PixelType | None = None
    pixel_range: PixelRange | None = None
    classes: _Classes | None = None
    val_fraction: Annotated[float, Field(strict=True, ge=0, lt=1)] = 0.1
    split: SplitSpec = SplitSpec()
    shuffle: Flag = True
    sampling: Literal["uniform", "balanced"] = "uniform"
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
    def kind(self) -> TaskKind:
        return task_kind(self.task)

    @property
    def per_pixel(self) -> bool:
        return self.kind.per_pixel

    @property
    def plane_size(self) -> tuple[int, int] | None:
        """`image_size`, where the data is 2-D."""
        return self.image_size[-2:] if self.image_size else None

    @property
    def volume_keys(self) -> list[str]:
        """The keys whose values apply only to volumes."""
        keys = [key for key in ("spacing", "normalise", "fill_nan") if getattr(self, key) is not None]
        said = {
            "image_size": len(self.image_size or ()) == 3,
            "pages": self.pages == "depth",
            "augment": self.augments("dflip"),
        }
        return keys + [key for key, is_said in said.items() if is_said]

    def augments(self, *names: str) -> bool:
        return any(step.name in names for step in self.augment)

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
        if self.kind.has_targets and self.builtin:
            raise ValueError(f"{self.builtin} has one class for each image, so its `task` cannot be {self.task}")
        if len(self.class_names or ()) == 1 and not self.kind.has_targets:
            raise ValueError("`classes` needs two or more names")
        if self.sampling == "balanced" and self.per_pixel:
            raise ValueError("`sampling: balanced` needs a label for each image; use `train.class_weights: balanced`")
        if self.resize and (self.per_pixel or self.augments("random_crop")):
            raise ValueError("`resize` goes only with whole images that have no masks; leave it out")
        if self.builtin and (self.images or self.masks or self.columns or self.mask_values):
            raise ValueError("`images`, `masks`, `columns` and `mask_values` describe your own data, not `builtin`")
        if not self.per_pixel and (self.masks or self.mask_values):
            raise ValueError("`masks` and `mask_values` need `task: segmentation`")
        if (self.builtin or self.volumes is False) and (keys := self.volume_keys + ["volumes"] * bool(self.volumes)):
            raise ValueError(f"this `{keys[0]}` is for your own volumes, and the data is 2-D images")
        if not self.per_pixel and (self.spacing or self.foreground_share is not None):
            raise ValueError(
                "`spacing` and `foreground_share` need `task: segmentation`; other volumes are resized whole"
            )
        if len({step.name for step in self.augment}) < len(self.augment):
            raise ValueError("`augment` may name each augmentation only once")
        return self
