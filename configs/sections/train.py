"""The `train` section: the length of the run, the solver and its schedule."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from fusefleet.configs.fields import (
    BelowOne,
    Count,
    CountOrZero,
    Flag,
    Fraction,
    NameAlone,
    NonNegative,
    OneOrMore,
    Positive,
    Section,
    expect,
)
from fusefleet.configs.sections.losses import Loss


class Sgd(Section):
    name: Literal["sgd"] = "sgd"
    lr: NonNegative = 0.1
    momentum: BelowOne = 0.9
    nesterov: Flag = False
    weight_decay: NonNegative = 0.0

    @model_validator(mode="after")
    def _nesterov_has_momentum(self) -> Self:
        if self.nesterov and self.momentum == 0:
            raise ValueError("`nesterov` needs a `momentum` above 0")
        return self


Betas = Annotated[tuple[BelowOne, BelowOne], expect("two numbers from 0 to below 1")]
Eps = Annotated[float, Field(strict=True, ge=1e-30, le=1e30)]  # in float32, a smaller one would be 0


class AdamW(Section):
    name: Literal["adamw"] = "adamw"
    lr: NonNegative = 3e-4
    betas: Betas = (0.9, 0.999)
    eps: Eps = 1e-8
    weight_decay: NonNegative = 0.01


class Adam(Section):
    name: Literal["adam"] = "adam"
    lr: NonNegative = 1e-3
    betas: Betas = (0.9, 0.999)
    eps: Eps = 1e-8
    weight_decay: NonNegative = 0.0


class Muon(Section):
    name: Literal["muon"] = "muon"
    lr: Positive = 0.02
    momentum: BelowOne = 0.95
    nesterov: Flag = True
    weight_decay: NonNegative = 0.1
    ns_steps: Annotated[int, Field(strict=True, ge=1, le=5)] = 5
    adamw_share: NonNegative = 0.15
    betas: Betas = (0.9, 0.99)
    eps: Eps = 1e-8


class Lars(Section):
    name: Literal["lars"] = "lars"
    lr: NonNegative = 1.0
    momentum: BelowOne = 0.9
    weight_decay: NonNegative = 5e-4
    trust_coefficient: Positive = 1e-3
    adapt_vectors: Flag = True


class Lamb(Section):
    name: Literal["lamb"] = "lamb"
    lr: NonNegative = 1e-3
    betas: Betas = (0.9, 0.999)
    eps: Eps = 1e-6
    weight_decay: NonNegative = 0.01
    adapt_vectors: Flag = True


AnyOptimizer = Sgd | AdamW | Adam | Muon | Lars | Lamb
Optimizer = Annotated[AnyOptimizer, Field(discriminator="name"), NameAlone]
Warmup = Annotated[CountOrZero | Literal["auto"], expect("a number of steps, or `auto`")]


class ConstantRate(Section):
    name: Literal["constant"] = "constant"
    warmup_steps: Warmup = 0


class StepDecay(Section):
    name: Literal["step"] = "step"
    warmup_steps: Warmup = 0
    step_size: Count
    gamma: Fraction = 0.1


class MultiStep(Section):
    name: Literal["multistep"] = "multistep"
    warmup_steps: Warmup = 0
    milestones: Annotated[tuple[Count, ...], OneOrMore]
    gamma: Fraction = 0.1


class Poly(Section):
    name: Literal["poly"] = "poly"
    warmup_steps: Warmup = 0
    power: NonNegative = 1.0
    min_lr: NonNegative = 0.0


class Inv(Section):
    name: Literal["inv"] = "inv"
    warmup_steps: Warmup = 0
    gamma: NonNegative = 1e-4
    power: NonNegative = 0.75


class Cosine(Section):
    name: Literal["cosine"] = "cosine"
    warmup_steps: Warmup = 0
    min_lr: NonNegative = 0.0


class OneCycle(Section):
    name: Literal["one_cycle"] = "one_cycle"
    warmup_steps: Warmup = "auto"


Schedule = Annotated[
    ConstantRate | StepDecay | MultiStep | Poly | Inv | Cosine | OneCycle,
    Field(discriminator="name"),
    NameAlone,
]


class EarlyStopping(Section):
    patience: Count  # evaluations in a row without a new best


class Resolution(Section):
    start: Annotated[float, Field(strict=True, ge=0.1, le=1)] = 0.5
    until: Annotated[float, Field(strict=True, gt=0, lt=1)] = 0.7


_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86_400}
_AMOUNT = r"([0-9]{1,9}(?:\.[0-9]+)?) ?(s(?:ec(?:ond)?s?)?|m(?:in(?:ute)?s?)?|h(?:(?:ou)?rs?)?|d(?:ays?)?) ?"


def _seconds(given: Any) -> Any:
    if not (isinstance(given, str) and re.fullmatch(f"(?:{_AMOUNT}){{1,4}}", given.lower())):
        return given
    return sum(float(amount) * _UNITS[unit[0]] for amount, unit in re.findall(_AMOUNT, given.lower()))


Duration = Annotated[
    Annotated[float, Field(strict=True, ge=1, le=1e9)],
    BeforeValidator(_seconds, json_schema_input_type=float | str),
    expect("a time of a second or more, such as 90s, 15m, 1h30m or a number of seconds"),
]
ClassWeights = Annotated[
    Literal["balanced"] | tuple[NonNegative, ...], expect("a number from 0 for each class, or `balanced`")
]
LENGTHS = ("epochs", "steps", "time_budget")


class TrainSpec(Section):
    """Exactly one of the `LENGTHS` is set."""

    epochs: Count | None = None
    steps: Count | None = None
    time_budget: Duration | None = None  # in seconds
    batch_size: Annotated[int, Field(strict=True, ge=1, le=2**20)] = 128
    last_batch: Literal["even", "short"] = "even"
    accumulate: Count = 1
    recompute: Flag | Literal["auto"] = "auto"
    precision: Literal["fp32", "bf16", "auto"] = "fp32"
    optimizer: Optimizer = Sgd()
    schedule: Schedule = Cosine(warmup_steps="auto")
    clip_norm: Positive | None = None
    loss: Loss | None = None  # None: the task's
    label_smoothing: Fraction = 0.0
    class_weights: ClassWeights | None = None
    output_weights: Annotated[tuple[Annotated[NonNegative, Field(le=1e6)], ...], Field(max_length=32)] | None = None
    ema: Annotated[float, Field(strict=True, gt=0, lt=1)] | None = None
    resolution: Resolution | None = None
    eval_every: Count | None = None
    tta: Flag = False
    early_stopping: EarlyStopping | None = None
    log_every: Count = 10
    stats_every: Count | None = None
    reproducible: Flag = False

    @property
    def length(self) -> tuple[float | None, ...]:
        return self.epochs, self.steps, self.time_budget

    @model_validator(mode="before")
    @classmethod
    def _fill_defaults(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        if all(given.get(key) is None for key in LENGTHS):
            given = {**given, "epochs": 10}
        return with_solver(given, Sgd)

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        if self.epochs is not None and self.steps is not None:
            raise ValueError("give either `epochs` or `steps`, not both")
        if self.time_budget and (self.epochs or self.steps):
            raise ValueError("`time_budget` takes the place of `epochs` and `steps`; give only one of them")
        if self.accumulate > self.batch_size:
            raise ValueError(f"`accumulate` splits a batch, so it may be at most the `batch_size` of {self.batch_size}")
        if self.class_weights is not None and not any(self.class_weights):
            raise ValueError("`class_weights` needs a number for each class, and one at least above 0")
        if self.output_weights is not None and not any(self.output_weights[:1]):
            raise ValueError("`output_weights` needs a number for each output, and one above 0 for the first")
        return self


def with_solver(train: dict[str, Any], usual: type[Sgd | AdamW]) -> dict[str, Any]:
    """Fills in the names of an unchecked `train` section's optimizer and schedule. Given keys are kept."""
    optimizer, schedule = train.get("optimizer", {}), train.get("schedule", {})
    if isinstance(schedule, dict) and "name" not in schedule:
        # An optimizer with a name and a rate reads like PyTorch's constructor, so its rate is constant, as there.
        is_plain = isinstance(optimizer, dict) and optimizer.keys() >= {"name", "lr"}
        schedule = ({"name": "constant"} if is_plain else {"name": "cosine", "warmup_steps": "auto"}) | schedule
    if isinstance(optimizer, dict) and "name" not in optimizer:
        # `momentum` can only mean SGD, and `betas` only AdamW.
        kind = next((kind for kind in (usual, Sgd, AdamW) if optimizer.keys() <= kind.model_fields.keys()), usual)
        optimizer = {"name": kind().name} | optimizer
    return train | {"optimizer": optimizer, "schedule": schedule}
