"""The samples in class folders, or in folders of images and masks. No file is opened."""

import os
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from fusefleet.configs.errors import InputError, some
from fusefleet.trainer.data.files.roots import require_inside_roots
from fusefleet.trainer.data.source import Progress

SUFFIXES = (".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".tif", ".tiff", ".bmp", ".webp")
SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_LITTER = ("__macosx", "__pycache__", "@eadir", "$recycle.bin", "thumbs.db", "desktop.ini")
_LAYOUTS = "put each class's images in a folder of its own, or give a CSV file with the columns `path` and `label`"


class Entry(NamedTuple):
    path: str  # from the listing's folder
    label: str  # a class's name, or a mask's path


@dataclass(frozen=True)
class Listing:
    folder: Path
    splits: dict[str, list[Entry]] = field(default_factory=dict)  # data with no splits is all `train`
    notes: list[str] = field(default_factory=list)


def shown(path: str | bytes | Path) -> str:
    """As text that can be saved, even if the name is not UTF-8."""
    return os.fsencode(path).decode(errors="backslashreplace")


def class_name(text: str) -> str:
    """One spelling for accents, which macOS stores apart from their letters, and for spaces."""
    return unicodedata.normalize("NFC", text).replace("\N{NO-BREAK SPACE}", " ")


def list_folder(folder: Path, per_pixel: bool, wanted: Sequence[str], progress: Progress) -> Listing:
    """Those of the `wanted` splits that `folder` has."""
    listing, top = Listing(folder), _unwrapped(folder)
    for split, path in _split_folders(top).items():
        if split in wanted:
            listing.splits[split] = _pairs(path, listing) if per_pixel else _labelled(path, listing, progress)
    return listing


def images_below(folder: Path, others: list[str] | None = None, above: tuple[str, ...] = ()) -> Iterator[str]:
    """The paths of image files from `folder`, sorted. Those of other files are added to `others`."""
    if (real := os.path.realpath(folder)) in above:  # a link back up
        return
    for entry in _entries(folder):
        if _is_folder(entry):
            yield from (f"{entry.name}/{path}" for path in images_below(Path(entry), others, (*above, real)))
        elif _is_image(entry):
            yield entry.name
        elif others is not None:
            others.append(entry.name)


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as found:
            entries = [entry for entry in found if entry.name[0] != "." and entry.name.lower() not in _LITTER]
    except OSError as error:
        raise InputError(f"cannot read the folder {folder}: {error.strerror}") from None
    for entry in entries:
        if entry.is_symlink():
            require_inside_roots(entry.path, f"the link {entry.path}")
    return sorted(entries, key=lambda entry: entry.name)


def _is_folder(entry: os.DirEntry[str]) -> bool:
    return os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()


def _is_image(entry: os.DirEntry[str]) -> bool:
    return entry.name.lower().endswith(SUFFIXES) and not _is_folder(entry)


def _subfolders(folder: Path) -> list[Path]:
    return [Path(entry) for entry in _entries(folder) if _is_folder(entry)]


def _holds_only_folders(folder: Path) -> bool:
    entries = _entries(folder)
    return any(map(_is_folder, entries)) and not any(map(_is_image, entries))


def _unwrapped(folder: Path) -> Path:
    """Unpacking an archive often leaves the data one folder further down."""
    inner = _subfolders(folder)
    is_wrapper = len(inner) == 1 and inner[0].name.lower() not in SPLITS and _holds_only_folders(inner[0])
    return inner[0] if is_wrapper else folder


def _split_folders(top: Path) -> dict[str, Path]:
    inner = _subfolders(top)
    named = [path for path in inner if path.name.lower() in SPLITS]
    # Beside `car/` and `plane/`, a `train/` full of images is a class.
    if not named or not (len(named) == len(inner) or any(map(_holds_only_folders, named))):
        return {"train": top}
    splits: dict[str, Path] = {}
    for path in named:
        if (other := splits.setdefault(SPLITS[path.name.lower()], path)) != path:
            raise InputError(f"{top} has both {other.name}/ and {path.name}/; keep one")
    return splits


def _labelled(top: Path, listing: Listing, progress: Progress) -> list[Entry]:
    classes, entries = _subfolders(top), []
    if {path.name.lower() for path in classes} == {"images", "masks"}:
        raise InputError(f"{top} holds images/ and masks/; set `data.task: segmentation`")
    others: list[str] = []
    for done, path in enumerate(classes):
        progress("loading", done, len(classes))
        prefix, name = path.relative_to(listing.folder).as_posix(), class_name(shown(path.name))
        if not (found := [Entry(f"{prefix}/{image}", name) for image in images_below(path, others)]):
            listing.notes.append(f"{path} holds no images, so it is not a class")
        entries += found
    if not entries:
        raise InputError(f"{top} has no class folders with JPEG, PNG, TIFF, BMP or WebP images; {_LAYOUTS}")
    if loose := [entry.name for entry in _entries(top) if _is_image(entry)]:
        listing.notes.append(f"{top}: left out, since they are in no class's folder: {some(loose)}")
    if others:
        listing.notes.append(f"{top}: left out, since they are not JPEG, PNG, TIFF, BMP or WebP: {some(others)}")
    return entries


def _pairs(top: Path, listing: Listing) -> list[Entry]:
    inner = {path.name.lower(): path for path in _subfolders(top)}
    if "images" not in inner or "masks" not in inner:
        raise InputError(f"{top} needs the folders images/ and masks/, for segmentation")
    images, masks = (_by_stem(inner[name], listing.folder) for name in ("images", "masks"))
    if not images:
        raise InputError(f"{inner['images']} holds no JPEG, PNG, TIFF, BMP or WebP images")
    if lonely := [path for stem, path in images.items() if stem not in masks]:
        raise InputError(f"{inner['masks']} has no mask for {some(lonely)}; name each mask as its image is named")
    if spare := [path for stem, path in masks.items() if stem not in images]:
        listing.notes.append(f"{top}: left out, since they have no image: {some(spare)}")
    return [Entry(path, masks[stem]) for stem, path in images.items()]


def _by_stem(folder: Path, base: Path) -> dict[str, str]:
    prefix = folder.relative_to(base).as_posix()
    paths: dict[str, str] = {}
    for image in images_below(folder):
        path = f"{prefix}/{image}"
        if (other := paths.setdefault(class_name(image.rpartition(".")[0]), path)) != path:
            raise InputError(f"{base}: {other} and {path} differ only in their endings, so they cannot be paired")
    return paths
