"""Where all that can be made again is kept. `kernels`, which imports nothing of ours, finds the same folder itself."""

import os
from pathlib import Path

import platformdirs


def cache_root() -> Path:
    return Path(os.environ.get("FUSEFLEET_CACHE") or platformdirs.user_cache_dir("fusefleet"))
