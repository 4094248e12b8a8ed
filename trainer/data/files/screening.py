"""What decoding every file says of a data set as a whole: which to leave out, and what the rest have in common."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from fusefleet.configs.errors import InputError, some
from fusefleet.configs.graph import Pair
from fusefleet.configs.sections.data import DataSpec
from fusefleet.trainer.data.contents import Part
from fusefleet.trainer.data.files.decoding import can_convert
from fusefleet.trainer.data.files.pictures import Pictures
from fusefleet.trainer.data.ranges import NOT_FINITE, Values, is_picture, refuse_other_scale, type_range
from fusefleet.trainer.data.source import ImageSource

_MAX_NAMED = 50


@dataclass(frozen=True, kw_only=True)
class Screening:
    parts: list[Part]  # without the samples that cannot be used
    channels: int
    values: Values  # of all the images, after conversion to one type
    gains: dict[bytes, float]
    own_sizes: set[Pair]
    notes: list[str]

    def harmonise(self, part: Part) -> Part:
        """Makes the part's images read with the common channels, type and scale, and its masks with one type."""
        images = pictures(part.images)
        images.channels, images.dtype, images.gains = self.channels, self.values.dtype, self.gains
        if part.masks:
            letters = np.unique(_records(part.masks, part)["type"])
            pictures(part.masks).dtype = np.result_type(np.uint8, *(letter.decode() for letter in letters if letter))
        return part


def screen(where: str, parts: Sequence[Part], data: DataSpec, channels: int | None, *, is_complete: bool) -> Screening:
    """`channels` is the number that the images must have, if that is known."""
    own = np.concatenate([_records(part.images, part)["channels"] for part in parts])
    usual = int(np.bincount(own[own > 0], minlength=2)[1:].argmax()) + 1
    channels = channels or (3 if usual == 1 and (own == 3).any() else usual)
    problems: dict[str, str] = {}
    kept = [_usable(part, channels, data, problems) for part in parts]
    if is_complete:
        refuse_unreadable(where, problems, sum(map(len, parts)))
    if not all(kept):
        refuse_unreadable(f"{where}: in one split", problems, len(problems))
    records = np.concatenate([_records(part.images, part) for part in kept])
    values, gains, notes = _common_values(where, kept, records, data)
    if kept[1:] and not gains:
        train, val = (
            _values(_records(one.images, one), _first_moments(one), values.dtype.char.encode()) for one in kept
        )
        refuse_other_scale(train, val, data, where)
    return Screening(
        parts=kept,
        channels=channels,
        values=values,
        gains=gains,
        own_sizes={(height, width) for height, width in np.unique(records["own_size"], axis=0).tolist()},
        notes=[
            *(f"{file} is left out: {problem}" for file, problem in problems.items()),
            *notes,
            *_orientation_warnings(kept),
        ],
    )


def refuse_unreadable(where: str, problems: Mapping[str, str], total: int) -> None:
    """Refuses the data if over 1% of its images cannot be used."""
    if 100 * len(problems) > total:
        lines = [f"  {file}: {problem}" for file, problem in list(problems.items())[:_MAX_NAMED]]
        more = [f"  and {len(problems) - _MAX_NAMED:,} more"] if len(problems) > _MAX_NAMED else []
        heading = (
            f"{where}: {len(problems):,} of {total:,} images cannot be used, which is over 1%; mend or remove them"
        )
        raise InputError("\n".join([heading, *lines, *more]))


def channels_problem(own: int, wanted: int) -> str:
    advice = "; if its last one is a band and not alpha, set `data.transparency: channel`" * (own + 1 == wanted)
    advice += "; if its last one is alpha, set `data.transparency: white`" * (own - 1 == wanted)
    return f"it has {own} channels, and {wanted} are needed{advice}"


def _usable(part: Part, channels: int, data: DataSpec, problems: dict[str, str]) -> Part:
    is_good, images = np.ones(len(part), bool), _records(part.images, part)
    for source in (part.images, part.masks) if part.masks else (part.images,):
        for sample in np.flatnonzero(is_good & (_records(source, part)["bytes"] == 0)):
            row = int(part.rows[sample])
            problems[source.describe(row)], is_good[sample] = pictures(source).survey.problems[row], False
    for own in np.unique(images["channels"][is_good]).tolist():
        for sample in () if can_convert(own, channels) else np.flatnonzero(is_good & (images["channels"] == own)):
            problems[part.images.describe(part.rows[sample])], is_good[sample] = channels_problem(own, channels), False
    if data.pixel_range != "type":
        for sample in np.flatnonzero(is_good & np.isnan(images["extremes"][:, 0])):
            problems[part.images.describe(part.rows[sample])], is_good[sample] = f"it holds {NOT_FINITE}", False
    if part.masks:
        own, other = _records(part.masks, part)["own_size"], images["own_size"]
        for sample in np.flatnonzero(is_good & (own != other).any(axis=1)):
            problem = "it is {} by {} pixels, but its image is {} by {}".format(
                *own[sample, ::-1], *other[sample, ::-1]
            )
            turn = " once it is turned as its EXIF orientation says" * bool(images["is_turned"][sample])
            problems[part.masks.describe(part.rows[sample])], is_good[sample] = problem + turn, False
    return part.select(is_good)


