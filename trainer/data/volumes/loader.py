"""Training samples from prepared volumes: a patch is placed, cut out with its warps, and its intensities augmented.

A sample's result depends on the seed, the epoch and the sample alone.
"""

import math
from collections.abc import Sequence

import numpy as np

from fusefleet.configs.sections import augment as kinds
from fusefleet.configs.sections.augment import Augmentation
from fusefleet.trainer.data import effects
from fusefleet.trainer.data.augmenting import RandomDraws, add_noise, change_gamma, log_uniform
from fusefleet.trainer.data.dataset import JobData, Split
from fusefleet.trainer.data.draws import uniform
from fusefleet.trainer.data.framing import is_mirrored
from fusefleet.trainer.data.patches import FOREGROUND_SHARE
from fusefleet.trainer.data.volumes.passes import copy_patch, cut_patch
from fusefleet.trainer.data.volumes.planning import ANISOTROPY
from fusefleet.trainer.data.volumes.source import Prepared, Volumes

_AXES = {"dflip": 0, "vflip": 1, "flip": 2}
_NO_CLASSES = np.zeros((0, 0, 0), np.int32)


def fill_volumes(
    data: JobData,
    split: Split,
    samples: np.ndarray,
    images: np.ndarray,
    labels: np.ndarray,
    epoch: int,
    augment: Sequence[Augmentation],
) -> None:
    """As `loader.fill`, with `images` [N, D, H, W, C] and for masks `labels` [N, D, H, W]."""
    source, rule, places = split.images, data.preprocessing, samples % len(split)
    assert isinstance(source, Volumes)
    if images.shape[1:] != (*rule.input_shape[1:], source.channels):  # compiled code checks no bounds
        raise ValueError(f"volumes of {rule.input_shape} do not fit {images.shape}")
    draws, size = RandomDraws(data.seed, epoch, samples, augment), np.array(images.shape[1:4])
    turns, shifts, grids = _changes_of_shape(draws, size, np.array(rule.spacing or (1, 1, 1), float))
    numbers, table = uniform(data.seed, "patch", epoch, samples, 6).T, _NO_CLASSES.ravel()
    for n, row in enumerate(split.rows[places].tolist()):
        volume, corner = source.prepared(row), np.zeros(3)
        if split.masks:
            table = split.masks.table[split.masks.starts[row] :][: len(source.facts[row].values)]
            corner = _corner(data, volume, table, size, numbers[n])
        middle = (size - 1) / 2
        matrix = np.column_stack([turns[n], corner + shifts[n] + middle - (turns[n] * middle).sum(axis=1)])
        classes = labels[n] if split.masks else _NO_CLASSES
        if len(grids[n]) == 1 and np.array_equal(matrix, whole := matrix.astype(np.int64)):
            copy_patch(volume.voxels, volume.labels, table, whole, images[n], classes)
        else:
            cut_patch(volume.voxels, volume.labels, table, matrix, grids[n], images[n], classes)
    if not split.masks:
        labels[:] = data.task.targets(split.labels[places], data.calibration)
    images -= np.array(rule.mean, np.float32)
    images /= np.array(rule.std, np.float32)
    images[is_outside := np.isnan(images)] = 0
    if len(samples):
        _augment_intensities(draws, images)
        images[is_outside] = 0  # padding is 0, as it is in prediction


