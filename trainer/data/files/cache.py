"""The folder of decoded images that ranks and jobs share. No failure here is an error: it only costs decoding.

KEY.pixels   a shard's images, one after another      KEY.index   the images' records, and a checksum
KEY.lock     held by whoever is decoding the shard    ID.lease    the keys that a living process uses
KEY.upload   the upload that the images come from, with which they are removed

Only the user can read any of them.
"""

import hashlib
import io
import math
import os
import secrets
import shutil
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from fusefleet.configs.errors import InputError
from fusefleet.system.atomic import replacing
from fusefleet.system.file_locks import try_lock, wait_for_lock
from fusefleet.system.image_cache import cache_folder, forget_deleted_uploads, key_and_kind, upload_around

DEFAULT_GB = 50
_SPARE_BYTES = 2 << 30  # of the disk are left free, for checkpoints and other programs
_OPEN_FILES = 64


def _limit_bytes() -> float:
    given = os.environ.get("FUSEFLEET_IMAGE_CACHE_GB") or str(DEFAULT_GB)
    with suppress(ValueError):
        if 0 <= float(given) < math.inf:
            return float(given) * 1e9
    raise InputError(f"FUSEFLEET_IMAGE_CACHE_GB is `{given}`; give a number of gigabytes, or 0 to keep nothing")


class ImageCache:
    """A handle on the cache. While it exists, no process evicts its `keys`. `source` is the folder of the images."""

    def __init__(self, keys: Sequence[str], source: Path) -> None:
        self.folder, self._limit, self._upload = cache_folder(), _limit_bytes(), upload_around(source)
        self._is_full = False
        self._open: dict[str, BinaryIO] = {}
        self._held = ExitStack()
        weakref.finalize(self, self._held.close)
        try:
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            forget_deleted_uploads()  # a coordinator cannot reach the caches of other hosts
            with self._exclusively():
                path = self.folder / f"{secrets.token_hex(16)}.lease"
                lease = self._held.enter_context(_create(path, "xb"))
                self._held.callback(path.unlink, missing_ok=True)
                try_lock(lease)
                lease.write(" ".join(keys).encode())
        except OSError:
            self._is_full = True

    def index(self, key: str) -> bytes | None:
        try:
            stored = (self.folder / f"{key}.index").read_bytes()
        except OSError:
            return None
        return stored[32:] if hashlib.sha256(stored[32:]).digest() == stored[:32] else None

    def write_index(self, key: str, content: bytes) -> None:
        if self._limit:
            with suppress(OSError):
                self._note_upload(key)
                with replacing(self.folder / f"{key}.index", durable=False, mode=0o600) as file:
                    file.write(hashlib.sha256(content).digest() + content)

    def path(self, key: str) -> Path:
        """The file of the shard's pixels, which may have been evicted."""
        return self.folder / f"{key}.pixels"

    def holds(self, key: str, size: int) -> bool:
        """Whether the shard's pixels are all there. It also marks them as used just now."""
        path = self.path(key)
        with suppress(OSError):
            os.utime(path)
        with suppress(OSError):
            return path.stat().st_size == size
        return False

    def read(self, key: str, offset: int, size: int) -> bytes | None:
        """Thread-safe. Unlike a memory map, it reads from the disk only the bytes that are asked for."""
        try:
            with ExitStack() as opened:
                if (file := self._open.get(key)) is None:
                    keeper = self._held if len(self._open) < _OPEN_FILES else opened
                    file = keeper.enter_context(self.path(key).open("rb", buffering=0))
                    if keeper is self._held:
                        self._open[key] = file
                content = os.pread(file.fileno(), size, offset)
        except OSError:
            return None
        return content if len(content) == size else None

    @contextmanager
    def claim(self, key: str) -> Iterator[bool]:
        """False while another process has claimed the shard."""
        with ExitStack() as held:
            is_mine = True
            if self._limit:
                with suppress(OSError):
                    is_mine = try_lock(held.enter_context(_create(self.folder / f"{key}.lock", "ab"))) is not False
            yield is_mine

    @contextmanager
    def writing(self, key: str) -> Iterator[Callable[[memoryview], None]]:
        """Yields a function that writes a shard's pixels piece by piece. The shard is kept only if all of it fits."""
        partial, written = self.folder / f".{key}.pixels.{secrets.token_hex(4)}.partial", 0

        def write(piece: memoryview) -> None:
            nonlocal written
            written += piece.nbytes
            self._is_full |= written > self._limit
            if file and not self._is_full:
                try:
                    self._is_full = file.write(piece) != piece.nbytes
                except OSError:
                    self._is_full = True

        with ExitStack() as held:
            file = None
            if not self._is_full:
                with suppress(OSError):
                    self._note_upload(key)
                    file = held.enter_context(_create(partial, "xb"))
                    held.callback(partial.unlink, missing_ok=True)
            yield write
            self._is_full |= file is None
            if file and self.make_room(0):  # the partial file counts already
                with suppress(OSError):
                    os.fsync(file.fileno())
                    partial.replace(self.path(key))

    def make_room(self, size: int) -> bool:
        """Evicts the least recently used shards that no process leases. After one failure, it always returns False."""
        if not self._is_full:
            self._is_full = True
            with suppress(OSError), self._exclusively():
                self._is_full = not self._evict(size)
        return not self._is_full

    def _note_upload(self, key: str) -> None:
        with _create(self.folder / f"{key}.upload", "wb") as file:
            file.write(self._upload)

    def _evict(self, size: int) -> bool:
        leased: set[str] = set()
        files: dict[str, list[tuple[float, int, str]]] = {}
        for entry in os.scandir(self.folder):
            with suppress(FileNotFoundError):
                if (ours := key_and_kind(entry.name)) and ours[1] == "lease":
                    leased.update(_leased_keys(Path(entry)))
                elif ours:
                    files.setdefault(ours[0], []).append((entry.stat().st_mtime, entry.stat().st_size, entry.path))
        sizes = {key: sum(file[1] for file in group) for key, group in files.items()}
        excess = size + max(sum(sizes.values()) - self._limit, _SPARE_BYTES - shutil.disk_usage(self.folder).free)
        idle = sorted(files.keys() - leased, key=lambda key: max(files[key]))
        if excess > sum(sizes[key] for key in idle):
            return False
        for key in idle:
            if excess <= 0:
                break
            for _, _, path in files[key]:
                Path(path).unlink(missing_ok=True)
            excess -= sizes[key]
        return True

    @contextmanager
    def _exclusively(self) -> Iterator[None]:
        with _create(self.folder / "cache.lock", "ab") as file:
            if not wait_for_lock(file, 20):
                raise TimeoutError
            yield


def _create(path: Path, mode: str) -> BinaryIO:
    return io.FileIO(path, mode, opener=lambda name, flags: os.open(name, flags, 0o600))


def _leased_keys(path: Path) -> list[str]:
    with path.open("r+b") as lease:
        if try_lock(lease) is False:
            return lease.read().decode(errors="replace").split()
    path.unlink()  # its process is gone
    return []
