"""Labelled data for a trained model to be scored on."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from fusefleet.checkpoints.format import CheckpointData, SampleDigests
from fusefleet.configs.errors import InputError, some
from fusefleet.configs.sections.data import DataSpec
from fusefleet.trainer.data.array_splits import read_test_arrays
from fusefleet.trainer.data.contents import Contents, Part
from fusefleet.trainer.data.dataset import JobData
from fusefleet.trainer.data.masks.finding import find_mask_values
from fusefleet.trainer.data.masks.legend import IGNORED, UNKNOWN, Legend
from fusefleet.trainer.data.masks.values import COLOUR, key_of
from fusefleet.trainer.data.opening import holds_image_files, ignored_pixels, open_dataset
from fusefleet.trainer.data.ranges import for_values
from fusefleet.trainer.data.source import Progress

SPLITS = ("test", "val", "train")

# Keys that describe the training data, and are cleared since they may not hold for other data.
_PLACES = dict.fromkeys(("images", "masks", "layout", "channels_first"))
_VALUES = dict.fromkeys(("mask_values", "mask_format", "classes", "pixel_type", "pixel_range", "found"))


@dataclass(frozen=True)
class TestSet:
    data: JobData  # its `val` is to be scored
    split: str  # `all` where the data has no splits
    trained_on: int | None  # how many of its samples the model was trained on, if that is known


def open_test_set(
    path: Path, split: str | None, model: CheckpointData, changed: dict[str, Any], progress: Progress
) -> TestSet:
    """Opens the named split, or the first of `SPLITS` that exists. `changed` overrides keys of the spec's `data`."""
    own = model.spec.data
    if path.is_dir() and holds_image_files(path) and not changed.keys() & {"layout", "masks"}:
        from fusefleet.trainer.data.starting import find_data  # Pillow is slow to import

        path = find_data(path)[0]  # the data may be a table in the folder
    is_own = own.path is not None and os.path.realpath(own.path) == os.path.realpath(path)
    # Without a split of that name, the samples that were held out are among those of the training split.
    wanted = (split, "train") if split == "val" else (split,) if split else SPLITS
    contents, is_whole = _read(path, wanted, model, changed, is_own, progress)
    ((name, part),) = contents.parts.items()
    known = model.samples or (_recovered_digests(path, model, progress) if is_own or split == "val" else None)
    digests = part.images.digests(part.rows, progress)
    is_held = np.isin(digests, known.val) if known else np.zeros(len(part), bool)
    if split == "val" and name != split:
        if not is_held.any():
            raise InputError(f"{path} has no split called val, and none of the samples that the model's run held out")
        part, digests, name = part.select(is_held), digests[is_held], split
    elif split == "train" and is_whole and not is_held.all():
        part, digests = part.select(~is_held), digests[~is_held]
    elif is_whole and not split:
        name = "all"

    notes, legend = contents.notes, _legend(part, model, changed, contents) if own.per_pixel else None
    stated = changed.get("pixel_range")
    rule, remark = contents.rule, None
    if rule is None:
        rule, remark = for_values(model.preprocessing, contents.values, stated if isinstance(stated, tuple) else None)
    scored = part.as_split(legend)
    trained_on = int(np.isin(digests, known.train).sum()) if known else None
    if trained_on:
        advice = "; `--split val` takes those that were held out" if name == "all" and is_held.any() else ""
        notes.append(
            f"the model was trained on {trained_on:,} of these {len(part):,} images, so it scores too well{advice}"
        )
    notes += [*([remark] if remark else []), *ignored_pixels({name: scored}, legend)]
    data = JobData(
        train=scored,
        val=scored,
        classes=model.classes,
        seed=0,
        spec=own,
        legend=legend,
        rule=rule,
        calibration=model.calibration,
        notes=tuple(notes),
    )
    return TestSet(data, name, trained_on)