def _corner(data: JobData, volume: Prepared, table: np.ndarray, size: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    """The corner of a random patch. It stays inside the volume, or a smaller volume lies anywhere inside the patch.

    Some patches are centred on a labelled voxel as nearly as that allows, with all classes equally likely.
    """
    assert data.legend
    slack, (for_kind, for_class, for_voxel, *for_place) = volume.labels.shape - size, numbers
    share = FOREGROUND_SHARE if data.spec.foreground_share is None else data.spec.foreground_share
    classes = table[: len(volume.centres)]
    objects = np.flatnonzero((classes >= 0) & (classes != data.legend.background) & (volume.centres[:, 0, 0] >= 0))
    if for_kind < share and len(objects):
        centres = volume.centres[objects[int(for_class * len(objects))]]
        return np.clip(centres[int(for_voxel * len(centres))] - size // 2, np.minimum(slack, 0), np.maximum(slack, 0))
    return np.floor(np.multiply(for_place, np.abs(slack) + 1)) * np.sign(slack)


def _changes_of_shape(
    draws: RandomDraws, size: np.ndarray, spacing: np.ndarray
) -> tuple[np.ndarray, np.ndarray, list[np.ndarray]]:
    """For each sample: a matrix about the patch's middle, a shift, and a grid of further shifts, all in voxels.

    Rotations are computed in mm, so that they do not distort. Thick slices are only moved within their own planes.
    """
    count = len(draws.samples)
    turns, shifts, grids = np.tile(np.eye(3), (count, 1, 1)), np.zeros((count, 3)), [np.zeros((1, 1, 1, 3))] * count
    is_fine = spacing <= ANISOTROPY * spacing.min()
    for step in draws.augment:
        if isinstance(step, kinds.Flip):
            turns[is_mirrored(draws.seed, draws.epoch, draws.samples, step), :, _AXES[step.name]] *= -1
    if turn := draws.step(kinds.Rot90):
        is_square = size[1] == size[2] and math.isclose(spacing[1], spacing[2], rel_tol=0.05)
        for n, quarters in enumerate(np.floor(4 * draws.uniform(turn, 1)[0])):
            turns[n] = np.rint(_rotation(0, 90 * (quarters if is_square else quarters // 2 * 2))) @ turns[n]
    if affine := draws.step(kinds.Affine):
        places, numbers = draws.chosen(affine, 8)
        for n, zoom, signed in zip(places, log_uniform(affine.scale, numbers[0]), 2 * numbers[1:].T - 1, strict=True):
            matrix = np.diag(np.where(is_fine, 1 / zoom, 1))
            matrix[2, 1] = math.tan(math.radians(affine.shear * signed[3])) * is_fine[1:].all()
            for axis in (axis for axis in range(3) if np.delete(is_fine, axis).all()):
                matrix = _rotation(axis, affine.degrees * signed[axis]) @ matrix
            turns[n] = (matrix * spacing / spacing[:, None]) @ turns[n]
            shifts[n] = affine.translate * size * signed[4:] * is_fine
    if elastic := draws.step(kinds.Elastic):
        side = elastic.cells + 1
        places, numbers = draws.chosen(elastic, 3 * side**3)
        for n, own in zip(places, numbers.T, strict=True):
            grids[n] = (2 * own.reshape(side, side, side, 3) - 1) * (elastic.strength * size / elastic.cells * is_fine)
    return turns, shifts, grids


def _rotation(axis: int, degrees: float) -> np.ndarray:
    matrix, plane = np.eye(3), np.delete(np.arange(3), axis)
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    matrix[np.ix_(plane, plane)] = [[cos, -sin], [sin, cos]]
    return matrix


def _augment_intensities(draws: RandomDraws, images: np.ndarray) -> None:
    """Changes colour, gamma, blur and noise with the 2-D passes, taking the slices as one tall image or as a batch."""
    count, depth, height, width, channels = images.shape
    if jitter := draws.step(kinds.ColorJitter):
        for image, (bright, sharp) in zip(images, 2 * draws.uniform(jitter, 2).T - 1, strict=True):
            mean, contrast = image.mean(axis=(0, 1, 2), dtype=np.float64), 1 + jitter.contrast * sharp
            image *= np.float32(contrast * (1 + jitter.brightness * bright))
            image += (mean * (1 - contrast) * (1 + jitter.brightness * bright)).astype(np.float32)
    change_gamma(draws, tall := images.reshape(count, depth * height, width, channels))
    if blur := draws.step(kinds.GaussianBlur):
        places, (shares,) = draws.chosen(blur, 1)
        sigmas = blur.sigma[0] + shares * (blur.sigma[1] - blur.sigma[0])
        for n, sigma in zip(places, sigmas, strict=True):
            effects.blur(images[n], np.arange(depth), np.full(depth, sigma))
        effects.blur(images.reshape(count, depth, 1, -1), places, sigmas)
    add_noise(draws, tall)
