"""Translates between the names of uploads, which a job's spec shows, and the versions that the job holds.

A version lies in the home's `datasets` as NAME@VERSION, and never changes. NAME is a link to the current one.
"""

import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from fusefleet.api.limits import USER_NAME
from fusefleet.api.models import adapter
from fusefleet.api.storage.home import Home
from fusefleet.api.storage.record import Record
from fusefleet.configs.errors import InputError
from fusefleet.configs.replies import Dataset, Job
from fusefleet.configs.spec import JobSpec, validate_spec
from fusefleet.system.atomic import replacing

NAME = "[A-Za-z0-9][A-Za-z0-9_.-]{0,99}"
VERSION_DIGITS = 16
STORED_NAME = f"(?:{USER_NAME}~)?{NAME}"  # see `users/access.py`
VERSIONED = re.compile(rf"({STORED_NAME})@([0-9a-f]{{{VERSION_DIGITS}}})")


def description_path(folder: Path, name: str, version: str) -> Path:
    return folder / f".{name}@{version}.json"


def describe(folder: Path, dataset: Dataset) -> None:
    with replacing(description_path(folder, dataset.name, dataset.version)) as file:
        file.write(adapter(Dataset).dump_json(dataset, exclude={"jobs", "owner"}))


def held_spec(job: Job, home: Home) -> JobSpec:
    """The job's spec with the paths of the very files that it was checked against."""
    return with_versions(validate_spec(job.spec), job.uploads, home)


def trained_spec(record: Record, home: Home) -> JobSpec:
    """Like `held_spec`, but with the data that the job's results came from, for showing those samples."""
    versions = dict.fromkeys(record.job.uploads) if record.has_unproven_data else record.job.uploads
    return with_versions(validate_spec(record.job.spec), versions, home)


def with_versions(spec: JobSpec, versions: Mapping[str, str | None], home: Home) -> JobSpec:
    """Puts versions into the paths. Missing data is an InputError; weights matter only until the first checkpoint."""

    def versioned(key: str, name: str) -> str:
        entry = f"{name}@{versions[name] or 'unknown'}" if name in versions else name
        if key.startswith("data.") and not os.path.lexists(home.datasets / entry):
            raise InputError(
                f"{key}: the upload {name} that this job used does not exist any more; "
                "to go on, upload the same samples under that name"
            )
        return entry

    return _renamed(spec, home, versioned)


def without_versions(spec: JobSpec, home: Home) -> tuple[JobSpec, dict[str, str]]:
    """For a spec whose links have been followed: that spec with plain names again, and the version of each."""
    versions = {}

    def plain(_: str, entry: str) -> str:
        if found := VERSIONED.fullmatch(entry):
            versions[found[1]] = found[2]
        return found[1] if found else entry

    return _renamed(spec, home, plain), versions


def data_uploads(data: Mapping[str, Any], home: Home) -> set[str]:
    """The names of the uploads that a stored spec's `data` takes its samples from."""
    return {name for value in data.values() if (name := upload_of(value, home))}


def uploads_named(spec: JobSpec, home: Home) -> dict[str, str]:
    """For each key that is a path in the home's `datasets`, the entry that it lies in."""
    values = {f"{title}.{key}": value for title in ("data", "model") for key, value in getattr(spec, title)}
    return {key: entry for key, value in values.items() if (entry := upload_of(value, home))}


def upload_of(value: object, home: Home) -> str | None:
    """The entry of the home's `datasets` that a spec's value lies in, if it is such a path."""
    top = f"{home.datasets}/"
    return value.removeprefix(top).partition("/")[0] if isinstance(value, str) and value.startswith(top) else None


def _renamed(spec: JobSpec, home: Home, rename: Callable[[str, str], str]) -> JobSpec:
    for title in ("data", "model"):
        section, paths = getattr(spec, title), {}
        for key, value in section:
            if entry := upload_of(value, home):
                inner = Path(value).relative_to(home.datasets / entry)
                paths[key] = str(home.datasets / rename(f"{title}.{key}", entry) / inner)
        spec = spec.model_copy(update={title: section.model_copy(update=paths)})
    return spec
