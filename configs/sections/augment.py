"""The augmentations that `data.augment` can name."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from fusefleet.configs.fields import CountOrAuto, Flag, Fraction, Margin, NameAlone, Pixels, Section


def _rising(bounds: tuple[float, float]) -> tuple[float, float]:
    if bounds[0] > bounds[1]:
        raise ValueError("give the smaller number first")
    return bounds


_Area = Annotated[float, Field(strict=True, gt=0, le=1)]
_Ratio = Annotated[float, Field(strict=True, ge=0.01, le=100)]
_Sigma = Annotated[float, Field(strict=True, ge=0.01, le=16)]


class Flip(Section):
    """Mirror left to right (`flip`), top to bottom (`vflip`) or along a volume's depth (`dflip`), half of the time."""

    name: Literal["flip", "vflip", "dflip"] = "flip"
    alternate: Flag = False


class PadCrop(Section):
    """Pad each side with black, then crop back to size at a random place."""

    name: Literal["pad_crop"] = "pad_crop"
    padding: Margin = 4


class RandomCrop(Section):
    """Take a patch of `image_size` from a random place, at the image's full resolution."""

    name: Literal["random_crop"] = "random_crop"
    patches: CountOrAuto = "auto"


class RandomResizedCrop(Section):
    """Take a box of random area and shape, and resize it to `image_size`."""

    name: Literal["random_resized_crop"] = "random_resized_crop"
    scale: Annotated[tuple[_Area, _Area], AfterValidator(_rising)] = (0.08, 1.0)
    ratio: Annotated[tuple[_Ratio, _Ratio], AfterValidator(_rising)] = (3 / 4, 4 / 3)
    stretch: Flag = True


class ColorJitter(Section):
    """Scale the first three by factors within 1 ± their value, and turn the hue by up to ± that part of a circle."""

    name: Literal["color_jitter"] = "color_jitter"
    brightness: Fraction = 0.4
    contrast: Fraction = 0.4
    saturation: Fraction = 0.4
    hue: Annotated[float, Field(strict=True, ge=0, le=0.5)] = 0.0


class Cutout(Section):
    """Blank a square around a random pixel."""

    name: Literal["cutout"] = "cutout"
    size: Pixels | None = None  # by default, half of the shorter side


class Mixup(Section):
    """Blend with another sample, labels too, by a share drawn from Beta(alpha, alpha)."""

    name: Literal["mixup"] = "mixup"
    alpha: Annotated[float, Field(strict=True, ge=0.01, le=100)] = 0.2


class CutMix(Section):
    """Paste in a box of another sample, whose area is drawn from Beta(alpha, alpha). Its label gets that share."""

    name: Literal["cutmix"] = "cutmix"
    alpha: Annotated[float, Field(strict=True, ge=0.01, le=100)] = 1.0
    p: Fraction = 0.5


class Affine(Section):
    """Turn, scale, shear and shift about the middle."""

    name: Literal["affine"] = "affine"
    degrees: Annotated[float, Field(strict=True, ge=0, le=180)] = 15.0
    scale: Annotated[tuple[_Ratio, _Ratio], AfterValidator(_rising)] = (0.85, 1.15)
    shear: Annotated[float, Field(strict=True, ge=0, le=60)] = 0.0
    translate: Fraction = 0.05
    p: Fraction = 1.0


class Elastic(Section):
    """Bend smoothly, by moving the points of a coarse grid at random."""

    name: Literal["elastic"] = "elastic"
    cells: Annotated[int, Field(strict=True, ge=1, le=64)] = 4
    strength: Fraction = 0.3
    p: Fraction = 0.5


class Rot90(Section):
    """Turn by a random number of quarter turns; by half turns, if the input is not square."""

    name: Literal["rot90"] = "rot90"


class TrivialAugment(Section):
    """One of the 14 changes of torchvision's `TrivialAugmentWide`, at a random strength."""

    name: Literal["trivial_augment"] = "trivial_augment"


class RandomErasing(Section):
    """Blank a box of random area and shape."""

    name: Literal["random_erasing"] = "random_erasing"
    scale: Annotated[tuple[_Area, _Area], AfterValidator(_rising)] = (0.02, 0.33)
    ratio: Annotated[tuple[_Ratio, _Ratio], AfterValidator(_rising)] = (0.3, 3.3)
    p: Fraction = 0.5


class GaussianNoise(Section):
    """Add noise to each value."""

    name: Literal["gaussian_noise"] = "gaussian_noise"
    std: Annotated[float, Field(strict=True, gt=0, le=100)] = 0.1
    p: Fraction = 0.5


class GaussianBlur(Section):
    """Blur by a random amount."""

    name: Literal["gaussian_blur"] = "gaussian_blur"
    sigma: Annotated[tuple[_Sigma, _Sigma], AfterValidator(_rising)] = (0.1, 2.0)
    p: Fraction = 0.5


class Gamma(Section):
    """Raise the values to a random power, keeping the image's darkest and brightest."""

    name: Literal["gamma"] = "gamma"
    range: Annotated[tuple[_Ratio, _Ratio], AfterValidator(_rising)] = (0.7, 1.5)
    p: Fraction = 0.5


Augmentation = Annotated[
    Flip
    | PadCrop
    | RandomCrop
    | RandomResizedCrop
    | Affine
    | Elastic
    | Rot90
    | TrivialAugment
    | ColorJitter
    | Gamma
    | GaussianBlur
    | GaussianNoise
    | Cutout
    | RandomErasing
    | Mixup
    | CutMix,
    Field(discriminator="name"),
    NameAlone,
]
