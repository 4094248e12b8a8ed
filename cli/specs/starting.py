"""The spec that `--data` stands for."""

from pathlib import Path

from fusefleet.cli.specs.overrides import Document, patch, value_at
from fusefleet.configs.models import AIRNETS
from fusefleet.configs.recipes.starter import job_name, starter_spec
from fusefleet.configs.tasks import WITH_MASKS


def first_document(
    data: Path, arch: str | None, weights: str | None, overrides: list[str] | None, *, remote: bool
) -> tuple[Document, list[str]]:
    """The spec before its `overrides`, and the reasons for what was chosen in it."""
    (found, task), said = find_data_as_said(data, overrides), patch(overrides)
    arch, weights = (flag or _text_at(said, f"model.{key}") for key, flag in (("arch", arch), ("weights", weights)))
    if weights or arch not in (None, *AIRNETS) or value_at(said, "model.file") or value_at(said, "model.layers"):
        return starter_spec(found, arch, weights, task) | {"name": job_name(data)}, []
    from fusefleet.trainer.inspection.choosing import choose

    choice = choose(found, task, said, arch=arch, local=not remote)
    return choice.spec | {"name": job_name(data)}, choice.lines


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
