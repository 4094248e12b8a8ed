"""The augmentations that change an image once it has the model's size: first its shape, then its values, then holes.

What a sample gets depends on the seed, the epoch and the sample alone.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import TypeVar

import numpy as np

from fusefleet.checkpoints.format import Preprocessing
from fusefleet.configs.sections import augment as kinds
from fusefleet.configs.sections.augment import Augmentation
from fusefleet.trainer.data import effects, pixels
from fusefleet.trainer.data.draws import draw, uniform

Step = TypeVar("Step", bound=Augmentation)

_NO_MASKS = np.zeros((0, 1, 1), np.int32)
_TRIVIAL_MOVES = 6  # TrivialAugment's first choices: none, 2 shears, 2 shifts, a rotation. The rest change colours.


@dataclass(frozen=True)
class RandomDraws:
    """The random numbers of some samples in one epoch."""

    seed: int
    epoch: int
    samples: np.ndarray
    augment: Sequence[Augmentation]

    def step(self, kind: type[Step]) -> Step | None:
        return next((step for step in self.augment if isinstance(step, kind)), None)

    def uniform(self, step: Augmentation, count: int) -> np.ndarray:
        """Uniform numbers [count, N] for this step: `count` for each sample."""
        return uniform(self.seed, step.name, self.epoch, self.samples, count)

    def chosen(self, step: Augmentation, count: int) -> tuple[np.ndarray, np.ndarray]:
        """The indices of the samples that get this step, by its probability `p`, and `count` numbers for each."""
        first, *others = self.uniform(step, 1 + count)
        places = np.flatnonzero(first < getattr(step, "p", 1))
        return places, np.reshape(others, (count, len(first)))[:, places]


def apply(draws: RandomDraws, images: np.ndarray, masks: np.ndarray | None, rule: Preprocessing) -> None:
    """Augments in place. `images` are [N, H, W, C], normalised by `rule`, and may be smaller than its input shape."""
    mean, std, (low, high) = np.array(rule.mean), np.array(rule.std), rule.pixel_range or (0, 1 / rule.scale)
    black, span = (
        ((low * rule.scale - mean) / std).astype(np.float32),
        ((high - low) * rule.scale / std).astype(np.float32),
    )
    if any(
        isinstance(step, kinds.Affine | kinds.Elastic | kinds.Rot90 | kinds.TrivialAugment) for step in draws.augment
    ):
        _warp(draws, images, _NO_MASKS if masks is None else masks, black)
    if trivial := draws.step(kinds.TrivialAugment):
        choice, strength = _trivial(draws, trivial)
        places = np.flatnonzero(choice >= _TRIVIAL_MOVES)
        changes, strength = choice[places] - _TRIVIAL_MOVES, strength[places]
        by_kind = {effects.POSTERISE: 8 - np.rint(6 * abs(strength)), effects.SOLARISE: 1 - abs(strength)}
        amounts = np.select([changes == kind for kind in by_kind], list(by_kind.values()), 1 + 0.99 * strength)
        effects.retouch(images, places, changes, amounts, black, span)
    change_gamma(draws, images)
    if blur := draws.step(kinds.GaussianBlur):
        places, (share,) = draws.chosen(blur, 1)
        effects.blur(images, places, blur.sigma[0] + share * (blur.sigma[1] - blur.sigma[0]))
    add_noise(draws, images)
    for holes in _holes(draws, images.shape[1:3], images.shape[1] / rule.input_shape[1]):
        pixels.blank(images.reshape(len(images), images.shape[1], -1), holes * ((1, images.shape[3]) * 2), 0.0)
        if masks is not None:
            pixels.blank(masks, holes, -1)


def change_gamma(draws: RandomDraws, images: np.ndarray) -> None:
    if gamma := draws.step(kinds.Gamma):
        places, (share,) = draws.chosen(gamma, 1)
        effects.apply_gamma(images, places, log_uniform(gamma.range, share))


def add_noise(draws: RandomDraws, images: np.ndarray) -> None:
    if noise := draws.step(kinds.GaussianNoise):
        places = draws.chosen(noise, 0)[0]
        keys = draw(draws.seed, "noise", draws.epoch, draws.samples[places])
        effects.add_noise(images, places, keys, _normal_quantiles() * np.float32(noise.std))


def _warp(draws: RandomDraws, images: np.ndarray, masks: np.ndarray, black: np.ndarray) -> None:
    """All geometric changes in one pass. A matrix maps an output pixel (y, x, 1), about the centre, to its source."""
    count, size = len(images), np.array(images.shape[1:3])
    matrices, grids = np.tile(np.eye(3), (count, 1, 1)), np.zeros((count, 2, 2, 2), np.float32)
    if turn := draws.step(kinds.Rot90):
        quarters = np.floor(4 * draws.uniform(turn, 1)[0])
        matrices = np.rint(_matrices(90 * (quarters if size[0] == size[1] else quarters // 2 * 2)))
    if affine := draws.step(kinds.Affine):
        places, numbers = draws.chosen(affine, 5)
        angle, lean, *shift = 2 * numbers[1:] - 1
        scale, shift = log_uniform(affine.scale, numbers[0]), affine.translate * size[:, None] * shift
        matrices[places] @= _matrices(
            affine.degrees * angle, scale, (0, np.tan(np.radians(affine.shear * lean))), shift
        )
    if trivial := draws.step(kinds.TrivialAugment):
        choice, strength = _trivial(draws, trivial)
        _, lean_y, lean_x, down, right, angle = (strength * (choice == n) for n in range(_TRIVIAL_MOVES))
        shift = np.rint(np.minimum(size // 2, 32)[:, None] * [down, right])
        matrices @= _matrices(135 * angle, 1, (0.99 * lean_y, 0.99 * lean_x), shift)
    if elastic := draws.step(kinds.Elastic):
        side = elastic.cells + 1
        places, numbers = draws.chosen(elastic, 2 * side * side)
        grids = np.zeros((count, side, side, 2), np.float32)
        grids[places] = (2 * numbers.T.reshape(-1, side, side, 2) - 1) * (elastic.strength * size / elastic.cells)
    places = np.flatnonzero((matrices != np.eye(3)).any(axis=(1, 2)) | grids.any(axis=(1, 2, 3)))
    middle = (size - 1) / 2
    matrices[:, :2, 2] += middle - (matrices[:, :2, :2] * middle).sum(axis=2)
    effects.warp(images, masks, places, matrices[places, :2].astype(np.float32, order="C"), grids[places], black)


def _matrices(
    degrees: np.ndarray,
    scale: np.ndarray | float = 1,
    shear: tuple[np.ndarray | float, np.ndarray | float] = (0, 0),
    shift: Sequence[np.ndarray | float] | np.ndarray = (0, 0),
) -> np.ndarray:
    cos, sin = np.cos(np.radians(degrees)) / scale, np.sin(np.radians(degrees)) / scale
    matrices = np.tile(np.eye(3), (len(degrees), 1, 1))
    matrices[:, 0, 0], matrices[:, 0, 1], matrices[:, 0, 2] = cos - sin * shear[1], cos * shear[0] - sin, shift[0]
    matrices[:, 1, 0], matrices[:, 1, 1], matrices[:, 1, 2] = sin + cos * shear[1], sin * shear[0] + cos, shift[1]
    return matrices


def _trivial(draws: RandomDraws, step: kinds.TrivialAugment) -> tuple[np.ndarray, np.ndarray]:
    """Which of TrivialAugment's 14 changes each sample gets, and its strength from −1 to 1."""
    which, strength = draws.uniform(step, 2)
    return (14 * which).astype(np.int64), 2 * strength - 1


