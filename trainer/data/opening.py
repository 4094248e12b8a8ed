"""From a spec to a data set that is known to be sound."""

import re
from dataclasses import replace
from pathlib import Path

from fusefleet.checkpoints.format import Checkpoint, Preprocessing
from fusefleet.configs.errors import InputError
from fusefleet.configs.spec import JobSpec
from fusefleet.trainer.data import fashion_mnist
from fusefleet.trainer.data.array_splits import read_splits, read_test_split
from fusefleet.trainer.data.dataset import Dataset
from fusefleet.trainer.data.rules import choose_rule, for_pixels
from fusefleet.trainer.data.sampling import hold_out
from fusefleet.trainer.data.source import Progress, quietly
from fusefleet.trainer.data.synthetic import synthesize

_MANIFESTS = (".csv", ".tsv", ".txt")


def open_dataset(spec: JobSpec, origin: Preprocessing | None = None, progress: Progress | None = None) -> Dataset:
    """Open the spec's data. Whatever is wrong with it is an InputError that names the file and the sample.

    `origin` is how the starting weights took their images. With `progress`, image files are decoded now. Without it
    only a few are, so unreadable ones still count, and the channels and the masks' classes are those of the few.
    """
    data = spec.data
    if data.path is not None and holds_image_files(Path(data.path)):
        from fusefleet.trainer.data.files.opening import open_files  # Pillow is slow to import

        dataset = open_files(spec, origin, progress)
    else:
        dataset = _open_arrays(spec, origin, progress or quietly)
    for step in data.augment:
        if step.name == "pad_crop" and step.padding > (side := min(dataset.input_shape[1:])):
            raise InputError(f"data.augment: a `padding` of {step.padding} would crop all {side} pixels away; lower it")
    return dataset


def open_test_set(path: Path, wanted: tuple[str, ...], checkpoint: Checkpoint, progress: Progress) -> Dataset:
    """The first of the `wanted` splits that `path` has, as the `val` of a data set that suits the checkpoint."""
    data, rule = checkpoint.spec.data, checkpoint.preprocessing
    if holds_image_files(path):
        from fusefleet.trainer.data.files.opening import open_test_files

        split, notes = open_test_files(path, wanted, checkpoint, progress)
    else:
        split, notes = read_test_split(path, wanted, data, len(checkpoint.classes), rule.input_shape), ()
    return Dataset(
        train=split,
        val=split,
        classes=checkpoint.classes,
        seed=0,
        ignore_label=data.ignore_label,
        rule=for_pixels(rule, split.images.dtype),
        notes=notes,
    )


def holds_image_files(path: Path) -> bool:
    try:
        if path.is_dir():
            return not any(re.search("-(images|labels).idx", entry.name) for entry in path.iterdir())
        return path.suffix.lower() in _MANIFESTS and path.is_file()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def _open_arrays(spec: JobSpec, origin: Preprocessing | None, progress: Progress) -> Dataset:
    data, val, classes = spec.data, None, None
    if data.builtin == "synthetic":
        train, count = synthesize(spec)
    elif data.builtin:
        if data.classes not in (None, len(classes := fashion_mnist.CLASSES)):
            raise InputError(f"data.classes: {data.builtin} has 10 classes, not {data.classes}; leave the key out")
        path = fashion_mnist.SAMPLE if data.builtin == "fashion-mnist-sample" else fashion_mnist.locate()
        train, val, count = read_splits(path, data, progress)
    else:
        train, val, count = read_splits(Path(str(data.path)), data, progress)
    if data.channels not in (None, train.images.channels):
        raise InputError(
            f"data.channels: these arrays have {train.images.channels}, and are not converted; leave it out"
        )
    if val is None and (held := hold_out(train.labels, data.val_fraction, spec.seed)).any():
        train, val = train.select(~held), train.select(held)
    sizes = [tuple(split.images.sizes(split.rows[:1])[0].tolist()) for split in (train, val or train)]
    size = data.image_size or sizes[0]
    rule = choose_rule(data, origin, size, train.images.channels, train.images.dtype, set(sizes) == {size})
    return Dataset(
        train=train,
        val=val,
        classes=classes or tuple(map(str, range(count))),
        seed=spec.seed,
        ignore_label=data.ignore_label,
        rule=replace(rule, interpolation="bilinear"),  # the only filter that the compiled loader has
        progress=progress,
    )
