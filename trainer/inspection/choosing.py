"""Defaults that give a good model: a spec chosen from the data, with the reason for each choice."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fusefleet.configs.errors import InputError
from fusefleet.configs.layers import build_graph
from fusefleet.configs.models import AIRNETS
from fusefleet.configs.recipes.starter import starter_spec
from fusefleet.configs.sections.model import PLANNED_ARCHS, ModelSpec
from fusefleet.configs.sections.train import LENGTHS
from fusefleet.configs.spec import JobSpec, validate_spec
from fusefleet.configs.tasks import WITH_MASKS, task_kind
from fusefleet.system.topology import read_topology
from fusefleet.trainer.data.volumes.finding import holds_volumes
from fusefleet.trainer.inspection.data_summary import DataSummary, summarise_data
from fusefleet.trainer.inspection.pace import flops_per_second
from fusefleet.trainer.job import flops_of
from fusefleet.trainer.weights.pretrained import read_pretrained

Document = dict[str, Any]

IMAGENET = "hf:timm/resnet18.a1_in1k"
_SMALL = 64  # images up to this side train from scratch
_SIDES = (224, 192, 160, 128, 96)  # for fine-tuning
_FEWEST_EPOCHS = 7  # a larger model or image size is chosen only if the time budget allows this many
_ORDER = ("Task", "Model", "Size", "Augmentation", "Loss", "Length")
_EASY = 0.6
_SAMPLES_PER_RUN = {"easy": 180_000, "hard": 600_000, "fine-tuning": 25_000}  # samples in a run with no budget


@dataclass
class DraftSpec:
    spec: Document
    user_train_keys: set[str]  # the keys of `train` that the user sets
    reasons: dict[str, str] = field(default_factory=dict)  # by topic, as in `_ORDER`

    @property
    def lines(self) -> list[str]:
        return [f"{what}: {self.reasons[what]}" for what in _ORDER if what in self.reasons]


def choose(
    path: Path, task: str, user_keys: Mapping[str, Any], *, arch: str | None = None, local: bool = True
) -> DraftSpec:
    """Drafts a spec. `user_keys` has the keys that the user sets, and `arch` may name an airnet or a planned model.

    Weights are fetched only if `local`. Data that cannot be read gets plain settings, since the job's own check
    explains what is wrong with it.
    """
    data, train = (dict(own) if isinstance(own := user_keys.get(key), dict) else {} for key in ("data", "train"))
    kind, choice = task_kind(task), DraftSpec(starter_spec(path, arch, None, task), set(train))
    why = "as you set it" if "task" in data else f"the data has {kind.summary}"
    choice.reasons["Task"] = f"{kind.name}; {why}"
    if planned := _planned_arch(path, kind.per_pixel, data, arch):
        from fusefleet.trainer.inspection.planning import plan

        choice.spec, reasons = plan(path, task, user_keys, planned)
        choice.reasons |= reasons
        _drop_conflicting_keys(choice.spec["train"], train)
        return choice
    if kind.per_pixel:  # masks with an airnet, which the job's check refuses
        return choice
    try:
        length = {key: train[key] for key in LENGTHS if key in train}
        spec = validate_spec(choice.spec | {"data": choice.spec["data"] | data, "train": length})
        seen = summarise_data(spec)
    except InputError:
        return choice
    size = spec.data.plane_size or seen.size
    can_fine_tune = max(size) > _SMALL and seen.channels in (1, 3) and not arch
    if can_fine_tune and local and _is_at_hand(IMAGENET):
        _fine_tune(choice, spec, seen, size)
    else:
        _from_scratch(choice, spec, seen, size, arch)
        if can_fine_tune:
            choice.reasons["Model"] += f". With few images, `resnet18` with the weights {IMAGENET} does better"
    _mirror(choice, seen)
    _drop_conflicting_keys(choice.spec["train"], train)
    overruled = {"Augmentation": "augment" in data, "Loss": "loss" in train}
    choice.reasons |= {what: "as you set it" for what, is_given in overruled.items() if is_given}
    if "augment" in data:
        choice.spec["train"].pop("tta", None)
    return choice


def _planned_arch(path: Path, per_pixel: bool, data: Document, arch: str | None) -> str | None:
    if arch:
        return arch if arch in PLANNED_ARCHS else None
    with suppress(InputError):
        keys = {key: value for key, value in data.items() if key != "path"} | {"path": str(path)}
        keys |= {"task": WITH_MASKS} if per_pixel else {}
        if holds_volumes(path, validate_spec({"model": {"arch": "unet"}, "data": keys}).data):
            return "unet3d" if per_pixel else "resnet3d"
    return "unet2d" if per_pixel else None


def _from_scratch(choice: DraftSpec, spec: JobSpec, seen: DataSummary, own: tuple[int, int], arch: str | None) -> None:
    kind, is_easy = spec.data.kind, seen.ease > _EASY
    size = spec.data.plane_size or _fitted(own, min(max(*own, 16), _SMALL), 8 if max(own) > _SMALL else 1)
    epochs = {name: _epochs_in(spec, seen, name, size) for name in ([arch] if arch else reversed(AIRNETS))}
    if spec.train.time_budget:  # the largest is too much for few images
        fitting = [
            name for name in epochs if epochs[name] >= _FEWEST_EPOCHS and (seen.samples > 10_000 or name != "airnet_l")
        ]
        name, why = (fitting or list(epochs)[-1:])[0], "the largest that has time for several epochs"
    else:
        name, why = arch or ("airnet_s" if is_easy or max(size) > 40 else "airnet_m"), "quick to learn from scratch"
    passes = _length(choice, spec, seen, "easy" if is_easy else "hard", epochs[name])
    shift = max(min(size) // (28 if passes < 6 else 14), 1)
    augment: list[Any] = [] if kind.is_numeric else [{"name": "pad_crop", "padding": shift}]
    augment += [{"name": "random_erasing", "p": 0.25}] if passes > 8 and not kind.has_targets else []
    choice.spec["model"] = {"arch": name}
    choice.spec["data"] |= {"image_size": list(size), "augment": augment}
    batch = 1 << min(max(int(math.log2(max(seen.samples / 16, 1))), 4), 8)
    choice.spec["train"] |= {
        "batch_size": batch,
        "optimizer": {"name": "muon", "lr": 0.03 if batch > 64 else 0.015, "momentum": 0.8, "ns_steps": 3},
        "schedule": {"name": "poly", "warmup_steps": "auto"},
        "loss": kind.losses[0],
        "reproducible": (spec.train.time_budget or 0) < 300,  # timing the kernels would not pay
    } | ({} if kind.has_targets else {"label_smoothing": 0.1})
    choice.reasons |= {
        "Model": f"{name} with Muon; {'as you set it' if arch else why}",
        "Size": f"{size[0]}×{size[1]}; " + _why_size(spec, size, seen),
        "Augmentation": "no shifts, which may change an amount" if kind.is_numeric else f"shifts of up to {shift} px",
        "Loss": f"{kind.losses[0]}, the task's own",
    }
    choice.reasons["Augmentation"] += ", and erased boxes against overfitting" * (len(augment) > 1)


def _fine_tune(choice: DraftSpec, spec: JobSpec, seen: DataSummary, own: tuple[int, int]) -> None:
    kind, sides = spec.data.kind, [side for side in _SIDES if side < max(own) + 32]
    epochs = {side: _epochs_in(spec, seen, "resnet18", spec.data.plane_size or (side, side)) for side in sides}
    side = next((side for side in sides if epochs[side] >= _FEWEST_EPOCHS), sides[-1])
    size = spec.data.plane_size or (side, side)
    _length(choice, spec, seen, "fine-tuning", epochs[side])
    least = 0.8 if kind.has_targets else 0.5
    augment = [] if kind.is_numeric else [{"name": "random_resized_crop", "scale": [least, 1.0]}]
    choice.spec["model"] = starter_spec(Path(), "resnet18", IMAGENET)["model"]
    choice.spec["data"] |= {"image_size": list(size), "augment": augment} | (
        {"resize": "whole"} if kind.has_targets else {}
    )
    choice.spec["train"] |= {
        "optimizer": {"name": "adamw", "lr": 1e-3},
        "schedule": {"name": "cosine", "warmup_steps": "auto"},
        "loss": kind.losses[0],
    }
    choice.reasons |= {
        "Model": f"resnet18 from ImageNet's weights ({IMAGENET}), since large images take long to learn from scratch",
        "Size": f"{size[0]}×{size[1]}; " + _why_size(spec, size, seen),
        "Augmentation": "no crops, which may change an amount" if kind.is_numeric else f"crops of {least:.0%} or more",
        "Loss": f"{kind.losses[0]}, the task's own",
    }


def _length(choice: DraftSpec, spec: JobSpec, seen: DataSummary, case: str, in_budget: float) -> float:
    """Chooses the run's length, unless the user has set it, and returns its rough number of epochs."""
    if spec.train.time_budget:
        choice.reasons["Length"] = f"as much as fits in the time, which may be {max(in_budget, 1):.0f} epochs"
        return in_budget
    if set(LENGTHS) & choice.user_train_keys:
        given = spec.train.epochs or (spec.train.steps or 0) * spec.train.batch_size / seen.samples
        choice.reasons["Length"] = (
            f"{spec.train.epochs or spec.train.steps} {'epochs' if spec.train.epochs else 'steps'}, as you set it"
        )
        return given
    epochs = min(max(round(_SAMPLES_PER_RUN[case] / seen.samples), 3), 15 if case == "fine-tuning" else 40)
    choice.spec["train"]["epochs"] = epochs
    why = ", in which near neighbours mostly share their labels" * (case == "easy")
    choice.reasons["Length"] = (
        f"{epochs} epochs, for {seen.samples:,} samples{why}; `train.time_budget` sets a time instead"
    )
    return epochs