def _holes(draws: RandomDraws, size: tuple[int, ...], zoom: float) -> list[np.ndarray]:
    """The rectangles that cutout and random erasing blank: for each, int64 [N, 4] of top, left, bottom and right."""
    found = []
    if cutout := draws.step(kinds.Cutout):
        side = max(round(cutout.size * zoom) if cutout.size else min(size) // 2, 1)
        corners = (draws.uniform(cutout, 2).T * size).astype(np.int64) - side // 2
        found.append(np.ascontiguousarray(np.clip(np.hstack([corners, corners + side]), 0, size * 2)))
    if erasing := draws.step(kinds.RandomErasing):
        places, (for_area, for_ratio, *for_place) = draws.chosen(erasing, 4)
        area = (erasing.scale[0] + for_area * (erasing.scale[1] - erasing.scale[0])) * size[0] * size[1]
        ratio = log_uniform(erasing.ratio, for_ratio)
        sides = np.minimum(np.rint(np.sqrt(np.column_stack([area / ratio, area * ratio]))), size)
        corners = np.floor(np.transpose(for_place) * (size - sides + 1))
        found.append(holes := np.zeros((len(draws.samples), 4), np.int64))
        holes[places] = np.hstack([corners, corners + sides])
    return found


def log_uniform(bounds: tuple[float, float], share: np.ndarray) -> np.ndarray:
    """Maps `share` in 0..1 to a value between the bounds, on a logarithmic scale."""
    return bounds[0] * (bounds[1] / bounds[0]) ** share


@functools.cache
def _normal_quantiles() -> np.ndarray:
    return np.array([NormalDist().inv_cdf((n + 0.5) / 4096) for n in range(4096)], np.float32)
