"""Sets up the fine-tuning example in a new folder: `python -m fusefleet.configs.recipes.clothes DIR`."""

import sys
from importlib.resources import as_file, files
from pathlib import Path

import numpy as np
from PIL import Image

from fusefleet.configs.recipes import read_recipe

CLASSES = ("t-shirt", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "ankle-boot")
IMAGES = 30  # of each class, in each split
SIZE = 96


def set_up(folder: Path) -> None:
    """Writes the two specs, and some Fashion-MNIST items as PNG files under `clothes/`."""
    folder.mkdir(parents=True)
    for recipe in map(read_recipe, ("fine-tune", "from-scratch")):
        (folder / f"{recipe.name}.yaml").write_text(recipe.text, "utf-8")
    chance = np.random.default_rng(0)
    with as_file(files("fusefleet.trainer") / "data" / "fashion-mnist-sample.npz") as path, np.load(path) as arrays:
        for split in ("train", "val"):
            images, labels = arrays[f"{split}/images"].reshape(-1, 28, 28), arrays[f"{split}/labels"]
            for label, name in enumerate(CLASSES):
                (place := folder / "clothes" / split / name).mkdir(parents=True)
                for row in np.flatnonzero(labels == label)[:IMAGES]:
                    _snapshot(images[row], chance).save(place / f"{row}.png")


def _snapshot(pixels: np.ndarray, chance: np.random.Generator) -> Image.Image:
    """Pastes the item at a random size, angle and place on an uneven background, to resemble a photograph."""
    smooth, side = Image.Resampling.BICUBIC, int(chance.integers(56, 88))
    item = Image.fromarray(pixels).resize((side, side), smooth).rotate(chance.uniform(-25, 25), smooth)
    scene = Image.fromarray(chance.integers(0, 100, (5, 5), np.uint8)).resize((SIZE, SIZE), smooth)
    left, top = map(int, chance.integers(0, SIZE - side + 1, 2))
    scene.paste(item, (left, top), item.point(lambda value: min(4 * value, 255)))
    return scene


if __name__ == "__main__":
    if len(sys.argv) != 2 or Path(sys.argv[1]).exists():
        sys.exit("give one argument: a folder that does not exist yet")
    set_up(Path(sys.argv[1]))
