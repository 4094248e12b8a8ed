"""The spec that `--data` stands for where the data has masks or is 3-D: a plan in the manner of nnU-Net."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from fusefleet.configs.errors import InputError
from fusefleet.configs.planned_models import fitting_size, levels_of
from fusefleet.configs.recipes.planned import INTENSITY_AUGMENTS, SPATIAL_AUGMENTS, defaults_for
from fusefleet.configs.recipes.starter import job_name
from fusefleet.configs.sections.model import Level
from fusefleet.configs.sections.train import LENGTHS
from fusefleet.configs.spec import JobSpec, validate_spec
from fusefleet.system.topology import read_topology
from fusefleet.trainer.data.dataset import JobData
from fusefleet.trainer.data.files.decoding import decode
from fusefleet.trainer.data.files.form import Form
from fusefleet.trainer.data.files.opening import list_files
from fusefleet.trainer.data.files.raw import UnreadableError
from fusefleet.trainer.data.loader import render_masks
from fusefleet.trainer.data.names import words
from fusefleet.trainer.data.opening import holds_image_files, open_dataset
from fusefleet.trainer.data.patches import FOREGROUND_SHARE, epoch_samples
from fusefleet.trainer.data.source import quietly
from fusefleet.trainer.data.volumes.planning import voxels_in_memory
from fusefleet.trainer.data.volumes.source import Volumes
from fusefleet.trainer.inspection.sides import sided_axes
from fusefleet.trainer.scoring.windows import count_windows

Document = dict[str, Any]
Reasons = dict[str, str]

_SIDES = {"left", "right", "lt", "rt", "l", "r", "lh", "rh", "lv", "rv"}
_FLIPS = {"flip": 2, "vflip": 1, "dflip": 0}  # their axes
_MASK_PROBES = 6  # the most volumes whose masks are inspected
_VOXELS_A_CORE = 1 << 15  # a batch's voxels for each core; with fewer, threads mostly wait for each other
_MAX_EPOCHS, _MAX_STEPS = 100, 25_000
_WHOLE_IMAGE, _PATCH_SIDE, _PROBES = 320 * 320, 256, 24
_SMALL = (48, 48)
_WAYS = {
    "zscore": "each scan by its own mean and deviation",
    "ct": "CT, clipped to the range of the labelled voxels",
    "dataset": "all scans by one mean and deviation",
}


def plan(path: Path, task: str, user_keys: Mapping[str, Any], arch: str) -> tuple[Document, Reasons]:
    """The spec, and the reason for each choice. `user_keys` has the keys that the user sets, which the plan keeps.

    Data that cannot be read here gets the model's plain settings, and its job then plans or says what is wrong.
    """
    own = {
        key: dict(section) if isinstance(section := user_keys.get(key), dict) else {}
        for key in ("model", "data", "train")
    }
    spec: Document = {"name": job_name(path), "model": {"arch": arch}} | {"data": {}} | defaults_for(arch)
    spec["data"] = {"path": str(path)} | spec["data"] | {"task": task}
    reasons: Reasons = {}
    with suppress(InputError):
        length = {key: own["train"][key] for key in (*LENGTHS, "batch_size") if key in own["train"]}
        levels = {key: value for key, value in own["model"].items() if key == "levels"}
        given = validate_spec({"model": spec["model"] | levels, "data": spec["data"] | own["data"], "train": length})
        reasons = (_plan_images if arch == "unet2d" else _plan_volumes)(spec, given, own["train"])
    reasons |= {"Loss": "dice_ce, so that small structures count as much as large ones"} if arch != "resnet3d" else {}
    overruled = {"Augmentation": "augment" in own["data"], "Loss": "loss" in own["train"]}
    return spec, reasons | {what: "as you set it" for what, is_given in overruled.items() if is_given}


def _plan_volumes(spec: Document, given: JobSpec, train: Document) -> Reasons:
    data = open_dataset(given)
    rule, size, classes = data.rule, data.input_shape[1:], len(data.classes)
    source, per_pixel = data.train.images, given.data.per_pixel
    assert isinstance(source, Volumes)
    levels = levels_of(given.model, size, rule.spacing, classes)
    ways = list(dict.fromkeys(rule.normalise))
    spec["model"]["levels"] = [level.model_dump(mode="json") for level in levels]
    spec["data"] |= {"volumes": True, "image_size": list(size)} | (
        {"spacing": list(rule.spacing)} if rule.spacing else {}
    )
    spec["data"] |= {"normalise": list(rule.normalise) if ways[1:] else ways[0]}
    spec["data"] |= {"foreground_share": FOREGROUND_SHARE} if per_pixel else {}
    flips, why = _mirrors(data, source)
    spec["data"]["augment"] = [*flips, *(SPATIAL_AUGMENTS + INTENSITY_AUGMENTS) * per_pixel]

    samples = len(epoch_samples(given.data, data))
    room = voxels_in_memory(source.channels, classes) // math.prod(size)
    wanted = read_topology().usable_cores * _VOXELS_A_CORE // math.prod(size)
    batch = max(min(wanted, room, samples // 20), 2) if per_pixel else max(min(8, room), 2)
    spec["train"] |= {"batch_size": batch} | ({"tta": True} if len(flips) == 1 else {})
    batch = given.train.batch_size if "batch_size" in train else batch
    if per_pixel and data.val:
        # A step costs as much as three windows for each of its patches. Evaluations are to take a twentieth of the run.
        windows = sum(count_windows(tuple(shape), size) for shape in source.sizes(data.val.rows))
        windows *= 2 ** len(flips) if train.get("tta", spec["train"].get("tta")) else 1
        if (every := math.ceil(20 * windows / (3 * batch) / 50) * 50) > samples / batch and windows > 20:
            spec["train"]["eval_every"] = every
    spacing = f" at {_by(rule.spacing)} mm" * bool(rule.spacing)
    how, values = "patches of" if per_pixel else "volumes resized to", "; ".join(_WAYS[way] for way in ways)
    return {
        "Model": _describe(given, levels),
        "Size": f"{how} {_by(size)}{spacing}, {batch} in a batch; {values}",
        "Augmentation": "small turns, zooms, and changes of brightness and sharpness; " * per_pixel + why,
        "Length": _length(spec, train, samples, batch, _MAX_EPOCHS if per_pixel else 40),
    }


def _mirrors(data: JobData, source: Volumes) -> tuple[list[str], str]:
    if any(_SIDES & set(words(name)) or name.lower().startswith(("left", "right")) for name in data.classes):
        return [], "no mirroring, since the classes tell left from right"
    if not data.spec.per_pixel:
        return [], "no mirroring, which may change a label"
    rows = data.train.rows[:: len(data.train) // _MASK_PROBES + 1]
    sided, is_body = (
        sided_axes(source.cases[row].mask_values() for row in rows),
        source.cases[0].scan.affine is not None,
    )
    flips = [name for name, axis in _FLIPS.items() if axis not in sided and (name == "flip" or not is_body)]
    if len(flips) < (1 if is_body else 3):
        return flips, "no mirroring along an axis on which two classes each keep to their side"
    return flips, "mirroring " + (
        "of left and right alone, since a body has a top and a front" if is_body else "along every axis"
    )


def _plan_images(spec: Document, given: JobSpec, train: Document) -> Reasons:
    sizes, masks, images = _probed(given)
    usual = np.median(sizes, axis=0).astype(int).tolist()
    size = given.data.plane_size or (usual if len(set(sizes)) == 1 else fitting_size(usual, (1, 1)))
    is_patched = not given.data.image_size and math.prod(usual) > _WHOLE_IMAGE
    if is_patched:
        size = fitting_size([min(side, _PATCH_SIDE) for side in usual], (1, 1))
    names = given.data.class_names or (
        given.data.mask_values.values() if isinstance(given.data.mask_values, dict) else ()
    )
    is_sided = any(_SIDES & set(words(name)) for name in names) or 1 in sided_axes(masks)
    levels = levels_of(given.model, size, (), len(names))
    spec["model"]["levels"] = [level.model_dump(mode="json") for level in levels]
    spec["data"] |= {"image_size": list(size)} | ({"foreground_share": FOREGROUND_SHARE} if is_patched else {})
    spec["data"]["augment"] = [
        *["random_crop"] * is_patched,
        *["flip"] * (not is_sided),
        *SPATIAL_AUGMENTS,
        *INTENSITY_AUGMENTS,
    ]
    spec["train"]["batch_size"] = batch = min(max((1 << 18) // math.prod(size), 2), 8)
    samples = images * (math.ceil(math.prod(usual) / math.prod(size)) if is_patched else 1)
    how = "patches at full resolution" if is_patched else "as you set it" if given.data.image_size else "whole images"
    return {
        "Model": _describe(given, levels),
        "Size": f"{_by(size)}; {how}",
        "Augmentation": "small turns, zooms, and changes of brightness and sharpness; "
        + ("no mirroring, since the classes tell left from right" if is_sided else "mirroring"),
        "Length": _length(spec, train, samples, batch, min(max(20_000 // samples, 10), 40)),
    }


def _probed(spec: JobSpec) -> tuple[list[tuple[int, ...]], list[np.ndarray], int]:
    """The sizes of a few training images, small copies of their masks, and how many images there are."""
    data = spec.data
    if not holds_image_files(path := Path(str(data.path))):
        split = open_dataset(spec).train
        rows = split.rows[:: len(split) // _PROBES + 1]
        own, small = split.images.own_sizes(rows), np.zeros((len(rows), *_SMALL), np.int32)
        if split.masks:
            render_masks(split.masks, rows, np.hstack([0.0 * own, split.masks.source.sizes(rows)]), small)
        return [tuple(own[0].tolist())], list(small), len(split)
    listing, sizes, masks = list_files(path, data, quietly), list[tuple[int, ...]](), []
    entries = listing.splits.get("train", [])
    for entry in entries[:: len(entries) // _PROBES + 1]:
        with suppress(UnreadableError):
            form = Form(size=(8, 8), resize="shrink", pages=data.pages, transparency="drop")
            sizes.append(decode(listing.folder / entry.path, form).own_size)
            mask = decode(listing.folder / entry.label, Form(size=_SMALL, resize="whole", pages=data.pages).for_masks())
            masks.append(mask.entries["value"][mask.pixels[..., 0]])
    if not sizes:
        raise InputError(f"{path}: no training image can be read")
    return sizes, masks, len(entries)


def _length(spec: Document, train: Document, samples: int, batch: int, most_epochs: int) -> str:
    if train.keys() & set(LENGTHS):
        return "as you set it"
    spec["train"]["epochs"] = epochs = min(max(_MAX_STEPS * batch // samples, 1), most_epochs)
    return f"{epochs} epochs of {samples:,} samples; `train.time_budget` sets a time instead"


def _describe(spec: JobSpec, levels: Sequence[Level]) -> str:
    return f"{spec.model.arch} with Muon; {len(levels)} levels of {levels[0].filters} to {levels[-1].filters} filters"


def _by(numbers: Sequence[float]) -> str:
    return "×".join(f"{number:.4g}" for number in numbers)
