"""The `model` section: the network and its starting weights."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from fusefleet.configs.fields import (
    Flag,
    Fraction,
    LocalPath,
    Positive,
    Section,
    expect,
)
from fusefleet.configs.ops import Layer

MAX_LAYERS = 2000


class BatchNormSpec(Section):
    sync: Annotated[Flag | Literal["auto"], expect("true, false or `auto`")] = "auto"
    momentum: Fraction = 0.1
    eps: Positive = 1e-5


class ModelSpec(Section):
    arch: Literal["resnet20", "resnet18", "resnet34", "resnet50"] | None = None
    layers: Annotated[tuple[Layer, ...], Field(max_length=MAX_LAYERS)] | None = None
    weights: LocalPath | None = None
    batch_norm: BatchNormSpec = BatchNormSpec()

    @model_validator(mode="after")
    def _one_network(self) -> Self:
        if (self.arch is None) == (self.layers is None) or self.layers == ():
            raise ValueError("give either `arch` (a built-in model) or a list of `layers`")
        return self
