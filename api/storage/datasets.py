"""Uploaded data sets. NAME lies in `folder`, which is a data root, and its description beside it as `.NAME.json`."""

import json
import os
import shutil
import threading
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path

from pydantic import BaseModel, Field

from fusefleet.api.problems import Problem
from fusefleet.api.storage.store import Store
from fusefleet.checkpoints.atomic import replacing

NAME_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,99}$"
_TRASH = ".trash"
_NEEDS_ITS_FILES = ("queued", "starting", "running", "paused")


class Dataset(BaseModel):
    name: str = Field(description="Give it as `data.path`, or as the start of one.")
    size: int = Field(description="Bytes, unpacked.")
    files: int
    sha256: str = Field(description="Of the body that was sent.")
    created_at: datetime


class Datasets:
    def __init__(self, folder: Path, other_roots: Sequence[Path], store: Store, max_bytes: int) -> None:
        self.folder, self.max_bytes, self._other_roots, self._store = folder, max_bytes, other_roots, store
        self._lock = threading.Lock()

    def all(self) -> list[Dataset]:
        found = (self.get(path.name[1:].removesuffix(".json")) for path in sorted(self.folder.glob(".*.json")))
        return [dataset for dataset in found if dataset]

    def get(self, name: str) -> Dataset | None:
        with suppress(FileNotFoundError):
            return Dataset.model_validate_json(self._description(name).read_bytes())
        return None

    def require_own_name(self, name: str) -> None:
        if any(os.path.lexists(root / name) for root in self._other_roots):
            raise Problem(409, "name_taken", f"a data root has something called {name}; choose another name")

    def put(self, dataset: Dataset, content: Path) -> None:
        with self._lock:
            self._discard(dataset.name)
            self.folder.mkdir(exist_ok=True)
            content.rename(self.folder / dataset.name)
            with replacing(self._description(dataset.name)) as file:
                file.write(dataset.model_dump_json().encode())

    def delete(self, name: str) -> None:
        with self._lock:
            if not self._discard(name):
                raise Problem(404, "not_found", f"there is no data set {name}")

    def _discard(self, name: str) -> bool:
        """It needs no room on the disk. The rename keeps a job from ever finding half of the files."""
        if not (path := self.folder / name).exists():
            return False
        if job := self._user_of(path):
            raise Problem(409, "in_use", f"job {job} still needs {name}; cancel it first, or wait until it has ended")
        self._description(name).unlink(missing_ok=True)
        self._empty_trash()
        path.rename(self.folder / _TRASH)
        self._empty_trash()
        return True

    def _empty_trash(self) -> None:
        if (trash := self.folder / _TRASH).is_dir():
            shutil.rmtree(trash)
        trash.unlink(missing_ok=True)

    def _user_of(self, path: Path) -> str | None:
        cursor = None
        while True:
            jobs, cursor = self._store.page(cursor, 1000)
            for job in map(json.loads, jobs):
                named = job["spec"]["data"].get("path"), job["spec"]["model"].get("weights")
                if job["state"] in _NEEDS_ITS_FILES and any(Path(one).is_relative_to(path) for one in named if one):
                    return str(job["id"])
            if cursor is None:
                return None

    def _description(self, name: str) -> Path:
        return self.folder / f".{name}.json"
