"""From a spec to a data set that is known to be sound.

A reader finds the data's layout and lists it. This module finds what the masks' values mean and which pixel values
are black and white, and checks it all. Whatever the spec already says is followed, and not found again.
"""

import re
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from fusefleet.checkpoints.format import Preprocessing, SampleDigests
from fusefleet.configs.data_paths import is_table
from fusefleet.configs.errors import InputError, some
from fusefleet.configs.found import with_found
from fusefleet.configs.sections.data import DataSpec
from fusefleet.configs.sections.model import VOLUME_ARCHS
from fusefleet.configs.spec import JobSpec
from fusefleet.trainer.data import fashion_mnist, holdout
from fusefleet.trainer.data.array_splits import array_contents, read_training_arrays
from fusefleet.trainer.data.contents import Contents, Part
from fusefleet.trainer.data.dataset import JobData, Split
from fusefleet.trainer.data.masks.finding import OneClassError, find_mask_values
from fusefleet.trainer.data.masks.legend import IGNORED, Legend
from fusefleet.trainer.data.ranges import choose_range, normalisation
from fusefleet.trainer.data.rules import choose_resizing
from fusefleet.trainer.data.source import Progress, quietly
from fusefleet.trainer.data.synthetic import synthesize
from fusefleet.trainer.data.volumes.finding import holds_volumes
from fusefleet.trainer.tasks import task_of

_MAX_RECORDED_CLASSES = 1000  # a spec records the names of at most this many classes, since its size is limited


def open_dataset(
    spec: JobSpec, origin: Preprocessing | None = None, progress: Progress | None = None, *, resumed_classes: int = 0
) -> JobData:
    """Open the spec's data. Whatever is wrong with it is an InputError that names the file and the sample.

    `origin` is the preprocessing of the starting weights, or of the resumed run, which has `resumed_classes` classes.
    Without `progress` this is a quick look. Of a large data set it then reads only a few samples, which stand in for
    the others, and its spec records nothing that depends on them.
    """
    report, resumed = progress or quietly, origin if resumed_classes else None
    spec = spec.model_copy(update={"data": with_found(spec.data, task=spec.data.kind.name)})
    contents = _read(spec, origin, progress, resumed.input_shape[0] if resumed else None)
    data, notes, legend = contents.data, contents.notes, None
    if data.per_pixel:
        data, legend = _with_mask_values(contents, resumed_classes)
    elif data.kind.has_targets and np.isnan(contents.parts["train"].labels).all():
        raise InputError(f"{contents.where}: every training label is missing; check `data.columns.label`")
    elif data.path and not data.classes:
        data = with_found(data, classes=_recorded(contents.classes))
    data, rule = (data, contents.rule) if contents.rule else _with_rule(contents, data, origin, resumed)

    parts, digests = _with_validation(contents, report)
    splits = {name: part.as_split(legend) for name, part in parts.items()}
    return JobData(
        train=splits["train"],
        val=splits.get("val"),
        classes=legend.names if legend else contents.classes,
        seed=spec.seed,
        spec=data if contents.is_complete or not data.path else contents.data,
        legend=legend,
        digests=digests,
        rule=rule,
        notes=(*notes, *ignored_pixels(splits, legend)),
        progress=report,
    )


def _with_rule(
    contents: Contents, data: DataSpec, origin: Preprocessing | None, resumed: Preprocessing | None
) -> tuple[DataSpec, Preprocessing]:
    """How 2-D images are resized and normalised."""
    # A resumed run keeps its range unchecked. The fingerprint detects whether its data has changed.
    bounds = (resumed and resumed.pixel_range) or choose_range(contents.values, data, contents.where)
    shape = (contents.parts["train"].images.channels, *contents.size)
    resizing = choose_resizing(data, origin, shape, contents.is_native)
    if contents.parts["train"].images.kind != "files":
        resizing = replace(resizing, interpolation="bilinear")  # the only filter that the compiled loader has
    rule = resumed or normalisation(resizing, data, origin, contents.values, bounds)
    if data.path and data.pixel_range != "type":
        data = with_found(data, pixel_type=contents.values.dtype.name, pixel_range=bounds)
    for step in data.augment:
        if step.name == "pad_crop" and step.padding > (side := min(contents.size)):
            raise InputError(f"data.augment: a `padding` of {step.padding} would crop all {side} pixels away; lower it")
    return data, rule


