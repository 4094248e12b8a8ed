"""The checkpoint that an argument names, and the changes to how its data is read."""

import os
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from fusefleet.configs.errors import InputError

if TYPE_CHECKING:
    from fusefleet.checkpoints.format import Checkpoint
    from fusefleet.configs.sections.data import DataSpec

READING_KEYS = (
    *("images", "masks", "layout", "columns", "channels_first"),
    *("mask_values", "mask_format", "pages", "transparency", "pixel_range"),
)


def load_checkpoint(path: Path, server: str | None) -> "Checkpoint":
    """The file itself, the best one in a folder that `fusefleet train` left, or `job:ID/NAME` on a coordinator."""
    from fusefleet.checkpoints.format import read_checkpoint

    if str(path).startswith("job:") and not os.path.lexists(path):
        from fusefleet.cli.jobs.connecting import connect

        job_id, _, name = str(path).removeprefix("job:").partition("/")
        with connect(server) as client, tempfile.TemporaryDirectory() as folder:
            return read_checkpoint(client.download(job_id, name or "best", Path(folder, "model.h5")))
    found = path / "best.h5" if path.is_dir() else path
    if not found.is_file():
        raise InputError(
            f"{found}: no such file; give a checkpoint, the folder that `fusefleet train` wrote, or job:ID/best"
        )
    return read_checkpoint(found)


def data_keys(model: "Checkpoint", overrides: list[str] | None) -> "DataSpec":
    """The model's `data` section, with what `--set` says of other data."""
    from fusefleet.cli.specs.overrides import apply, checked

    if not overrides:
        return model.spec.data
    own = model.spec.data.model_dump(mode="json", exclude_none=True, exclude={"builtin", "samples"})
    document = {"model": {"arch": "unet"}, "data": {"path": "."} | own}
    for key in apply(document, overrides):
        if key.split(".")[:2] not in [["data", name] for name in READING_KEYS]:
            raise InputError(f"--set {key}: only these keys of `data` say how it is read: {', '.join(READING_KEYS)}")
    changed = checked(document, None).data
    return model.spec.data.model_copy(update={key: getattr(changed, key) for key in READING_KEYS})
