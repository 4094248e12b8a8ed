"""The checkpoint that an argument names, and the changes to how its data is read."""

import os
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fusefleet.configs.errors import InputError

if TYPE_CHECKING:
    from fusefleet.checkpoints.format import Checkpoint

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


def data_keys(model: "Checkpoint", overrides: list[str] | None) -> dict[str, Any]:
    """What `--set` says of how other data is read, as checked values of `data`'s keys."""
    from fusefleet.cli.specs.overrides import apply, checked

    document: dict[str, Any] = {"model": {"arch": "unet"}, "data": {"path": ".", "task": model.spec.data.task}}
    for key in apply(document, overrides):
        if key.split(".")[:2] not in [["data", name] for name in READING_KEYS]:
            raise InputError(f"--set {key}: only these keys of `data` say how it is read: {', '.join(READING_KEYS)}")
    data = checked(document, None).data
    return {key: getattr(data, key) for key in READING_KEYS if key in document["data"]}
