"""The image files below a folder, and those that a pattern matches. No file is opened, and no folder listed twice."""

import os
import posixpath
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

from fusefleet.configs.data_roots import require_inside_roots
from fusefleet.configs.errors import InputError
from fusefleet.trainer.data.names import class_name
from fusefleet.trainer.data.source import Progress, quietly
from fusefleet.trainer.data.volumes.readers import VOLUME_SUFFIXES

FORMATS = "JPEG, PNG, TIFF, BMP, WebP, GIF or PNM"
PLAIN_SUFFIXES = (".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".tif", ".tiff", ".bmp", ".webp")
SUFFIXES = (*PLAIN_SUFFIXES, ".gif", ".ppm", ".pgm", ".pbm")
ALL_SUFFIXES = (*SUFFIXES, *VOLUME_SUFFIXES)
_JUNK_NAMES = ("__macosx", "__pycache__", "@eadir", "$recycle.bin", "thumbs.db", "desktop.ini", "lost+found")
_MAX_STARS = 4  # matching time grows as a path's length to the power of the number of stars


class FolderContents(NamedTuple):
    """A folder's own entries, as sorted paths from the tree's root."""

    folders: list[str]
    images: list[str]
    others: list[str]


def shown(path: str | bytes | Path) -> str:
    """As text that can be saved, even if the name is not UTF-8."""
    return os.fsencode(path).decode(errors="backslashreplace")


def join(folder: str, name: str) -> str:
    return name if folder == "." or name.startswith("/") else f"{folder}/{name}"


def name_of(path: str) -> str:
    return path.rpartition("/")[2]


def without_ending(path: str) -> str:
    if not (lower := path.lower()).endswith(ALL_SUFFIXES):
        return path
    return path.rsplit(".", 2 if lower.endswith((".nii.gz", ".seg.nrrd")) else 1)[0]


def below(folder: str, path: str) -> str:
    """`path` relative to `folder`, which must contain it."""
    return path if folder == "." else path[len(folder) + 1 :]


class Tree:
    """Paths start from `root`, which is itself `.`. A `lenient` tree passes over what it may not read."""

    formats = FORMATS
    holds_volumes = False

    def __init__(
        self, root: Path, suffixes: tuple[str, ...] = SUFFIXES, progress: Progress = quietly, *, lenient: bool = False
    ) -> None:
        self.root, self._suffixes, self._progress, self._lenient = root, suffixes, progress, lenient
        self.contents = cache(self._contents)
        self.folders = cache(self._folders)

    def _contents(self, folder: str) -> FolderContents:
        self._progress("loading", self.contents.cache_info().currsize, 0)
        found = FolderContents([], [], [])
        for entry in self._entries(folder):
            is_folder = os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()
            if is_folder and entry.is_symlink() and self._leads_back(folder, entry.path):
                continue
            is_image = entry.name.lower().endswith(self._suffixes)
            (found.folders if is_folder else found.images if is_image else found.others).append(
                join(folder, entry.name)
            )
        return found

    def _entries(self, folder: str) -> Iterator[os.DirEntry[str]]:
        try:
            with os.scandir(self.root / folder) as found:
                entries = [entry for entry in found if entry.name[0] != "." and entry.name.lower() not in _JUNK_NAMES]
        except OSError as error:
            if self._lenient:
                return
            raise InputError(f"cannot read the folder {self.root / folder}: {error.strerror}") from None
        for entry in sorted(entries, key=lambda entry: entry.name):
            try:
                if entry.is_symlink():
                    require_inside_roots(entry.path, f"the link {entry.path}")
            except InputError:
                if not self._lenient:
                    raise
            else:
                yield entry

    def _leads_back(self, folder: str, link: str) -> bool:
        above = (Path(folder), *Path(folder).parents)
        return os.path.realpath(link) in (os.path.realpath(self.root / one) for one in above)

    def _folders(self, folder: str) -> list[str]:
        """The folders in it that hold images, at any depth."""
        return [inner for inner in self.contents(folder).folders if next(self.images(inner), None)]

    def holds_only_folders(self, folder: str) -> bool:
        return bool(self.folders(folder)) and not self.contents(folder).images

    def images(self, folder: str = ".") -> Iterator[str]:
        """The images at any depth below `folder`, with each folder's entries in order of their names."""
        folders, images, _ = self.contents(folder)
        inner = set(folders)
        for path in sorted(folders + images) if folders else images:
            yield from self.images(path) if path in inner else (path,)

    def others(self, folder: str = ".") -> Iterator[str]:
        yield from self.contents(folder).others
        for inner in self.contents(folder).folders:
            yield from self.others(inner)

    def matches(self, pattern: str) -> dict[str, tuple[str, ...]]:
        """The images in a folder or of a pattern, each with what the stars match. A last star leaves out the ending."""
        pattern = re.sub(r"\*\*/\*|\*\*", "*", posixpath.normpath(pattern)).removesuffix(".*")
        if pattern.count("*") > _MAX_STARS:
            raise InputError(f"the pattern {pattern} may have at most {_MAX_STARS} stars")
        folder = (posixpath.dirname(pattern.partition("*")[0]) or ".") if "*" in pattern else pattern
        require_inside_roots(self.root / folder, pattern)
        if not os.path.isdir(self.root / folder):
            return {}
        rest = below(folder, pattern) if "*" in pattern else "*"
        for text in (rest, f"{rest}/*"):  # the pattern may name folders
            expression = re.compile(
                "(.*?)".join(map(re.escape, class_name(text).split("*"))), re.IGNORECASE | re.DOTALL
            )
            has_ending, found = text.lower().endswith(ALL_SUFFIXES), {}
            for path in self.images(folder):
                name = class_name(below(folder, path))
                if match := expression.fullmatch(name if has_ending else without_ending(name)):
                    found[path] = match.groups()
            if found:
                break
        return found
