"""How the planned models train, wherever a spec does not say otherwise."""

from typing import Any

from fusefleet.configs.tasks import WITH_MASKS

SOLVER = {
    "optimizer": {"name": "muon", "lr": 0.01, "momentum": 0.9, "weight_decay": 0.05},
    "schedule": {"name": "poly", "warmup_steps": "auto"},
}
# Nothing here mirrors, since whether that is safe depends on the data.
SPATIAL_AUGMENTS = [
    {"name": "affine", "degrees": 15.0, "scale": [0.85, 1.15], "translate": 0.0, "p": 0.5},
    {"name": "elastic", "cells": 3, "strength": 0.15, "p": 0.2},
]
INTENSITY_AUGMENTS = [
    {"name": "color_jitter", "brightness": 0.1, "contrast": 0.1, "saturation": 0.0},
    {"name": "gamma", "p": 0.2},
    {"name": "gaussian_blur", "sigma": [0.5, 1.0], "p": 0.1},
    {"name": "gaussian_noise", "p": 0.1},
]


def defaults_for(arch: str) -> dict[str, dict[str, Any]]:
    """The model's default keys, by section of the spec."""
    if arch == "resnet3d":
        return {"train": {"batch_size": 8} | SOLVER}
    return {
        "data": {"task": WITH_MASKS, "augment": [*SPATIAL_AUGMENTS, *INTENSITY_AUGMENTS]},
        "train": {"batch_size": 2 if arch == "unet3d" else 8, "loss": {"name": "dice_ce", "background": False}}
        | SOLVER,
        "checkpoint": {"best_by": "case_dice" if arch == "unet3d" else "mean_iou"},
    }


def with_planned_defaults(document: dict[str, Any], arch: str) -> dict[str, Any]:
    """Adds the defaults to an unchecked spec. `SOLVER` is left out if the spec has an optimizer or starting weights."""
    filled, has_weights = dict(document), isinstance(model := document["model"], dict) and model.get("weights")
    for section, keys in defaults_for(arch).items():
        if isinstance(given := document.get(section, {}), dict):
            ours = {
                key: value
                for key, value in keys.items()
                if not (key in SOLVER and (has_weights or "optimizer" in given))
            }
            filled[section] = ours | given
    return filled
