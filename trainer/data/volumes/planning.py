"""The spacing, the patch and the normalisation that suit a set of scans.

The rules are nnU-Net's (Isensee et al., Nature Methods 2021), with a patch that is sized for a CPU.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fusefleet.checkpoints.format import Preprocessing
from fusefleet.configs.errors import InputError
from fusefleet.configs.planned_models import first_filters, fitting_size
from fusefleet.configs.sections.data import DataSpec
from fusefleet.system.topology import read_memory
from fusefleet.trainer.data.volumes.scan import Scan
from fusefleet.trainer.data.volumes.survey import ScanFacts

ANISOTROPY = 3  # from this ratio of spacings on, a scan is a stack of thick slices
_MAX_PATCH, _MAX_WHOLE = 96**3, 64**3  # voxels; with more, a CPU takes too few steps
_MAPS = 14  # a training step keeps about this many feature maps of the first level's size
_AIR, _TISSUE = (-3100, -900), 100  # Hounsfield units; scanners pad with -2048 or -3024
_PERCENTILES = (0.5, 99.5)


def plan_spacing(scans: Sequence[Scan]) -> tuple[float, ...] | None:
    """The scans' median spacing. An axis of few, thick slices gets a finer one, since resampling those loses most."""
    if not (placed := [scan for scan in scans if scan.spacing]):
        return None
    spacings = np.array([scan.spacing for scan in placed])
    target, size = np.median(spacings, axis=0), np.median([scan.shape for scan in placed], axis=0)
    coarse = int(target.argmax())
    others = np.delete(target, coarse).max()
    if target[coarse] > ANISOTROPY * others and ANISOTROPY * size[coarse] < np.delete(size, coarse).min():
        target[coarse] = max(np.percentile(spacings[:, coarse], 10), others)
    return tuple(float(f"{step:.6g}") for step in target)


def usual_size(scans: Sequence[Scan], spacing: Sequence[float] | None) -> np.ndarray:
    """The scans' median size, once they are resampled to `spacing`."""
    sizes = [
        np.multiply(scan.shape, np.divide(scan.spacing, spacing) if spacing and scan.spacing else 1) for scan in scans
    ]
    return np.maximum(np.rint(np.median(sizes, axis=0)), 1)


def voxels_in_memory(channels: int, classes: int) -> int:
    """How many voxels a batch may have on this host. It is a power of two, so that hosts of similar memory agree."""
    each = 4 * (_MAPS * first_filters(classes) + 2 * channels + 4 * classes)
    return 1 << int(math.log2(read_memory() / 3 / each))


def plan_patch(scans: Sequence[Scan], spacing: Sequence[float] | None, classes: int) -> tuple[int, ...]:
    """The patch size: the median scan's, cut down along its longest axis in mm until two patches fit in memory."""
    size, steps = usual_size(scans, spacing), np.array(spacing or (1, 1, 1))
    most = min(_MAX_PATCH, voxels_in_memory(scans[0].channels, classes) // 2)
    while math.prod(patch := fitting_size(size.astype(int).tolist(), steps.tolist())) > most:
        longest = int(np.argmax(size * steps * (size > 1)))
        size[longest] -= 1 + size[longest] // 64
    return tuple(patch)


def plan_whole(scans: Sequence[Scan]) -> tuple[int, ...]:
    """The size to which volumes with one label each are resized: their usual one, if that is small enough."""
    size, steps = usual_size(scans, None), np.array(plan_spacing(scans) or (1, 1, 1))
    while size.prod() > _MAX_WHOLE:
        finest = int(np.argmin(np.where(size > 8, steps, np.inf)))
        smaller = max((size[finest] - 1) * 0.9 // 8 * 8, 8)
        steps[finest], size[finest] = steps[finest] * size[finest] / smaller, smaller
    return tuple(map(int, size))


def plan_normalisation(
    scans: Sequence[Scan], facts: Sequence[ScanFacts], modalities: Sequence[str], per_pixel: bool
) -> str | tuple[str, ...]:
    """CT has one scale for all scans. MRI and microscopy have none, so each scan is measured by itself.

    In classification, a volume's brightness may be what tells its class, so all scans share one normalisation.
    """
    ways = []
    for channel in range(scans[0].channels):
        has_air = [_AIR[0] <= one.low[channel] <= _AIR[1] and one.high[channel] > _TISSUE for one in facts]
        is_ct = modalities[channel].upper() == "CT" if modalities else scans[0].is_ct or np.mean(has_air) > 0.8
        ways.append("ct" if is_ct else "zscore" if per_pixel else "dataset")
    return ways[0] if len(set(ways)) == 1 else tuple(ways)


def volume_rule(
    data: DataSpec, channels: int, facts: Sequence[ScanFacts], origin: Preprocessing | None
) -> Preprocessing:
    """The preprocessing that `data`'s plan asks for. If `origin` normalised the same way, its statistics are kept."""
    assert data.image_size and data.normalise
    ways = _for_each("normalise", (data.normalise,) if isinstance(data.normalise, str) else data.normalise, channels)
    clip, mean, std = zip(*(_statistics(facts, channel, way) for channel, way in enumerate(ways)), strict=True)
    if origin and origin.normalise == ways:
        clip, mean, std = origin.clip, origin.mean, origin.std
    rule = Preprocessing(input_shape=(channels, *data.image_size), scale=1, mean=mean, std=std)
    return replace(
        rule,
        mean=_for_each("mean", data.mean or mean, channels),
        std=_for_each("std", data.std or std, channels),
        resize="none" if data.per_pixel else "whole",
        spacing=(data.spacing or ()) if data.per_pixel else (),
        normalise=ways,
        clip=clip,
    )


def _statistics(facts: Sequence[ScanFacts], channel: int, way: str) -> tuple[tuple[float, ...], float, float]:
    """The bounds to clip to, and the mean and the deviation after that."""
    if way == "zscore":
        return (), 0.0, 1.0
    means, stds = np.array([(one.mean[channel], one.std[channel]) for one in facts]).T
    mean, std = float(means.mean()), float(np.sqrt(np.mean(stds**2) + means.var())) or 1.0
    if way == "dataset":
        return (), mean, std
    labelled = np.array([voxel[channel] for one in facts for voxel in one.intensities])
    low, high = np.percentile(labelled, _PERCENTILES).tolist() if len(labelled) else (0, 0)
    if low == high:  # clipping would make the channel constant
        return (min(one.low[channel] for one in facts), max(one.high[channel] for one in facts)), mean, std
    return (low, high), float(labelled.mean()), float(labelled.std())


def _for_each(key: str, given: tuple, channels: int) -> tuple:
    if len(given) not in (1, channels):
        raise InputError(f"data.{key}: give one value, or one for each of the {channels} channels")
    return given * (channels // len(given))
