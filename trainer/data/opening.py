"""From a spec to a data set that is known to be sound."""

from pathlib import Path

import numpy as np

from fusefleet.configs.errors import InputError
from fusefleet.configs.sections.data import MAX_CLASSES, DataSpec
from fusefleet.configs.spec import JobSpec
from fusefleet.trainer.data import fashion_mnist
from fusefleet.trainer.data.arrays import Arrays, allocate, read_arrays
from fusefleet.trainer.data.dataset import Dataset, Split, blocks
from fusefleet.trainer.data.sampling import hold_out
from fusefleet.trainer.data.synthetic import synthesize


def open_dataset(spec: JobSpec) -> Dataset:
    """Open the spec's data. Whatever is wrong with it is an InputError that names the file and the sample."""
    data, val = spec.data, None
    if data.builtin == "synthetic":
        train, count = synthesize(spec)
        classes = _numbered(count)
    elif data.builtin:
        if data.classes not in (None, len(fashion_mnist.CLASSES)):
            raise InputError(f"data.classes: {data.builtin} has 10 classes, not {data.classes}; leave the key out")
        path = fashion_mnist.SAMPLE if data.builtin == "fashion-mnist-sample" else fashion_mnist.locate()
        train, val, _ = _read_splits(path, data)
        classes = fashion_mnist.CLASSES
    else:
        train, val, count = _read_splits(Path(str(data.path)), data)
        classes = _numbered(count)
    if val is None and (held := hold_out(train.labels, data.val_fraction, spec.seed)).any():
        train, val = train.select(~held), train.select(held)
    _check_padding(data, train.images)
    return Dataset(
        train=train,
        val=val,
        classes=classes,
        seed=spec.seed,
        ignore_label=data.ignore_label,
        mean=_for_each_channel("mean", data.mean, train.images),
        std=_for_each_channel("std", data.std, train.images),
    )


def _numbered(count: int) -> tuple[str, ...]:
    return tuple(map(str, range(count)))


def _read_splits(path: Path, data: DataSpec) -> tuple[Split, Split | None, int]:
    arrays = read_arrays(path)
    train, classes = _split(arrays, path, "train", data, data.classes)
    if "val/images" not in arrays and "val/labels" not in arrays:
        return train, None, classes
    val, _ = _split(arrays, path, "val", data, classes)
    if _describe(val.images) != _describe(train.images):
        raise InputError(
            f"{path}: val/images are {_describe(val.images)}, but train/images are {_describe(train.images)}; "
            "make them alike"
        )
    return train, val, classes


def _split(arrays: Arrays, path: Path, name: str, data: DataSpec, classes: int | None) -> tuple[Split, int]:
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
        return Split(images, rows, labels), classes or int(labels.max()) + 1
    masks, largest = _masks(given, where, images.shape[:3], classes, data.ignore_label)
    return Split(images, rows, np.zeros(len(images), np.int32), masks), classes or max(largest + 1, 2)


def _images(images: np.ndarray, where: str, data: DataSpec) -> np.ndarray:
    if images.ndim not in (3, 4):
        raise InputError(f"{where} has the shape {images.shape}; images must be N×H×W×C or N×H×W")
    if data.image_size is None and images.ndim == 4 and images.shape[1] in (1, 3) and min(images.shape[2:]) > 4:
        raise InputError(
            f"{where} has the shape {images.shape}, which looks like N×C×H×W; store `images.transpose(0, 2, 3, 1)`, "
            f"or set `data.image_size: {list(images.shape[1:3])}` if it really is N×H×W×C"
        )
    if data.image_size not in (None, images.shape[1:3]):
        raise InputError(
            f"{where} are {images.shape[1]}×{images.shape[2]}, which is not `data.image_size`; "
            "arrays are not resized, so leave that key out"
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


def _masks(
    masks: np.ndarray, where: str, shape: tuple[int, ...], classes: int | None, ignored: int
) -> tuple[np.ndarray, int]:
    """The masks, and their largest label."""
    if masks.shape not in (shape, (*shape, 1)):
        raise InputError(f"{where} has the shape {masks.shape}, not {shape}: one class number for each pixel")
    masks, limit, largest, done = _native(masks, where).reshape(shape), classes or MAX_CLASSES, 0, 0
    for block in blocks(masks, np.arange(len(masks))):
        counted = block != ignored
        if (wrong := counted & ((block < 0) | (block >= limit))).any():
            sample, y, x = np.unravel_index(wrong.argmax(), wrong.shape)
            raise InputError(
                f"{where}: sample {done + sample} has the label {block[sample, y, x]} at row {y}, column {x}, but "
                f"classes run from 0 to {limit - 1}; mend the mask, or set `data.classes` or `data.ignore_label`"
            )
        largest, done = max(largest, int(block.max(where=counted, initial=0))), done + len(block)
    return masks, largest


def _describe(images: np.ndarray) -> str:
    return f"{'×'.join(map(str, images.shape[1:]))} {images.dtype.name}"


def _check_padding(data: DataSpec, images: np.ndarray) -> None:
    for step in data.augment:
        if step.name == "pad_crop" and step.padding > min(images.shape[1:3]):
            raise InputError(
                f"data.augment: a `padding` of {step.padding} would crop images of {_describe(images)} away; lower it"
            )


def _for_each_channel(key: str, values: tuple[float, ...] | None, images: np.ndarray) -> tuple[float, ...] | None:
    if values is None:
        return None
    channels = images.shape[3]
    if images.dtype.kind == "f":
        raise InputError(f"data.{key}: float images are used as they are; leave the key out, or store integers")
    if len(values) not in (1, channels):
        raise InputError(f"data.{key}: give one number, or one for each of the {channels} channels, not {len(values)}")
    return values * (channels // len(values))
