"""A download that goes on where it was cut, even in another process.

What has come so far lies beside the target, in `.NAME.SHA256.partial`. A checkpoint's ETag is its SHA-256, so that name
says both what to ask for with `If-Range` and what the whole must hash to, wherever `latest` has moved to since.
"""

import glob
import hashlib
import os
import re
from collections.abc import Callable
from pathlib import Path

import httpx

from fusefleet.client.errors import ClientError


class Partial:
    def __init__(self, target: Path) -> None:
        self._target, self._prefix = target, f".{target.name[:40]}."
        found = next(target.parent.glob(f"{glob.escape(self._prefix)}{'[0-9a-f]' * 64}.partial"), None)
        self._sha256 = found.name.split(".")[-2] if found else ""

    @property
    def size(self) -> int:
        return self._path.stat().st_size if self._sha256 else 0

    def headers(self) -> dict[str, str]:
        headers = {"Accept-Encoding": "identity"}
        if size := self.size:  # from its last byte, since a range that starts at the end of a file is refused
            headers |= {"Range": f"bytes={size - 1}-", "If-Range": f'"{self._sha256}"'}
        return headers

    def receive(self, response: httpx.Response, progress: Callable[[int, int], None]) -> None:
        """Takes the reply to a request with those headers: the rest of the same file, or the whole of another."""
        sha256 = response.headers.get("ETag", "").removeprefix("W/").strip('"')
        if not re.fullmatch("[0-9a-f]{64}", sha256):
            raise ClientError(f"{response.url} came without its SHA-256 as its ETag; a proxy must pass that header on")
        if sha256 != self._sha256:
            self.discard()
        start = re.match(r"bytes (\d+)-", response.headers.get("Content-Range", ""))
        done = int(start[1]) if start else 0
        total = done + int(response.headers.get("Content-Length", 0))
        self._sha256 = sha256
        # Not for appending: two downloads of one file then write the same bytes to the same places.
        with open(os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
            file.seek(done)
            for chunk in response.iter_bytes():
                done += file.write(chunk)
                progress(done, max(total, done))
            file.flush()
            os.fsync(file.fileno())

    def finish(self) -> bool:
        """Puts it in the target's place if it is right, and else removes it."""
        with self._path.open("rb") as file:
            is_right = hashlib.file_digest(file, "sha256").hexdigest() == self._sha256
        if is_right:
            self._path.replace(self._target)
        self.discard()
        return is_right

    def discard(self) -> None:
        self._path.unlink(missing_ok=True)
        self._sha256 = ""

    @property
    def _path(self) -> Path:
        return self._target.with_name(f"{self._prefix}{self._sha256}.partial")
