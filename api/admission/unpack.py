"""Turns an upload into a data set, in a process of its own, whose arguments are FILE TARGET LIMIT [ENCODING].

An archive becomes a folder of plain files only, so no name in it can lead outside that folder.
"""

import ctypes
import json
import lzma
import os
import re
import resource
import shutil
import sys
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from fusefleet.api.admission.archives import ArchiveMember, StrictHeader, tar_members, zip_members
from fusefleet.configs.errors import InputError

MAX_RATIO, ANY_RATIO_BYTES = 100, 256 << 20  # past that size, an archive may unpack to only so many times its own
_BLOCK = 4096  # what the smallest file or folder takes of a disk
_MAX_DEPTH = 32
_MEMORY_BYTES = 4 << 30  # an archive's headers are read whole, however long they claim to be
_DAMAGE = (tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, RuntimeError, ValueError)
_HDF5 = b"\x89HDF\r\n\x1a\n"


def unpack(upload: Path, target: Path, limit: int, encoding: str | None = None) -> dict[str, int]:
    """The number of `files` and their `size`. After an InputError, the caller removes `target`."""
    size = upload.stat().st_size
    with upload.open("rb") as file:
        start = file.read(tarfile.BLOCKSIZE)
        # HDF5 may begin after a user block of 512, 1024, 2048... bytes; but so does a tar's first file.
        places = [0] if start[257:262] == b"ustar" else [0, *(1 << bit for bit in range(9, size.bit_length()))]
        is_hdf5 = any(os.pread(file.fileno(), len(_HDF5), place) == _HDF5 for place in places)
    is_whole = is_hdf5 or start[4:9] == b"\0\0\0\0{"  # or safetensors
    budget = min(limit, max(MAX_RATIO * size, ANY_RATIO_BYTES))
    try:
        if start.startswith((b"PK\3\4", b"PK\5\6")):
            with zipfile.ZipFile(upload) as archive:
                names = archive.namelist()
                if not (is_whole := bool(names) and all(name.endswith(".npy") for name in names)):
                    _spend(budget, sum(member.file_size for member in archive.infolist()))
                    return _write(zip_members(archive, encoding), target, budget)
        if is_whole:
            upload.rename(target)
            return {"files": 1, "size": size}
        if start[257:262] != b"ustar" and not tarfile.is_tarfile(upload):
            raise InputError("the file should be a zip or tar archive, or an HDF5, NPZ or safetensors file")
        with tarfile.open(upload, tarinfo=StrictHeader) as tar:
            return _write(tar_members(tar), target, budget)
    except (*_DAMAGE, MemoryError, OverflowError) as error:
        reason = str(error).rpartition("\n")[2]  # `tarfile.open` lists each kind that it has tried, the plain one last
        raise InputError(f"the archive is damaged, encrypted or of an unusual kind ({reason}); pack it again") from None
    except OSError as error:
        raise InputError(f"the archive cannot be unpacked: {error.strerror or error}") from None


def _write(members: Iterator[ArchiveMember], target: Path, budget: int) -> dict[str, int]:
    spent, files, size, folders = 0, 0, 0, {target}
    target.mkdir()
    for name, length, content in members:
        parts = _parts(name)
        if isinstance(content, str):
            if not (earlier := target.joinpath(*_parts(content))).is_file():
                raise InputError(f"the archive holds {name[:200]!r}, a link to a file that it lacks; pack it again")
            length, content = earlier.stat().st_size, earlier.open("rb")
        path = target.joinpath(*parts)
        new = {target.joinpath(*parts[:depth]) for depth in range(len(parts))} - folders if content else set()
        _spend(budget, spent := spent + max(length, _BLOCK) + _BLOCK * len(new))
        if content:
            folders |= new
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                with content, path.open("xb") as file:
                    shutil.copyfileobj(content, file)  # no reader gives more than the size that it stated
                    files, size = files + 1, size + file.tell()
            except (FileExistsError, NotADirectoryError):
                raise InputError(f"the archive holds {name[:200]!r} twice; pack it again") from None
    if not files:
        raise InputError("the archive holds no files")
    return {"files": files, "size": size}


def _parts(name: str) -> list[str]:
    path = name.replace("\\", "/")
    parts = [part for part in path.split("/") if part not in ("", ".")]
    if re.match(r"/|[A-Za-z]:/", path) or ".." in parts or len(parts) > _MAX_DEPTH:
        raise InputError(
            f"the archive holds {name[:200]!r}, but names must be relative, without `..`, and at most "
            f"{_MAX_DEPTH} deep; pack it again from inside its folder"
        )
    return parts


def _spend(budget: int, size: int) -> None:
    if size > budget:
        raise InputError(
            f"the archive unpacks to more than {budget:,} bytes; that is the least of the coordinator's limit, its "
            f"free disk, and {MAX_RATIO} times the archive's own size"
        )


def _is_model(target: Path) -> bool:
    if not target.is_file():
        return False
    from fusefleet.checkpoints.safetensors_file import is_model_file  # slow to import

    return is_model_file(target)


def _sync(target: Path) -> None:
    """Flushes the files, so that after a power cut no name points at unwritten data. One call covers them all."""
    if sys.platform != "linux":
        os.sync()
    elif ctypes.CDLL(None, use_errno=True).syncfs(os.open(target, os.O_RDONLY)):
        raise InputError(f"the files cannot be stored: {os.strerror(ctypes.get_errno())}")


if __name__ == "__main__":
    with suppress(ValueError):  # it is lower already
        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    try:
        facts = unpack(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]), *sys.argv[4:])
        _sync(Path(sys.argv[2]))
        print(json.dumps(facts | {"is_model": _is_model(Path(sys.argv[2]))}))
    except InputError as refusal:
        print(f"error: {refusal}", file=sys.stderr)
        sys.exit(2)