def holds_image_files(path: Path) -> bool:
    try:
        if path.is_dir():
            return not any(re.search("-(images|labels).idx", entry.name) for entry in path.iterdir())
        return is_table(path)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def ignored_pixels(splits: dict[str, Split], legend: Legend | None) -> list[str]:
    """A note on the share of the masks' pixels that are ignored, if any are."""
    if legend is None:
        return []
    counts = sum(split.masks.counts(split.rows, len(legend.names)) for split in splits.values() if split.masks)
    assert isinstance(counts, np.ndarray)
    if not counts[-1]:
        return []
    return [f"{counts[-1] / counts.sum():.1%} of the masks' pixels are ignored, and count in no loss and no score"]


def _read(spec: JobSpec, origin: Preprocessing | None, progress: Progress | None, channels: int | None) -> Contents:
    data, is_for_volumes = spec.data, spec.model.arch in VOLUME_ARCHS
    if data.path is not None and holds_volumes(Path(data.path), data, expected=is_for_volumes):
        from fusefleet.trainer.data.volumes.opening import read_training_volumes

        if spec.model.arch == "unet2d":
            raise InputError(f"{data.path} holds volumes; for those, set `model.arch: unet3d`")
        return read_training_volumes(data, origin, progress)
    if is_for_volumes or data.volume_keys:
        what = f"model.arch: {spec.model.arch}" if is_for_volumes else f"data.{data.volume_keys[0]}"
        raise InputError(f"`{what}` is for volumes, but {data.path or data.builtin} holds 2-D images")
    if origin and origin.is_for_volumes:
        raise InputError(f"these weights are for volumes, but {data.path or data.builtin} holds 2-D images")
    if data.path is not None and holds_image_files(Path(data.path)):
        from fusefleet.trainer.data.files.opening import read_training_files  # Pillow is slow to import

        return read_training_files(spec, origin, progress, channels)
    if data.builtin == "synthetic":
        part, count = synthesize(spec)
        classes = data.class_names or tuple(map(str, range(count)))
        contents = array_contents(data.builtin, data, {"train": part.with_entries(quietly)}, classes, quietly)
    elif data.builtin:
        if data.class_count not in (None, len(fashion_mnist.CLASSES)):
            raise InputError(f"data.classes: {data.builtin} has 10 classes, not {data.class_count}; leave the key out")
        path = fashion_mnist.SAMPLE if data.builtin == "fashion-mnist-sample" else fashion_mnist.locate()
        contents = read_training_arrays(path, data, progress)
        contents.classes, contents.data = data.class_names or fashion_mnist.CLASSES, data
    else:
        contents = read_training_arrays(Path(str(data.path)), data, progress)
    if data.channels not in (None, own := contents.parts["train"].images.channels):
        raise InputError(f"data.channels: these arrays have {own}, and are not converted; leave it out")
    return contents


def _recorded(classes: tuple[str, ...]) -> tuple[str, ...] | int:
    """What the spec records of the classes: their names, if they have any and a spec can hold them, or their count."""
    is_named = any(name != str(number) for number, name in enumerate(classes))
    is_plain = all(0 < len(name) <= 200 and name.isprintable() for name in classes)
    return classes if is_named and is_plain and 2 <= len(classes) <= _MAX_RECORDED_CLASSES else len(classes)