def _mirror(choice: DraftSpec, seen: DataSummary) -> None:
    if seen.mirror_harms:
        choice.reasons["Augmentation"] += "; no mirroring, which makes images look like those of other labels"
        return
    choice.spec["data"]["augment"].insert(0, {"name": "flip", "alternate": True})
    choice.spec["train"]["tta"] = True
    choice.reasons["Augmentation"] += "; mirroring, which does not confuse the labels, in training and in prediction"


def _drop_conflicting_keys(ours: Document, theirs: Document) -> None:
    """Takes out those of our keys that would not go with the user's."""
    for key in ("optimizer", "schedule"):
        if isinstance(given := theirs.get(key), dict) and given.get("name", ours[key]["name"]) != ours[key]["name"]:
            del ours[key]
    if "loss" in theirs:
        ours.pop("label_smoothing", None)


def _epochs_in(spec: JobSpec, seen: DataSummary, arch: str, size: tuple[int, int]) -> float:
    """An estimate of the epochs that this machine trains within the time budget."""
    if not spec.train.time_budget:
        return math.inf
    try:
        flops = flops_of(build_graph(ModelSpec.model_validate({"arch": arch}), (seen.channels, *size), 10))
    except InputError:
        return 0
    pace = flops_per_second(read_topology().usable_cores)
    return spec.train.time_budget * pace / (flops * seen.samples)


def _fitted(size: tuple[int, int], longest: int, multiple: int) -> tuple[int, int]:
    height, width = (max(round(side * longest / max(size) / multiple) * multiple, 8) for side in size)
    return height, width


def _why_size(spec: JobSpec, size: tuple[int, int], seen: DataSummary) -> str:
    if spec.data.plane_size or size == seen.size:
        return "as you set it" if spec.data.plane_size else "the images' own"
    return f"the nearest to the images' {seen.size[0]}×{seen.size[1]} that suits the model and the time"


def _is_at_hand(weights: str) -> bool:
    try:
        read_pretrained(weights)
    except InputError:
        return False
    return True
