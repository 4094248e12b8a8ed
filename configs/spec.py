"""The job spec: every key that a user can set, with its default."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, TypeAdapter, ValidationError, model_validator

from fusefleet.configs.data_paths import resolve_path
from fusefleet.configs.document import PATHS, explain, parse_document, read_document
from fusefleet.configs.errors import InputError, Mistake
from fusefleet.configs.fields import Section, Text
from fusefleet.configs.inheriting import inherit
from fusefleet.configs.recipes.planned import with_planned_defaults
from fusefleet.configs.sections.comms import CommsSpec
from fusefleet.configs.sections.data import DataSpec
from fusefleet.configs.sections.fleet import FleetSpec
from fusefleet.configs.sections.losses import AnyLoss, Loss
from fusefleet.configs.sections.model import PLANNED_ARCHS, ModelSpec, is_reference
from fusefleet.configs.sections.safety import CheckpointSpec, GuardSpec
from fusefleet.configs.sections.train import AdamW, Muon, TrainSpec, with_solver
from fusefleet.configs.tasks import TASKS
from fusefleet.configs.yaml12 import to_yaml

_LOSSES: TypeAdapter[AnyLoss] = TypeAdapter(Loss)


class JobSpec(Section):
    name: Annotated[Text, Field(max_length=200)] = "job"
    seed: Annotated[int, Field(strict=True, ge=0, lt=2**63)] = 0
    model: ModelSpec
    data: DataSpec
    train: TrainSpec = TrainSpec.model_validate({})
    fleet: FleetSpec = FleetSpec()
    comms: CommsSpec = CommsSpec()
    guard: GuardSpec = GuardSpec()
    checkpoint: CheckpointSpec = CheckpointSpec()

    @property
    def loss(self) -> AnyLoss:
        return self.train.loss or _LOSSES.validate_python(self.data.kind.losses[0])

    @model_validator(mode="before")
    @classmethod
    def _default_to_adamw_for_fine_tuning(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        train = given.get("train", {})
        if (_key(given, "model", "weights") or _key(given, "model", "file")) and isinstance(train, dict):
            return {**given, "train": with_solver(train, AdamW)}
        return given

    @model_validator(mode="before")
    @classmethod
    def _default_best_by_to_task_score(cls, given: Any) -> Any:
        if isinstance(given, dict) and (kind := TASKS.get(str(_key(given, "data", "task")))):
            checkpoint = given.get("checkpoint", {})
            if isinstance(checkpoint, dict):
                return {**given, "checkpoint": {"best_by": kind.scores[0]} | checkpoint}
        return given

    @model_validator(mode="before")
    @classmethod
    def _keep_ordered_batches(cls, given: Any) -> Any:
        """Without shuffling, step k takes the k-th `batch_size` samples, as other frameworks' steps do."""
        if isinstance(given, dict) and _key(given, "data", "shuffle") is False:
            train = given.get("train", {})
            if isinstance(train, dict):
                return {**given, "train": {"last_batch": "short"} | train}
        return given

    @model_validator(mode="before")
    @classmethod
    def _suit_a_planned_model(cls, given: Any) -> Any:
        """pydantic runs this validator before the ones above it."""
        arch = _key(given, "model", "arch") if isinstance(given, dict) else None
        return with_planned_defaults(given, str(arch)) if arch in PLANNED_ARCHS else given

    @model_validator(mode="after")
    def _suits_the_task(self) -> Self:
        kind, loss = self.data.kind, self.loss.name
        for key, value, field in (
            ("checkpoint.best_by", self.checkpoint.best_by, "scores"),
            ("train.loss", loss, "losses"),
        ):
            if value not in (*getattr(kind, field), "loss"):
                tasks = " or ".join(name for name, other in TASKS.items() if value in getattr(other, field))
                own = ", ".join([*getattr(kind, field), *["loss"] * (field == "scores")])
                raise ValueError(f"`{key}: {value}` needs `data.task: {tasks}`; for {kind.name}, choose from {own}")
        if self.train.label_smoothing and loss not in ("cross_entropy", "bce", "dice_ce"):
            raise ValueError(f"`train.label_smoothing` goes with cross_entropy, bce and dice_ce, not with {loss}")
        if self.train.class_weights == "balanced" and kind.is_numeric:
            raise ValueError(
                "amounts have no classes for `train.class_weights: balanced`; try `data.sampling: balanced`"
            )
        if isinstance(self.train.optimizer, Muon) and self.comms.shard_update:
            raise ValueError("muon works on whole tensors, which `comms.shard_update` divides; choose one of the two")
        return self


def _key(given: dict[str, Any], section: str, key: str) -> Any:
    """A key's value in a section that is not yet checked, or None."""
    found = given.get(section)
    return found.get(key) if isinstance(found, dict) else getattr(found, key, None)


def validate_spec(document: object) -> JobSpec:
    """The spec that plain dicts and lists describe."""
    if isinstance(document, dict) and "sweep" in document:
        message = "this makes the spec a search, which is not one job; run it with `fusefleet sweep` or POST /v1/sweeps"
        raise InputError(f"sweep: {message}", [Mistake(path="sweep", message=message)])
    try:
        return JobSpec.model_validate(document)
    except ValidationError as error:
        raise explain(error, document) from None


def parse_spec(text: str | bytes) -> JobSpec:
    """The spec in YAML or JSON text. Its paths stay as they are written."""
    return validate_spec(parse_document(text))


def load_spec(path: str | Path, stored: JobSpec | None = None) -> JobSpec:
    """The spec in a file, with its paths made absolute from that file's folder. A resume inherits from `stored`."""
    try:
        spec = validate_spec(inherit(parse_document(read_document(Path(path))), stored))
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    folder = Path(path).absolute().parent
    return with_paths(spec, {key: resolve_path(given, folder) for key, given in paths_of(spec).items()})


def paths_of(spec: JobSpec) -> dict[str, str]:
    """The files that the spec names, by key. `hf:` and `job:` weights are not files."""
    weights = None if is_reference(spec.model.weights) else spec.model.weights
    return {key: path for key, path in zip(PATHS, (spec.data.path, weights, spec.model.file), strict=True) if path}


def with_paths(spec: JobSpec, paths: Mapping[str, str | None]) -> JobSpec:
    """`spec` with other values for keys such as `data.path`."""
    for key, path in paths.items():
        section, name = key.split(".")
        spec = spec.model_copy(update={section: getattr(spec, section).model_copy(update={name: path})})
    return spec


def dump_spec(spec: JobSpec) -> str:
    """YAML with every default filled in, which `parse_spec` reads back as an equal spec."""
    return to_yaml(spec.model_dump(mode="json", exclude_none=True))
