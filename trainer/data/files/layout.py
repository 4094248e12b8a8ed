"""Finds how a folder is laid out: where its splits are, and its classes or its masks."""

import re
from collections.abc import Collection, Mapping
from itertools import islice

from fusefleet.configs.data_paths import TABLE_SUFFIXES
from fusefleet.configs.errors import InputError, some
from fusefleet.configs.sections.reading import Layout, SplitLocation
from fusefleet.trainer.data.files.pairing import find_pairs, holds_pairs, masks_among
from fusefleet.trainer.data.files.tree import Tree, join, name_of, shown
from fusefleet.trainer.data.names import PLAIN_SPLITS, are_numbered, role_named, split_named, splits_among, words


def find_layout(tree: Tree, per_pixel: bool, classes: Collection[str] = ()) -> Layout:
    """A folder that is named as one of the known `classes` is never taken for anything else."""
    top = _unwrapped(tree, ".", classes)
    if per_pixel:
        if places := find_pairs(tree, top):
            return Layout(**places)
        raise InputError(
            f"{tree.root / top} needs the folders images/ and masks/, for segmentation; or say where they are, as in "
            f'`data.images: photos` and `data.masks: "truth/*_mask.png"`{_table_hint(tree)}'
        )
    if not classes and has_masks(tree) and not _has_masks_in_class_folders(tree, top):
        raise InputError(
            f"{tree.root / top} holds images and their masks; set `data.task: segmentation`. To classify the images "
            'instead, give a pattern whose first star is the class, as in `data.images: "*/images/*"`; or if '
            "the folders are the classes, set `data.layout: literal`"
        )
    places = _class_places(tree, top, classes)
    # With a table present, a single folder is taken to hold the table's images, and not to be a class.
    needed = 2 if tables_in(tree) and not classes else 1
    if (train := places.get("train")) and "*" not in train.images and len(tree.folders(train.images)) < needed:
        raise InputError(
            f"{tree.root / train.images} has no class folders with {tree.formats} images; put each class's images in a "
            f"folder of its own, or give a table of their names and labels{_table_hint(tree)}"
        )
    return Layout(**places)


def has_masks(tree: Tree) -> bool:
    return holds_pairs(tree, _unwrapped(tree, "."))


def tables_in(tree: Tree) -> list[str]:
    """The tables at or near the top of the data, without readmes and the like. Deeper folders are not searched."""
    folders = dict.fromkeys((".", _unwrapped(tree, "."), *tree.contents(".").folders[:20]))
    found = (path for folder in folders for path in tree.contents(folder).others)
    return [path for path in found if path.lower().endswith(TABLE_SUFFIXES) and not _is_documentation(path)]


def literal_layout(tree: Tree, per_pixel: bool) -> Layout:
    """The layout by exact folder names alone: train/, val/ and test/, and in them images/ and masks/."""

    def holds_only_folders(folder: str) -> bool:
        return bool(tree.contents(folder).folders) and not tree.contents(folder).images

    def named_splits(folder: str) -> dict[str, str]:
        inner = tree.contents(folder).folders
        return {path: split for path in inner if (split := PLAIN_SPLITS.get(name_of(path).lower()))}

    inner = tree.contents(".").folders
    top = inner[0] if len(inner) == 1 and not named_splits(".") and holds_only_folders(inner[0]) else "."
    named = named_splits(top)
    if not named or not (len(named) == len(tree.contents(top).folders) or any(map(holds_only_folders, named))):
        named = {top: "train"}
    places = {}
    for split, folder in _one_for_each(tree, named).items():
        own = {name_of(path).lower(): path for path in tree.contents(folder).folders}
        images, masks = (own.get(name, join(folder, name)) for name in ("images", "masks"))
        places[split] = SplitLocation(images=images, labels=masks) if per_pixel else SplitLocation(images=folder)
    return Layout(**places)


def _unwrapped(tree: Tree, folder: str, classes: Collection[str] = ()) -> str:
    """Descends through folders that only wrap another, as unpacking an archive often leaves them."""
    while len(inner := _main_folders(tree, folder)) == 1 and tree.holds_only_folders(inner[0]):
        name = name_of(inner[0])
        is_split = splits_among([name]) and not splits_among(map(name_of, tree.folders(inner[0])))
        if name in classes or is_split:
            break
        folder = inner[0]
    return folder


