"""Where decoded images are cached, and which upload they come from, so that they can be deleted with the upload.

`trainer/data/files/cache.py` fills the folder. Before any other file of a shard it writes KEY.upload, which holds the
path of the upload that the images come from, or nothing if they come from elsewhere.
"""

import functools
import os
import re
from contextlib import suppress
from pathlib import Path

from fusefleet.system.cache_root import cache_root

_OURS = re.compile(r"\.?([0-9a-f]{32})\.(pixels|index|upload|lock|lease)")  # the folder may hold a user's files too
_UPLOAD = re.compile(r".+@[0-9a-f]{16}")  # as a coordinator names the folder of a version


def cache_folder() -> Path:
    return Path(os.environ.get("FUSEFLEET_IMAGE_CACHE") or cache_root() / "images")


def key_and_kind(name: str) -> tuple[str, str] | None:
    """The shard's key and the kind of file in a cache file's name, or None for a file that is not ours."""
    return (found[1], found[2]) if (found := _OURS.match(name)) else None


def cached_files() -> list[Path]:
    """All the cache's files but the leases, which belong to running jobs."""
    return [path for path in cache_folder().glob("*") if (ours := key_and_kind(path.name)) and ours[1] != "lease"]


def upload_around(folder: Path) -> bytes:
    """The path of the upload that contains `folder`, or nothing if none does. This is the content of KEY.upload."""
    real = Path(os.path.realpath(folder))
    return next((bytes(path) for path in reversed([real, *real.parents]) if _UPLOAD.fullmatch(path.name)), b"")


def forget_deleted_uploads() -> None:
    """Deletes the shards of deleted uploads, and shards with no KEY.upload, which 0.1.0 wrote for anyone to read."""
    is_orphan = functools.cache(_is_orphan)  # once for each shard
    for path in cached_files():
        key, _, kind = path.name.lstrip(".").partition(".")
        with suppress(OSError):  # such as another user's file
            if kind != "lock" and is_orphan(path.with_name(f"{key}.upload")):
                path.unlink()


def _is_orphan(note: Path) -> bool:
    try:
        if upload := note.read_bytes():
            os.stat(upload)
    except FileNotFoundError:
        return True
    return False
