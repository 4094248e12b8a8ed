"""The checkpoints that a user's path stands for."""

from pathlib import Path

from fusefleet.configs.errors import InputError

BEST = "best.h5"


def checkpoints_at(path: Path) -> list[Path]:
    """`path` if it is a file; the `best.h5` in a folder that `fusefleet train` wrote; or those in its subfolders."""
    if found := _found(path):
        return found
    raise InputError(
        f"{path / BEST if path.is_dir() else path}: no such file; give a checkpoint, the folder that `fusefleet train` "
        "wrote, or job:ID/best"
    )


def is_checkpoint(path: Path) -> bool:
    """Whether the path names a checkpoint or a `train` folder, rather than an image or a folder of images."""
    return path.suffix.lower() in (".h5", ".hdf5") or (path.is_dir() and (path / BEST).is_file())


def _found(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path] if path.is_file() else []
    return [path / BEST] if (path / BEST).is_file() else sorted(path.glob(f"*/{BEST}"))
