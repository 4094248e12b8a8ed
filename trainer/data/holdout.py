"""Which samples are held out for validation, where the data has no such split."""

import numpy as np
import xxhash

from fusefleet.configs.sections.reading import SplitSpec
from fusefleet.system.text import encodable
from fusefleet.trainer.data.draws import draw, permutation


def by_content(
    labels: np.ndarray, digests: np.ndarray, groups: list[str] | None, fraction: float, seed: int
) -> np.ndarray:
    """A mask of the samples whose hash falls in the lowest `fraction` of its range.

    No sample's side depends on the others, so it stays there as the data grows. Copies of an image, and the samples of
    a group, share one hash. Only where chance would leave a class with nothing to train on, or a class that is large
    enough with nothing to validate on, does the nearest hash change sides.
    """
    if not fraction:
        return np.zeros(len(labels), bool)
    keys, units = np.unique(draw(seed, "validation", 0, _shared_keys(digests, groups)), return_inverse=True)
    is_held = keys * 2.0**-64 < fraction
    # A unit is the samples that share a hash. List the distinct (class, unit) pairs, by class and then by hash.
    classes, members = np.divmod(np.unique(labels.astype(np.int64) * len(keys) + units), len(keys))
    by_class = np.split(members, np.flatnonzero(np.diff(classes)) + 1)
    for own in by_class:
        if is_held[own].all():
            is_held[own[-1]] = False
    training = np.bincount(classes[~is_held[members]], minlength=classes[-1] + 1)
    by_unit = np.argsort(members, kind="stable")
    ends = np.searchsorted(members[by_unit], np.arange(len(keys) + 1))

    def hold_one_of(candidates: np.ndarray) -> None:
        for unit in () if is_held[candidates].any() else candidates:
            if (training[its_classes := classes[by_unit[ends[unit] : ends[unit + 1]]]] > 1).all():
                training[its_classes] -= 1
                is_held[unit] = True
                return

    for own in by_class:
        if len(own) * fraction >= 1:
            hold_one_of(own)
    hold_one_of(np.arange(len(keys)))
    return is_held[units]


def by_fold(labels: np.ndarray, digests: np.ndarray, groups: list[str] | None, split: SplitSpec) -> np.ndarray:
    """A mask of one fold. Each class's samples or groups are dealt out in turn, in order of their hashes."""
    keys = draw(split.seed, "validation", 0, _shared_keys(digests, groups))
    distinct, units = np.unique(keys, return_inverse=True)
    highest = np.zeros(len(distinct), labels.dtype)  # a group of several classes counts for one of them
    np.maximum.at(highest, units, labels)
    turns = np.argsort(np.argsort(highest, kind="stable"))
    return turns[units] % (split.folds or 1) == split.fold


def _shared_keys(digests: np.ndarray, groups: list[str] | None) -> np.ndarray:
    """Each sample's key: its digest, or its group's hash. Groups that share an image merge under the lowest key."""
    if groups is None:
        return digests
    keys = np.array([xxhash.xxh3_64_intdigest(encodable(group).encode()) for group in groups], np.uint64)
    ties = [np.unique(values, return_inverse=True)[1] for values in (digests, keys)]
    while True:
        before = keys
        for tie in ties:
            lowest = np.full(tie.max() + 1, np.iinfo(np.uint64).max, np.uint64)
            np.minimum.at(lowest, tie, keys)
            keys = lowest[tie]
        if (keys == before).all():
            return keys


def by_position(labels: np.ndarray, fraction: float, seed: int) -> np.ndarray:
    """A mask of exactly that fraction of each class, but never a class's last sample."""
    count = len(labels)
    shuffled = permutation(seed, "validation", 0, count)
    by_class = shuffled[np.argsort(labels[shuffled], kind="stable")]
    sizes = np.bincount(labels)
    size = sizes[labels[by_class]]
    place = np.arange(count) - (np.cumsum(sizes) - sizes)[labels[by_class]]  # within the sample's class
    # Taking samples in order of their quantile within their class keeps every class's share within one sample.
    quantile = np.where(place < size - 1, (place + 0.5) / size, np.inf)
    wanted = min(max(round(count * fraction), fraction > 0), int(np.isfinite(quantile).sum()))
    mask = np.zeros(count, bool)
    mask[by_class[np.argsort(quantile, kind="stable")[:wanted]]] = True
    return mask
