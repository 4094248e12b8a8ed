"""A data set from a folder of image files, or from a manifest."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from fusefleet.checkpoints.format import Checkpoint, Preprocessing
from fusefleet.configs.errors import InputError, some
from fusefleet.configs.graph import Pair
from fusefleet.configs.models import IMAGE_SIZES
from fusefleet.configs.sections.data import MAX_CLASSES, DataSpec
from fusefleet.configs.spec import JobSpec
from fusefleet.trainer.data.array_splits import ONLY_BACKGROUND, mask_classes
from fusefleet.trainer.data.dataset import Dataset, Split
from fusefleet.trainer.data.files.decoding import Form, Picture, UnreadableError, decode, form_of, require_channels
from fusefleet.trainer.data.files.listing import Entry, Listing, list_folder
from fusefleet.trainer.data.files.manifest import list_manifest
from fusefleet.trainer.data.files.pictures import Pictures
from fusefleet.trainer.data.files.screening import Screening, refuse_unreadable, screen
from fusefleet.trainer.data.rules import choose_rule
from fusefleet.trainer.data.sampling import hold_out
from fusefleet.trainer.data.source import Progress, quietly

_PROBES = 12  # files that a quick look decodes
_DEFAULT_SIDE, _MAX_PIXELS = 224, 8192**2
_ZOOM = 1.5  # for `random_resized_crop`, images are kept this much larger than the model's


def open_files(spec: JobSpec, origin: Preprocessing | None, progress: Progress | None) -> Dataset:
    data, path = spec.data, Path(str(spec.data.path))
    listing = _list(path, data.per_pixel, ("train", "val"), progress or quietly)
    if "train" not in listing.splits:
        raise InputError(f"{path} has no training split; name it `train`")
    entries, folder = listing.splits["train"], listing.folder
    names = () if data.per_pixel else _class_names(entries, data, path)
    probes = _probe(folder, [entry.path for entry in entries], Form(size=(8, 8), resize="shrink"))
    size = data.image_size or _default_size(spec, origin, {probe.own_size for probe in probes})
    if size[0] * size[1] > _MAX_PIXELS:
        raise InputError("data.image_size: stay within 8192×8192; `random_crop` trains on patches of larger images")

    # Channels and type are known only after decoding, and how to resize does not depend on them.
    resizing = choose_rule(data, origin, size, data.channels or 3, np.dtype(np.uint8), is_native=False)
    form = plain = form_of(resizing, grey=data.channels == 1)
    if data.augments("random_resized_crop") and plain.resize != "none":
        form = replace(plain, size=(round(_ZOOM * max(size)),) * 2, resize="shrink")
    # The cache holds the whole listing in the training form, so that jobs with other seeds share it.
    train, val = _split(folder, entries, names, form, data, progress), None
    if "val" in listing.splits:
        val = _split(folder, listing.splits["val"], names, plain, data, progress)
    elif (held := hold_out(train.labels, data.val_fraction, spec.seed)).any():
        val = train.select(held)
        if form != plain:
            val = _split(folder, [entries[row] for row in val.rows], names, plain, data, progress)
        train = train.select(~held)

    splits = [train, val] if val else [train]
    seen = screen(path, splits) if progress else _glance(path, listing, splits, probes, spec)
    channels = data.channels or seen.channels
    seen.settle(channels)
    notes = [*listing.notes, *seen.notes]
    if data.per_pixel:
        largest = seen.largest_labels[0] if "val" in listing.splits else max(seen.largest_labels)
        names = tuple(map(str, range(data.classes or mask_classes(largest, str(path)))))
        notes += [] if largest else [f"{path}: {ONLY_BACKGROUND}"]
        if progress:
            seen.require_labels_below(len(names))
    elif empty := sorted(set(range(len(names))).difference(*(split.labels.tolist() for split in seen.splits))):
        raise InputError(f"{path}: no image of the class `{names[empty[0]]}` can be read; mend it or remove it")
    return Dataset(
        train=seen.splits[0],
        val=seen.splits[1] if val else None,
        classes=names,
        seed=spec.seed,
        ignore_label=data.ignore_label,
        rule=choose_rule(data, origin, size, channels, seen.dtype, seen.own_sizes == {size}),
        notes=tuple(notes),
    )


def open_test_files(
    path: Path, wanted: Sequence[str], checkpoint: Checkpoint, progress: Progress
) -> tuple[Split, tuple[str, ...]]:
    data, channels = checkpoint.spec.data, require_channels(checkpoint.preprocessing)
    for name in wanted:
        if name in (listing := _list(path, data.per_pixel, (name,), progress)).splits:
            break
    else:
        raise InputError(f"{path} has no split called {' or '.join(wanted)}")
    form = form_of(checkpoint.preprocessing, grey=channels == 1)
    seen = screen(path, [_split(listing.folder, listing.splits[name], checkpoint.classes, form, data, progress)])
    seen.settle(channels)
    seen.require_labels_below(len(checkpoint.classes))
    return seen.splits[0], (*listing.notes, *seen.notes)


def _list(path: Path, per_pixel: bool, wanted: Sequence[str], progress: Progress) -> Listing:
    return list_folder(path, per_pixel, wanted, progress) if path.is_dir() else list_manifest(path, per_pixel, progress)


def _class_names(entries: list[Entry], data: DataSpec, path: Path) -> tuple[str, ...]:
    names = sorted({entry.label for entry in entries})
    if not 2 <= len(names) <= MAX_CLASSES:
        raise InputError(
            f"{path} needs from 2 to {MAX_CLASSES:,} classes to train on, not {len(names):,}: {some(names)}"
        )
    if data.classes not in (None, len(names)):
        raise InputError(
            f"data.classes: {path} has {len(names)}, not {data.classes} ({some(names)}); leave the key out"
        )
    return tuple(names)


def _split(
    folder: Path, entries: list[Entry], classes: Sequence[str], form: Form, data: DataSpec, progress: Progress | None
) -> Split:
    images, rows = (
        Pictures(folder, [entry.path for entry in entries], form, progress or quietly),
        np.arange(len(entries)),
    )
    if data.per_pixel:
        form = replace(form, grey=False, is_mask=True, ignore_label=data.ignore_label)
        masks = Pictures(folder, [entry.label for entry in entries], form, progress or quietly)
        return Split(images, rows, np.zeros(len(rows), np.int32), masks)
    numbers = {name: number for number, name in enumerate(classes)}
    if stranger := next((entry for entry in entries if entry.label not in numbers), None):
        raise InputError(
            f"{folder / stranger.path} is of the class `{stranger.label}`, which no training image has; "
            f"the classes are {some(classes)}"
        )
    return Split(images, rows, np.array([numbers[entry.label] for entry in entries], np.int32))


def _probe(folder: Path, paths: list[str], form: Form, count: int = _PROBES) -> list[Picture]:
    """Those that can be read of a few files from all over the list."""
    pictures, problems = [], {}
    for row in np.unique(np.linspace(0, len(paths) - 1, count).astype(int)):
        try:
            pictures.append(decode(folder / paths[row], form))
        except UnreadableError as error:
            problems[str(folder / paths[row])] = str(error)
    if not pictures:
        refuse_unreadable(f"{folder}: among a few that were tried", problems, len(problems))
    return pictures


def _default_size(spec: JobSpec, origin: Preprocessing | None, sizes: set[Pair]) -> Pair:
    if origin:
        return origin.input_shape[1:]
    side = IMAGE_SIZES.get(spec.model.arch or "", _DEFAULT_SIDE)
    takes_any_size = spec.model.arch is None or spec.data.per_pixel
    return sizes.pop() if takes_any_size and len(sizes) == 1 and max(map(max, sizes)) <= 2 * side else (side, side)


def _glance(path: Path, listing: Listing, splits: list[Split], probes: list[Picture], spec: JobSpec) -> Screening:
    """What `screen` would probably find."""
    entries = [entry for name in ("train", "val") for entry in listing.splits.get(name, ())]
    if not path.is_dir():
        refuse_unreadable(str(path), dict.fromkeys(_missing(listing.folder, entries), "no such file"), len(entries))
    largest = 0
    if spec.data.per_pixel:
        form = Form(size=(256, 256), resize="shrink", is_mask=True)
        masks = _probe(listing.folder, [entry.label for entry in listing.splits["train"]], form, 3 * _PROBES)
        found = (int(mask.pixels.max(where=mask.pixels != spec.data.ignore_label, initial=0)) for mask in masks)
        largest = min(max(1, len(spec.train.class_weights or ()) - 1, *found), MAX_CLASSES - 1)
    return Screening(
        splits=splits,
        channels=max(probe.pixels.shape[2] for probe in probes),
        dtype=np.result_type(*(probe.pixels.dtype for probe in probes)),
        mask_type=np.dtype(np.int32),
        own_sizes={probe.own_size for probe in probes},
        largest_labels=(largest,),
    )


def _missing(folder: Path, entries: list[Entry]) -> Iterable[str]:
    return (file for entry in entries if not os.path.isfile(file := os.path.join(folder, entry.path)))
