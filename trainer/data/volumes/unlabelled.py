"""The scans that `predict` is given, and where their masks go."""

import os
from collections.abc import Sequence
from pathlib import Path

from fusefleet.configs.errors import InputError
from fusefleet.trainer.data.volumes.formats import require_replaceable
from fusefleet.trainer.data.volumes.tree import FORMATS, ScanTree, as_cases, is_series


def find_scans(paths: Sequence[Path], channels: int, skipping: Path | None) -> dict[Path, Path]:
    """Each scan, and its path from the folder that it was found in. `skipping` holds an earlier run's masks."""
    scans, files = {}, []
    for path in paths:
        if not path.exists():
            raise InputError(f"{path}: no such file or folder")
        if not path.is_dir():
            files.append(str(path))
        elif is_series(path):
            scans[path] = Path(os.path.basename(os.path.abspath(path)))
        else:
            found = {path / name: Path(name) for name in ScanTree(path, channels=channels).images()}
            if skipping and not path.resolve().is_relative_to(masks := skipping.resolve()):
                found = {file: name for file, name in found.items() if not file.resolve().is_relative_to(masks)}
            if not found:
                raise InputError(f"{path} holds no {FORMATS} scans")
            scans |= found
    cases = as_cases(files, channels) if channels > 1 else files
    return {Path(case): Path(Path(case).name) for case in cases} | scans


def mask_paths(scans: dict[Path, Path], out: Path) -> dict[Path, Path]:
    """A mask has its scan's name and format. That of a DICOM series is a NIfTI file."""
    owners: dict[Path, Path] = {}
    for scan, name in scans.items():
        mask = out / (f"{name}.nii.gz" if scan.is_dir() else name)
        if (other := owners.setdefault(mask, scan)) != scan:
            raise InputError(f"{other} and {scan} would both have the mask {mask}; predict them into two folders")
        if mask.resolve() == scan.resolve():
            raise InputError(f"the mask of {scan} would take its place; choose another folder")
        require_replaceable(mask)
    return {scan: mask for mask, scan in owners.items()}
