"""What a reader finds in a data set, before its masks have a meaning and before anything is held out."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from fusefleet.checkpoints.format import Preprocessing
from fusefleet.configs.graph import PerAxis
from fusefleet.configs.sections.data import DataSpec
from fusefleet.trainer.data.dataset import Split
from fusefleet.trainer.data.masks.legend import Legend, Masks
from fusefleet.trainer.data.ranges import Values
from fusefleet.trainer.data.source import ImageSource, Progress

PROBES = 48  # the samples that are read of each split, where a quick look cannot read them all


@dataclass(frozen=True, eq=False)
class Part:
    """A split as its reader gives it."""

    images: ImageSource
    rows: np.ndarray
    labels: np.ndarray
    masks: ImageSource | None = None
    entries: np.ndarray | None = None  # the values in the masks
    groups: list[str] | None = None  # for `split.group_by`

    def __len__(self) -> int:
        return len(self.rows)

    def select(self, samples: np.ndarray) -> "Part":
        groups = self.groups and [self.groups[n] for n in np.arange(len(self))[samples]]
        return replace(self, rows=self.rows[samples], labels=self.labels[samples], groups=groups)

    def with_entries(self, progress: Progress) -> "Part":
        return replace(self, entries=self.masks.entries(np.unique(self.rows), progress)) if self.masks else self

    def as_split(self, legend: Legend | None) -> Split:
        """Refuses a mask with a value that the legend lacks."""
        if legend is None:
            return Split(self.images, self.rows, self.labels)
        assert self.masks and self.entries is not None
        return Split(self.images, self.rows, self.labels, Masks.of(self.masks, self.entries, legend))


@dataclass(kw_only=True, eq=False)
class Contents:
    where: str  # the data's name, for messages
    data: DataSpec  # with what the reader found
    parts: dict[str, Part]  # by split
    classes: tuple[str, ...]  # none yet, for masks
    values: Values
    size: PerAxis  # of the model's input
    is_native: bool  # every image has that size
    is_complete: bool = True  # False if only a few samples of each split were read, and stand in for the rest
    notes: list[str] = field(default_factory=list)
    rule: Preprocessing | None = None  # set only for volumes, whose reader makes the rule
    for_scoring: Callable[[Part], Part] = lambda part: part  # converts held-out samples to evaluation's form


def stand_ins(count: int) -> tuple[np.ndarray, np.ndarray]:
    """Evenly spaced samples of a split, and for each of its `count` samples the index of a nearby one among them."""
    probes = np.unique(np.linspace(0, count - 1, PROBES).astype(np.int64))
    return probes, np.arange(count) * len(probes) // count
