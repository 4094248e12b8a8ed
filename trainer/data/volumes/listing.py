"""The cases of each split, from a folder, a table or a file of arrays. Only headers are read."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from fusefleet.configs.data_paths import is_table
from fusefleet.configs.errors import InputError, some
from fusefleet.configs.found import with_found
from fusefleet.configs.sections.data import DataSpec
from fusefleet.configs.sections.reading import Layout
from fusefleet.trainer.data.array_layout import find_arrays
from fusefleet.trainer.data.arrays import read_arrays, verify_checksums
from fusefleet.trainer.data.files.entries import Entry
from fusefleet.trainer.data.files.grouping import groups_by_split
from fusefleet.trainer.data.files.opening import list_files
from fusefleet.trainer.data.files.tree import name_of, shown
from fusefleet.trainer.data.names import role_named
from fusefleet.trainer.data.source import Progress, quietly
from fusefleet.trainer.data.volumes.cases import ScanCase
from fusefleet.trainer.data.volumes.described import Description, read_description
from fusefleet.trainer.data.volumes.formats import naming, open_scan
from fusefleet.trainer.data.volumes.scan import Scan, check_header
from fusefleet.trainer.data.volumes.tree import channel_files, channel_name
from fusefleet.trainer.tasks import task_of

_FEW = 4  # an axis up to this long may hold channels


@dataclass
class VolumeListing:
    data: DataSpec  # with what was found on the way
    classes: tuple[str, ...]
    all_splits: list[str]
    cases: dict[str, list[ScanCase]] = field(default_factory=dict)  # by split
    labels: dict[str, np.ndarray] = field(default_factory=dict)
    groups: dict[str, list[str]] = field(default_factory=dict)
    description: Description = field(default_factory=Description)
    notes: list[str] = field(default_factory=list)


def list_cases(
    path: Path, data: DataSpec, wanted: Sequence[str], progress: Progress | None, classes: tuple[str, ...] | None = None
) -> VolumeListing:
    """Lists each of the `wanted` splits that exists, or only the first if a trained model's `classes` are given."""
    read = _of_files if path.is_dir() or is_table(path) else _of_arrays
    return read(path, data, wanted, progress, classes)


def _chosen(path: Path, present: Sequence[str], wanted: Sequence[str], only_first: bool) -> list[str]:
    there = [split for split in wanted if split in present]
    if not there or (not only_first and wanted[0] not in there):
        raise InputError(f"{path} has no labelled split called {wanted[0]}; it has {some(present) or 'none'}")
    return there[:1] if only_first else there


def _of_files(
    path: Path, data: DataSpec, wanted: Sequence[str], progress: Progress | None, classes: tuple[str, ...] | None
) -> VolumeListing:
    report, task = progress or quietly, task_of(data)
    listing = list_files(path, data, report, () if data.per_pixel else classes or ())
    splits = _chosen(path, list(listing.splits), wanted, classes is not None)
    if not (data.per_pixel or data.is_literal or listing.table):
        _refuse_masks_as_samples(path, listing.splits[splits[0]])
    names = task.names_in(listing.splits["train"], listing) if classes is None else classes
    listed = VolumeListing(
        listing.data, names, list(listing.splits), groups=groups_by_split(listing), notes=listing.notes
    )
    listed.description = read_description(listing.folder, listing.folder / listing.splits[splits[0]][0].path)

    def open_case(entry: Entry, done: int, total: int) -> ScanCase:
        report("loading", done, total)
        scan = open_scan(listing.folder / entry.path, data.pages == "depth")
        mask = open_scan(listing.folder / entry.label, True) if data.per_pixel else None  # a mask's pages are slices
        return ScanCase(shown(entry.path), scan, mask, data.fill_nan)

    for split in splits:
        entries = listing.splits[split]
        listed.cases[split] = [open_case(entry, done, len(entries)) for done, entry in enumerate(entries)]
        listed.labels[split] = task.from_entries(entries, listing, names)
    scans = [case.scan for cases in listed.cases.values() for case in cases]
    counts = Counter(scan.channels for scan in scans)
    usual = data.channels or len(listed.description.modalities) or max(counts, key=lambda n: (counts[n], n))
    for scan in scans:
        require_channels(scan, usual)
    return listed


