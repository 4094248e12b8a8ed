"""Uploaded data sets, in the home's `datasets`, which is a data root.

NAME@VERSION   the files, which never change          .NAME@VERSION.json   their description
NAME           a link to the current version          .trash-*             what is being removed

Only making, switching or removing the link changes an upload, so a crash leaves it either as it was or as it was meant
to be. A version is kept while its name exists and the link, a job or a check leads to it. `collect` removes the rest.
"""

import functools
import os
import secrets
import shutil
import threading
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from fusefleet.api.models import adapter
from fusefleet.api.problems import Problem, no_such
from fusefleet.api.storage.home import Home
from fusefleet.api.storage.store import Store, UploadUser
from fusefleet.api.storage.versions import VERSIONED, data_uploads, describe, description_path
from fusefleet.api.users.access import owner_of
from fusefleet.configs.replies import Dataset, Holder, State
from fusefleet.system.atomic import remove_partial_files, sync_folder
from fusefleet.system.image_cache import forget_deleted_uploads
from fusefleet.system.strict_json import read_json

_NEEDS_ITS_FILES = (State.QUEUED, State.STARTING, State.RUNNING, State.PAUSED)

Hold = dict[str, str]  # the version of each upload that a check is using
Guard = Callable[[Dataset | None], None]  # sees what a name stands for just before it is changed, and may raise


