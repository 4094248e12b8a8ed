"""Turns an upload into a data set, in a process of its own, whose arguments are FILE TARGET LIMIT.

An archive becomes a folder of plain files and nothing else, so no name in it can lead anywhere but down.
"""

import json
import lzma
import re
import resource
import shutil
import stat
import sys
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, NamedTuple

from fusefleet.configs.errors import InputError

MAX_RATIO, ANY_RATIO_BYTES = 100, 256 << 20  # past that size, an archive may unpack to only so many times its own
_BLOCK = 4096  # what the smallest file or folder takes of a disk
_MAX_DEPTH = 32
_MEMORY_BYTES = 4 << 30  # an archive's headers are read whole, however long they claim to be
_DAMAGE = (tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, RuntimeError, ValueError)


class _Member(NamedTuple):
    name: str
    size: int
    content: IO[bytes] | None  # None for a folder


def unpack(upload: Path, target: Path, limit: int) -> dict[str, int]:
    """The number of `files` and their `size`. After an InputError, the caller removes `target`."""
    size = upload.stat().st_size
    with upload.open("rb") as file:
        start = file.read(9)
    is_whole = start.startswith(b"\x89HDF") or start[4:] == b"\0\0\0\0{"  # or safetensors
    budget = min(limit, max(MAX_RATIO * size, ANY_RATIO_BYTES))
    try:
        if start.startswith((b"PK\3\4", b"PK\5\6")):
            with zipfile.ZipFile(upload) as archive:
                names = archive.namelist()
                if not (is_whole := bool(names) and all(name.endswith(".npy") for name in names)):
                    _spend(budget, sum(member.file_size for member in archive.infolist()))
                    return _write(_zip_members(archive), target, budget)
        if is_whole:
            upload.rename(target)
            return {"files": 1, "size": size}
        if not tarfile.is_tarfile(upload):
            raise InputError("the body should be a zip or tar archive, or an HDF5, NPZ or safetensors file")
        with tarfile.open(upload) as tar:
            return _write(_tar_members(tar), target, budget)
    except (*_DAMAGE, MemoryError, OverflowError) as error:
        raise InputError(f"the archive is damaged, encrypted or of an unusual kind ({error}); pack it again") from None
    except OSError as error:
        raise InputError(f"the archive cannot be unpacked: {error.strerror or error}") from None


def _zip_members(archive: zipfile.ZipFile) -> Iterator[_Member]:
    for member in archive.infolist():
        name = member.filename
        if not member.flag_bits & 0x800:  # macOS writes UTF-8 without saying so
            with suppress(UnicodeError):
                name = name.encode("cp437").decode()
        if stat.S_IFMT(member.external_attr >> 16) not in (0, stat.S_IFREG, stat.S_IFDIR):
            raise _not_plain(name)
        with archive.open(member) as content:
            yield _Member(name, member.file_size, None if name.endswith(("/", "\\")) else content)


def _tar_members(tar: tarfile.TarFile) -> Iterator[_Member]:
    while member := tar.next():
        if not (member.isfile() or member.isdir()):
            raise _not_plain(member.name)
        yield _Member(member.name, member.size, tar.extractfile(member))
    tar.fileobj.read(1 << 20)  # reaching the end makes a decompressor compare its checksum


def _write(members: Iterator[_Member], target: Path, budget: int) -> dict[str, int]:
    spent, files, size, folders = 0, 0, 0, {target}
    target.mkdir()
    for member in members:
        name = member.name.replace("\\", "/")
        parts = [part for part in name.split("/") if part not in ("", ".")]
        if re.match(r"/|[A-Za-z]:/", name) or ".." in parts or len(parts) > _MAX_DEPTH:
            raise InputError(
                f"the archive holds {member.name[:200]!r}, but names must be relative, without `..`, and at most "
                f"{_MAX_DEPTH} deep; pack it again from inside its folder"
            )
        path = target.joinpath(*parts)
        new = {target.joinpath(*parts[:depth]) for depth in range(len(parts))} - folders if member.content else set()
        _spend(budget, spent := spent + max(member.size, _BLOCK) + _BLOCK * len(new))
        if member.content:
            folders |= new
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                with path.open("xb") as file:
                    shutil.copyfileobj(member.content, file)  # neither reader gives more than the size that it stated
            except (FileExistsError, NotADirectoryError):
                raise InputError(f"the archive holds {member.name[:200]!r} twice; pack it again") from None
            files, size = files + 1, size + member.size
    if not files:
        raise InputError("the archive holds no files")
    return {"files": files, "size": size}


def _spend(budget: int, size: int) -> None:
    if size > budget:
        raise InputError(
            f"the archive unpacks to more than {budget:,} bytes; that is the least of the coordinator's limit, its "
            f"free disk, and {MAX_RATIO} times the archive's own size"
        )


def _not_plain(name: str) -> InputError:
    return InputError(f"the archive holds {name[:200]!r}, a link or a device; pack the files themselves (tar -h)")


if __name__ == "__main__":
    with suppress(ValueError):  # it is lower already
        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    try:
        print(json.dumps(unpack(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]))))
    except InputError as refusal:
        print(f"error: {refusal}", file=sys.stderr)
        sys.exit(2)
