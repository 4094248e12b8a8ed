"""What decoding every file says of a data set as a whole: which to leave out, and what the rest have in common."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fusefleet.configs.errors import InputError
from fusefleet.configs.graph import Pair
from fusefleet.trainer.data.dataset import Split
from fusefleet.trainer.data.files.pictures import Pictures
from fusefleet.trainer.data.source import Source

_MAX_NAMED = 50


@dataclass(frozen=True, kw_only=True)
class Screening:
    splits: list[Split]  # without the unreadable samples
    channels: int  # 3 if any image is in colour
    dtype: np.dtype  # one that holds every image
    mask_type: np.dtype
    own_sizes: set[Pair]
    largest_labels: tuple[int, ...]  # in each split's masks
    notes: tuple[str, ...] = ()

    def settle(self, channels: int) -> None:
        """Has every image read alike."""
        for split in self.splits:
            images = _pictures(split.images)
            images.channels, images.dtype = channels, np.dtype(np.float32) if self.dtype.kind == "f" else self.dtype
            if split.masks:
                _pictures(split.masks).dtype = self.mask_type

    def require_labels_below(self, classes: int) -> None:
        for split in self.splits:
            if not split.masks:
                continue
            labels = _records(split.masks, split)["labels"]
            if len(wrong := np.argwhere((labels < 0) | (labels >= classes))):
                raise InputError(
                    f"{_path(split.masks, split.rows[wrong[0, 0]])} has the label {labels[*wrong[0]]}, but classes "
                    f"run from 0 to {classes - 1}; mend the mask, or set `data.classes` or `data.ignore_label`"
                )


def screen(path: Path, splits: Sequence[Split]) -> Screening:
    problems: dict[str, str] = {}
    kept = [_readable(split, problems) for split in splits]
    refuse_unreadable(str(path), problems, sum(map(len, splits)))
    if not all(kept):
        refuse_unreadable(f"{path}: in one split", problems, len(problems))
    images = [_records(split.images, split) for split in kept]
    masks = [_records(split.masks, split) for split in kept if split.masks]
    return Screening(
        splits=kept,
        channels=max(int(records["channels"].max()) for records in images),
        dtype=_common_type(images),
        mask_type=_common_type(masks),
        own_sizes={(h, w) for records in images for h, w in np.unique(records["own_size"], axis=0).tolist()},
        largest_labels=tuple(int(records["labels"].max()) for records in masks),
        notes=tuple(f"{file} is left out: {problem}" for file, problem in problems.items()),
    )


def refuse_unreadable(where: str, problems: Mapping[str, str], total: int) -> None:
    """Up to 1% may be left out."""
    if 100 * len(problems) > total:
        lines = [f"  {file}: {problem}" for file, problem in list(problems.items())[:_MAX_NAMED]]
        more = [f"  and {len(problems) - _MAX_NAMED:,} more"] if len(problems) > _MAX_NAMED else []
        heading = (
            f"{where}: {len(problems):,} of {total:,} images cannot be used, which is over 1%; mend or remove them"
        )
        raise InputError("\n".join([heading, *lines, *more]))


def _readable(split: Split, problems: dict[str, str]) -> Split:
    is_good = np.ones(len(split), bool)
    for source in (split.images, split.masks) if split.masks else (split.images,):
        for sample in np.flatnonzero(is_good & (_records(source, split)["bytes"] == 0)):
            row = int(split.rows[sample])
            problems[_path(source, row)], is_good[sample] = _pictures(source).survey.problems[row], False
    if split.masks:
        own, other = (_records(source, split)["own_size"] for source in (split.masks, split.images))
        for sample in np.flatnonzero(is_good & (own != other).any(axis=1)):
            sizes = (" by ".join(map(str, size[sample, ::-1])) for size in (own, other))
            problems[_path(split.masks, split.rows[sample])] = "it is {} pixels, but its image is {}".format(*sizes)
            is_good[sample] = False
    return split.select(is_good)


def _common_type(records: list[np.ndarray]) -> np.dtype:
    return np.result_type(np.uint8, *(letter.decode() for some in records for letter in np.unique(some["type"])))


def _pictures(source: Source) -> Pictures:
    assert isinstance(source, Pictures)
    return source


def _records(source: Source, split: Split) -> np.ndarray:
    return _pictures(source).survey.records[split.rows]


def _path(source: Source, row: int) -> str:
    return str(_pictures(source).folder / source.names(np.array([row]))[0])
