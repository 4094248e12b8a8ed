"""The root folder of all caches, which hold only what can be made again."""

import os
from pathlib import Path

import platformdirs


def cache_root() -> Path:
    return Path(os.environ.get("FUSEFLEET_CACHE") or platformdirs.user_cache_dir("fusefleet"))
