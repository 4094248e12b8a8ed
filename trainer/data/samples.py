"""Reads a few of a job's validation samples by name, for display. Nothing else is decoded."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fusefleet.configs.spec import JobSpec
from fusefleet.trainer.data.files.decoding import decode
from fusefleet.trainer.data.files.entries import Entry
from fusefleet.trainer.data.files.form import Form
from fusefleet.trainer.data.files.opening import list_files
from fusefleet.trainer.data.files.raw import UnreadableError
from fusefleet.trainer.data.files.tree import shown
from fusefleet.trainer.data.masks.legend import Legend
from fusefleet.trainer.data.masks.values import count_values
from fusefleet.trainer.data.opening import holds_image_files, open_dataset
from fusefleet.trainer.data.source import ArraySource, quietly


class Sample(NamedTuple):
    pixels: np.ndarray  # [H, W, C], of the image's own type
    labels: np.ndarray | None  # int32 [H, W]: each pixel's class, or below 0 where it is ignored
    path: Path | None  # of an image file


def read_samples(spec: JobSpec, names: Sequence[str], side: int, legend: Legend | None = None) -> list[Sample | None]:
    """The named samples, with None for any that is missing or unreadable. Files shrink to a shorter side of `side`.

    Masks are read if there is a `legend`, as `Legend.of_model` gives.
    """
    data = spec.data
    if data.path is None or not holds_image_files(Path(data.path)):
        return _from_arrays(spec, names, legend)
    listing = list_files(Path(data.path), data, quietly)
    entries = {shown(entry.path): entry for split in listing.splits.values() for entry in split}
    form = Form(size=(side, side), resize="shrink", pages=data.pages, transparency=data.transparency)
    return [_from_files(listing.folder, entries[name], form, legend) if name in entries else None for name in names]


def _from_files(folder: Path, entry: Entry, form: Form, legend: Legend | None) -> Sample | None:
    try:
        sample = Sample(decode(folder / entry.path, form).pixels, None, folder / entry.path)
        if legend is None:
            return sample
        mask = decode(folder / entry.label, replace(form.for_masks(), resize="whole", size=sample.pixels.shape[:2]))
    except UnreadableError:
        return None
    return sample._replace(labels=legend.classes_in(mask.entries)[mask.pixels[..., 0]])


def _from_arrays(spec: JobSpec, names: Sequence[str], legend: Legend | None) -> list[Sample | None]:
    data = open_dataset(spec)
    images, masks = (data.val or data.train).images, (data.val or data.train).masks
    assert isinstance(images, ArraySource)

    def read(row: int) -> Sample:
        if not (legend and masks and isinstance(masks.source, ArraySource)):
            return Sample(images.array[row], None, None)
        entries, which, lengths = count_values(mask := masks.source.array[row : row + 1, ..., 0])
        return Sample(
            images.array[row], np.repeat(legend.classes_in(entries)[which], lengths).reshape(mask.shape[1:]), None
        )

    return [read(int(name)) if name.isdecimal() and int(name) < len(images.array) else None for name in names]
