"""The sheet of `check` for volumes."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from fusefleet.configs.sections.augment import Augmentation
from fusefleet.trainer.data.dataset import JobData
from fusefleet.trainer.data.draws import permutation
from fusefleet.trainer.data.files.drawing import save_sheet
from fusefleet.trainer.data.volumes.loader import fill_volumes
from fusefleet.trainer.data.volumes.scan import grey_levels, plane_of
from fusefleet.trainer.scoring.overlays import colour_of

_SAMPLES, _COLUMNS, _SIDE = 8, 6, 160
_OPACITY = 0.45
_PLANES = ("axial", "coronal", "sagittal")


def write_volume_sheet(path: Path, data: JobData, augment: Sequence[Augmentation]) -> None:
    """Training samples as the first epoch shows them: three planes of each, with its mask laid over them."""
    split, (channels, *size), cells = data.train, data.input_shape, []
    extents = np.multiply(size, data.rule.spacing or 1)
    for sample in permutation(data.seed, "order", 1, len(split))[:_SAMPLES, None]:
        image = np.empty((1, *size, channels), np.float32)
        labels = np.zeros((1, *(size if split.masks else split.labels.shape[1:])), split.labels.dtype)
        fill_volumes(data, split, sample, image, labels, 1, augment)
        greys, name = grey_levels(image[0, ..., 0], image[0, ..., 0]), split.names(sample)[0].rpartition("/")[2]
        is_object = (labels[0] >= 0) & (labels[0] != data.legend.background) if data.legend else np.zeros(size, bool)
        about = name if data.legend else data.task.caption(split.labels[sample[0]], data.classes)
        for axis, plane in enumerate(_PLANES):
            areas = is_object.sum(axis=tuple(np.delete(range(3), axis)))
            at = int(areas.argmax()) if areas.any() else size[axis] // 2
            pixels = np.repeat(plane_of(greys, axis, at)[..., None], 3, axis=2)
            if data.legend:
                for index in np.unique(classes := plane_of(labels[0], axis, at)).tolist():
                    if index >= 0 and (colour := colour_of(index, data.legend)):
                        tint = np.array([*bytes.fromhex(colour[1:])])
                        pixels[classes == index] = pixels[classes == index] * (1 - _OPACITY) + tint * _OPACITY
            height, width = (math.ceil(side / extents.max() * _SIDE) for side in np.delete(extents, axis))
            cell = Image.new("RGB", (_SIDE, _SIDE))
            picture = Image.fromarray(pixels).resize((width, height), Image.Resampling.NEAREST)
            cell.paste(picture, ((_SIDE - width) // 2, (_SIDE - height) // 2))
            cells.append((np.asarray(cell), plane if axis else about))
    save_sheet(path, cells, (_SIDE, _SIDE), _COLUMNS)
