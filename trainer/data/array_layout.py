"""Which of a file's arrays are each split's images and labels."""

from pathlib import Path

from fusefleet.configs.errors import InputError, some
from fusefleet.configs.sections.data import DataSpec
from fusefleet.configs.sections.reading import Layout, SplitLocation
from fusefleet.trainer.data.names import role_named, split_named, words


def find_arrays(path: Path, present: list[str], data: DataSpec) -> tuple[Layout, list[str]]:
    """The layout, and notes on the arrays that it leaves out."""
    plain = {
        split: SplitLocation(images=f"{split}/images", labels=f"{split}/labels") for split in ("train", "val", "test")
    }
    plain = {split: place for split, place in plain.items() if {place.images, place.labels} & set(present)}
    notes = []
    if isinstance(data.layout, Layout):
        layout = data.layout
    elif plain or data.is_literal or path.is_dir():
        layout = Layout(**plain)
    else:
        layout = _by_words(path, present)
        if layout.test and layout.val == layout.test:
            notes.append(f"{path}: {layout.test.images} is the validation split, since there is no other")
    used = {name for place in layout.places.values() for name in (place.images, place.labels)}
    if rest := [name for name in present if name not in used]:
        notes.append(f"{path}: these arrays are not read: {some(rest)}")
    return layout, notes


def _by_words(path: Path, present: list[str]) -> Layout:
    """Finds the layout from names such as Keras's `x_train`, MedMNIST's `val_images`, or plain `images` and `masks`."""
    found: dict[tuple[str, str], list[str]] = {}
    for name in present:
        if (said := set(words(name))) & {"name", "names"}:  # an array of class names or sample names
            continue
        role = "labels" if said & {"y", "class", "classes"} else role_named(name)
        if role := role or ("images" if said & {"x", "data"} else None):
            split = next(filter(None, map(split_named, said)), "train")
            found.setdefault((split, role), []).append(name)
    places = {
        split: SplitLocation(images=images[0], labels=labels[0])
        for (split, role), images in found.items()
        if role == "images" and len(images) == 1 and len(labels := found.get((split, "labels"), [])) == 1
    }
    if "train" not in places and (not places or any(split == "train" for split, _ in found)):
        guess = list(
            found.get(("train", role), present[n:] or [role])[0] for n, role in enumerate(("images", "labels"))
        )
        raise InputError(
            f"{path} has no array `train/images`; it holds {some(present, 10) or 'nothing'}. Say which are the images "
            f"and the labels, as in `data.layout: {{train: {{images: {guess[0]}, labels: {guess[1]}}}}}`"
        )
    # Keras's sets have no validation split and use the test split as one, as the IDX files of the same sets do.
    if "val" not in places and "test" in places and "x" in words(places["test"].images):
        places["val"] = places["test"]
    return Layout(**places)
