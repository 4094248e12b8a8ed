"""Rules on a spec's data paths that the command line, the coordinator and the ranks share."""

import os
from pathlib import Path
from typing import Any

TEXT_TABLE_SUFFIXES = (".csv", ".tsv", ".txt")
TABLE_SUFFIXES = (*TEXT_TABLE_SUFFIXES, ".xlsx", ".xls", ".ods")


def resolve_path(given: str, folder: Path) -> str:
    """A path as the user wrote it, made absolute from the home folder for `~/`, and else from `folder`."""
    return str(Path.home() / given[2:] if given.startswith("~/") else folder / given)


def is_table(path: Path) -> bool:
    return path.suffix.lower() in TABLE_SUFFIXES and os.path.isfile(path)


def with_common_folder(data: Any) -> Any:
    """Fills in `path` for an unchecked `data` section that has only `images`: the common folder of images and masks.

    So `path` is always the one key that must be resolved, confined and uploaded.
    """
    if not isinstance(data, dict) or data.get("path") or data.get("builtin") or not isinstance(data.get("images"), str):
        return data
    places = {key: data[key] for key in ("images", "masks") if isinstance(data.get(key), str)}
    folders = [os.path.dirname(place.partition("*")[0]) if "*" in place else place for place in places.values()]
    try:
        common = os.path.commonpath(folders) or "."
    except ValueError:  # one is absolute and the other is not
        return data | {"path": "."}
    return data | {key: os.path.relpath(place, common) for key, place in places.items() if place} | {"path": common}
