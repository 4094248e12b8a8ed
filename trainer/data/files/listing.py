"""The samples in a folder, where its layout says that they are."""

import os
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path

from fusefleet.configs.data_roots import require_inside_roots
from fusefleet.configs.errors import InputError, some
from fusefleet.configs.found import with_found
from fusefleet.configs.sections.data import DataSpec
from fusefleet.configs.sections.reading import Layout, SplitLocation
from fusefleet.trainer.data.files.entries import Entry, Listing, keep_inner_splits, keep_named_splits
from fusefleet.trainer.data.files.layout import find_layout, literal_layout, tables_in
from fusefleet.trainer.data.files.pairing import masks_among, suggest_keys
from fusefleet.trainer.data.files.tree import (
    Tree,
    below,
    join,
    name_of,
    shown,
)
from fusefleet.trainer.data.names import are_numbered, class_name, split_named, splits_among
from fusefleet.trainer.data.source import Progress
from fusefleet.trainer.data.volumes.tree import tree_for

# Endings of images and scans that are not read.
_UNREAD = (".heic", ".heif", ".avif", ".jp2", ".dcm", ".nii", ".nii.gz", ".nrrd", ".mha", ".npy", ".npz", ".h5", ".mat")


def list_folder(folder: Path, data: DataSpec, progress: Progress, classes: Collection[str] = ()) -> Listing:
    tree = tree_for(folder, data, progress)
    listing = Listing(folder, data)
    if data.images or data.masks:
        _list_given(tree, listing)
        return listing
    if not isinstance(layout := data.layout, Layout):
        layout = literal_layout(tree, data.per_pixel) if layout else find_layout(tree, data.per_pixel, classes)
        listing.data = data if data.layout else with_found(data, layout=layout)
    accounted: set[str] = set()
    # `train` is listed last, since its folder may contain the other splits.
    for split, place in sorted(layout.places.items(), key=lambda item: item[0] == "train"):
        try:
            listing.splits[split] = (_pairs if data.per_pixel else _labelled)(tree, place, listing, accounted)
        except InputError:
            if split != "test":  # a test split often has no labels, and training does not need it
                raise
            if not data.per_pixel and (unlabelled := tree.matches(place.images)):
                listing.notes.append(f"{folder}: left out, since they have no labels: {_by_folder(unlabelled)}")
                accounted.update(unlabelled)
    if not data.is_literal and layout.train:
        top = os.path.dirname(layout.train.images.partition("*")[0] + "/" * ("*" not in layout.train.images)) or "."
        keep_inner_splits(listing, lambda entry: below(top, entry.path).split("/")[:-1])
        if listing.splits.keys() == {"train"} and not splits_among(layout.train.images.partition("*")[0].split("/")):
            keep_named_splits(listing)
        if not (data.layout or data.per_pixel or data.class_names or classes):
            _refuse_two_levels_of_classes(listing, top)
    _note_unused(tree, listing, accounted)
    return listing


def locate(folder: Path, given: str) -> str:
    """Resolves `data.images` or `data.masks` relative to `folder`. It may be written from up to three folders above."""
    for above in ("", "../", "../../", "../../../"):
        path = os.path.normpath(folder / above / given)
        fixed = os.path.dirname(path.partition("*")[0]) if "*" in path else path
        if not above:
            require_inside_roots(fixed, given)
        if (not above or Path(fixed).is_relative_to(os.path.normpath(folder))) and os.path.isdir(fixed):
            return os.path.relpath(path, folder)
    raise InputError(f"{folder} has no folder for `{given}`; check `data.images` and `data.masks`")


def _list_given(tree: Tree, listing: Listing) -> None:
    """The pairs or classes that `data.images` and `data.masks` name. Folders inside them may still be splits."""
    data = listing.data
    if not data.images or (data.per_pixel and not data.masks):
        raise InputError("data: give both `images` and `masks`, or neither")
    place = SplitLocation(images=locate(tree.root, data.images), labels=data.masks and locate(tree.root, data.masks))
    if not data.per_pixel and "*" not in place.images:
        inner = list_folder(tree.root / place.images, data.model_copy(update={"images": None}), lambda *_: None)
        listing.folder, listing.splits, listing.notes = inner.folder, inner.splits, inner.notes
        return
    listing.splits["train"] = (_pairs if data.per_pixel else _labelled)(tree, place, listing, set())
    matched = tree.matches(place.images)
    keep_inner_splits(listing, lambda entry: "/".join(matched[entry.path]).split("/")[:-1])
    if listing.splits.keys() == {"train"}:
        keep_named_splits(listing)


def _labelled(tree: Tree, place: SplitLocation, listing: Listing, accounted: set[str]) -> list[Entry]:
    """Lists images with their classes: a subfolder's name, or what the first star of a pattern matches."""
    top = place.images
    if "*" in top:
        entries = [Entry(path, shown(name_of(parts[0]))) for path, parts in tree.matches(top).items()]
    else:
        require_inside_roots(tree.root / top, top)
        folders = [folder for folder in tree.folders(top) if not accounted.issuperset(tree.images(folder))]
        listing.notes += [
            f"{tree.root / path} holds no images, so it is not a class"
            for path in tree.contents(top).folders
            if folders and path not in tree.folders(top)
        ]
        if others := [name_of(path) for folder in folders for path in tree.others(folder)]:
            listing.notes.append(f"{tree.root / top}: left out, since they are not {tree.formats}: {some(others)}")
        for folder in [] if listing.data.is_literal else folders:
            if len(folders) > 2 and {*map(name_of, tree.folders(folder)), name_of(folder)} >= {*map(name_of, folders)}:
                listing.notes.append(f"{tree.root / folder} repeats the folders beside it, so it is left out")
                accounted.update(tree.images(folder))
        entries = [
            Entry(path, label)
            for folder, label in ((folder, class_name(shown(name_of(folder)))) for folder in folders)
            for path in tree.images(folder)
            if path not in accounted
        ]
    if not entries:
        raise InputError(f"{tree.root / top} has no class folders with {tree.formats} images")
    accounted.update(entry.path for entry in entries)
    return entries if listing.data.is_literal else _without_masks(tree, top, entries, listing)


