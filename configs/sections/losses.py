"""The losses that `train.loss` can name."""

from typing import Annotated, Literal

from pydantic import Field

from fusefleet.configs.fields import Flag, Fraction, NameAlone, NonNegative, OneOrMore, Positive, Section, expect

_Weight = Annotated[NonNegative, Field(le=1e9)]


class CrossEntropy(Section):
    name: Literal["cross_entropy"] = "cross_entropy"


class Bce(Section):
    name: Literal["bce"] = "bce"
    pos_weight: (
        Annotated[
            Literal["balanced"] | Annotated[tuple[_Weight, ...], Field(min_length=1), OneOrMore],
            expect("a number from 0, one for each output, or `balanced`"),
        ]
        | None
    ) = None


class Focal(Section):
    name: Literal["focal"] = "focal"
    gamma: Annotated[NonNegative, Field(le=100)] = 2.0
    alpha: Fraction | None = None


class Dice(Section):
    name: Literal["dice", "dice_ce"] = "dice"
    background: Flag = True


class Distance(Section):
    name: Literal["mse", "l1"] = "mse"


class Huber(Section):
    name: Literal["huber"] = "huber"
    delta: Annotated[Positive, Field(le=1e9)] = 1.0


AnyLoss = CrossEntropy | Bce | Focal | Dice | Distance | Huber
Loss = Annotated[AnyLoss, Field(discriminator="name"), NameAlone]