class Datasets:
    def __init__(self, home: Home, store: Store, max_bytes: int) -> None:
        self.max_bytes, self._home, self._folder = max_bytes, home, home.datasets
        self._store = store
        self._lock = threading.RLock()
        self._checks: dict[int, Hold] = {}
        remove_partial_files(self._folder)
        self.collect()
        forget_deleted_uploads()  # the last coordinator may have been killed before it could do this

    def all(self) -> list[Dataset]:
        with self._lock:
            holders, found = self._holders(), map(self._current, sorted(self._entries()))
            return [replace(dataset, jobs=holders[dataset.name]) for dataset in found if dataset]

    def get(self, name: str) -> Dataset | None:
        with self._lock:
            dataset = self._current(name)
            return dataset and replace(dataset, jobs=self._holders()[name])

    def sizes(self) -> list[tuple[str, int]]:
        """The name and the bytes of each version that is kept."""
        with self._lock:
            versions = filter(None, map(VERSIONED.fullmatch, self._entries()))
            found = (description_path(self._folder, *one.groups()) for one in versions)
            return [(facts["name"], facts["size"]) for facts in map(read_json, found) if facts]

    def put(self, dataset: Dataset, content: Path, guard: Guard) -> tuple[Dataset, bool]:
        """Make `content` the current version. Gives the upload as it then is, and whether its name is new."""
        entry, link = f"{dataset.name}@{dataset.version}", content.with_name("link")
        try:
            with self._lock:
                guard(old := self.get(dataset.name))
                self._folder.mkdir(exist_ok=True)
                describe(self._folder, dataset)
                if not (self._folder / entry).exists():  # else a job has kept these very files
                    content.rename(self._folder / entry)
                    sync_folder(self._folder)
                link.symlink_to(entry)
                link.replace(self._folder / dataset.name)
                sync_folder(self._folder)
                return replace(dataset, jobs=self._holders()[dataset.name]), old is None
        finally:
            self.collect()

    def delete(self, name: str, guard: Guard) -> list[Holder]:
        """Remove every version, which needs no room on the disk. Gives the jobs that can no longer resume."""
        with self._lock:
            if (dataset := self.get(name)) is None:
                raise no_such("data set", name)
            guard(dataset)
            require_unused(dataset)
            if any(name in held for held in list(self._checks.values())):
                raise Problem(409, "in_use", f"a job is being checked against {name}; try again in a moment")
            (self._folder / name).unlink()
            sync_folder(self._folder)
            self._discard_unused()
        for job in dataset.jobs:
            shutil.rmtree(self._home.job(job.id).pictures, ignore_errors=True)
        self._empty_trash()
        return dataset.jobs

    def new_hold(self) -> Hold:
        """It takes no lock, so that the event loop may call it."""
        held: Hold = {}
        self._checks[id(held)] = held
        return held

    def hold(self, held: Hold, versions: Mapping[str, str | None]) -> None:
        """Add to `held` those of `versions` that still exist, and keep them until `release`."""
        with self._lock:
            for name, version in versions.items():
                if version and self._has(name, version):
                    held.setdefault(name, version)

    def release(self, held: Hold) -> None:
        with self._lock:
            self._checks.pop(id(held), None)
        if held:
            self.collect()

    def collect(self) -> None:
        with self._lock:
            self._discard_unused()
        self._empty_trash()

    def _discard_unused(self) -> None:
        """The rename keeps a job from ever finding half of a version's files."""
        entries = self._entries()
        described = (entry[1:].removesuffix(".json") for entry in entries if entry.startswith("."))
        versions = {(found[1], found[2]) for found in map(VERSIONED.fullmatch, [*entries, *described]) if found}
        if not (earlier := {(name, version) for name, version in versions if self._target(name) != version}):
            return
        held = {pair for check in list(self._checks.values()) for pair in check.items()}
        held |= {(name, job.version) for name, jobs in self._holders().items() for job in jobs if self._target(name)}
        for name, version in earlier - held:
            with suppress(FileNotFoundError):  # a crash has left only its description
                (self._folder / f"{name}@{version}").rename(self._folder / f".trash-{secrets.token_hex(4)}")
            description_path(self._folder, name, version).unlink(missing_ok=True)

    def _empty_trash(self) -> None:
        for path in (trash := [self._folder / entry for entry in self._entries() if _is_trash(entry)]):
            shutil.rmtree(path, ignore_errors=True)
            with suppress(OSError):  # it was a folder
                path.unlink()
        if trash:
            forget_deleted_uploads()

    def _holders(self) -> defaultdict[str, list[Holder]]:
        holders, has = defaultdict(list), functools.cache(self._has)
        for job in self._store.with_uploads():
            for name, version in job.uploads.items():
                if version and has(name, version) and self._needs(job, name):
                    holders[name].append(
                        Holder(id=job.id, name=job.name, owner=job.owner, state=job.state, version=version)
                    )
        return holders

    def _needs(self, job: UploadUser, name: str) -> bool:
        """A job that has ended no longer needs the weights that it started from, once it has a checkpoint."""
        is_its_data = name in data_uploads(job.data, self._home)
        return is_its_data or job.state in _NEEDS_ITS_FILES or not self._home.job(job.id).run.stored_steps()

    def _current(self, name: str) -> Dataset | None:
        if version := self._target(name):
            with suppress(FileNotFoundError):
                return adapter(Dataset).validate_json(description_path(self._folder, name, version).read_bytes())
        return None

    def _target(self, name: str) -> str | None:
        link = self._folder / name
        found = VERSIONED.fullmatch(os.readlink(link)) if link.is_symlink() else None
        return found[2] if found else None

    def _has(self, name: str, version: str) -> bool:
        return os.path.exists(f"{self._folder}/{name}@{version}")

    def _entries(self) -> list[str]:
        return os.listdir(self._folder) if self._folder.exists() else []


def require_unused(dataset: Dataset) -> None:
    if job := next((job for job in dataset.jobs if job.state in _NEEDS_ITS_FILES), None):
        advice = "cancel it first, or wait until it has ended"
        which = f"job {job.id}" if job.owner == owner_of(dataset.name) else "another user's job"
        raise Problem(409, "in_use", f"{which} still needs {dataset.name}; {advice}")


def _is_trash(entry: str) -> bool:
    return entry.startswith(".trash") and not entry.endswith((".json", ".partial"))  # an upload may be called `trash`