def _with_mask_values(contents: Contents, resumed_classes: int) -> tuple[DataSpec, Legend]:
    data = contents.data
    if data.builtin:
        return data, Legend.numbered(contents.classes, None)
    # A resumed run keeps its number of classes. If it counted in resized masks, full-size ones may hold higher numbers.
    keeps_count = resumed_classes > 0 and data.mask_values == "numbers"
    if keeps_count and not data.classes:
        data = with_found(data, classes=resumed_classes)
    try:
        data, notes = find_mask_values(*_all_entries(list(contents.parts.values())), data, contents.where)
    except OneClassError:
        if contents.is_complete:
            raise
        return data, replace(Legend.numbered(tuple(map(str, range(data.class_count or 2))), None), other=IGNORED)
    contents.notes += notes if contents.is_complete else []
    return data, replace(Legend.of(data), other=IGNORED) if keeps_count else Legend.of(data)


def _all_entries(parts: list[Part]) -> tuple[np.ndarray, Callable[[int], str]]:
    """All splits' mask entries, with rows numbered on from split to split, and a function that names a row."""
    tables, sources, firsts = [], [], [0]
    for part in parts:
        assert part.masks and part.entries is not None
        tables.append(table := part.entries.copy())
        table["row"] += firsts[-1]
        sources.append(part.masks)
        firsts.append(int(table["row"].max()) + 1)

    def name(row: int) -> str:
        index = bisect_right(firsts, row) - 1
        return sources[index].describe(row - firsts[index])

    return np.concatenate(tables), name


def _with_validation(contents: Contents, progress: Progress) -> tuple[dict[str, Part], SampleDigests | None]:
    """The data's own validation split, or else samples that are held out of its training split."""
    data, train, val = contents.data, contents.parts["train"], contents.parts.get("val")
    if val and data.split.folds:
        raise InputError(f"data.split.folds: {contents.where} has a validation split of its own; leave the key out")
    if not contents.is_complete or data.builtin == "synthetic":  # synthetic images repeat, so digests cannot split them
        if val or not (held := _held_out(contents, None)).any():
            return contents.parts, None
        return {"train": train.select(~held), "val": train.select(held)}, None
    digests = train.images.digests(train.rows, progress)
    contents.notes += [] if data.kind.has_targets else _copies_in_two_classes(train, digests)
    if val:
        others = val.images.digests(val.rows, progress)
        if len(shared := val.rows[np.isin(others, digests)]):
            contents.notes.append(
                f"{len(shared):,} of the {len(val):,} validation images are also training images, which makes the "
                f"scores too good: {some(val.images.names(shared), 3)}"
            )
        return contents.parts, SampleDigests(np.unique(digests), np.unique(others))
    held = _held_out(contents, digests)
    found = SampleDigests(np.unique(digests[~held]), np.unique(digests[held]))
    if held.any() and not held.all():
        return {"train": train.select(~held), "val": contents.for_scoring(train.select(held))}, found
    if data.split.folds:
        raise InputError(f"data.split.folds: {contents.where} has too few samples or groups for {data.split.folds}")
    if data.val_fraction and train.groups:
        raise InputError(
            f"data.split.group_by: no group of {contents.where} can be held out without taking a whole class along "
            f"({some(sorted({repr(group) for group in train.groups}))}); group by something finer"
        )
    return contents.parts, found


def _held_out(contents: Contents, digests: np.ndarray | None) -> np.ndarray:
    """A mask of the training samples to hold out. Without `digests`, they are chosen by position."""
    data, train = contents.data, contents.parts["train"]
    strata = task_of(data).strata(train.labels)
    if data.split.folds:
        keys = np.arange(len(train), dtype=np.uint64) if digests is None else digests
        return holdout.by_fold(strata, keys, train.groups, data.split)
    if digests is None or (data.split.by == "position" and train.groups is None):
        return holdout.by_position(strata, data.val_fraction, data.split.seed)
    return holdout.by_content(strata, digests, train.groups, data.val_fraction, data.split.seed)


def _copies_in_two_classes(train: Part, digests: np.ndarray) -> list[str]:
    _, first, which = np.unique(digests, return_index=True, return_inverse=True)
    if not len(conflicts := train.rows[train.labels != train.labels[first][which]]):
        return []
    return [f"the same image is in two classes, as each of these is: {some(train.images.names(conflicts), 3)}"]
