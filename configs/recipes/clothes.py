"""Sets up the fine-tuning example in a new folder: `python -m fusefleet.configs.recipes.clothes DIR`."""

import re
import sys
from importlib.resources import as_file, files
from pathlib import Path

import numpy as np
from PIL import Image

CLASSES = ("t-shirt", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "ankle-boot")
IMAGES = {"train": 30, "val": 50}  # of each class


def set_up(folder: Path) -> None:
    """Writes the spec with and without its weights, and some Fashion-MNIST images as PNG files under `clothes/`."""
    folder.mkdir(parents=True)
    spec = (files("fusefleet.configs") / "recipes" / "fine-tune.yaml").read_text("utf-8")
    (folder / "fine-tune.yaml").write_text(spec, "utf-8")
    scratch = re.sub(r"(?m)^(#|  weights:).*\n", "", spec).replace("name: fine-tune", "name: from-scratch")
    (folder / "from-scratch.yaml").write_text(scratch, "utf-8")
    with as_file(files("fusefleet.trainer") / "data" / "fashion-mnist-sample.npz") as path, np.load(path) as arrays:
        for split, count in IMAGES.items():
            images, labels = arrays[f"{split}/images"].reshape(-1, 28, 28), arrays[f"{split}/labels"]
            for label, name in enumerate(CLASSES):
                (place := folder / "clothes" / split / name).mkdir(parents=True)
                for row in np.flatnonzero(labels == label)[:count]:
                    Image.fromarray(images[row]).save(place / f"{row}.png")


if __name__ == "__main__":
    if len(sys.argv) != 2 or Path(sys.argv[1]).exists():
        sys.exit("give one argument: a folder that does not exist yet")
    set_up(Path(sys.argv[1]))
