"""The keys of the `data` section that say how its files are to be read, and how it is split."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from fusefleet.configs.fields import Count, CountOrZero, LocalPath, Number, Section, Text, expect

IGNORE = "ignore"  # in `mask_values`, in place of a class's name

_COLOUR = r"#[0-9a-f]{6}"


class SplitLocation(Section):
    """Where one split lies: folders or patterns below `path`, or the names of arrays."""

    images: LocalPath
    labels: LocalPath | None = None


class Layout(Section):
    train: SplitLocation | None = None
    val: SplitLocation | None = None
    test: SplitLocation | None = None

    @property
    def places(self) -> dict[str, SplitLocation]:
        return {split: place for split, place in self if place}


Column = Annotated[Count | Text, Field(union_mode="left_to_right"), expect("a column's name, or its number from 1")]


class Columns(Section):
    path: Column | None = None
    label: Annotated[Column | tuple[Column, ...], expect("a column's name or number, or a list of them")] | None = None
    split: Column | None = None
    group: Column | None = None


def _compiles(pattern: str) -> str:
    try:
        re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"this is not a regular expression: {error}") from None
    return pattern


class NamePattern(Section):
    pattern: Annotated[Text, AfterValidator(_compiles)]


class SplitSpec(Section):
    seed: Annotated[int, Field(strict=True, ge=0, lt=2**63)] = 0
    by: Literal["content", "position"] = "content"
    group_by: NamePattern | Column | None = None
    folds: Annotated[int, Field(strict=True, ge=2, le=1000)] | None = None
    fold: CountOrZero = 0

    @model_validator(mode="after")
    def _fold_exists(self) -> Self:
        if self.fold >= (self.folds or 1):
            raise ValueError("`fold` counts from 0, and must be below `folds`")
        return self


def _mask_keys(given: Any) -> Any:
    """One spelling for each key. Python may give numbers, where YAML and JSON give text."""
    if not isinstance(given, dict):
        return given
    tidy = {}
    for key, name in given.items():
        text = str(key).lower()
        if not re.fullmatch(rf"-?[0-9]{{1,9}}|{_COLOUR}|transparent|other", text):
            raise ValueError(f'`{text[:40]}` is not a number, a colour such as "#ff0000", `transparent` or `other`')
        tidy[str(int(text)) if text.lstrip("-").isdigit() else text] = name
    if len({str(name) for name in tidy.values()} - {IGNORE}) < 2:
        raise ValueError("name at least two classes, as in {0: background, 255: cell}")
    return tidy


MaskValues = Annotated[
    Annotated[Literal["numbers"] | dict[str, Text], expect("`numbers`, or a mapping from values to names of classes")],
    BeforeValidator(_mask_keys),
]


class MaskFormat(Section):
    channel: Literal["value", "colour", "alpha"] | None = None
    match: Literal["exact", "nearest"] | None = None
    palette: Annotated[tuple[Annotated[str, Field(pattern=f"^{_COLOUR}$")], ...], Field(max_length=256)] | None = None


def _black_then_white(bounds: tuple[float, float]) -> tuple[float, float]:
    if bounds[0] >= bounds[1]:
        raise ValueError("give the smaller number first")
    return bounds


PixelRange = Annotated[
    Literal["type"] | Annotated[tuple[Number, Number], AfterValidator(_black_then_white)],
    expect("[black, white] with the smaller number first, or `type`"),
]
PixelType = Literal["uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64", "float32", "float64"]
