"""The spec that `fusefleet train --data` makes for a model that the user has named."""

from pathlib import Path
from typing import Any

from fusefleet.configs.models import IMAGE_SIZES
from fusefleet.configs.sections.model import LIBRARIES
from fusefleet.configs.tasks import WITH_MASKS, task_kind

_HEADS = {"mobilenet_v2": "classifier", "unet": "head"}


def network_named(arch: str | None) -> dict[str, Any]:
    """The `model` keys for `--arch`. Empty for a library's model, whose `file` is set once it has been converted."""
    if arch and arch.startswith(LIBRARIES):
        return {}
    return {"file": arch} if arch and arch.endswith((".safetensors", ".h5")) else {"arch": arch}


def job_name(data: Path) -> str:
    return "".join(filter(str.isprintable, data.absolute().stem))[:200] or "job"


def starter_spec(data: Path, arch: str | None, weights: str | None, task: str | None = None) -> dict[str, Any]:
    """Settings that suit a few hundred or thousand of a user's own images."""
    kind = task_kind(task)
    has_masks = kind.per_pixel
    if arch is None:
        named = (weights or "").rpartition("/")[2].partition(".")[0]  # hf:timm/resnet50.a1_in1k
        arch = "unet" if has_masks else named if named in IMAGE_SIZES else "resnet18"
    section: dict[str, Any] = {"path": str(data)}
    model = network_named(arch) | {"weights": weights}
    per_pixel = arch == "unet" or arch.startswith("smp:") or (has_masks and "arch" not in model)
    if per_pixel:
        section |= {"task": WITH_MASKS, "augment": ["flip"]}
    elif kind.has_targets:  # a crop may cut out what a label refers to, and a flip may change an amount
        section |= {"task": kind.name, "augment": [] if kind.is_numeric else ["flip"]}
    elif data.suffix.lower() not in (".h5", ".hdf5", ".npz") and not any(data.glob("*-images*idx*")):
        section["augment"] = [{"name": "random_resized_crop", "scale": [0.5, 1.0]}, "flip"]
    if weights and "arch" in model:  # at the body's rate, a new head learns little in a short run
        model["multipliers"] = [{"layers": _HEADS.get(arch, "fc"), "lr_mult": 10}]
    return {
        "name": job_name(data),
        "model": model,
        "data": section,
        "train": {"batch_size": 8 if per_pixel else 32},
    }
