"""Small images with a red spot, a green one, both or none, which a tiny network learns in a moment."""

import numpy as np

from tests.trainer.photos import noise, save

LAYERS = [
    {"name": "conv", "op": "conv", "filters": 8, "kernel": 3, "padding": 1},
    {"name": "relu", "op": "relu"},
    {"name": "pool", "op": "global_avg_pool"},
    {"name": "fc", "op": "linear", "features": "classes"},
]
SPEC = {
    "model": {"layers": LAYERS},
    "train": {"epochs": 25, "batch_size": 16, "optimizer": {"name": "adam", "lr": 0.05}, "schedule": "cosine"}
    | {"reproducible": True, "eval_every": 25},
    "fleet": {"ranks": 1, "threads": 1},
}


def spots(seed, red, green):
    pixels, rng = noise(seed, (12, 12, 3), top=40), np.random.default_rng(seed)
    for channel in np.flatnonzero([red, green]):
        top, left = 1 + 6 * channel, rng.integers(1, 8)
        pixels[top : top + 4, left : left + 4, channel] += 200
    return pixels


def write_spots(folder, columns=("red", "green", "mass", "constant")):
    """The mass is a million, and one for each spot."""
    lines = [",".join(["file", *columns])]
    for number in range(64):
        red, green = number % 2, number // 2 % 2
        save(folder / "images" / f"{number}.png", spots(number + 1, red, green))
        cells = {"red": red, "green": green, "mass": "n/a" if number == 5 else 1e6 + red + green, "constant": 7}
        lines.append(",".join([f"images/{number}.png", *(str(cells[column]) for column in columns)]))
    (folder / "t.csv").write_text("\n".join(lines))
    return folder / "t.csv"
