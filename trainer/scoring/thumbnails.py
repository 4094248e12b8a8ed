"""Small pictures of validation samples. The coordinator runs this as a process, since it opens no user's file itself.

The argument is a folder with `spec.yaml` and `samples.json`, a list of names. It prints a JSON list of data URLs.
"""

import base64
import io
import json
import sys
from pathlib import Path

import numpy as np
from PIL import Image

from fusefleet.configs.errors import InputError
from fusefleet.configs.spec import JobSpec, parse_spec
from fusefleet.trainer.data.samples import read_samples

SIDE = 224


def thumbnails(spec: JobSpec, names: list[str]) -> list[str | None]:
    """None for a sample that has gone, or can no longer be read."""
    return [sample and _thumbnail(sample.pixels) for sample in read_samples(spec, names, SIDE)]


def _thumbnail(pixels: np.ndarray) -> str:
    pixels = pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., 0]
    if pixels.dtype != np.uint8:  # floats have no white, and 12 bits of 16 would look black
        values = np.nan_to_num(pixels.astype(np.float64), posinf=0, neginf=0)
        pixels = np.rint((values - values.min()) * (255 / (np.ptp(values) or 1))).astype(np.uint8)
    image, file = Image.fromarray(np.ascontiguousarray(pixels)), io.BytesIO()
    image.thumbnail((SIDE, SIDE))
    image.save(file, "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def main(folder: Path) -> None:
    try:
        spec, names = parse_spec((folder / "spec.yaml").read_bytes()), json.loads((folder / "samples.json").read_text())
        print(json.dumps(thumbnails(spec, names)))
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
