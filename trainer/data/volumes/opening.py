"""A data set of volumes: listed, surveyed, and given the plan that its spec leaves open."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from fusefleet.checkpoints.format import CheckpointData, Preprocessing
from fusefleet.configs.errors import InputError, some
from fusefleet.configs.found import with_found
from fusefleet.configs.sections.data import DataSpec
from fusefleet.configs.sections.reading import IGNORE, MaskFormat
from fusefleet.trainer.data.contents import Contents, Part
from fusefleet.trainer.data.ranges import Values
from fusefleet.trainer.data.source import Progress, quietly
from fusefleet.trainer.data.volumes import planning
from fusefleet.trainer.data.volumes.listing import VolumeListing, list_cases, require_channels
from fusefleet.trainer.data.volumes.source import Volumes
from fusefleet.trainer.data.volumes.survey import ScanFacts, survey_all

AUGMENTATIONS = (
    *("flip", "vflip", "dflip", "rot90", "affine", "elastic", "random_crop"),
    *("color_jitter", "gamma", "gaussian_blur", "gaussian_noise"),
)
_QUICK_VOXELS = 2e8  # a quick look reads about this many
_MAX_NAMED = 256


def read_training_volumes(data: DataSpec, origin: Preprocessing | None, progress: Progress | None) -> Contents:
    """`origin` is the preprocessing of the starting weights.

    The plan is made before any case is held out, so that the models of all folds can form an ensemble.
    """
    path, origin = Path(str(data.path)), origin if origin and origin.normalise else None
    _refuse_keys_for_images(data)
    listed = list_cases(path, with_found(data, volumes=True), ("train", "val"), progress)
    rows, facts = _survey(listed, progress)
    is_complete = len(facts) == sum(map(len, rows.values()))
    data, scans = listed.data, [case.scan for case in listed.cases["train"]]
    known = [facts[row] for row in np.unique(rows["train"])]
    if data.per_pixel and not data.mask_values:
        data = _with_mask_values(data, listed, list(facts.values()) if is_complete else [])

    if data.per_pixel and not data.spacing:
        data = with_found(data, spacing=(origin.spacing or None) if origin else planning.plan_spacing(scans))
    if not data.image_size:
        classes = len({value for one in known for value in one.values})
        size = planning.plan_patch(scans, data.spacing, classes) if data.per_pixel else planning.plan_whole(scans)
        data = with_found(data, image_size=tuple(origin.input_shape[1:]) if origin else size)
    if not data.normalise:
        ways = planning.plan_normalisation(scans, known, listed.description.modalities, data.per_pixel)
        if origin and len(origin.normalise) == scans[0].channels:
            ways = origin.normalise[0] if len(set(origin.normalise)) == 1 else origin.normalise
        data = with_found(data, normalise=ways)
    sides = data.image_size or ()
    sized = data.model_copy(update={"image_size": sides if len(sides) == 3 else sides[:1] * 3})
    rule = planning.volume_rule(sized, scans[0].channels, known, origin)
    listed.notes += _spacing_warnings(listed, rule)
    return _contents(str(path), replace(listed, data=data), rows, facts, rule, progress)


def read_test_volumes(
    path: Path, data: DataSpec, wanted: Sequence[str], model: CheckpointData, progress: Progress
) -> tuple[Contents, bool]:
    """The first of the `wanted` splits that exists, and whether it is the data's only split."""
    data = data.model_copy(update={"channels": model.preprocessing.input_shape[0]})
    listed = list_cases(path, data, wanted, progress, model.classes)
    contents = _contents(str(path), listed, *_survey(listed, progress), model.preprocessing, None)
    return contents, listed.all_splits == ["train"]


def _refuse_keys_for_images(data: DataSpec) -> None:
    if others := [step.name for step in data.augment if step.name not in AUGMENTATIONS]:
        raise InputError(f"data.augment: {some(others)} is for 2-D images; volumes take {', '.join(AUGMENTATIONS)}")
    if data.augments("random_crop") and not data.per_pixel:
        raise InputError("data.augment: a volume with one label is resized whole, so leave `random_crop` out")
    if data.image_size and len(data.image_size) == 2 and len(set(data.image_size)) > 1:
        raise InputError("data.image_size: for volumes, give [depth, height, width], or one number for all three")
    if data.resize == "crop" or isinstance(data.pixel_range, tuple):
        raise InputError("data: `resize: crop` and `pixel_range` are for 2-D images; for volumes, see `normalise`")


