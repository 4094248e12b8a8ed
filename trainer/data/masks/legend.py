"""From the values in masks to classes and back, as a spec records it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from fusefleet.checkpoints.format import CheckpointData
from fusefleet.configs.errors import InputError
from fusefleet.configs.sections.data import MAX_CLASSES, DataSpec
from fusefleet.configs.sections.reading import IGNORE, MaskFormat
from fusefleet.trainer.data.masks.values import (
    COLOUR,
    TRANSPARENT,
    colours_of,
    distances,
    key_of,
    read_values,
    value_of,
)
from fusefleet.trainer.data.source import ImageSource

IGNORED, UNKNOWN = -1, -2  # in place of a class's number


@dataclass(frozen=True, kw_only=True)
class Legend:
    names: tuple[str, ...]  # of the classes, in order of their lowest values
    classes: dict[int, int]  # by value
    other: int = UNKNOWN  # the class of any value that is not listed
    format: MaskFormat = field(default_factory=MaskFormat)

    @classmethod
    def numbered(cls, names: tuple[str, ...], ignored: int | None) -> Self:
        """For masks whose values are the classes' numbers."""
        classes = {number: number for number in range(len(names))} | ({} if ignored is None else {ignored: IGNORED})
        return cls(names=names, classes=classes)

    @classmethod
    def of_model(cls, model: CheckpointData) -> "Legend":
        data = model.spec.data
        return replace(
            cls.of(data.model_copy(update={"classes": data.classes or len(model.classes)})), names=model.classes
        )

    @classmethod
    def of(cls, data: DataSpec) -> Self:
        """`data` must have its `mask_values`, and with `numbers` its `classes`."""
        given, form = data.mask_values, data.mask_format or MaskFormat()
        if not isinstance(given, dict):
            names = data.class_names or tuple(map(str, range(data.class_count or 0)))
            return replace(cls.numbered(names, data.ignore_label), format=form)
        listed = dict(sorted((value_of(key), name) for key, name in given.items() if key != "other"))
        rest = [given["other"]] if "other" in given else []
        in_order = [name for name in dict.fromkeys([*listed.values(), *rest]) if name != IGNORE]
        if data.class_count not in (None, len(in_order)):
            raise InputError(
                f"data.classes: the masks have {len(in_order)} ({', '.join(in_order[:10])}), not {data.class_count}; "
                "leave the key out"
            )
        if data.class_names and set(data.class_names) == set(in_order):
            in_order = list(data.class_names)
        number = {name: index for index, name in enumerate(in_order)} | {IGNORE: IGNORED}
        # A prediction gets its class's first value, so a value that the class is named after is put first.
        values = sorted(listed, key=lambda value: key_of(value) != listed[value])
        return cls(
            names=data.class_names or tuple(in_order),
            classes={value: number[listed[value]] for value in values},
            other=number[rest[0]] if rest else UNKNOWN,
            format=form,
        )

    def renamed(self, numbers: Sequence[int], names: tuple[str, ...]) -> Self:
        """The same legend, with class c renumbered to `numbers[c]`, which indexes `names`."""
        new = dict(enumerate(numbers)) | {IGNORED: IGNORED, UNKNOWN: UNKNOWN}
        return replace(self, names=names, classes={v: new[c] for v, c in self.classes.items()}, other=new[self.other])

    @property
    def background(self) -> int:
        """The class named `background` or `bg`, or else the first class that is not ignored."""
        named = [index for index, name in enumerate(self.names) if name.lower() in ("background", "bg")]
        return named[0] if named else min(index for index in self.classes.values() if index >= 0)

    def values_in(self, entries: np.ndarray) -> np.ndarray:
        values = read_values(entries, self.format.channel or "value")
        return values if TRANSPARENT in self.classes else np.where(values == TRANSPARENT, 0, values)

    def classes_in(self, entries: np.ndarray) -> np.ndarray:
        """int32: each entry's class, IGNORED or UNKNOWN."""
        values, which = np.unique(self.values_in(entries), return_inverse=True)
        if self.format.match == "nearest":
            nearest = np.argmin([distances(values, listed) for listed in self.classes], axis=0)
            return np.array(list(self.classes.values()), np.int32)[nearest][which]
        return np.array([self.classes.get(value, self.other) for value in values.tolist()], np.int32)[which]

    def pixels(self, mask: np.ndarray) -> np.ndarray:
        """A mask of classes as the training masks would have it: [H, W] values, or uint8 [H, W, 3 or 4] colours."""
        values, by_alpha = self.predicted_values(), self.format.channel == "alpha"
        if values.max() < COLOUR and not by_alpha:
            return values.astype(np.result_type(*map(np.min_scalar_type, (values.min(), values.max()))))[mask]
        alpha = values if by_alpha else 255 * (values != TRANSPARENT)
        colours = np.column_stack([colours_of(values * (not by_alpha)), alpha]).astype(np.uint8)
        return colours[:, : 3 if (alpha == 255).all() else 4][mask]

    def predicted_values(self) -> np.ndarray:
        """int64 [classes]: the value that stands for each class."""
        values = np.arange(len(self.names))
        if self.other >= 0:
            values[self.other] = next(value for value in (255, *range(1, MAX_CLASSES)) if value not in self.classes)
        for value, index in reversed(self.classes.items()):
            if index >= 0:
                values[index] = value
        return values


@dataclass(frozen=True, eq=False)
class Masks:
    """A source of masks, and their meaning. A stored value `v` of row `r` is of class `table[starts[r] + v]`."""

    source: ImageSource
    entries: np.ndarray  # sorted by row
    classes: np.ndarray  # of each entry
    table: np.ndarray
    starts: np.ndarray

    @classmethod
    def of(cls, source: ImageSource, entries: np.ndarray, legend: Legend) -> Self:
        """Refuses a value that the legend lacks."""
        classes = legend.classes_in(entries)
        if len(wrong := np.flatnonzero(classes == UNKNOWN)):
            name, value = source.describe(int(entries["row"][wrong[0]])), int(legend.values_in(entries)[wrong[0]])
            known = [key_of(one) for one in sorted(legend.classes)]
            is_numbered = all(legend.classes.get(n) in (n, IGNORED) for n in range(len(legend.names)))
            expected = f"run from 0 to {len(legend.names) - 1}" if is_numbered else f"have {', '.join(known[:10])}"
            raise InputError(
                f"{name} has the label {key_of(value)}, but classes {expected}; "
                "mend the mask, or set `data.mask_values`, `data.classes` or `data.ignore_label`"
            )
        return cls(source, entries, classes, *source.class_table(entries, classes))

    def counts(self, rows: np.ndarray, classes: int) -> np.ndarray:
        """int64 [classes + 1]: the pixels of each class in those rows, and last the ignored ones."""
        repeats = np.bincount(rows, minlength=self.entries["row"].max() + 1)[self.entries["row"]]
        return np.bincount(self.classes % (classes + 1), self.entries["pixels"] * repeats, classes + 1).astype(np.int64)
