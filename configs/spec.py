"""The job spec: every key that a user can set, with its default."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, ValidationError, model_validator

from fusefleet.configs.document import explain, parse_document, read_document, to_yaml
from fusefleet.configs.errors import InputError
from fusefleet.configs.fields import (
    Section,
    Text,
)
from fusefleet.configs.sections.data import DataSpec
from fusefleet.configs.sections.fleet import FleetSpec
from fusefleet.configs.sections.model import ModelSpec
from fusefleet.configs.sections.safety import CheckpointSpec, GuardSpec
from fusefleet.configs.sections.train import AdamW, Cosine, TrainSpec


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
            defaults = {"optimizer": AdamW(), "schedule": Cosine(warmup_steps="auto")}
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
