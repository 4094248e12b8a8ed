"""What the values in a set of masks mean: class numbers, grey levels, colours, or two levels with blur between them."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

import numpy as np

from fusefleet.configs.errors import InputError, some
from fusefleet.configs.found import with_found
from fusefleet.configs.sections.data import MAX_CLASSES, DataSpec
from fusefleet.configs.sections.reading import IGNORE, MaskFormat, MaskValues
from fusefleet.trainer.data.masks.values import (
    COLOUR,
    TRANSPARENT,
    colours_of,
    distances,
    key_of,
    read_values,
    value_of,
)

_WHITES = {1, 255, 65535}  # of 1, 8 and 16 bits
_VOIDS = (65535, -1, -100)  # 16-bit and signed masks mark ignored pixels with these in place of 255
_VISIBLE = 32  # a darker grey looks black, so nobody chooses it to tell classes apart by eye
_MAX_LISTED = 256


class OneClassError(InputError):
    """The masks hold nothing but the background."""


@dataclass(frozen=True)
class _ValueCounts:
    """Each entry's value and row, and the distinct values with their totals."""

    each: np.ndarray
    rows: np.ndarray
    values: np.ndarray
    pixels: np.ndarray
    solid: np.ndarray
    is_lossy: bool
    where: str
    name: Callable[[int], str]

    def rows_with(self, values: Iterable[int]) -> set[int]:
        return set(self.rows[np.isin(self.each, list(values))].tolist())

    def names(self, rows: Iterable[int]) -> str:
        first = sorted(rows)
        return ", ".join(map(self.name, first[:3])) + (f" and {len(first) - 3:,} more" if len(first) > 3 else "")


def find_mask_values(
    entries: np.ndarray, name: Callable[[int], str], data: DataSpec, where: str
) -> tuple[DataSpec, list[str]]:
    """`data` with `mask_values`, `mask_format` and `classes` filled in, and warnings. `name` gives a row's name."""
    given = data.mask_format or MaskFormat()
    channel = given.channel or _channel(entries, data.mask_values)
    each = read_values(entries, channel)
    if not (each == 0).any():
        each = np.where(each == TRANSPARENT, 0, each)
    values, which = np.unique(each, return_inverse=True)
    pixels, solid = (np.bincount(which, entries[field]) for field in ("pixels", "solid"))
    seen = _ValueCounts(each, entries["row"], values, pixels, solid, bool(entries["is_lossy"].any()), where, name)

    mapping, match, notes = data.mask_values, given.match, list[str]()
    is_open = mapping is None or (isinstance(mapping, dict) and not set(values.tolist()) <= _listed(mapping))
    if is_open and match != "exact" and (levels := _levels_under_blur(seen) or _levels_beside_strays(seen, data)):
        match, mapping = "nearest", mapping or _two_levels(seen, levels)
        notes.append(f"{where}: the masks are blurred, so each pixel takes the nearest of {some(list(mapping))}")
    elif mapping is None:
        mapping, notes = _exact_values(seen, data)
    if (
        channel == "colour"
        and not (given.channel or data.mask_values)
        and (entries["in_palette"] & (each >= COLOUR)).any()
    ):
        notes.append(f"{where}: the masks' palettes do not agree with their indices, so their colours are the classes")
    classes = data.classes
    if mapping == "numbers":
        ignored = _ignored(values, data) if data.mask_values is None else {data.ignore_label}
        numbers = [value for value in values.tolist() if value not in ignored and 0 <= value < MAX_CLASSES]
        if (count := data.class_count or max(numbers, default=0) + 1) < 2 and not data.classes:
            raise _one_class(seen)
        classes = classes or count
        is_plain = count <= _MAX_LISTED and not ignored & set(range(count))
        if data.mask_values is None and (is_plain or ignored - {data.ignore_label}):
            names = data.class_names or map(str, range(count))
            mapping = {str(n): name for n, name in enumerate(names)} | dict.fromkeys(map(str, sorted(ignored)), IGNORE)
    elif mapping:
        classes = classes or len(set(mapping.values()) - {IGNORE})
    palette = given.palette or (_palette(entries) if channel == "value" else None)
    form = MaskFormat(channel=channel, match=match or "exact", palette=palette)
    return with_found(data, mask_values=mapping, mask_format=form, classes=classes), notes


def _listed(mapping: Mapping[str, str]) -> set[int]:
    return {value_of(key) for key in mapping if key != "other"}