def _main_folders(tree: Tree, folder: str) -> list[str]:
    """The subfolders of `folder`. If one holds nearly all images, strays such as docs/preview.png are left out."""
    counts = {path: len(list(islice(tree.images(path), 100))) for path in tree.folders(folder)}
    full = [
        path
        for path, count in counts.items()
        if count > 3 or splits_among([name_of(path)]) or role_named(name_of(path))
    ]
    is_wrapper = len(full) == 1 and len(tree.folders(full[0])) > 1 and 10 * counts[full[0]] > 9 * sum(counts.values())
    return full if is_wrapper else list(counts)


def _class_places(tree: Tree, top: str, classes: Collection[str]) -> dict[str, SplitLocation]:
    inner = tree.folders(top)
    named = _splits(tree, top)
    plain = [path for path in named if split_named(name_of(path)) and PLAIN_SPLITS.keys() & set(words(name_of(path)))]
    # Beside `car/` and `plane/`, a `train/` full of images is a class.
    are_splits = any(map(tree.holds_only_folders, named)) or len(plain) > 1 or (plain and plain == inner)
    has_classes_beside = bool(plain) and "train" not in named.values() and len(inner) > len(named) + 1
    if not (are_splits or has_classes_beside) or all(name_of(path) in classes for path in named):
        return {"train": SplitLocation(images=top)}
    folders = {split: _within(tree, path) for split, path in _one_for_each(tree, named).items()}
    if "train" not in folders and len(inner) > len(named) + 1:
        return {split: SplitLocation(images=path) for split, path in (folders | {"train": top}).items()}
    # A split with no class folders has no labels. It is dropped here, and the listing reports it as left out.
    return {
        split: SplitLocation(images=path) for split, path in folders.items() if split == "train" or tree.folders(path)
    }


def _within(tree: Tree, split: str) -> str:
    """The folder of a split's classes: the split itself, or a wrapper in it such as train/train/ or train/images/."""
    inner = tree.folders(split)
    is_wrapper = len(inner) == 1 and (
        split_named(name := name_of(inner[0])) or role_named(name) or name == name_of(split)
    )
    return inner[0] if is_wrapper and tree.holds_only_folders(inner[0]) else split


def _splits(tree: Tree, folder: str) -> dict[str, str]:
    found = splits_among(map(name_of, tree.folders(folder)))
    return {path: found[name_of(path)] for path in tree.folders(folder) if name_of(path) in found}


def _one_for_each(tree: Tree, named: Mapping[str, str]) -> dict[str, str]:
    folders: dict[str, str] = {}
    for path, split in named.items():
        if (other := folders.setdefault(split, path)) != path and split != "test":
            raise InputError(
                f"{tree.root} has both {other}/ and {path}/; keep one, "
                f"or choose with `data.layout: {{{split}: {{images: {other}}}}}`"
            )
    return folders


def _has_masks_in_class_folders(tree: Tree, top: str) -> bool:
    """Whether masks lie beside their images in class folders. Such data suits classification and segmentation."""
    top = next((path for path, split in _splits(tree, top).items() if split == "train"), top)
    inner = [name_of(path) for path in tree.folders(top)]
    deeper = [name_of(path) for folder in tree.folders(top) for path in tree.folders(folder)]
    may_be_classes = len(inner) > 1 and not splits_among(inner) and not are_numbered(inner)
    return may_be_classes and not any(map(role_named, inner + deeper)) and bool(masks_among(tree, top))


def _table_hint(tree: Tree) -> str:
    if not (tables := tables_in(tree)):
        return ""
    tables.sort(key=lambda path: ("train" not in words(path), "label" not in words(path)))
    others = f" (or {some([shown(path) for path in tables[1:]])})" if tables[1:] else ""
    return f". Its labels may be in {shown(tables[0])}{others}: set `data.path: {shown(tree.root / tables[0])}`"


def _is_documentation(path: str) -> bool:
    return bool(re.search("readme|licen[cs]e|citation|requirements|submission", name_of(path), re.IGNORECASE))
