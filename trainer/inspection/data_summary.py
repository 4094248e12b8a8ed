"""A quick look at a few of a data set's samples, for choosing defaults."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from fusefleet.configs.errors import InputError
from fusefleet.configs.spec import JobSpec
from fusefleet.trainer.data.draws import permutation
from fusefleet.trainer.data.files.decoding import decode
from fusefleet.trainer.data.files.form import Form
from fusefleet.trainer.data.files.opening import list_files
from fusefleet.trainer.data.files.raw import UnreadableError
from fusefleet.trainer.data.opening import holds_image_files, open_dataset
from fusefleet.trainer.data.source import ArraySource, quietly
from fusefleet.trainer.tasks import task_of

_SIDE = 14  # of the copies that are compared
_MOST_SAMPLES, _MOST_PIXELS = 1500, 10**8


@dataclass(frozen=True)
class DataSummary:
    samples: int  # to train on
    size: tuple[int, int]  # the median
    channels: int
    images: np.ndarray  # [n, side, side]: small grey copies of some samples
    labels: np.ndarray  # the labels of `images`

    @property
    def mirror_harms(self) -> bool:
        """Whether nearest neighbours predict the labels significantly worse once mirror images are candidates too."""
        changes = self._errors(mirrored=True) - self._errors(mirrored=False)
        return bool(changes.mean() > 2 * changes.std() / np.sqrt(len(changes)))

    @property
    def ease(self) -> float:
        """From 0 to 1: how much of a blind guess's error the nearest neighbour avoids."""
        blind = self._differences(np.roll(np.arange(len(self.labels)), 1)).mean()
        return max(1 - float(self._errors(mirrored=False).mean() / blind), 0) if blind else 0

    def _errors(self, mirrored: bool) -> np.ndarray:
        count = len(self.images)
        own = np.nan_to_num(self.images.reshape(count, -1).astype(np.float64), posinf=0, neginf=0)
        others = np.vstack([own, *[own.reshape(self.images.shape)[..., ::-1].reshape(count, -1)] * mirrored])
        distances = np.square(others).sum(axis=1) - 2 * own @ others.T
        distances[np.arange(len(others)) % count, np.arange(len(others))] = np.inf
        return self._differences(distances.argmin(axis=1) % count)

    def _differences(self, others: np.ndarray) -> np.ndarray:
        if self.labels.ndim == 1:
            return (self.labels != self.labels[others]).astype(float)
        differences = np.nan_to_num(np.abs(self.labels - self.labels[others]))
        typical = np.nan_to_num(np.abs(self.labels - np.roll(self.labels, 1, axis=0))).mean(axis=0)
        return (differences / np.where(typical > 0, typical, 1)).mean(axis=1)


def summarise_data(spec: JobSpec) -> DataSummary:
    """Summarises data that has a label, and not a mask, for each image."""
    data = spec.data
    if not (data.path and holds_image_files(Path(data.path))):
        split = open_dataset(spec).train
        assert isinstance(split.images, ArraySource)
        _, height, width, channels = split.images.array.shape
        chosen = permutation(0, "glance", 0, len(split))[: max(min(_MOST_SAMPLES, _MOST_PIXELS // (height * width)), 2)]
        images = [_small(split.images.array[row]) for row in split.rows[chosen]]
        return DataSummary(len(split), (height, width), channels, np.array(images), split.labels[chosen])
    listing, task = list_files(Path(data.path), data, quietly), task_of(data)
    if not (entries := listing.splits.get("train")):
        raise InputError(f"{data.path} has no training split")
    labels = task.from_entries(entries, listing, task.names_in(entries, listing))
    form = Form(size=(_SIDE, _SIDE), resize="whole", pages=data.pages, transparency=data.transparency)
    pictures, pixels = {}, 0
    for row in permutation(0, "glance", 0, len(entries))[:_MOST_SAMPLES]:
        with suppress(UnreadableError):
            pictures[row] = picture = decode(listing.folder / entries[row].path, form)
            if (pixels := pixels + picture.own_size[0] * picture.own_size[1]) > _MOST_PIXELS:
                break
    if not pictures:
        raise InputError(f"{data.path}: no image can be read")
    height, width = np.median([one.own_size for one in pictures.values()], axis=0).astype(int).tolist()
    channels, images = (
        max(one.pixels.shape[2] for one in pictures.values()),
        [_small(one.pixels) for one in pictures.values()],
    )
    samples = len(entries) if "val" in listing.splits else max(round(len(entries) * (1 - data.val_fraction)), 1)
    return DataSummary(samples, (height, width), channels, np.array(images), labels[list(pictures)])


def _small(pixels: np.ndarray) -> np.ndarray:
    grey = Image.fromarray(pixels.mean(axis=2, dtype=np.float32))
    return np.asarray(grey.resize((_SIDE, _SIDE), Image.Resampling.BOX))
