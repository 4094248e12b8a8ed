"""The SHA-256 of open files, so that damage is found before a download begins."""

import hashlib
import os
import time
from typing import BinaryIO

TRUSTED_S = 60.0  # a disk can damage a file without changing its times, so none is trusted for long
_CHUNK_BYTES = 1 << 20


class Digests:
    """Caches digests for a while, since a download in many ranges asks for the same file's again and again."""

    def __init__(self) -> None:
        self._known: dict[tuple[int, ...], tuple[float, str]] = {}  # never changed in place, so threads need no lock

    def of(self, file: BinaryIO) -> str:
        status, now = os.fstat(file.fileno()), time.monotonic()
        key = status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        if (known := self._known.get(key)) and now - known[0] < TRUSTED_S:
            return known[1]
        digest = hashlib.sha256()
        for offset in range(0, status.st_size, _CHUNK_BYTES):
            digest.update(os.pread(file.fileno(), _CHUNK_BYTES, offset))
        fresh = {other: entry for other, entry in self._known.items() if now - entry[0] < TRUSTED_S}
        self._known = fresh | {key: (time.monotonic(), digest.hexdigest())}
        return digest.hexdigest()
