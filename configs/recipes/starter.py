"""The spec that `fusefleet train --data` makes."""

from pathlib import Path
from typing import Any

from fusefleet.configs.models import IMAGE_SIZES

_HEADS = {"mobilenet_v2": "classifier", "unet": "head"}


def starter_spec(data: Path, arch: str | None, weights: str | None) -> dict[str, Any]:
    """Settings that suit a few hundred or thousand of a user's own images."""
    has_masks = any(next(data.glob(f"{above}[Mm]asks/"), None) for above in ("", "*/"))
    if arch is None:
        named = (weights or "").rpartition("/")[2].partition(".")[0]  # hf:timm/resnet50.a1_in1k
        arch = "unet" if has_masks else named if named in IMAGE_SIZES else "resnet18"
    section: dict[str, Any] = {"path": str(data)}
    if arch == "unet":
        section |= {"task": "segmentation", "augment": ["flip"]}
    elif data.suffix.lower() not in (".h5", ".hdf5", ".npz") and not any(data.glob("*-images*idx*")):
        section["augment"] = [{"name": "random_resized_crop", "scale": [0.5, 1.0]}, "flip"]
    model: dict[str, Any] = {"arch": arch, "weights": weights}
    if weights:  # at the rate that suits the other layers, a new head learns little in a small data set's few steps
        model["multipliers"] = [{"layers": _HEADS.get(arch, "fc"), "lr_mult": 10}]
    return {
        "name": "".join(filter(str.isprintable, data.absolute().stem))[:200] or "job",
        "model": model,
        "data": section,
        "train": {"batch_size": 8 if arch == "unet" else 32},
    }