def _survey(listed: VolumeListing, progress: Progress | None) -> tuple[dict[str, np.ndarray], dict[int, ScanFacts]]:
    """Each split's rows, and the facts of each row. In a quick look of much data, a few cases stand in for all."""
    cases, rows, first = [case for own in listed.cases.values() for case in own], {}, 0
    voxels = sum(math.prod(case.scan.shape) * case.scan.channels + 100_000 for case in cases)
    share = 1 if progress else min(_QUICK_VOXELS / voxels, 1)
    for split, own in listed.cases.items():
        count = min(max(math.ceil(share * len(own)), 2), len(own))
        probes = np.linspace(0, len(own) - 1, count).round().astype(np.int64)
        rows[split], first = first + probes[np.arange(len(own)) * count // len(own)], first + len(own)
    read = np.unique(np.concatenate(list(rows.values()))).tolist()
    return rows, dict(zip(read, survey_all([cases[row] for row in read], progress or quietly), strict=True))


def _with_mask_values(data: DataSpec, listed: VolumeListing, facts: Sequence[ScanFacts]) -> DataSpec:
    """Makes a class of each value that occurs, and of no other: labels 0, 1, 2 and 4 are four classes."""
    present, names = sorted({value for one in facts for value in one.values}), dict(listed.description.labels)
    if not names:
        values = [value for value in present if value != data.ignore_label or (len(present) == 2 and value == 255)]
        if not 2 <= len(values) <= _MAX_NAMED or values[0] < 0 or data.class_count not in (None, len(values)):
            return data  # to be found, or refused, as for images
        names = {str(value): str(value) for value in values}
    if data.ignore_label in present:
        names.setdefault(str(data.ignore_label), IGNORE)
    return with_found(
        data, mask_values=names, mask_format=data.mask_format or MaskFormat(channel="value", match="exact")
    )


def _spacing_warnings(listed: VolumeListing, rule: Preprocessing) -> list[str]:
    cases = [case for own in listed.cases.values() for case in own]
    if not rule.spacing or not any(case.scan.spacing for case in cases):
        return []
    notes = []
    if bare := [case.name for case in cases if not case.scan.spacing]:
        notes.append(f"these scans state no spacing, and are taken to have that of the others: {some(bare)}")
    ratios = {case.name: np.divide(case.scan.spacing or rule.spacing, rule.spacing) for case in cases}
    if odd := [name for name, ratio in ratios.items() if not 0.05 < ratio.min() <= ratio.max() < 20]:
        notes.append(f"the spacing of these scans is 20 times off the model's; are their units right? {some(odd)}")
    return notes


def _contents(
    where: str,
    listed: VolumeListing,
    rows: dict[str, np.ndarray],
    facts: dict[int, ScanFacts],
    rule: Preprocessing,
    progress: Progress | None,
) -> Contents:
    """With `progress`, the volumes are prepared now."""
    cases, data = [case for own in listed.cases.values() for case in own], listed.data
    require_channels(cases[0].scan, rule.input_shape[0])
    source = Volumes(cases, facts, rule)
    listed.notes += source.fill_cache(progress) if progress else []
    masks, known = source if data.per_pixel else None, list(facts.values())
    parts = {
        split: Part(source, own, listed.labels[split], masks, groups=listed.groups.get(split)).with_entries(quietly)
        for split, own in rows.items()
    }
    low, high = min(min(one.low) for one in known), max(max(one.high) for one in known)
    mean, std = np.mean([(one.mean, one.std) for one in known], axis=(0, 2)).tolist()
    return Contents(
        where=where,
        data=data,
        parts=parts,
        classes=listed.classes,
        values=Values(source.dtype, low, high, mean, std),
        size=rule.input_shape[1:],
        is_native=False,
        is_complete=len(facts) == len(cases),
        notes=listed.notes,
        rule=rule,
    )
