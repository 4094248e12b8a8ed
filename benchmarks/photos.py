"""Class folders of JPEGs that cost as much to decode as photographs do."""

from pathlib import Path

import numpy as np
from PIL import Image


def write_jpegs(folder: Path, count: int, size: tuple[int, int], classes: int) -> None:
    """`size` is (width, height)."""
    random = np.random.default_rng(0)
    for number in range(count):
        blotches = Image.fromarray(random.integers(256, size=(size[1] // 6, size[0] // 6, 3), dtype=np.uint8))
        (own := folder / f"class{number % classes}").mkdir(parents=True, exist_ok=True)
        blotches.resize(size, Image.Resampling.BICUBIC).save(own / f"{number}.jpg", quality=90)
