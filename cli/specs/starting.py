"""The spec that `--data` stands for."""

from pathlib import Path

from fusefleet.cli.specs.overrides import Document, patch, value_at
from fusefleet.configs.models import AIRNETS
from fusefleet.configs.recipes.planned import defaults_for
from fusefleet.configs.recipes.starter import job_name, network_named, starter_spec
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
    from fusefleet.configs.sections.data import DataSpec
    from fusefleet.trainer.data.volumes.finding import holds_volumes

    spec, keys = (
        starter_spec(data, arch, weights, task),
        {key: value_at(said, f"data.{key}") for key in ("volumes", "pages")},
    )
    keys["pages"] = keys["pages"] or "auto"
    if not (arch in PLANNED_ARCHS or holds_volumes(data, DataSpec(path=str(data)).model_copy(update=keys))):
        return spec
    per_pixel = task == WITH_MASKS or spec["data"].get("task") == WITH_MASKS
    model = network_named(arch or ("unet3d" if per_pixel else "resnet3d")) | {"weights": weights}
    section = {"path": str(data), "task": WITH_MASKS if per_pixel else task}
    if not per_pixel:
        return {"model": model, "data": section, "train": {"batch_size": 8}}
    ours = defaults_for(arch if arch == "unet2d" else "unet3d")
    train = {key: ours["train"][key] for key in ("batch_size", "loss")}
    return {"model": model, "data": section | ours["data"], "train": train, "checkpoint": ours["checkpoint"]}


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
