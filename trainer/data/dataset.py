"""A checked data set, whatever it was read from."""

import hashlib
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import cast

import numpy as np

from fusefleet.checkpoints.format import Calibration, Preprocessing, SampleDigests
from fusefleet.configs.graph import Shape
from fusefleet.configs.sections.data import DataSpec
from fusefleet.trainer.data.masks.legend import Legend, Masks
from fusefleet.trainer.data.source import ImageSource, PlaneSource, Progress, quietly
from fusefleet.trainer.tasks import task_of
from fusefleet.trainer.tasks.base import Task


@dataclass(frozen=True, eq=False)
class Split:
    """Sample i is row `rows[i]` of `images`, of class `labels[i]`. Splits can thus share their images.

    Where an epoch repeats a sample, it comes again as i + N, i + 2N and so on, each with random numbers of its own.
    """

    images: ImageSource
    rows: np.ndarray  # int64 [N]
    labels: np.ndarray  # int32 [N], all 0 where there are masks; or floats [N, K] for a task with targets
    masks: Masks | None = None  # for segmentation, by the same rows; masks for scoring keep their original size

    def __len__(self) -> int:
        return len(self.labels)

    def names(self, samples: np.ndarray) -> list[str]:
        """What the user calls these samples: their paths, or their places in the array."""
        return self.images.names(self.rows[samples % len(self)])

    def select(self, samples: np.ndarray) -> "Split":
        return replace(self, rows=self.rows[samples], labels=self.labels[samples])


@dataclass(frozen=True, eq=False, kw_only=True)
class JobData:
    """A job's data. Whatever needs a pass over all pixels is computed on first use, so checking a job stays quick."""

    train: Split
    val: Split | None
    classes: tuple[str, ...]  # names
    seed: int
    spec: DataSpec  # with what was found in the data
    legend: Legend | None = None  # for masks
    digests: SampleDigests | None = None
    rule: Preprocessing  # its `mean` and `std` are empty if they are to be measured, which `preprocessing` does
    calibration: Calibration = field(default_factory=Calibration)  # how the labels become the loss's targets
    notes: tuple[str, ...] = ()  # warnings
    progress: Progress = quietly

    @property
    def task(self) -> Task:
        return task_of(self.spec)

    @property
    def input_shape(self) -> Shape:
        return self.rule.input_shape

    @property
    def private_bytes(self) -> int:
        """A rank's memory for the data. Arrays all stay in memory and add up, but file sources decode one at a time."""
        splits = [split for split in (self.train, self.val) if split]
        sources = {split.images for split in splits} | {split.masks.source for split in splits if split.masks}
        return (max if self.train.images.kind == "files" else sum)([source.private_bytes for source in sources])

    @cached_property
    def preprocessing(self) -> Preprocessing:
        rule = self.rule
        if rule.mean and rule.std:
            return rule
        mean, std = cast(PlaneSource, self.train.images).moments(np.unique(self.train.rows), self.progress)
        mean, std = mean * rule.scale, np.where(std > 0, std * rule.scale, 1.0)
        return replace(rule, mean=rule.mean or tuple(mean.tolist()), std=rule.std or tuple(std.tolist()))

    @cached_property
    def fingerprint(self) -> str:
        """A SHA-256 of the samples and their order. It depends neither on the data's path nor on an array's format."""
        digest = hashlib.sha256()
        for split in (self.train, self.val) if self.val else (self.train,):
            rows, which = np.unique(split.rows, return_inverse=True)
            digest.update(f"{len(split)} {split.images.kind}".encode())
            digest.update(split.labels.tobytes() + which.astype(np.int64).tobytes())
            for source in (split.images, split.masks.source) if split.masks else (split.images,):
                for block in source.contents(rows, self.progress):
                    digest.update(block.data)
        return digest.hexdigest()
