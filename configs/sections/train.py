"""The `train` section: the length of the run, the solver and its schedule."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from fusefleet.configs.fields import (
    Count,
    CountOrZero,
    Flag,
    Fraction,
    NameAlone,
    NonNegative,
    OneOrMore,
    Section,
    expect,
)


class Sgd(Section):
    name: Literal["sgd"] = "sgd"
    lr: NonNegative = 0.1
    momentum: Annotated[float, Field(strict=True, ge=0, lt=1)] = 0.9
    nesterov: Flag = False
    weight_decay: NonNegative = 0.0

    @model_validator(mode="after")
    def _nesterov_has_momentum(self) -> Self:
        if self.nesterov and self.momentum == 0:
            raise ValueError("`nesterov` needs a `momentum` above 0")
        return self


Warmup = Annotated[CountOrZero | Literal["auto"], expect("a number of steps, or `auto`")]


class Constant(Section):
    name: Literal["constant"] = "constant"
    warmup_steps: Warmup = 0


class MultiStep(Section):
    name: Literal["multistep"] = "multistep"
    warmup_steps: Warmup = 0
    milestones: Annotated[tuple[Count, ...], OneOrMore]
    gamma: Fraction = 0.1


class Cosine(Section):
    name: Literal["cosine"] = "cosine"
    warmup_steps: Warmup = 0
    min_lr: NonNegative = 0.0


class OneCycle(Section):
    name: Literal["one_cycle"] = "one_cycle"
    warmup_steps: Warmup = "auto"


def _constant_unless_named(given: Any) -> Any:
    return {"name": "constant", **given} if isinstance(given, dict) else given


Schedule = Annotated[
    Constant | MultiStep | Cosine | OneCycle,
    Field(discriminator="name"),
    BeforeValidator(_constant_unless_named),
    NameAlone,
]


class TrainSpec(Section):
    """Exactly one of `epochs` and `steps` is set."""

    epochs: Count | None = None
    steps: Count | None = None
    batch_size: Annotated[int, Field(strict=True, ge=1, le=2**20)] = 128
    precision: Literal["fp32", "bf16", "auto"] = "fp32"
    optimizer: Annotated[Sgd, NameAlone] = Sgd()
    schedule: Schedule = Constant()
    log_every: Count = 10
    reproducible: Flag = False

    @model_validator(mode="before")
    @classmethod
    def _fill_defaults(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        if given.get("epochs") is None and given.get("steps") is None:
            given = {**given, "epochs": 10}
        if "optimizer" not in given:  # the shortest spec should train well
            given = {"schedule": Cosine(warmup_steps="auto"), **given}
        return given

    @model_validator(mode="after")
    def _one_length(self) -> Self:
        if self.epochs is not None and self.steps is not None:
            raise ValueError("give either `epochs` or `steps`, not both")
        return self
