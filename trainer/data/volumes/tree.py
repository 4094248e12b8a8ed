"""The scans below a folder. A folder of DICOM slices is one scan, and so are the files of one case's channels."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

from fusefleet.configs.sections.data import DataSpec
from fusefleet.trainer.data.files.tree import PLAIN_SUFFIXES, SUFFIXES, FolderContents, Tree, without_ending
from fusefleet.trainer.data.source import Progress, quietly
from fusefleet.trainer.data.volumes.readers import VOLUME_SUFFIXES

FORMATS = "NIfTI, NRRD, MetaImage, TIFF or DICOM"
STACKS = (".tif", ".tiff")
MAX_CHANNEL_FILES = 32
_CHANNEL = re.compile(r"(.+)_(\d{4})")


class ScanTree(Tree):
    """It lists `a_0000.nii.gz` and `a_0001.nii.gz` as `a.nii.gz`. `channels` is their number, if that is known."""

    formats = FORMATS
    holds_volumes = True

    def __init__(
        self,
        root: Path,
        progress: Progress = quietly,
        *,
        lenient: bool = False,
        joins_channels: bool = True,
        channels: int = 1,
        suffixes: tuple[str, ...] = (*VOLUME_SUFFIXES, *STACKS),
    ) -> None:
        super().__init__(root, suffixes, progress, lenient=lenient)
        self._joins_channels, self._channels = joins_channels, channels

    def _contents(self, folder: str) -> FolderContents:
        folders, scans, others = super()._contents(folder)
        series = {path for path in folders if is_series(self.root / path)}
        scans = as_cases(scans, self._channels) if self._joins_channels else scans
        return FolderContents([path for path in folders if path not in series], sorted([*scans, *series]), others)


def tree_for(root: Path, data: DataSpec, progress: Progress = quietly, *, lenient: bool = False) -> Tree:
    """A tree of scans or of 2-D images, whichever the data is made of."""
    if not data.volumes:
        return Tree(root, PLAIN_SUFFIXES if data.is_literal and not lenient else SUFFIXES, progress, lenient=lenient)
    joins = not data.is_literal and "_0000" not in (data.images or "")
    return ScanTree(root, progress, lenient=lenient, joins_channels=joins, channels=data.channels or 1)


def as_cases(paths: Sequence[str], channels: int) -> list[str]:
    """The files of one folder, with those that are channels of one case under one name.

    `scan_0000` to `scan_0019` are twenty cases, unless a case is known to have so many channels.
    """
    found = [match for path in paths if (match := _CHANNEL.fullmatch(without_ending(path)))]
    cases, numbers = {match[1] for match in found}, {int(match[2]) for match in found}
    if len(found) < len(paths) or 0 not in numbers or max(numbers) >= MAX_CHANNEL_FILES:
        return list(paths)
    if len(cases) == 1 and max(numbers) >= channels:
        return list(paths)
    return list(dict.fromkeys(match[1] + path[match.end() :] for match, path in zip(found, paths, strict=True)))


def channel_name(case: Path, number: int) -> Path:
    stem = without_ending(case.name)
    return case.with_name(f"{stem}_{number:04}{case.name[len(stem) :]}")


def channel_files(case: Path) -> dict[int, Path]:
    """The case's channel files that exist, by channel number."""
    return {number: path for number in range(MAX_CHANNEL_FILES) if os.path.isfile(path := channel_name(case, number))}


def is_series(folder: Path) -> bool:
    """Whether its own files are DICOM slices, which often have no ending. Only a few are looked at."""
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in islice((entry for entry in entries if entry.name[0] != "." and entry.name != "DICOMDIR"), 8):
            name = entry.name.lower()
            if name.endswith((".dcm", ".ima")):
                return True
            if not name.endswith((*SUFFIXES, *VOLUME_SUFFIXES)) and entry.is_file(follow_symlinks=False):
                with open(entry, "rb") as file:
                    if file.read(132)[128:] == b"DICM":
                        return True
    return False
