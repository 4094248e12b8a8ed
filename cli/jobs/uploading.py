"""Sends local data to a coordinator, for `fusefleet upload`, `submit` and `train --server`."""

import copy
import csv
import io
import os
import re
import unicodedata
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, TypeVar

from fusefleet.cli.terminal.progress import ProgressDisplay
from fusefleet.client import ApiError, Client, Dataset
from fusefleet.client.packing import Body
from fusefleet.configs.data_paths import is_table
from fusefleet.configs.document import PATHS
from fusefleet.configs.errors import InputError
from fusefleet.configs.overrides import Document, put, value_at

MANIFEST = "labels.csv"  # its name on the server

T = TypeVar("T")


def with_uploads(client: Client, spec: Document, meter: ProgressDisplay, attempt: Callable[[Document], T]) -> T:
    """Makes the attempt, uploading whichever of the spec's local paths the server says that it cannot read."""
    spec, paths = copy.deepcopy(spec), {key: str(value_at(spec, key)) for key in PATHS}
    local = {key: Path(path) for key, path in paths.items() if os.path.isabs(path) and os.path.exists(path)}
    while True:
        try:
            return attempt(spec)
        except ApiError as error:
            if error.code == "key_reused":  # perhaps by this very command, with uploads in the place of its paths
                keys = [
                    key for key, path in local.items() if _is_there(client, _name(path, pack(path, spec["data"])[0]))
                ]
            else:
                keys = _unreadable(error, local)
            if not keys:
                raise
        for key in keys:
            body, inner = pack(path := local.pop(key), spec["data"])
            if not _is_there(client, name := _name(path, body)):
                send(client, name, body, meter)
                meter.show("checking")
            put(spec, key, name + inner)
            if is_table(path):
                spec["data"] = uploaded_keys(spec["data"])


def _unreadable(error: ApiError, local: Collection[str]) -> list[str]:
    """The keys in `local` whose paths the server cannot read. If the spec has other mistakes, it raises only those."""
    ours = [one for one in error.errors if one.get("code") == "unreachable_path" and one["path"] in local]
    if ours and (others := [one for one in error.errors if one not in ours]):
        raise InputError("\n".join(": ".join(filter(None, (one["path"], one["message"]))) for one in others)) from None
    return list(dict.fromkeys(one["path"] for one in ours))


def _name(path: Path, body: Body) -> str:
    """The same files get the same name, so another run, or a resume, sends nothing."""
    return f"{name_for(path)[:80]}-{body.stamp[:12]}"


def _is_there(client: Client, name: str) -> bool:
    return any(dataset.name == name for dataset in client.datasets())


def name_for(path: Path) -> str:
    stem = os.path.basename(os.path.abspath(path))
    stem = stem if path.is_dir() else stem.partition(".")[0]
    stem = "".join(letter for letter in unicodedata.normalize("NFKD", stem) if not unicodedata.combining(letter))
    return re.sub(r"[^A-Za-z0-9_.-]+", "-", stem).strip("_.-")[:100] or "data"


def pack(path: Path, data: Document | None = None) -> tuple[Body, str]:
    """What to send, and what to put after the upload's name in a spec. `data` is the section that describes a table."""
    try:
        if is_table(path):
            return Body(table_files(path, data)), f"/{MANIFEST}"
        if path.is_file() and _has_config(path):
            config = path.with_name("config.json")
            return Body({"model.safetensors": path, config.name: config}), ""
        if not (path.is_file() or path.is_dir()):
            raise InputError(f"{path}: no such file or folder")
        return Body(path), ""
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}") from None


def _has_config(path: Path) -> bool:
    """Whether these are weights that a config.json beside them describes. A model file describes itself."""
    if path.suffix != ".safetensors" or not path.with_name("config.json").is_file():
        return False
    from fusefleet.checkpoints.safetensors_file import is_model_file  # slow to import

    return not is_model_file(path)


def send(client: Client, name: str, body: Body, meter: ProgressDisplay, **options: Any) -> Dataset:
    show = meter.transfer(f"uploading {name}")

    def progress(sent: int, total: int) -> None:
        if sent < total:
            show(sent, total)
        else:
            meter.say(f"Uploading {name}: 100% of {total / 1e6:,.1f} MB")
            meter.show("unpacking")

    try:
        return client.upload(name, body, progress=progress, **options)
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}") from None


def table_files(path: Path, keys: Document | None) -> dict[str, Path | bytes]:
    """The files that a table names, and the table itself as clean CSV whose paths all lie below its own folder."""
    from fusefleet.configs.spec import validate_spec
    from fusefleet.trainer.data.files.manifest import portable_table
    from fusefleet.trainer.data.starting import find_data
    from fusefleet.trainer.data.volumes.finding import holds_volumes
    from fusefleet.trainer.data.volumes.formats import with_companions

    keys = keys or {"path": str(path), "task": find_data(path)[1]}
    data = validate_spec({"model": {"arch": "unet"}, "data": keys}).data
    data = data.model_copy(update={"volumes": holds_volumes(path, data)})
    rows, named = portable_table(path, data)
    named = with_companions(named) if data.volumes else named
    csv.writer(text := io.StringIO()).writerows(rows)
    # The server's check names a file that is missing.
    files: dict[str, Path | bytes] = {name: file for name, file in named.items() if file.is_file()}
    return files | {MANIFEST: text.getvalue().encode(errors="surrogateescape")}


def uploaded_keys(keys: Document) -> Document:
    """A table's `data` section, for its files as `table_files` lays them out."""
    places = {"images": "images", "masks": "masks"}
    return {key: value for key, value in keys.items() if key not in places} | (places if keys.get("masks") else {})
