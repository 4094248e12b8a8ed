"""The checkpoint that an argument names, and the changes to how its data is read."""

import os
import tempfile
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fusefleet.configs.errors import InputError

if TYPE_CHECKING:
    from fusefleet.checkpoints.format import CheckpointData

READING_KEYS = (
    *("images", "masks", "layout", "columns", "channels_first"),
    *("mask_values", "mask_format", "pages", "transparency", "pixel_range", "fill_nan"),
)


def load_checkpoint(path: Path, server: str | None) -> "CheckpointData":
    first, *others = load_checkpoints([path], server)
    if others:
        raise InputError(f"{path} holds {1 + len(others)} runs; choose one")
    return first


def load_checkpoints(paths: Sequence[Path], server: str | None) -> list["CheckpointData"]:
    """Each is a file, a folder as `checkpoints_at` takes it, or `job:ID/NAME` on a coordinator."""
    from fusefleet.checkpoints.finding import checkpoints_at
    from fusefleet.checkpoints.format import read_checkpoint

    def load(path: Path) -> list["CheckpointData"]:
        if not _is_job(path):
            return list(map(read_checkpoint, checkpoints_at(path)))
        from fusefleet.cli.jobs.connecting import connect

        job_id, _, name = str(path).removeprefix("job:").partition("/")
        with connect(server) as client, tempfile.TemporaryDirectory() as folder:
            return [read_checkpoint(client.download(job_id, name or "best", Path(folder, "model.h5")))]

    return [checkpoint for path in paths for checkpoint in load(path)]


def more_checkpoints(paths: Sequence[Path]) -> int:
    """How many of the first of these arguments are checkpoints too. The last never is."""
    from fusefleet.checkpoints.finding import is_checkpoint

    return len(list(takewhile(lambda path: _is_job(path) or is_checkpoint(path), paths[:-1])))


def _is_job(path: Path) -> bool:
    return str(path).startswith("job:") and not os.path.lexists(path)


def data_keys(model: "CheckpointData", overrides: list[str] | None) -> dict[str, Any]:
    """What `--set` says of how other data is read, as checked values of `data`'s keys."""
    from fusefleet.cli.specs.overrides import apply, checked

    document: dict[str, Any] = {"model": {"arch": "unet"}, "data": {"path": ".", "task": model.spec.data.task}}
    for key in apply(document, overrides):
        if key.split(".")[:2] not in [["data", name] for name in READING_KEYS]:
            raise InputError(f"--set {key}: only these keys of `data` say how it is read: {', '.join(READING_KEYS)}")
    data = checked(document, None).data
    return {key: getattr(data, key) for key in READING_KEYS if key in document["data"]}
