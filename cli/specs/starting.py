"""The spec that `--data` stands for."""

from contextlib import suppress
from pathlib import Path

from fusefleet.cli.specs.overrides import patch
from fusefleet.configs.errors import InputError
from fusefleet.configs.models import AIRNETS
from fusefleet.configs.overrides import Document, value_at
from fusefleet.configs.recipes.planned import SOLVER, defaults_for
from fusefleet.configs.recipes.starter import job_name, network_named, starter_spec
from fusefleet.configs.sections.data import DataSpec
from fusefleet.configs.sections.model import PLANNED_ARCHS
from fusefleet.configs.tasks import WITH_MASKS


def first_document(
    data: Path, arch: str | None, weights: str | None, overrides: list[str] | None, *, remote: bool
) -> tuple[Document, list[str]]:
    """The spec before its `overrides`, and the reasons for what was chosen in it."""
    (found, task), said = find_data_as_said(data, overrides), patch(overrides)
    arch, weights = (flag or _text_at(said, f"model.{key}") for key, flag in (("arch", arch), ("weights", weights)))
    task = WITH_MASKS if arch in ("unet2d", "unet3d") and not value_at(said, "data.task") else task
    if (
        weights
        or arch not in (None, *AIRNETS, *PLANNED_ARCHS)
        or value_at(said, "model.file")
        or value_at(said, "model.layers")
    ):
        return _for_named_model(found, arch, weights, task, said) | {"name": job_name(data)}, []
    from fusefleet.trainer.inspection.choosing import choose

    choice = choose(found, task, said, arch=arch, local=not remote)
    return choice.spec | {"name": job_name(data)}, choice.lines


def _for_named_model(data: Path, arch: str | None, weights: str | None, task: str, said: Document) -> Document:
    """Volumes take neither the crops of images nor their batches. Their job plans what is left open."""
    from fusefleet.trainer.data.volumes.finding import holds_volumes

    keys = {key: value for key in ("volumes", "pages") if (value := value_at(said, f"data.{key}")) is not None}
    model = _planned_model_of(weights, arch) or network_named(arch)
    is_planned = model.get("arch") in PLANNED_ARCHS
    if not (is_planned or holds_volumes(data, DataSpec(path=str(data)).model_copy(update=keys))):
        return starter_spec(data, arch, weights, task)
    usual = "unet3d" if task == WITH_MASKS else "resnet3d"
    ours = defaults_for(model["arch"] if is_planned else usual)
    train = {key: value for key, value in ours["train"].items() if key not in SOLVER}  # weights are fine-tuned gently
    model = (model if arch or is_planned else {"arch": usual}) | {"weights": weights}
    return ours | {"model": model, "data": {"path": str(data), "task": task} | ours.get("data", {}), "train": train}


def _planned_model_of(weights: str | None, arch: str | None) -> Document | None:
    """A checkpoint of a planned model fits only the levels that it has."""
    if not (weights and weights.endswith(".h5")):
        return None
    from fusefleet.checkpoints.format import read_spec

    with suppress(InputError):
        model = read_spec(Path(weights)).model
        if model.arch in PLANNED_ARCHS and arch in (None, model.arch):
            return model.model_dump(mode="json", include={"arch", "levels"}, exclude_none=True)
    return None


def find_data_as_said(path: Path, overrides: list[str] | None) -> tuple[Path, str]:
    """The path and the task: as `--set` says, or else as the data looks."""
    from fusefleet.trainer.data.starting import find_data

    said = patch(overrides).get("data")
    said = said if isinstance(said, dict) else {}
    found, task = find_data(path)
    task = WITH_MASKS if said.keys() & {"masks", "mask_values"} else task
    return path if said.keys() & {"layout", "masks"} else found, said.get("task") or task


def _text_at(document: Document, key: str) -> str | None:
    return value if isinstance(value := value_at(document, key), str) else None
