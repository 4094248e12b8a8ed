"""The `model` section: the network and its starting weights."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from fusefleet.configs.fields import (
    Flag,
    Fraction,
    LocalPath,
    NameAlone,
    OneOrMore,
    Positive,
    Section,
    Text,
)
from fusefleet.configs.ops import Init, Layer, Multiples, Sync

MAX_LAYERS = 2000

Arch = Literal["resnet20", "resnet18", "resnet34", "resnet50", "resnet101", "resnext50_32x4d", "mobilenet_v2", "unet"]
Patterns = Annotated[tuple[Annotated[Text, Field(max_length=200)], ...], Field(max_length=MAX_LAYERS), OneOrMore]


class BatchNormSpec(Section):
    sync: Sync = "auto"
    momentum: Fraction = 0.1
    eps: Positive = 1e-5


class Multiplier(Section):
    layers: Patterns
    lr_mult: Multiples | None = None
    decay_mult: Multiples | None = None

    @model_validator(mode="after")
    def _says_something(self) -> Self:
        if not self.layers or (self.lr_mult is None and self.decay_mult is None):
            raise ValueError("give some `layers`, and `lr_mult`, `decay_mult` or both")
        return self


class ModelSpec(Section):
    arch: Arch | None = None
    layers: Annotated[tuple[Layer, ...], Field(max_length=MAX_LAYERS)] | None = None
    weights: LocalPath | None = None
    init: Annotated[Init, NameAlone] | None = None  # for every conv and linear layer without its own
    zero_gamma: Flag = False
    freeze: Patterns = ()
    multipliers: Annotated[tuple[Multiplier, ...], Field(max_length=MAX_LAYERS), OneOrMore] = ()
    batch_norm: BatchNormSpec = BatchNormSpec()

    @model_validator(mode="after")
    def _one_network(self) -> Self:
        if (self.arch is None) == (self.layers is None) or self.layers == ():
            raise ValueError("give either `arch` (a built-in model) or a list of `layers`")
        return self
