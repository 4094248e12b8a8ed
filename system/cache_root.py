"""Where all that can be made again is kept."""

import os
from pathlib import Path

import platformdirs


def cache_root() -> Path:
    return Path(os.environ.get("FUSEFLEET_CACHE") or platformdirs.user_cache_dir("fusefleet"))