def _common_values(
    where: str, parts: list[Part], records: np.ndarray, data: DataSpec
) -> tuple[Values, dict[bytes, float], list[str]]:
    """Chooses one type for all files, and for each other type the gain that maps its white to that type's white."""
    moments = np.concatenate([_first_moments(part) for part in parts])
    by_type = {letter: _values(records, moments, letter) for letter in np.unique(records["type"]).tolist()}
    counts = {letter: int((records["type"] == letter).sum()) for letter in by_type}
    whites = {key: type_range(one.dtype) if data.pixel_range == "type" else one.range for key, one in by_type.items()}
    has_floats = any(one.dtype.kind == "f" for one in by_type.values())
    main = max(
        by_type, key=lambda key: counts[key] if has_floats and data.pixel_range != "type" else _depth(by_type[key])
    )
    values, common = by_type[main], max(counts, key=counts.__getitem__)

    def names(is_odd: np.ndarray) -> str:
        places = [(part.images, row) for part in parts for row in part.rows.tolist()]
        return some([source.describe(row) for source, row in (places[n] for n in np.flatnonzero(is_odd))], 3)

    if len(by_type) == 1:
        is_faint = records["extremes"][:, 1] <= 1.1
        if values.dtype.kind == "f" and values.range == (0, 255) and (is_faint & (records["extremes"][:, 1] > 0)).any():
            return values, {}, [f"{where}: the images run to 255, but on another scale, to 1, are {names(is_faint)}"]
        return values, {}, []
    kinds = f"{names(records['type'] != common)} differ in type from the others, which are {by_type[common]}"
    if all(map(is_picture, whites.values())):
        gains = {letter: whites[main][1] / own[1] for letter, own in whites.items() if letter != main}
        scales = " and ".join(f"{own[1]:.0f} in {by_type[letter].dtype}" for letter, own in whites.items())
        return values, gains, [f"{where}: {kinds}. They are brought to one scale, on which white is {scales}"]
    if b"B" in by_type:
        raise InputError(f"{where}: {kinds}, and their scales cannot be matched; store them alike")
    dtype = np.dtype(np.float32) if has_floats else np.result_type(*(one.dtype for one in by_type.values()))
    low, high = min(one.low for one in by_type.values()), max(one.high for one in by_type.values())
    return Values(dtype, low, high, values.mean, values.std), {}, [f"{where}: {kinds}. Their values are kept"]


def _depth(values: Values) -> tuple[bool, int]:
    return values.dtype.kind == "f", values.dtype.itemsize


def _first_moments(part: Part) -> np.ndarray:
    survey = pictures(part.images).survey
    return survey.details[survey.starts[part.rows]]


def _values(records: np.ndarray, moments: np.ndarray, letter: bytes) -> Values:
    is_own = (records["type"] == letter) & ~np.isnan(records["extremes"][:, 0])
    if not is_own.any():
        return Values(np.dtype(letter.decode()), 0, 1, 0, 0)
    (lows, highs), means = records["extremes"][is_own].T, moments["mean"][is_own]
    std = np.sqrt(moments["variance"][is_own].mean() + means.var())
    return Values(np.dtype(letter.decode()), float(lows.min()), float(highs.max()), float(means.mean()), float(std))


def _orientation_warnings(parts: list[Part]) -> list[str]:
    names = [
        part.images.describe(row)
        for part in parts
        if part.masks
        for row in part.rows[_records(part.images, part)["is_turned"] & ~_records(part.masks, part)["is_turned"]]
    ]
    if not names:
        return []
    return [
        f"{len(names):,} images are turned by an EXIF orientation that their masks lack, so the masks fit only if they "
        f"were drawn on the images as a viewer shows them; look at `fusefleet check --sheet`: {some(names, 3)}"
    ]


def pictures(source: ImageSource) -> Pictures:
    assert isinstance(source, Pictures)
    return source


def _records(source: ImageSource, part: Part) -> np.ndarray:
    return pictures(source).survey.records[part.rows]
