"""Specs to start from: the YAML files here, each led by a line that says what it is."""

from dataclasses import dataclass
from pathlib import Path

from fusefleet.configs.errors import InputError

NAMES = ("photos", "segmentation", "demo", "fashion-mnist", "airnet", "fine-tune", "from-scratch")


@dataclass(frozen=True)
class Recipe:
    name: str
    summary: str
    text: str  # YAML, with its comments


def list_recipes() -> list[Recipe]:
    return [read_recipe(name) for name in NAMES]


def read_recipe(name: str) -> Recipe:
    if name not in NAMES:
        raise InputError(f"there is no recipe `{name}`; choose from {', '.join(NAMES)}")
    text = Path(__file__).with_name(f"{name}.yaml").read_text("utf-8")
    return Recipe(name, text.partition("\n")[0].removeprefix("# "), text)
