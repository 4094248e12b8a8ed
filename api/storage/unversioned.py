"""The uploads of release 0.1.0, which kept the files themselves as NAME, and their description as `.NAME.json`."""

import hashlib
import json
import re
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path

from fusefleet.api.models import adapter
from fusefleet.api.storage.home import Home
from fusefleet.api.storage.versions import NAME, VERSION_DIGITS, describe
from fusefleet.configs.errors import InputError
from fusefleet.configs.replies import Dataset
from fusefleet.system.atomic import replacing, sync_folder


def unversioned_uploads(home: Home) -> Iterator[Dataset]:
    """Describes each old upload as the version that it will become, without changing anything."""
    names = {path.name.removeprefix(".").removesuffix(".json") for path in home.datasets.glob(".*.json")}
    names |= {path.name for path in home.datasets.glob("*") if not path.is_symlink()}
    for name in sorted(name for name in names if re.fullmatch(NAME, name)):
        try:
            facts = json.loads(_old_description(home, name).read_bytes())
        except FileNotFoundError:
            yield _undescribed(home.datasets / name)
        else:
            yield adapter(Dataset).validate_python({"version": facts["sha256"][:VERSION_DIGITS]} | facts)


def give_versions(home: Home) -> None:
    """Renames, and copies nothing. The old description goes last, so that the next start finishes what a crash cut."""
    try:
        for dataset in list(unversioned_uploads(home)):
            link, entry = home.datasets / dataset.name, f"{dataset.name}@{dataset.version}"
            with replacing(_old_description(home, dataset.name)) as file:  # it may have had none
                file.write(adapter(Dataset).dump_json(dataset))
            describe(home.datasets, dataset)
            if link.exists() and not link.is_symlink():
                link.rename(home.datasets / entry)
            if (home.datasets / entry).exists() and not link.is_symlink():
                link.symlink_to(entry)  # a fleet that is still running reads on through it
            sync_folder(home.datasets)
            _old_description(home, dataset.name).unlink()
    except OSError as error:
        raise InputError(f"cannot bring the uploads in {home.datasets} up to date: {error.strerror}") from error


def _old_description(home: Home, name: str) -> Path:
    return home.datasets / f".{name}.json"


def _undescribed(path: Path) -> Dataset:
    """Whole files that a killed coordinator had hidden from the list. Jobs could still use them, so they are listed."""
    sizes = [file.stat().st_size for file in (path, *path.rglob("*")) if file.is_file()]
    status = path.stat()
    version = hashlib.sha256(f"{path.name} {status.st_mtime_ns}".encode()).hexdigest()[:VERSION_DIGITS]
    made_at = datetime.fromtimestamp(status.st_mtime, UTC)
    return Dataset(name=path.name, version=version, size=sum(sizes), files=len(sizes), sha256="", created_at=made_at)
