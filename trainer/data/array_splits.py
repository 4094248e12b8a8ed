"""Splits from a file's arrays, with their shapes and labels checked."""

from pathlib import Path

import numpy as np

from fusefleet.configs.errors import InputError
from fusefleet.configs.graph import Shape
from fusefleet.configs.sections.data import MAX_CLASSES, DataSpec
from fusefleet.trainer.data.arrays import Arrays, allocate, read_arrays
from fusefleet.trainer.data.dataset import Split
from fusefleet.trainer.data.source import ArraySource, Progress, quietly


def read_splits(path: Path, data: DataSpec, progress: Progress) -> tuple[Split, Split | None, int]:
    """The training and validation splits, and the number of classes."""
    arrays = read_arrays(path)
    train, classes = _split(arrays, path, "train", data, data.classes, progress)
    if "val/images" not in arrays and "val/labels" not in arrays:
        return train, None, classes
    val, _ = _split(arrays, path, "val", data, classes, progress)
    if _describe(val) != _describe(train):
        raise InputError(
            f"{path}: val/images are {_describe(val)}, but train/images are {_describe(train)}; make them alike"
        )
    return train, val, classes


def read_test_split(path: Path, wanted: tuple[str, ...], data: DataSpec, classes: int, shape: Shape) -> Split:
    arrays = read_arrays(path, wanted, only_first=True)
    name = next(iter(arrays)).partition("/")[0]
    split, _ = _split(arrays, path, name, data.model_copy(update={"image_size": shape[1:]}), classes, quietly)
    if split.images.channels != shape[0]:
        raise InputError(f"{path}: {name}/images have {split.images.channels} channels, but the model takes {shape[0]}")
    return split


def _split(
    arrays: Arrays, path: Path, name: str, data: DataSpec, classes: int | None, progress: Progress
) -> tuple[Split, int]:
    """The split, and the number of classes: `classes` if that is known."""
    for key in (f"{name}/images", f"{name}/labels"):
        if key not in arrays:
            raise InputError(f"{path} has no `{key}`; a split needs both images and labels")
    images = _images(arrays[f"{name}/images"], f"{path}: {name}/images", data)
    given, where, rows = arrays[f"{name}/labels"], f"{path}: {name}/labels", np.arange(len(images))
    if given.dtype.kind == "f":
        raise InputError(f"{where} has the type {given.dtype}; store class numbers as integers")
    if not data.per_pixel:
        labels = _labels(given, where, len(images), classes)
        return Split(ArraySource(images), rows, labels), classes or int(labels.max()) + 1
    shape = images.shape[:3]
    if given.shape not in (shape, (*shape, 1)):
        raise InputError(f"{where} has the shape {given.shape}, not {shape}: one class number for each pixel")
    masks = ArraySource(_native(given, where).reshape(*shape, 1))
    largest = _largest_label(masks, where, classes or MAX_CLASSES, data.ignore_label, progress)
    return Split(ArraySource(images), rows, np.zeros(len(rows), np.int32), masks), classes or mask_classes(
        largest, where
    )


ONLY_BACKGROUND = (
    "the masks hold only class 0 and `data.ignore_label`; "
    "if they are black and white, save their white as 1, since classes are numbered from 0"
)


def mask_classes(largest: int, where: str) -> int:
    if largest == 0:
        raise InputError(f"{where}: {ONLY_BACKGROUND}")
    return largest + 1


def _images(images: np.ndarray, where: str, data: DataSpec) -> np.ndarray:
    if images.ndim not in (3, 4):
        raise InputError(f"{where} has the shape {images.shape}; images must be N×H×W×C or N×H×W")
    looks_planar = images.ndim == 4 and images.shape[1] in (1, 3) and min(images.shape[2:]) > 4
    if looks_planar and data.image_size != images.shape[1:3]:
        raise InputError(
            f"{where} has the shape {images.shape}, which looks like N×C×H×W; store `images.transpose(0, 2, 3, 1)`, "
            f"or set `data.image_size: {list(images.shape[1:3])}` if it really is N×H×W×C"
        )
    return _native(images, where).reshape(*images.shape[:3], -1)


def _native(array: np.ndarray, where: str) -> np.ndarray:
    """The compiled loader reads C order, this machine's byte order, and no half floats."""
    dtype = np.dtype(np.float32) if array.dtype.char == "e" else array.dtype.newbyteorder("=")
    if array.dtype == dtype and array.flags.c_contiguous:
        return array
    converted = allocate(array.shape, dtype, where)
    converted[...] = array
    return converted


def _labels(labels: np.ndarray, where: str, samples: int, classes: int | None) -> np.ndarray:
    if labels.shape != (samples,):
        advice = "; for masks, set `data.task: segmentation`" if labels.ndim >= 3 else ""
        raise InputError(
            f"{where} has the shape {labels.shape}, not ({samples},): one class number for each image{advice}"
        )
    if (wrong := (labels < 0) | (labels >= (classes or MAX_CLASSES))).any():
        sample = int(wrong.argmax())
        advice = "mend the label" + (", or raise `data.classes`" if classes and labels[sample] > 0 else "")
        raise InputError(
            f"{where}: sample {sample} has the label {labels[sample]}, "
            f"but classes run from 0 to {(classes or MAX_CLASSES) - 1}; {advice}"
        )
    return labels.astype(np.int32)


def _largest_label(masks: ArraySource, where: str, classes: int, ignored: int, progress: Progress) -> int:
    largest = done = 0
    for block in masks.contents(np.arange(len(masks.array)), progress):
        counted = block != ignored
        if (wrong := counted & ((block < 0) | (block >= classes))).any():
            sample, y, x, _ = place = np.unravel_index(wrong.argmax(), wrong.shape)
            raise InputError(
                f"{where}: sample {done + sample} has the label {block[place]} at row {y}, column {x}, but classes "
                f"run from 0 to {classes - 1}; mend the mask, or set `data.classes` or `data.ignore_label`"
            )
        largest, done = max(largest, int(block.max(where=counted, initial=0))), done + len(block)
    return largest


def _describe(split: Split) -> str:
    return f"{split.images.channels}-channel {split.images.dtype.name}"