def _without_masks(tree: Tree, top: str, entries: list[Entry], listing: Listing) -> list[Entry]:
    """Leaves out masks, since a class's folder may hold `7_mask.png` beside `7.png`."""
    if masks := masks_among(tree, top):
        listing.notes.append(
            f"{listing.folder}: left out, since they are masks (see `data.task: segmentation`): {some(masks)}"
        )
    left_out = set(masks)
    return [entry for entry in entries if entry.path not in left_out]


def _refuse_two_levels_of_classes(listing: Listing, top: str) -> None:
    """Refuses folders whose subfolders may be the real classes, as when fold_1/ and fold_2/ both hold cat/ and dog/.

    Numbered subfolders, such as 40X/ and 100X/ in benign/ and malignant/, are not taken for classes.
    """
    inner: dict[str, set[str]] = defaultdict(set)
    for entry in listing.splits.get("train", ()):
        outer, *folders, _ = below(top, entry.path).split("/")
        inner[outer].update([name for name in folders if not split_named(name)][:1])
    first, *others = inner.values() or [set()]
    is_repeated = (
        bool(others) and len(first) > 1 and all(2 * len(first & names) > len(first | names) for names in others)
    )
    if is_repeated and not splits_among(first) and (are_numbered(inner) or not are_numbered(first)):
        own = join(top, min(inner))
        raise InputError(
            f"{listing.folder / top}: the folders {some(list(inner))} each hold {some(sorted(first))}. If the inner "
            f'ones are the classes, choose a folder, as in `data.images: "{own}"`; if the outer ones are, list them in '
            "`data.classes`"
        )


def _pairs(tree: Tree, place: SplitLocation, listing: Listing, accounted: set[str]) -> list[Entry]:
    if place.labels is None:
        raise InputError("data.layout: for segmentation, give each split its `labels`")
    found = tree.matches(place.labels)
    masks = _by_key(tree, found)
    images = _by_key(tree, {path: parts for path, parts in tree.matches(place.images).items() if path not in found})
    if not images:
        raise InputError(f"{tree.root / place.images} holds no {tree.formats} images")
    if unpaired := [path for key, path in images.items() if key not in masks]:
        problem = f"{tree.root / place.labels} has no mask for {some(unpaired)}"
        if len(unpaired) == len(images):
            raise InputError(
                f"{problem}; name each mask as its image is named, or give the patterns of `data.images` and "
                '`data.masks`, such as "photos/*.jpg" and "truth/*_mask.png"'
            )
        if not listing.data.masks:
            raise InputError(f"{problem}; add them, or leave those images out with {suggest_keys(place)}")
        listing.notes.append(f"{problem}, so those are left out")
    if spare := [path for key, path in masks.items() if key not in images]:
        listing.notes.append(f"{tree.root}: left out, since they have no image: {some(spare)}")
    accounted.update(images.values(), masks.values())
    return [Entry(path, masks[key]) for key, path in images.items() if key in masks]


def _by_key(tree: Tree, matches: dict[str, tuple[str, ...]]) -> dict[str, str]:
    paths: dict[str, str] = {}
    for path, parts in matches.items():
        if (other := paths.setdefault("/".join(parts), path)) != path:
            raise InputError(
                f"{tree.root}: {other} and {path} differ only in their endings, so they cannot be paired; "
                "give `data.images` and `data.masks` as patterns with one ending each"
            )
    return paths


def _note_unused(tree: Tree, listing: Listing, accounted: set[str]) -> None:
    """Adds a warning for all files that look like data but are not used."""
    if rest := [path for path in tree.images() if path not in accounted]:
        why = "are in no pair" if listing.data.per_pixel else "are in no class's folder"
        listing.notes.append(f"{tree.root}: left out, since they {why}: {_by_folder(rest)}")
    named = listing.data.per_pixel  # for classification, `_labelled` has already reported such files
    if named and (unread := [path for path in tree.others() if path.lower().endswith(_UNREAD)]):
        listing.notes.append(f"{tree.root}: left out, since they are not {tree.formats}: {_by_folder(unread)}")
    if tables := tables_in(tree):
        listing.notes.append(
            f"{tree.root}: not read, since `data.path` is the folder: {some(list(map(shown, tables)))}"
        )


def _by_folder(paths: Iterable[str]) -> str:
    """Describes files for a message: up to three by name, and more by their count in each top-level folder."""
    paths = list(paths)
    top = os.path.commonpath([os.path.dirname(path) for path in paths]) or "."
    if len(paths) <= 3:
        return some(list(map(shown, paths)))
    counts = Counter(path[: len(path) - len(below(top, path))] + _first_folder(below(top, path)) for path in paths)
    return some([f"{count:,} in {shown(folder) or './'}" for folder, count in counts.items()])


def _first_folder(path: str) -> str:
    return path[: path.find("/") + 1]
