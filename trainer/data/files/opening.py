"""A data set from a folder of image files, or from a table."""

import os
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

import numpy as np

from fusefleet.checkpoints.format import Preprocessing
from fusefleet.configs.errors import InputError
from fusefleet.configs.graph import Pair
from fusefleet.configs.models import IMAGE_SIZES
from fusefleet.configs.sections.data import DataSpec
from fusefleet.configs.spec import JobSpec
from fusefleet.trainer.data.contents import Contents, Part, stand_ins
from fusefleet.trainer.data.files.decoding import Picture, decode
from fusefleet.trainer.data.files.entries import Entry, Listing
from fusefleet.trainer.data.files.form import Form, form_of
from fusefleet.trainer.data.files.grouping import copies_in_test_split, groups_by_split
from fusefleet.trainer.data.files.layout import tables_in
from fusefleet.trainer.data.files.listing import list_folder
from fusefleet.trainer.data.files.manifest import list_manifest, refuse_other_labels
from fusefleet.trainer.data.files.pictures import Pictures
from fusefleet.trainer.data.files.raw import UnreadableError
from fusefleet.trainer.data.files.screening import pictures, refuse_unreadable, screen
from fusefleet.trainer.data.files.tree import Tree
from fusefleet.trainer.data.names import folded
from fusefleet.trainer.data.rules import choose_resizing
from fusefleet.trainer.data.source import Progress, quietly
from fusefleet.trainer.tasks import task_of

_PROBES = 12  # files whose sizes are looked at before any other is decoded
_QUICK_FILES, _QUICK_PIXELS = 20_000, 10**9  # a quick look decodes all of a data set within these
_DEFAULT_SIDE, _MAX_PIXELS = 224, 8192**2
_ZOOM = 1.5  # for `random_resized_crop`, images are kept this much larger than the model's


def list_files(path: Path, data: DataSpec, progress: Progress, classes: Collection[str] = ()) -> Listing:
    if not path.is_dir():
        listing = list_manifest(path, data, progress)
        listing.splits = {name: task_of(data).merged(entries) for name, entries in listing.splits.items()}
        return listing
    if data.columns:
        raise InputError(f"data.columns: {path} is a folder; set `data.path` to the table")
    listing = list_folder(path, data, progress, classes)
    if not (data.per_pixel or data.layout or data.images or classes):
        for table in tables_in(Tree(path))[:3]:
            refuse_other_labels(path / table, listing)
    return listing


def read_training_files(
    spec: JobSpec, origin: Preprocessing | None, progress: Progress | None, channels: int | None
) -> Contents:
    """`channels` is the number that the images must have, if that is known."""
    path, report = Path(str(spec.data.path)), progress or quietly
    listing = list_files(path, spec.data, report)
    data, notes = listing.data, listing.notes
    if "train" not in listing.splits:
        raise InputError(f"{path} has no training split; name it `train`")
    splits = {name: listing.splits[name] for name in ("train", "val") if name in listing.splits}
    classes, groups = task_of(data).names_in(splits["train"], listing), groups_by_split(listing)

    size, is_complete = data.plane_size or (origin.input_shape[1:] if origin else None), progress is not None
    if size is None or not is_complete:
        own_sizes = [probe.own_size for probe in _probe(listing)]
        size = size or _default_size(spec, set(own_sizes))
        files = sum(map(len, splits.values())) * (1 + data.per_pixel)
        is_complete |= files <= _QUICK_FILES and files * float(np.prod(own_sizes, axis=1).mean()) <= _QUICK_PIXELS
    if size[0] * size[1] > _MAX_PIXELS:
        raise InputError("data.image_size: stay within 8192×8192; `random_crop` trains on patches of larger images")

    # Whether every image has the input's size is known only after decoding, and makes no difference to it.
    form = plain = form_of(choose_resizing(data, origin, (1, *size), is_native=False), data, grey=data.channels == 1)
    if data.augments("random_resized_crop") and plain.resize != "none":
        form = replace(plain, size=(round(_ZOOM * max(size)),) * 2, resize="shrink")
    # The cache holds the whole listing in the training form, so that jobs with other splits share it.
    forms = {"train": (form, form.for_masks()), "val": (plain, plain.for_masks().at_own_size())}
    parts = []
    for name, entries in splits.items():
        part = _part(listing, entries, classes, *forms[name], report, is_complete=is_complete)
        parts.append(replace(part, groups=groups.get(name)))
    if not is_complete and not path.is_dir():
        files_named = [listing.folder / entry.path for entries in splits.values() for entry in entries]
        missing = {str(file): "no such file" for file in files_named if not os.path.isfile(file)}
        refuse_unreadable(str(path), missing, len(files_named))
    seen = screen(str(path), parts, data, channels or data.channels, is_complete=is_complete)
    parts = [seen.harmonise(part).with_entries(report) for part in seen.parts]
    if is_complete:
        notes += copies_in_test_split(listing, parts[0])
        empty = (
            ()
            if data.kind.has_targets
            else sorted(set(range(len(classes))).difference(*(one.labels.tolist() for one in parts)))
        )
        if empty:
            if any(folded(entry.label) == folded(classes[empty[0]]) for entry in splits["train"]):
                raise InputError(
                    f"{path}: no image of the class `{classes[empty[0]]}` can be read; mend it or remove it"
                )
            notes.append(f"{path} has no image of the class `{classes[empty[0]]}`")

    def for_scoring(held: Part) -> Part:
        """The same samples decoded again, where evaluation needs them in another form than training does."""
        is_resized = held.masks and (held.masks.sizes(held.rows) != held.masks.own_sizes(held.rows)).any()
        if not is_complete or (form == plain and not is_resized):
            return held
        again = _part(listing, [splits["train"][row] for row in held.rows], classes, *forms["val"], report)
        if problems := {
            **pictures(again.images).survey.problems,
            **(pictures(again.masks).survey.problems if again.masks else {}),
        }:
            raise InputError(f"{again.images.describe(min(problems))} has just changed: {problems[min(problems)]}")
        return seen.harmonise(again).with_entries(report)

    return Contents(
        where=str(path),
        data=data,
        parts=dict(zip(splits, parts, strict=True)),
        classes=classes,
        values=seen.values,
        size=size,
        is_native=seen.own_sizes == {size},
        is_complete=is_complete,
        notes=[*notes, *seen.notes],
        for_scoring=for_scoring,
    )


