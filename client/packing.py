"""Files as the body of an upload: a tar archive that is made as it is sent, and whose size is known before."""

import hashlib
import os
import tarfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from fusefleet.client.errors import ClientError

Source = str | os.PathLike[str] | Mapping[str, Path | bytes]  # a file, a folder, or files by the names to give them

_Part = bytes | tuple[str, int]  # or a file's path and size
_CHUNK_BYTES = 1 << 20


class Body:
    def __init__(self, source: Source) -> None:
        """A file goes as it is. A folder goes with its links followed, and without names that start with a dot."""
        files: Iterable[tuple[str, Path | bytes]]
        if isinstance(source, Mapping):
            files, self._is_archive = source.items(), True
        else:
            self._is_archive = (path := Path(source)).is_dir()
            files = _files_below(path) if self._is_archive else [("", path)]
        stamp = hashlib.sha256()
        self._files: list[tuple[str, _Part]] = []
        for name, content in files:
            if isinstance(content, bytes):
                self._files.append((name, content))
                stamp.update(ascii(name).encode() + content)
            else:
                status = content.stat()
                self._files.append((name, (str(content), status.st_size)))
                stamp.update(
                    ascii((name, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)).encode()
                )
        self.stamp = stamp.hexdigest()  # it changes if any file does, although none has been read
        self.size = sum(map(_length, self._parts()))

    def __iter__(self) -> Iterator[bytes]:
        pending = bytearray()
        for part in self._parts():
            for piece in (part,) if isinstance(part, bytes) else _read(*part):
                pending += piece
                if len(pending) >= _CHUNK_BYTES:
                    yield bytes(pending)
                    pending.clear()
        yield bytes(pending)

    def _parts(self) -> Iterator[_Part]:
        if not self._is_archive:
            yield self._files[0][1]
            return
        for name, part in self._files:
            header = tarfile.TarInfo(name)
            header.size = _length(part)
            yield from (header.tobuf(errors="surrogateescape"), part, bytes(-header.size % tarfile.BLOCKSIZE))
        yield bytes(2 * tarfile.BLOCKSIZE)


def _length(part: _Part) -> int:
    return len(part) if isinstance(part, bytes) else part[1]


def _read(path: str, size: int) -> Iterator[bytes]:
    with open(path, "rb") as file:
        while piece := file.read(min(_CHUNK_BYTES, size)):
            size -= len(piece)
            yield piece
        if size or file.read(1):
            raise ClientError(f"{path} changed while it was being uploaded; upload again")


def _files_below(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[tuple[str, Path]]:
    if (real := folder.resolve()) in above:  # a link back up
        return
    for path in sorted(folder.iterdir()):
        if path.name.startswith("."):
            continue
        if path.is_dir():
            yield from ((f"{path.name}/{name}", file) for name, file in _files_below(path, (*above, real)))
        elif path.is_file():
            yield path.name, path