def _read(
    path: Path, wanted: Sequence[str], model: CheckpointData, changed: dict[str, Any], is_own: bool, progress: Progress
) -> tuple[Contents, bool]:
    """The split's contents, and whether it is the data's only split.

    It tries the keys of the model's spec, which often fit other data too, and also finding the layout afresh.
    """
    stored = model.spec.data.model_copy(
        update=_VALUES | {"split": DataSpec.model_fields["split"].default, "builtin": None}
    )
    columns = stored.columns and not path.is_dir() and stored.columns.model_copy(update={"group": None})
    stored = stored.model_copy(update={"columns": columns or None, "path": str(path)})
    fresh = stored.model_copy(update=_PLACES | {"columns": None})
    ways = [stored.model_copy(update=_PLACES), fresh, stored]
    errors = {}
    for way in dict.fromkeys([stored, *ways] if is_own and not stored.is_literal else ways):
        try:
            data = way.model_copy(update=changed)
            if model.preprocessing.is_for_volumes:
                from fusefleet.trainer.data.volumes.opening import read_test_volumes

                return read_test_volumes(path, data, wanted, model, progress)
            if not holds_image_files(path):
                return _read_arrays(path, data, wanted, model, progress)
            from fusefleet.trainer.data.files.opening import list_files, read_test_files  # Pillow is slow to import

            listing = list_files(path, data, progress, () if data.per_pixel else model.classes)
        except InputError as error:
            errors[way] = error
            continue
        if (name := next((name for name in wanted if name in listing.splits), None)) is None:
            raise InputError(f"{path} has no labelled split called {wanted[0]}; it has {some(list(listing.splits))}")
        contents = read_test_files(str(path), listing, name, model.classes, model.preprocessing, progress)
        return contents, list(listing.splits) == ["train"]
    raise errors[fresh]


def _read_arrays(
    path: Path, data: DataSpec, wanted: Sequence[str], model: CheckpointData, progress: Progress
) -> tuple[Contents, bool]:
    channels, *size = model.preprocessing.input_shape
    contents = read_test_arrays(
        path, data.model_copy(update={"image_size": tuple(size)}), wanted, model.classes, progress
    )
    for name, part in contents.parts.items():
        if part.images.channels != channels:
            raise InputError(
                f"{path}: its {name} images have {part.images.channels} channels, but the model takes {channels}"
            )
    layout = contents.data.layout
    return contents, not isinstance(layout, str | None) and list(layout.places) == ["train"]


def _recovered_digests(path: Path, model: CheckpointData, progress: Progress) -> SampleDigests | None:
    """Recovers the digests that a version 1 checkpoint lacks, by splitting the data again if it is unchanged."""
    spec = model.spec.model_copy(
        update={"data": model.spec.data.model_copy(update={"path": str(path), "builtin": None})}
    )
    with suppress(InputError):
        data = open_dataset(spec, model.preprocessing, progress, resumed_classes=len(model.classes))
        return data.digests if data.fingerprint == model.data_fingerprint else None
    return None


def _legend(part: Part, model: CheckpointData, changed: dict[str, Any], contents: Contents) -> Legend:
    """The legend for these masks: the model's, unless they store its classes in another way."""
    assert part.entries is not None and part.masks
    trained, entries = Legend.of_model(model), part.entries
    open_spec = contents.data.model_copy(update={"classes": None})
    if "mask_values" in changed:
        own = Legend.of(find_mask_values(entries, part.masks.describe, open_spec, contents.where)[0])
        if set(own.names) <= set(trained.names):
            return own.renamed([trained.names.index(name) for name in own.names], trained.names)
        if len(own.names) > len(trained.names):
            raise InputError(f"data.mask_values: the model has only the classes {some(trained.names)}")
        return own.renamed(range(len(own.names)), trained.names)
    try:
        own = Legend.of(find_mask_values(entries, part.masks.describe, open_spec, contents.where)[0])
    except InputError:  # a few masks may well hold only one class
        return trained
    # The masks may hold the model's values, but blurred or in another format.
    alike = replace(trained, format=own.format)
    if own.format.match == "nearest" and trained.classes.keys() >= own.classes.keys():
        alike = replace(alike, classes={value: trained.classes[value] for value in own.classes})
    counted = own.classes_in(entries) != IGNORED
    data = model.spec.data
    is_chosen = isinstance(data.mask_values, dict) and "mask_values" not in (data.found or {})
    for legend in (trained, alike):
        classes = legend.classes_in(entries)
        # Where white was only ignored by default, masks of black and white must not lose their white.
        loses_a_class = (counted & (classes == IGNORED)).any() and not is_chosen
        is_one = len(np.unique(classes)) == 1 and len(np.unique(own.classes_in(entries))) > 1
        if (
            not (classes == UNKNOWN).any()
            and not is_one
            and not (loses_a_class and len(own.names) == len(trained.names))
        ):
            return legend
    # Greys can be matched by their order, and so can black and one other colour.
    values = [value for legend in (own, trained) for value in legend.predicted_values().tolist()]
    is_ordered = max(values) < COLOUR or (len(own.names) == 2 and values[0] == values[2] == 0)
    if len(own.names) != len(trained.names) or not is_ordered:
        return trained  # applying it raises an error that names the unknown value
    ranks = np.argsort(trained.predicted_values()).tolist()
    pairs = [f"{key_of(value)} as `{trained.names[rank]}`" for value, rank in zip(values, ranks, strict=False)]
    contents.notes.append(
        f"{contents.where}: its masks have other values than the training masks; read {some(pairs, 10)}"
    )
    return own.renamed(ranks, trained.names)
