"""A data set from a file's arrays, with their shapes and labels checked."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fusefleet.configs.errors import InputError, some
from fusefleet.configs.found import with_found
from fusefleet.configs.sections.data import DataSpec
from fusefleet.configs.sections.reading import Layout, SplitLocation
from fusefleet.trainer.data.array_layout import find_arrays
from fusefleet.trainer.data.arrays import Arrays, allocate, read_arrays, verify_checksums
from fusefleet.trainer.data.contents import Contents, Part, stand_ins
from fusefleet.trainer.data.masks.values import whole_numbers
from fusefleet.trainer.data.ranges import LARGEST, NOT_FINITE, Values, refuse_other_scale
from fusefleet.trainer.data.source import ArraySource, Progress, quietly
from fusefleet.trainer.tasks import task_of

_QUICK_BYTES = 1 << 30  # a quick look reads arrays in full if they total no more than this


def read_training_arrays(path: Path, data: DataSpec, progress: Progress | None) -> Contents:
    if data.images or data.masks or data.columns or data.split.group_by:
        raise InputError(
            f"data: `images`, `masks`, `columns` and `split.group_by` are for image files, and {path} holds arrays; "
            "`layout` names arrays"
        )
    return _read(path, data, ("train", "val"), (), progress)


def read_test_arrays(
    path: Path, data: DataSpec, wanted: Sequence[str], classes: tuple[str, ...], progress: Progress
) -> Contents:
    """Reads the first of the `wanted` splits that exists."""
    return _read(path, data, wanted, classes, progress, only_first=True)


def _read(
    path: Path,
    data: DataSpec,
    wanted: Sequence[str],
    classes: tuple[str, ...],
    progress: Progress | None,
    *,
    only_first: bool = False,
) -> Contents:
    layout, places, notes = Layout(), dict[str, SplitLocation](), list[str]()

    def choose(present: list[str]) -> list[str]:
        nonlocal layout
        layout, notes[:] = find_arrays(path, present, data)
        there = [split for split in wanted if split in layout.places]
        for split in (there[:1] or wanted[:1]) if only_first else dict.fromkeys([wanted[0], *there]):
            places[split] = layout.places.get(split) or SplitLocation(images=f"{split}/images")
        names = [name for split, one in places.items() for name in (one.images, one.labels or f"{split}/labels")]
        for name in (name for name in names if name not in present):
            if path.is_dir():
                raise InputError(f"{path} has no file `{name.replace('/', '-')}-idx*`; name IDX files as MNIST's are")
            raise InputError(f"{path} has no array `{name}`; it holds {some(present, 10) or 'nothing'}")
        return names

    arrays = read_arrays(path, choose)
    is_complete = progress is not None or sum(array.nbytes for array in arrays.values()) <= _QUICK_BYTES
    if is_complete and path.is_file():
        verify_checksums(path, arrays, progress or quietly)
    parts = {}
    for split, place in places.items():
        names = place.images, place.labels or f"{split}/labels"
        if data.channels_first is None and arrays[names[0]].ndim == 4:
            data = with_found(data, channels_first=_has_channels_first(arrays, path, names, data))
        part, classes = _part(arrays, path, names, data, classes)
        if not is_complete:
            probes, nearest = stand_ins(len(part))
            part = Part(part.images, probes[nearest], part.labels, part.masks)
        parts[split] = part.with_entries(progress or quietly)
    first, *others = parts.values()
    if others and _describe(others[0]) != _describe(first):
        own, other = (place.images for place in places.values())
        raise InputError(
            f"{path}: {other} are {_describe(others[0])}, but {own} are {_describe(first)}; make them alike"
        )
    if not data.layout and not data.builtin:
        data = with_found(data, layout=layout)
    return array_contents(str(path), data, parts, classes, progress or quietly, notes, is_complete)


def array_contents(
    where: str,
    data: DataSpec,
    parts: dict[str, Part],
    classes: tuple[str, ...],
    progress: Progress,
    notes: Sequence[str] = (),
    is_complete: bool = True,
) -> Contents:
    first = next(iter(parts.values()))
    sizes = [tuple(part.images.sizes(part.rows[:1])[0].tolist()) for part in parts.values()]
    values, warnings = _values(first, progress)
    for part in list(parts.values())[1:]:
        other, more = _values(part, progress)
        refuse_other_scale(values, other, data, where)
        warnings += more
    return Contents(
        where=where,
        data=data,
        parts=parts,
        classes=classes,
        values=values,
        size=(size := data.image_size or sizes[0]),
        is_native=set(sizes) == {size},
        is_complete=is_complete,
        notes=[*notes, *warnings],
    )


def _values(part: Part, progress: Progress) -> tuple[Values, list[str]]:
    """The images' statistics, and warnings. Samples with NaN or Inf stay in, and the guard skips their steps."""
    source, rows = part.images, np.unique(part.rows)
    few = np.concatenate(
        [block.ravel()[:: block.size // 9973 + 1] for block in source.contents(rows[:: len(rows) // 64 + 1], quietly)]
    )
    few = few[np.abs(few.astype(np.float64)) < LARGEST].astype(np.float64)
    lows, highs, done, broken = [], [], 0, list[str]()
    for block in () if source.dtype == np.uint8 else source.contents(rows, progress):
        low, high = (extreme(block.reshape(len(block), -1), axis=1) for extreme in (np.min, np.max))
        is_finite = (low > -LARGEST) & (high < LARGEST)
        broken += source.names(rows[done : (done := done + len(block))][~is_finite])
        lows += [float(low[is_finite].min())] if is_finite.any() else []
        highs += [float(high[is_finite].max())] if is_finite.any() else []
    mean, std = (float(few.mean()), float(few.std())) if len(few) else (0.0, 0.0)
    top = 255.0 if source.dtype == np.uint8 else 1.0
    values = Values(source.dtype, min(lows, default=0.0), max(highs, default=top), mean, std)
    assert isinstance(source, ArraySource)
    return values, [f"{source.name}: these samples hold {NOT_FINITE}: {some(broken)}"] if broken else []


def _has_channels_first(arrays: Arrays, path: Path, names: tuple[str, str], data: DataSpec) -> bool:
    shape, masks = arrays[names[0]].shape, arrays[names[1]].shape
    _, first, middle, last = shape
    for size in (data.image_size, masks[1:] if len(masks) == 3 else None):
        if (shape[1:3] == size) != (shape[2:] == size):
            return shape[2:] == size
    if first == middle == last > 4:
        raise InputError(
            f"{path}: {names[0]} has the shape {shape}, which looks like volumes; if so, set `data.volumes: true`, "
            "and if an axis holds channels, set `data.channels_first`"
        )
    if last <= 4 or first == middle or last <= first:
        return False
    if first <= 4 or (middle == last and first < last):
        return True
    raise InputError(
        f"{path}: {names[0]} has the shape {shape}, which may be N×C×H×W or N×H×W×C; "
        "set `data.channels_first: true` for the first, or `false`"
    )


def _part(
    arrays: Arrays, path: Path, names: tuple[str, str], data: DataSpec, classes: tuple[str, ...]
) -> tuple[Part, tuple[str, ...]]:
    """The split, and the names of the classes: `classes` if they are known."""
    (images, labels), (where, labels_at) = (arrays[name] for name in names), (f"{path}: {name}" for name in names)
    if images.ndim not in (3, 4):
        raise InputError(f"{where} has the shape {images.shape}; images must be N×H×W×C or N×H×W")
    images = images.transpose(0, 2, 3, 1) if data.channels_first and images.ndim == 4 else images
    source, rows = ArraySource(_native(images, where).reshape(*images.shape[:3], -1), where), np.arange(len(images))
    if data.per_pixel:
        masks = ArraySource(_masks(labels, labels_at, images.shape[:3])[..., None], labels_at)
        return Part(source, rows, np.zeros(len(rows), np.int32), masks), classes
    numbers, classes = task_of(data).from_array(labels, labels_at, len(images), data, classes or data.class_names or ())
    return Part(source, rows, numbers), classes


def _native(array: np.ndarray, where: str) -> np.ndarray:
    """Converts to what the compiled loader reads: C order, native byte order, and neither float16 nor bool."""
    array = array.view(np.uint8) if array.dtype == bool else array
    dtype = np.dtype(np.float32) if array.dtype.char == "e" else array.dtype.newbyteorder("=")
    if array.dtype == dtype and array.flags.c_contiguous:
        return array
    converted = allocate(array.shape, dtype, where)
    converted[...] = array
    return converted


def _masks(masks: np.ndarray, where: str, shape: tuple[int, ...]) -> np.ndarray:
    if masks.shape not in (shape, (*shape, 1), (shape[0], 1, *shape[1:])):
        advice = "; of one-hot masks, store the `argmax`" if masks.ndim == 4 else ""
        raise InputError(f"{where} has the shape {masks.shape}, not {shape}: one value for each pixel{advice}")
    if masks.dtype.kind != "f":
        return _native(masks.reshape(shape), where)
    converted = allocate(shape, np.dtype(np.int32), where)
    for sample, mask in enumerate(masks.reshape(shape)):
        if (whole := whole_numbers(mask)) is None:
            raise InputError(f"{where}: sample {sample} holds fractions or NaN; a mask must hold whole numbers")
        converted[sample] = whole
    return converted


def _describe(part: Part) -> str:
    return f"{part.images.channels}-channel {part.images.dtype.name}"