def read_test_files(
    where: str, listing: Listing, split: str, classes: tuple[str, ...], rule: Preprocessing, progress: Progress
) -> Contents:
    """One split, as a model with these classes and this rule takes it."""
    form = form_of(rule, listing.data, grey=rule.input_shape[0] == 1)
    part = _part(listing, listing.splits[split], classes, form, form.for_masks().at_own_size(), progress)
    seen = screen(where, [part], listing.data, rule.input_shape[0], is_complete=True)
    return Contents(
        where=where,
        data=listing.data,
        parts={split: seen.harmonise(seen.parts[0]).with_entries(progress)},
        classes=classes,
        values=seen.values,
        size=rule.input_shape[1:],
        is_native=seen.own_sizes == {rule.input_shape[1:]},
        notes=[*listing.notes, *seen.notes],
    )


def _part(
    listing: Listing,
    entries: list[Entry],
    classes: tuple[str, ...],
    form: Form,
    mask_form: Form,
    progress: Progress,
    *,
    is_complete: bool = True,
) -> Part:
    probes, rows = (np.arange(len(entries)),) * 2 if is_complete else stand_ins(len(entries))
    images = Pictures(listing.folder, [entries[n].path for n in probes], form, progress)
    labels, masks = task_of(listing.data).from_entries(entries, listing, classes), None
    if listing.data.per_pixel:
        masks = Pictures(listing.folder, [entries[n].label for n in probes], mask_form, progress)
    return Part(images, rows, labels, masks)


def _probe(listing: Listing) -> list[Picture]:
    """Those that can be read of a few training images from all over the list."""
    entries, found, problems = listing.splits["train"], [], {}
    form = Form(size=(8, 8), resize="shrink", pages=listing.data.pages, transparency="drop")
    for row in np.unique(np.linspace(0, len(entries) - 1, _PROBES).astype(int)):
        try:
            found.append(decode(listing.folder / entries[row].path, form))
        except UnreadableError as error:
            problems[str(listing.folder / entries[row].path)] = str(error)
    if not found:
        refuse_unreadable(f"{listing.folder}: among a few that were tried", problems, len(problems))
    return found


def _default_size(spec: JobSpec, sizes: set[Pair]) -> Pair:
    side = IMAGE_SIZES.get(spec.model.arch or "", _DEFAULT_SIDE)
    takes_any_size = spec.model.arch is None or spec.data.per_pixel
    return sizes.pop() if takes_any_size and len(sizes) == 1 and max(map(max, sizes)) <= 2 * side else (side, side)
