"""Pictures for the dashboard. The coordinator runs this as a process, since it opens no user's file itself.

The arguments are a task and a folder with its inputs, and it prints JSON:

- `samples` takes `spec.yaml` and `samples.json`, a list of names, and gives a data URL for each.
- `overlays` takes `model.h5` too, and gives each one's true and predicted masks as an overlay.
- `overlay` takes `model.h5` and `image`, and gives its overlay, with the predicted mask's own `file`.
  For a scan, `image` also has the format's suffix, such as `image.nii.gz`.
"""

import base64
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from fusefleet.checkpoints.format import CheckpointData, read_checkpoint
from fusefleet.configs.errors import InputError
from fusefleet.configs.spec import JobSpec, parse_spec
from fusefleet.trainer.data.files.decoding import decode
from fusefleet.trainer.data.files.drawing import write_mask
from fusefleet.trainer.data.files.form import Form
from fusefleet.trainer.data.files.raw import UnreadableError
from fusefleet.trainer.data.masks.legend import Legend
from fusefleet.trainer.data.samples import Sample, read_samples
from fusefleet.trainer.scoring.overlays import SIDE, data_url, overlay, thumbnail

SMALL_SIDE = 224


def samples(folder: Path) -> list[str | None]:
    """None for a sample that has gone, or can no longer be read."""
    spec, names = _request(folder)
    if spec.data.volumes:
        from fusefleet.trainer.scoring.slices import middle_slices

        return middle_slices(spec.data, names, SMALL_SIDE)
    return [one and data_url(thumbnail(one.pixels, SMALL_SIDE)) for one in read_samples(spec, names, SMALL_SIDE)]


def overlays(folder: Path) -> list[dict[str, Any] | None]:
    model, (spec, names) = read_checkpoint(folder / "model.h5"), _request(folder)
    if model.preprocessing.is_for_volumes:
        from fusefleet.trainer.scoring.slices import case_overlays

        return case_overlays(model, spec.data.model_copy(update={"volumes": True}), names)
    found = read_samples(spec, names, SIDE, legend := Legend.of_model(model))
    masks = _masks(model, [sample.path or sample.pixels for sample in found if sample])

    def draw(sample: Sample, mask: np.ndarray | UnreadableError) -> dict[str, Any] | None:
        return None if isinstance(mask, UnreadableError) else overlay(sample.pixels, legend, mask, sample.labels)

    return [sample and draw(sample, next(masks)) for sample in found]


def _masks(model: CheckpointData, images: list[Path | np.ndarray]) -> Iterator[np.ndarray | UnreadableError]:
    from fusefleet.trainer.scoring.inference import Predictor  # the compiler is slow to load
    from fusefleet.trainer.scoring.models import Models

    with Models([model], 1) as models:
        for found in Predictor(models).predict(images):
            yield found if isinstance(found, UnreadableError) else found.result


def one_overlay(folder: Path) -> dict[str, Any]:
    model, image = read_checkpoint(folder / "model.h5"), next(folder.glob("image*"))
    if model.preprocessing.is_for_volumes:
        from fusefleet.trainer.scoring.slices import scan_overlay

        return scan_overlay(model, image)
    (mask,) = _masks(model, [image])
    if isinstance(mask, UnreadableError):
        raise InputError(str(mask))
    write_mask(folder / "mask.png", mask, legend := Legend.of_model(model))
    file = f"data:image/png;base64,{base64.b64encode((folder / 'mask.png').read_bytes()).decode()}"
    data = model.spec.data
    form = Form(size=(SIDE, SIDE), resize="shrink", pages=data.pages, transparency=data.transparency)
    return overlay(decode(image, form).pixels, legend, mask, None) | {"file": file}


def _request(folder: Path) -> tuple[JobSpec, list[str]]:
    return parse_spec((folder / "spec.yaml").read_bytes()), json.loads((folder / "samples.json").read_text())


def main(task: str, folder: Path) -> None:
    try:
        print(json.dumps({"samples": samples, "overlays": overlays, "overlay": one_overlay}[task](folder)))
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
