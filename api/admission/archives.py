"""The members of a zip or tar archive. Where the standard library would pass over damage, these raise."""

import stat
import struct
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from typing import IO, NamedTuple, Self

from fusefleet.configs.errors import InputError

_UTF8_FLAG = 0x800
_UNICODE_PATH = 0x7075  # Info-ZIP's extra field, which has a name in UTF-8 too
_DIRECTORY_ENTRY = b"PK\1\2"
_MAX_PADDING = 64 << 20  # tar fills its last record with zeros, and a tape's records are large


class ArchiveMember(NamedTuple):
    name: str
    size: int
    content: IO[bytes] | str | None  # or the name of an earlier member with the same content; None for a folder


def zip_members(archive: zipfile.ZipFile, encoding: str | None) -> Iterator[ArchiveMember]:
    for member in archive.infolist():
        if _DIRECTORY_ENTRY in member.comment + member.extra:  # a wrong length has swallowed the entries after it
            raise zipfile.BadZipFile("its directory is broken")
        name = _zip_name(member, encoding)
        if stat.S_IFMT(member.external_attr >> 16) not in (0, stat.S_IFREG, stat.S_IFDIR):
            raise _not_plain(name)
        with archive.open(member) as content:
            yield ArchiveMember(name, member.file_size, None if name.endswith(("/", "\\")) else content)


def _zip_name(member: zipfile.ZipInfo, encoding: str | None) -> str:
    """macOS writes UTF-8 without saying so. Windows writes its own code page, and nothing tells which that was."""
    if member.flag_bits & _UTF8_FLAG:
        return member.orig_filename
    written, extra = member.orig_filename.encode("cp437"), member.extra
    while len(extra) >= 4:
        kind, length = struct.unpack_from("<HH", extra)
        field, extra = extra[4 : 4 + length], extra[4 + length :]
        if kind == _UNICODE_PATH and field[:5] == struct.pack("<BI", 1, zlib.crc32(written)) and field[5:]:
            return field[5:].decode()
    try:
        return written.decode(encoding or "utf-8")
    except UnicodeDecodeError:
        raise InputError(
            f"the zip archive's names are not in {encoding or 'UTF-8'}, and it does not say which code page they are "
            f"in; upload the folder itself, or give an `encoding`, such as cp850, in which one of them reads "
            f"{written.decode('cp850')[:200]!r}"
        ) from None


class StrictHeader(tarfile.TarInfo):
    """`tarfile` takes a damaged or missing header for the archive's end. The true end is a block of zeros."""

    @classmethod
    def fromtarfile(cls, tar: tarfile.TarFile) -> Self:
        try:
            return super().fromtarfile(tar)
        except tarfile.EOFHeaderError:  # type: ignore[attr-defined]
            raise
        except tarfile.HeaderError as error:
            raise tarfile.ReadError(f"{error} at byte {tar.offset:,}") from None


def tar_members(tar: tarfile.TarFile) -> Iterator[ArchiveMember]:
    """The members of an archive that was opened with `StrictHeader`."""
    while member := tar.next():
        if member.islnk():  # which is how `tar -h` stores a file that two links lead to
            yield ArchiveMember(member.name, 0, member.linkname)
        elif member.isfile() or member.isdir():
            yield ArchiveMember(member.name, member.size, tar.extractfile(member))
        else:
            raise _not_plain(member.name)
    rest = tar.fileobj.read(_MAX_PADDING)  # reaching the end also makes a decompressor compare its checksum
    if rest.strip(b"\0") or len(rest) == _MAX_PADDING:
        raise tarfile.ReadError(f"it goes on after its end at byte {tar.offset:,}")


def _not_plain(name: str) -> InputError:
    return InputError(f"the archive holds {name[:200]!r}, a link or a device; pack the files themselves (tar -h)")