def _channel(entries: np.ndarray, mapping: str | Mapping[str, str] | None) -> Literal["value", "colour", "alpha"]:
    """A palette's indices are its labels, unless only its colours are the same in all masks."""
    if mapping == "numbers":
        return "value"
    indexed, direct = entries[entries["in_palette"]], entries[~entries["in_palette"]]
    if len(direct) and np.ptp(direct["alpha"]):
        return "alpha" if not np.ptp(direct["colour"]) else "colour"
    if isinstance(mapping, Mapping):
        has_indices, has_colours = (set(indexed[field].tolist()) <= _listed(mapping) for field in ("value", "colour"))
        if any(key.startswith("#") for key in mapping) or (has_colours and not has_indices):
            return "colour"
    if not len(indexed):
        return "value"
    indices, colours = np.unique(np.stack([indexed["value"], indexed["colour"]]), axis=1)
    if (direct["value"] >= COLOUR).any():
        return "colour"
    if len(set(indices.tolist())) < len(indices):
        # The palettes differ between masks. An encoder that builds one for each file leaves no index unused. If there
        # are gaps, or no colour recurs, or other masks hold the indices as numbers, the colours are only for display.
        has_gaps = (np.bincount(indexed["row"])[indexed["row"]] <= indexed["value"]).any()
        is_shared = len(set(colours[colours > 0].tolist())) < np.count_nonzero(colours)
        is_for_show = (
            has_gaps or len(colours) == len(indexed) > 4 or np.isin(direct["value"], indices[indices > 0]).any()
        )
        return "value" if is_for_show and not is_shared else "colour"
    # An encoder that builds a palette for a grey image, as GIF's does, gives the greys arbitrary indices.
    is_grey = colours.max() < COLOUR and len(set(colours.tolist())) == len(colours)
    is_renumbered = (np.diff(colours) < 0).any() or colours[colours < 255].max(initial=0) in range(1, _VISIBLE)
    return "colour" if is_grey and (is_renumbered or np.isin(colours[colours > 0], direct["value"]).any()) else "value"


def _palette(entries: np.ndarray) -> tuple[str, ...] | None:
    if not len(indexed := entries[entries["in_palette"] & (entries["value"] < 255)]):
        return None
    palette = np.zeros((indexed["value"].max() + 1, 3), np.uint8)
    palette[indexed["value"]] = colours_of(indexed["colour"])
    return tuple(f"#{colour.tobytes().hex()}" for colour in palette)


def _levels_under_blur(seen: _ValueCounts) -> list[int]:
    """The values that the masks had before JPEG or smoothing added others; none if they are not blurred."""
    values, pixels, solid = seen.values, seen.pixels, seen.solid
    if not seen.is_lossy and (len(values) < 5 or solid.sum() < 0.1 * pixels.sum()):
        return []
    first = int(values[pixels.argmax()])
    spread = distances(values, first)
    if spread.max() < _VISIBLE:
        return [first] if seen.is_lossy else []
    is_far = 2 * spread > spread.max()
    levels = [first, int(values[is_far][(solid + pixels / pixels.sum())[is_far].argmax()])]
    reach = distances(np.array(levels[1]), first) / 8
    is_left = np.min([distances(values, level) for level in levels], axis=0) > reach
    if seen.is_lossy:  # JPEG leaves no area uniform, but a true level is still a peak among the remaining pixels
        if pixels[is_left].sum() > 0.5 * pixels.sum() and solid.sum() < 0.25 * pixels.sum():
            raise _photographs(seen)
        floor = 0.02 * pixels[distances(values, levels[1]) <= reach].sum()
        while is_left.any():
            is_near = is_left & (distances(values, peak := int(values[is_left][pixels[is_left].argmax()])) <= reach / 2)
            if pixels[is_near].sum() < max(0.3 * pixels[is_left].sum(), floor):
                break
            levels.append(peak)
            is_left &= distances(values, peak) > reach
        return sorted(levels)
    is_spread = pixels[is_left].max(initial=0) < 0.1 * pixels[is_left].sum()
    if set(levels) == {0, 255} and len(values) > 192 and is_spread and solid[is_left].sum() < solid[values == 255]:
        return sorted(levels)  # smoothed and then enlarged, so that even the blur has areas
    is_area = (solid >= 0.25 * pixels) & (solid >= 1e-3 * solid[values == levels[1]])
    is_blur = ~is_area & ~np.isin(values, levels)
    has_both_ends = all((is_blur & (distances(values, level) < 4 * reach)).any() for level in levels)
    if not has_both_ends or is_blur.sum() < max(3, is_area.sum()):
        return []
    return sorted({*levels, *values[is_area & is_left].tolist()})


