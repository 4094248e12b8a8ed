"""The checkpoint that an argument names."""

from pathlib import Path

from fusefleet.configs.errors import InputError


def find_checkpoint(path: Path) -> Path:
    """The file itself, or the best one in a folder that `fusefleet train` left."""
    found = path / "best.h5" if path.is_dir() else path
    if not found.is_file():
        raise InputError(f"{found}: no such file; give a checkpoint, or the folder that `fusefleet train` wrote")
    return found
