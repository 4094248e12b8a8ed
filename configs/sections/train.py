"""The `train` section: the length of the run, the solver and its schedule."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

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


AnyOptimizer = Sgd | AdamW | Lars | Lamb
Optimizer = Annotated[AnyOptimizer, Field(discriminator="name"), NameAlone]
Warmup = Annotated[CountOrZero | Literal["auto"], expect("a number of steps, or `auto`")]


class Constant(Section):
    name: Literal["constant"] = "constant"
    warmup_steps: Warmup = 0


class Step(Section):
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
    Constant | Step | MultiStep | Poly | Inv | Cosine | OneCycle,
    Field(discriminator="name"),
    NameAlone,
]


class EarlyStopping(Section):
    patience: Count  # evaluations in a row without a new best


class TrainSpec(Section):
    """Exactly one of `epochs` and `steps` is set."""

    epochs: Count | None = None
    steps: Count | None = None
    batch_size: Annotated[int, Field(strict=True, ge=1, le=2**20)] = 128
    last_batch: Literal["even", "short"] = "even"
    accumulate: Count = 1
    precision: Literal["fp32", "bf16", "auto"] = "fp32"
    optimizer: Optimizer = Sgd()
    schedule: Schedule = Cosine(warmup_steps="auto")
    clip_norm: Positive | None = None
    label_smoothing: Fraction = 0.0
    class_weights: tuple[NonNegative, ...] | None = None
    output_weights: Annotated[tuple[Annotated[NonNegative, Field(le=1e6)], ...], Field(max_length=32)] | None = None
    early_stopping: EarlyStopping | None = None
    log_every: Count = 10
    stats_every: Count | None = None
    reproducible: Flag = False

    @model_validator(mode="before")
    @classmethod
    def _fill_defaults(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        if given.get("epochs") is None and given.get("steps") is None:
            given = {**given, "epochs": 10}
        return with_solver(given, Sgd)

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        if self.epochs is not None and self.steps is not None:
            raise ValueError("give either `epochs` or `steps`, not both")
        if self.accumulate > self.batch_size:
            raise ValueError(f"`accumulate` splits a batch, so it may be at most the `batch_size` of {self.batch_size}")
        if self.class_weights is not None and not any(self.class_weights):
            raise ValueError("`class_weights` needs a number for each class, and one at least above 0")
        if self.output_weights is not None and not any(self.output_weights[:1]):
            raise ValueError("`output_weights` needs a number for each output, and one above 0 for the first")
        return self


def with_solver(train: dict[str, Any], usual: type[Sgd | AdamW]) -> dict[str, Any]:
    """A section that is not yet checked, with its optimizer and its schedule named. The keys that it gives stay."""
    optimizer, schedule = train.get("optimizer", {}), train.get("schedule", {})
    if isinstance(schedule, dict) and "name" not in schedule:
        # A name and a rate are a whole solver as PyTorch's constructors take it, and there the rate is constant.
        is_plain = isinstance(optimizer, dict) and optimizer.keys() >= {"name", "lr"}
        schedule = ({"name": "constant"} if is_plain else {"name": "cosine", "warmup_steps": "auto"}) | schedule
    if isinstance(optimizer, dict) and "name" not in optimizer:
        # `momentum` can only mean SGD, and `betas` only AdamW.
        kind = next((kind for kind in (usual, Sgd, AdamW) if optimizer.keys() <= kind.model_fields.keys()), usual)
        optimizer = {"name": kind().name} | optimizer
    return train | {"optimizer": optimizer, "schedule": schedule}
