"""A scan's masks for the dashboard, which pages through their slices."""

import base64
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from fusefleet.checkpoints.format import CheckpointData
from fusefleet.configs.errors import InputError
from fusefleet.configs.sections.data import DataSpec
from fusefleet.trainer.data.masks.legend import IGNORED, Legend
from fusefleet.trainer.data.volumes.cases import ScanCase
from fusefleet.trainer.data.volumes.formats import open_scan, write_mask
from fusefleet.trainer.data.volumes.listing import list_cases
from fusefleet.trainer.data.volumes.scan import grey_levels, plane_of, slabs
from fusefleet.trainer.scoring.overlays import data_url, layers_of, legend_entries

_SIDE, _MAX_SLICES = 256, 48


def middle_slices(data: DataSpec, names: Sequence[str], side: int) -> list[str | None]:
    """Each scan's middle slice as a data URL, for tasks without masks. None if it has gone or cannot be read."""

    def draw(case: ScanCase) -> str | None:
        try:
            voxels = case.voxels()[..., 0]
        except InputError:
            return None
        greys = grey_levels(plane_of(voxels, 0, len(voxels) // 2), voxels)
        return data_url(_true_to_scale(greys, case, 0, side))

    return [draw(case) if case else None for case in _cases(data, names)]


def case_overlays(model: CheckpointData, data: DataSpec, names: Sequence[str]) -> list[dict[str, Any] | None]:
    from fusefleet.trainer.scoring.models import Models  # the compiler is slow to load
    from fusefleet.trainer.scoring.volumes import ScanPredictor

    legend = Legend.of_model(model)

    def draw(case: ScanCase, predictor: ScanPredictor) -> dict[str, Any] | None:
        try:
            values, predicted = case.mask_values(), predictor.predict_scan(case.scan).result
        except InputError:
            return None
        truth = np.full(values.shape, IGNORED, np.min_scalar_type(-len(legend.names) - 1))
        for slab in slabs(values.shape):
            own, which = np.unique(values[slab], return_inverse=True)
            classes = [max(legend.classes.get(value, legend.other), IGNORED) for value in own.tolist()]
            truth[slab] = np.array(classes)[which].reshape(truth[slab].shape)
        return _overlay(case, legend, {"truth": truth, "predicted": predicted})

    with Models([model], 1) as models:
        return [draw(case, ScanPredictor(models)) if case else None for case in _cases(data, names)]


def scan_overlay(model: CheckpointData, path: Path) -> dict[str, Any]:
    """The scan's overlay, with the predicted mask as a `file` to download, and that file's `ending`."""
    from fusefleet.trainer.scoring.models import Models
    from fusefleet.trainer.scoring.volumes import ScanPredictor

    data, legend = model.spec.data, Legend.of_model(model)
    case = ScanCase(path.name, open_scan(path, data.pages == "depth"), fill_nan=data.fill_nan)
    with Models([model], 1) as models:
        mask = ScanPredictor(models).predict_scan(case.scan).result
    write_mask(written := path.parent / "masks" / path.name, legend.pixels(mask), case.scan)
    file = f"data:application/octet-stream;base64,{base64.b64encode(written.read_bytes()).decode()}"
    return _overlay(case, legend, {"predicted": mask}) | {"file": file, "ending": "".join(path.suffixes)}


def _cases(data: DataSpec, names: Sequence[str]) -> list[ScanCase | None]:
    listed = list_cases(Path(str(data.path)), data, ("train", "val"), None)
    cases = {case.name: case for own in listed.cases.values() for case in own}  # for arrays, names repeat; `val` wins
    return [cases.get(name) for name in names]


def _overlay(case: ScanCase, legend: Legend, masks: dict[str, np.ndarray]) -> dict[str, Any]:
    """As `overlays.overlay` for the slice that shows the most, with `slices` from all over the labelled part."""
    voxels, spacing = case.voxels()[..., 0], case.scan.spacing or (1, 1, 1)
    axis = int(np.argmax(spacing)) if max(spacing) > 1.5 * spacing[0] else 0  # the axis of the acquired slices
    others = tuple(np.delete(range(3), axis))
    areas = np.sum([((mask != legend.background) & (mask >= 0)).sum(axis=others) for mask in masks.values()], axis=0)
    labelled = np.flatnonzero(areas) if areas.any() and len(areas) > _MAX_SLICES else np.arange(len(areas))
    places = np.unique(np.linspace(labelled[0], labelled[-1], _MAX_SLICES).round().astype(int))
    entries, slices = legend_entries(legend, masks), []
    for at, greys in zip(
        places.tolist(), grey_levels(np.array([plane_of(voxels, axis, at) for at in places]), voxels), strict=True
    ):
        image = _true_to_scale(greys, case, axis, _SIDE)
        layers = layers_of({kind: plane_of(mask, axis, at) for kind, mask in masks.items()}, image, entries)
        slices.append(
            {"number": at + 1, "image": data_url(image, "jpeg" if max(image.size) > 128 else "png"), "masks": layers}
        )
    shown = int(areas[places].argmax()) if areas.any() else len(places) // 2
    return slices[shown] | {"legend": entries, "slices": slices, "depth": len(areas)}


def _true_to_scale(greys: np.ndarray, case: ScanCase, axis: int, most: int) -> Image.Image:
    extents = np.delete(np.multiply(case.scan.shape, case.scan.spacing or 1), axis)
    height, width = (max(round(side * min(most, max(greys.shape)) / extents.max()), 1) for side in extents)
    return Image.fromarray(np.ascontiguousarray(greys)).resize((width, height), Image.Resampling.BILINEAR)