def _refuse_masks_as_samples(path: Path, entries: list[Entry]) -> None:
    """Refuses masks among the samples, since a folder for each patient looks like a folder for each class."""
    masks = [entry for entry in entries if role_named(name_of(entry.path)) == "labels"]
    if len(masks) < len(entries) and 2 * len({one.label for one in masks}) > len({one.label for one in entries}):
        raise InputError(
            f"{path} holds masks such as {shown(masks[0].path)}. Say which files are which, as in "
            '`data.images: "*/*_t1.nii.gz"` and `data.masks: "*/*_seg.nii.gz"`; several channels are named '
            "CASE_0000, CASE_0001 and so on. If the folders are classes, set `data.layout: literal`"
        )


def require_channels(scan: Scan, channels: int) -> None:
    if scan.channels != channels:
        files = channel_files(Path(scan.name)) if scan.channels < channels else {}
        lacking = f": {channel_name(Path(scan.name), len(files)).name} is missing" if files else ""
        raise InputError(f"{scan.name} has {scan.channels} channel(s), but {channels} are needed{lacking}")


def _of_arrays(
    path: Path, data: DataSpec, wanted: Sequence[str], progress: Progress | None, classes: tuple[str, ...] | None
) -> VolumeListing:
    layout, notes, names = Layout(), list[str](), dict[str, tuple[str, str]]()

    def choose(present: list[str]) -> list[str]:
        nonlocal layout
        layout, notes[:] = find_arrays(path, present, data)
        for split in _chosen(path, list(layout.places), wanted, classes is not None):
            names[split] = layout.places[split].images, layout.places[split].labels or f"{split}/labels"
        for name in (name for pair in names.values() for name in pair if name not in present):
            raise InputError(f"{path} has no array `{name}`; it holds {some(present, 10)}")
        return [name for pair in names.values() for name in pair]

    if data.images or data.masks or data.columns or data.split.group_by:
        raise InputError(
            f"data: `images`, `masks`, `columns` and `split.group_by` are for files, and {path} holds arrays"
        )
    arrays = read_arrays(path, choose)
    if progress:
        verify_checksums(path, arrays, progress)
    data = data if data.layout else with_found(data, layout=layout)
    listed = VolumeListing(data, classes or data.class_names or (), list(layout.places), notes=notes)
    for split, (images_name, labels_name) in names.items():
        images, labels, where = arrays[images_name], arrays[labels_name], f"{path}: {images_name}"
        if images.ndim not in (4, 5):
            raise InputError(f"{where} has the shape {images.shape}; volumes must be N×D×H×W×C or N×D×H×W")
        images = images[..., None] if images.ndim == 4 else channels_last(images, data.channels_first)
        masks: Sequence[Scan | None] = [None] * len(images)
        if data.per_pixel:
            if labels.shape not in (shape := images.shape[:4], (*shape, 1), (shape[0], 1, *shape[1:])):
                raise InputError(f"{path}: {labels_name} has the shape {labels.shape}, not {shape}: one value a voxel")
            masks = _scans(labels.reshape(*shape, 1), path, f"{path}: {labels_name}")
            listed.labels[split] = np.zeros(len(images), np.int32)
        else:
            listed.labels[split], listed.classes = task_of(data).from_array(
                labels, f"{path}: {labels_name}", len(images), data, listed.classes
            )
        pairs = enumerate(zip(_scans(images, path, where), masks, strict=True))
        listed.cases[split] = [ScanCase(str(n), scan, mask, data.fill_nan) for n, (scan, mask) in pairs]
        require_channels(
            listed.cases[split][0].scan, data.channels or next(iter(listed.cases.values()))[0].scan.channels
        )
    return listed


def channels_last(volumes: np.ndarray, channels_first: bool | None) -> np.ndarray:
    """Puts the channels of a 5-D array last. By default, they are on axis 1 only if the last axis is too long."""
    is_first = volumes.shape[1] <= _FEW < volumes.shape[4] if channels_first is None else channels_first
    return np.moveaxis(volumes, 1, 4) if is_first else volumes


def array_scan(volume: np.ndarray, name: str, *files: Path) -> Scan:
    """A `Scan` of an array [D, H, W, C]."""
    scan = Scan(
        name=name, files=files, stored_shape=volume.shape[:3], channels=volume.shape[3], dtype=volume.dtype,
        load=lambda: volume,
    )  # fmt: skip
    with naming(name):
        return check_header(scan)


def _scans(volumes: np.ndarray, path: Path, where: str) -> list[Scan]:
    return [array_scan(volume, f"{where}: sample {n}", path) for n, volume in enumerate(volumes)]
