"""The `model` section: the network and its starting weights."""

import re
from typing import Annotated, Literal, Self, get_args

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from fusefleet.configs.fields import (
    Count,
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
LIBRARIES = ("timm:", "torchvision:", "smp:")  # prefixes of the models that `fusefleet convert` fetches

Arch = Literal[
    "resnet20", "resnet18", "resnet34", "resnet50", "resnet101", "resnext50_32x4d", "mobilenet_v2", "unet",
    "airnet_s", "airnet_m", "airnet_l",
]  # fmt: skip
PlannedArch = Literal["unet2d", "unet3d", "resnet3d"]  # their layers follow from the data
PLANNED_ARCHS = get_args(PlannedArch)
VOLUME_ARCHS = ("unet3d", "resnet3d")
Patterns = Annotated[tuple[Annotated[Text, Field(max_length=200)], ...], Field(max_length=MAX_LAYERS), OneOrMore]


_HUB = re.compile(r"hf:\w[\w.-]*/\w[\w.-]*(@\w[\w.-]*)?", re.ASCII)
_JOB = re.compile(r"job:[\w-]+/(best|latest|step-\d+)", re.ASCII)


def is_reference(weights: str | None) -> bool:
    """Whether `model.weights` names a model on the Hugging Face Hub or a job's checkpoint, and not a file."""
    return weights is not None and weights.startswith(("hf:", "job:"))


def _file_or_reference(weights: str) -> str:
    if re.match(r"\w+://", weights):
        raise ValueError("a URL will not do; download the file first, or write `hf:OWNER/NAME` for a model on the Hub")
    if is_reference(weights) and not (_HUB.fullmatch(weights) or _JOB.fullmatch(weights)):
        raise ValueError("write `hf:OWNER/NAME`, with `@REVISION` if need be, or `job:ID/` and best, latest or step-N")
    return weights


def _not_from_a_library(arch: object) -> object:
    if isinstance(arch, str) and arch.startswith(LIBRARIES):
        raise ValueError(
            "a spec runs no code; turn this model into a file with `fusefleet convert`, and give `model.file`"
        )
    return arch


class BatchNormSpec(Section):
    sync: Sync = "auto"
    momentum: Fraction = 0.1
    eps: Positive = 1e-5


class Multiplier(Section):
    layers: Patterns
    lr_mult: Multiples | None = None
    decay_mult: Multiples | None = None

    @model_validator(mode="after")
    def _has_layers_and_multiplier(self) -> Self:
        if not self.layers or (self.lr_mult is None and self.decay_mult is None):
            raise ValueError("give some `layers`, and `lr_mult`, `decay_mult` or both")
        return self


class Level(Section):
    filters: Count
    kernel: tuple[Literal[1, 3, 5, 7], ...]
    stride: tuple[Literal[1, 2, 3, 4], ...]


class ModelSpec(Section):
    arch: Annotated[Literal[Arch, PlannedArch], BeforeValidator(_not_from_a_library)] | None = None
    levels: Annotated[tuple[Level, ...], Field(min_length=1, max_length=12)] | None = None
    layers: Annotated[tuple[Layer, ...], Field(max_length=MAX_LAYERS)] | None = None
    file: LocalPath | None = None
    weights: Annotated[Text, AfterValidator(_file_or_reference)] | None = None
    init: Annotated[Init, NameAlone] | None = None  # for every conv and linear layer without its own
    zero_gamma: Flag = False
    freeze: Patterns = ()
    multipliers: Annotated[tuple[Multiplier, ...], Field(max_length=MAX_LAYERS), OneOrMore] = ()
    batch_norm: BatchNormSpec = BatchNormSpec()

    @model_validator(mode="after")
    def _one_network(self) -> Self:
        if [self.arch, self.layers, self.file].count(None) != 2 or self.layers == ():
            raise ValueError("give either `arch` (a built-in model), a list of `layers`, or a converted model's `file`")
        if self.levels:
            axes = 3 if self.arch in VOLUME_ARCHS else 2
            if self.arch not in PLANNED_ARCHS:
                raise ValueError(f"`levels` goes only with one of these as `arch`: {', '.join(PLANNED_ARCHS)}")
            if any(len(sides) != axes for level in self.levels for sides in (level.kernel, level.stride)):
                raise ValueError(f"each kernel and stride in the `levels` of {self.arch} has {axes} numbers")
            if self.arch != "resnet3d" and max(self.levels[0].stride) > 1:
                raise ValueError("the first of a U-Net's `levels` is at the input's own size, so its stride is 1")
        if self.init and self.init.name == "whiten":
            raise ValueError("`init: whiten` is for the first conv alone, so give it in that layer")
        if self.file and (self.init or self.zero_gamma):
            raise ValueError("a `file` brings its own weights, so `init` and `zero_gamma` would do nothing")
        if self.file and self.batch_norm != BatchNormSpec(sync=self.batch_norm.sync):
            raise ValueError("each norm in a `file` has its own momentum and eps; of `batch_norm`, set only `sync`")
        return self
