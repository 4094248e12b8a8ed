"""The job spec: every key that a user can set, with its default."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, ValidationError, model_validator

from fusefleet.configs.document import explain, parse_document, read_document, to_yaml
from fusefleet.configs.errors import InputError
from fusefleet.configs.fields import (
    Count,
    CountOrAuto,
    CountOrZero,
    Flag,
    Fraction,
    Margin,
    NameAlone,
    NonNegative,
    Number,
    OneOrMore,
    Positive,
    Section,
    Size,
    Text,
    expect,
)
from fusefleet.configs.ops import Layer

MAX_LAYERS = 2000
MAX_CLASSES = 100_000
FINE_TUNING_LR = 0.01


def _not_a_url(path: str) -> str:
    if re.match(r"\w+://|hf:|job:", path):
        raise ValueError("only a local path will do; download it first")
    return path


LocalPath = Annotated[Text, AfterValidator(_not_a_url)]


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


class Flip(Section):
    """Mirror left to right, half of the time."""

    name: Literal["flip"] = "flip"


class PadCrop(Section):
    """Pad each side with black, then crop back to size at a random place."""

    name: Literal["pad_crop"] = "pad_crop"
    padding: Margin = 4


Augmentation = Annotated[Flip | PadCrop, Field(discriminator="name"), NameAlone]


class DataSpec(Section):
    """What is left as None comes from the data."""

    path: LocalPath | None = None
    builtin: Literal["fashion-mnist-sample", "fashion-mnist", "synthetic"] | None = None
    samples: Count | None = None
    image_size: Size | None = None
    classes: Annotated[int, Field(strict=True, ge=1, le=MAX_CLASSES)] | None = None
    val_fraction: Annotated[float, Field(strict=True, ge=0, lt=1)] = 0.1
    shuffle: Flag = True
    augment: Annotated[tuple[Augmentation, ...], OneOrMore] = ()
    mean: Annotated[tuple[Number, ...], OneOrMore] | None = None
    std: Annotated[tuple[Positive, ...], OneOrMore] | None = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if (self.path is None) == (self.builtin is None):
            raise ValueError("give either `path` (your own data) or `builtin`")
        if self.samples is not None and self.builtin != "synthetic":
            raise ValueError("`samples` goes only with `builtin: synthetic`")
        if len({step.name for step in self.augment}) < len(self.augment):
            raise ValueError("`augment` may name each augmentation only once")
        return self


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


class FleetSpec(Section):
    launcher: Literal["mpirun"] = "mpirun"
    ranks: CountOrAuto = "auto"
    threads: CountOrAuto = "auto"


class GuardSpec(Section):
    on_blowup: Literal["fail"] = "fail"


class CheckpointSpec(Section):
    every_minutes: Positive = 15.0
    every_steps: Count | None = None
    keep_last: Count = 3
    best_by: Literal["accuracy", "loss"] = "accuracy"


class JobSpec(Section):
    name: Annotated[Text, Field(max_length=200)] = "job"
    seed: Annotated[int, Field(strict=True, ge=0, lt=2**63)] = 0
    model: ModelSpec
    data: DataSpec
    train: TrainSpec = TrainSpec.model_validate({})
    fleet: FleetSpec = FleetSpec()
    guard: GuardSpec = GuardSpec()
    checkpoint: CheckpointSpec = CheckpointSpec()

    @model_validator(mode="before")
    @classmethod
    def _fine_tune_gently(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        model, train = given.get("model"), given.get("train", {})
        weights = model.get("weights") if isinstance(model, dict) else getattr(model, "weights", None)
        if weights and isinstance(train, dict) and "optimizer" not in train:
            defaults = {"optimizer": Sgd(lr=FINE_TUNING_LR), "schedule": Cosine(warmup_steps="auto")}
            return {**given, "train": defaults | train}
        return given


def validate_spec(document: object) -> JobSpec:
    """The spec that plain dicts and lists describe."""
    try:
        return JobSpec.model_validate(document)
    except ValidationError as error:
        raise InputError(explain(error, document)) from None


def parse_spec(text: str | bytes) -> JobSpec:
    """The spec in YAML or JSON text. Its paths stay as they are written."""
    return validate_spec(parse_document(text))


def load_spec(path: str | Path) -> JobSpec:
    """The spec in a file, with its paths made absolute from that file's folder."""
    try:
        spec = parse_spec(read_document(Path(path)))
    except InputError as error:
        raise InputError(f"{path}: {error}") from None

    def resolve(given: str | None) -> str | None:
        if given is None:
            return None
        return str(Path.home() / given[2:] if given.startswith("~/") else Path(path).absolute().parent / given)

    return with_paths(spec, data=resolve(spec.data.path), weights=resolve(spec.model.weights))


def with_paths(spec: JobSpec, *, data: str | None, weights: str | None) -> JobSpec:
    """`spec` with the only two paths that it can hold replaced."""
    return spec.model_copy(
        update={
            "data": spec.data.model_copy(update={"path": data}),
            "model": spec.model.model_copy(update={"weights": weights}),
        }
    )


def dump_spec(spec: JobSpec) -> str:
    """YAML with every default filled in, which `parse_spec` reads back as an equal spec."""
    return to_yaml(spec.model_dump(mode="json", exclude_none=True))
