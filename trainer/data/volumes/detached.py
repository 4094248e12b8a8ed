"""The file in which a NRRD or MetaImage header says that its voxels are.

ITK would open any path that a header names. So we read the header first, and allow only one plainly named file.
"""

import mmap
import re
import zlib
from pathlib import Path

from fusefleet.configs.data_roots import require_inside_roots
from fusefleet.trainer.data.files.raw import UnreadableError

_HEADER_BYTES = 1 << 20
_META_KEY = b"ElementDataFile"


def data_file(path: Path) -> tuple[Path, bool]:
    """The file with the voxels, which may be `path` itself, and whether they are compressed."""
    with path.open("rb") as file:
        start = file.read(_HEADER_BYTES)
    name, is_packed = _of_nrrd(start) if path.suffix.lower() in (".nrrd", ".nhdr") else _of_metaimage(start)
    if name is None:
        return path, is_packed
    text = name.decode(errors="surrogateescape")
    if not text.isprintable() or re.search(r"^(LIST|-$|~)|[%\\:]", text):
        raise UnreadableError("its voxels are not in one plainly named file; save it as one file")
    require_inside_roots(file_path := path.parent / text, f"{path}: its data file {text[:200]}")
    if path.suffix.lower() not in (".nhdr", ".mhd"):
        raise UnreadableError("its voxels are in another file, so its name must end in .nhdr or .mhd")
    if not file_path.is_file():
        raise UnreadableError(f"its data file {text[:200]} is missing")
    return file_path, is_packed


def verify_metaimage(path: Path, voxels: Path) -> None:
    """Refuses two faults that ITK would let pass: a second data file name in the header, and a damaged stream."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        if content.find(_META_KEY, (named := content.find(_META_KEY)) + 1) >= 0:
            raise UnreadableError("its header names its data file twice")
        if not re.search(rb"CompressedData\s*=\s*[Tt1]", content[:named]):
            return
        start = content.find(b"\n", named) + 1 if voxels == path else 0
    stream = zlib.decompressobj(32 + zlib.MAX_WBITS)  # zlib's or gzip's
    with voxels.open("rb") as file:
        file.seek(start)
        while not stream.eof:
            if not (piece := file.read(1 << 14)):
                raise UnreadableError("it is cut short")
            stream.decompress(piece)


def _of_nrrd(start: bytes) -> tuple[bytes | None, bool]:
    header, *rest = re.split(rb"\n\r?\n", start, maxsplit=1)
    if not start.startswith(b"NRRD") or (not rest and len(start) == _HEADER_BYTES):
        raise UnreadableError("it is not a NRRD file")
    names = re.findall(rb"(?i)[\r\n]data ?file: [ \t]*([^\r\n]*)", header)
    if names[1:]:
        raise UnreadableError("its header names its data file twice")
    return names[0] if names else None, not re.search(rb"(?i)\nencoding: *raw", header)


def _of_metaimage(start: bytes) -> tuple[bytes | None, bool]:
    if not (found := re.search(rb"(?m)^[ \t]*" + _META_KEY + rb"[ \t]*=[ \t]*([^\s=][^\r\n]*)", start)):
        raise UnreadableError("it is not a MetaImage file")
    name, header = found[1].rstrip(), start[: found.start()]
    is_packed = re.search(rb"CompressedData\s*=\s*[Tt1]|BinaryData\s*=\s*[Ff0]", header)
    return None if name in (b"LOCAL", b"Local", b"local") else name, bool(is_packed)