def _levels_beside_strays(seen: _ValueCounts, data: DataSpec) -> list[int]:
    """[0, 255] if the masks are black and white but for a few isolated pixels, as a brush may leave; else empty."""
    is_level, white = np.isin(seen.values, (0, 255)), seen.pixels[seen.values == 255].sum()
    has_strays = not seen.solid[~is_level].any() and 0 < seen.pixels[~is_level].sum() < 0.01 * white
    is_open = data.mask_values is None and data.class_count in (None, 2) and seen.solid[is_level].all()
    return [0, 255] if has_strays and is_open and is_level.sum() == 2 else []


def _two_levels(seen: _ValueCounts, levels: list[int]) -> dict[str, str]:
    if len(levels) == 1:
        raise InputError(
            f"{seen.where}: JPEG does not keep class numbers, and has blurred those of masks such as "
            f"{seen.names(seen.rows[:1].tolist())}; save the masks again as PNG, from their originals"
        )
    # JPEG may have moved black and white a little.
    levels = [0 if level < 8 else 255 if 247 < level < 255 else level for level in levels]
    if len(levels) > 2:
        raise InputError(
            f"{seen.where}: JPEG or smoothing has blurred the masks, and the edge between two classes may look like a "
            f"third. Save them again without blur, or take each pixel's nearest with {_suggestion(levels)}"
        )
    ones = seen.rows_with([1]) - seen.rows_with(seen.values[seen.values > 1])
    if not seen.is_lossy and len(ones) > 0.01 * len(set(seen.rows.tolist())):
        raise InputError(f"{seen.where}: most masks are blurred, but {seen.names(ones)} hold only 0 and 1; mend them")
    return {key_of(level): key_of(level) for level in levels}


def _exact_values(seen: _ValueCounts, data: DataSpec) -> tuple[MaskValues, list[str]]:
    values = seen.values.tolist()
    ignored = _ignored(seen.values, data)
    rest = [value for value in values if value not in ignored]
    whites = [value for value in values if value in _WHITES]
    rows = [seen.rows_with([white]) for white in whites]
    are_apart = len(whites) > 1 and sum(map(len, rows)) == len(set().union(*rows))
    # Beside masks of 0 and 1, a mask that is all 255 is unlabelled, and its 255 is not the foreground.
    is_drawn = all(one & seen.rows_with([0]) for one in rows)
    if set(values) <= {0, *_WHITES} and are_apart and is_drawn and data.ignore_label not in (0, 1):
        common = str(whites[np.argmax(list(map(len, rows)))])
        note = f"white is {' or '.join(map(str, whites))}, never both in one mask, so they are one class"
        return {"0": "0"} | dict.fromkeys(map(str, whites), common), [f"{seen.where}: {note}"]
    if not data.classes and (merged := _rounded_levels(values)):
        return merged, [f"{seen.where}: greys that differ by 1 or 2 are read as one class: {some(list(merged), 12)}"]
    if not data.classes and ignored == {255} and len(rest) == 2 and rest[0] == 0 and 20 < rest[1] < _VISIBLE:
        raise InputError(
            f"{seen.where}: the masks hold 0, {rest[1]} and 255. If these are three classes, set "
            f"{_suggestion(values)}; if 255 is to be ignored, set `data.mask_values: numbers`"
        )
    is_busy = len(values) > 2 * _VISIBLE and seen.solid.sum() < 0.1 * seen.pixels.sum()
    if is_busy and not data.classes:
        raise _photographs(seen)
    if _are_class_numbers(rest, data.class_count):
        return "numbers", _class_number_warnings(seen, rest, ignored & {255, 65535})
    # White is a class like the others here. Only an `ignore_label` that the user chose is still ignored.
    ignored &= {data.ignore_label} - {255}
    levels = [value for value in values if value not in ignored]
    if len(levels) < 2:
        raise _one_class(seen)
    if len(levels) > _MAX_LISTED or levels[0] < 0:
        raise InputError(
            f"{seen.where}: the masks hold {len(levels):,} values ({some(list(map(key_of, levels)))}), which are "
            "neither class numbers nor a few levels or colours. "
            f"Say what they mean, as in {_suggestion(levels[:2], rest=True)}"
        )
    names = data.class_names if data.class_count == len(levels) and data.class_names else map(key_of, levels)
    return dict(zip(map(key_of, levels), names, strict=True)) | dict.fromkeys(map(str, ignored), IGNORE), []


def _rounded_levels(values: list[int]) -> dict[str, str] | None:
    """Each value's class, with nearly equal greys merged, as where one program wrote 127 and another 128; or None."""
    groups = [group.tolist() for group in np.split(values, np.flatnonzero(np.diff(values) > 2) + 1)]
    is_apart = all(later[0] - earlier[-1] >= _VISIBLE for earlier, later in pairwise(groups))
    if (
        groups[0] != [0]
        or not is_apart
        or len(groups) in (1, len(values))
        or max(map(len, groups)) > 3
        or values[-1] > 255
    ):
        return None
    return {str(value): str(group[-1]) for group in groups for value in group}


def _ignored(values: np.ndarray, data: DataSpec) -> set[int]:
    """The values that are ignored if the others turn out to be class numbers."""
    present = set(values.tolist())
    others = present - {data.ignore_label, *_VOIDS}
    are_numbers = data.ignore_label == 255 and len(others) > 1 and max(others) < 255
    return {data.ignore_label, *(_VOIDS if are_numbers else ())} & present


def _are_class_numbers(values: list[int], classes: int | None) -> bool:
    if not values or values[-1] >= min(COLOUR, MAX_CLASSES) or (len(values) == 1 and values[0] == 0):
        return False
    if classes and values[-1] < classes:
        return True
    gaps = np.diff(values)
    if len(values) > 2 and values[0] == 0 and gaps.min() == gaps.max() >= 5:  # 0, 10, 20
        return False
    return values[-1] < _VISIBLE or len(values) > _VISIBLE or bool((gaps < 4).any())


def _class_number_warnings(seen: _ValueCounts, numbers: list[int], whites: set[int]) -> list[str]:
    notes, count = [], numbers[-1] + 1
    objects = [number for number in numbers if number > 0]
    with_white, with_objects = seen.rows_with(whites), seen.rows_with(objects)
    if binary := (with_white & seen.rows_with([0])) - with_objects:
        problem = f"{seen.where}: {seen.names(binary)} hold only 0 and {min(whites)}, and the others class numbers"
        if not with_white & with_objects:
            raise InputError(
                f"{problem}. Say whether white is a class or `ignore`, as in {_suggestion([*numbers, *whites])}"
            )
        if len(binary) > len(with_objects):
            notes.append(f"{problem}; white is ignored. If it is a class, set {_suggestion([*numbers, *whites])}")
    # Instance ids count up from 1 in each mask, so no number is in more masks than the number before it.
    masks = np.bincount(seen.each[np.isin(seen.each, objects)], minlength=count)[1:]
    are_counted = count > 12 and (np.diff(masks) <= 0).all() and masks[0] > masks[-1]
    advice = f"If they number the objects, set {_suggestion([0], rest=True)}"
    if count > 8 and 2 * len(numbers) < count:
        empty = f"most of the classes have no pixels: {count - len(numbers):,} of {count:,}"
        notes.append(f"{seen.where}: the masks are read as class numbers, and {empty}. {advice}")
    elif are_counted:
        notes.append(f"{seen.where}: the masks are read as {count:,} classes, but look like instance numbers. {advice}")
    return notes


def _photographs(seen: _ValueCounts) -> InputError:
    return InputError(
        f"{seen.where}: masks such as {seen.names(seen.rows[:1].tolist())} look like photographs; check which files "
        "are the masks. If their values are classes all the same, set `data.mask_values: numbers`"
    )


def _one_class(seen: _ValueCounts) -> OneClassError:
    values = " and ".join(map(key_of, seen.values.tolist()))
    return OneClassError(f"{seen.where}: the masks hold only {values}, so there is one class and nothing to learn")


def _suggestion(values: list[int], *, rest: bool = False) -> str:
    keys = [f'"{key}"' if key.startswith("#") else key for key in map(key_of, values[:12])]
    names = [f"class_{number}" if number else "background" for number in range(len(keys))]
    pairs = [f"{key}: {name}" for key, name in zip(keys, names, strict=True)] + ["other: object"] * rest
    return f"`data.mask_values: {{{', '.join(pairs)}}}`"
