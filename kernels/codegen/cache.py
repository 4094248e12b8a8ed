"""The disk cache of compiled kernels and tuning results, which processes and hosts may share."""

import contextlib
import dataclasses
import functools
import hashlib
import os
import uuid
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar, overload

import filelock
import llvmlite

from fusefleet.kernels.codegen.target import Target
from fusefleet.system.cache_root import cache_root

Item = TypeVar("Item")
Made = TypeVar("Made")

_DIGEST_BYTES = hashlib.sha256().digest_size


class KernelCache:
    """Entries for one CPU, one LLVM and one text of the generator. Where it cannot write, it makes them anew."""

    def __init__(self, target: Target) -> None:
        cpu = dataclasses.replace(target, guard=True)  # with the guard off, the same choices hold
        self.folder = cache_root() / "kernels" / digest(f"{cpu} {llvmlite.__version__} {source_digest()}")

    def __contains__(self, name: str) -> bool:
        return os.path.exists(self.folder / name)

    @property
    def is_writable(self) -> bool:
        return os.access(self.folder, os.W_OK)

    @overload
    def get(self, name: str, make: Callable[[], bytes]) -> bytes: ...
    @overload
    def get(self, name: str, make: Callable[[], bytes], wait: bool) -> bytes | None: ...
    def get(self, name: str, make: Callable[[], bytes], wait: bool = True) -> bytes | None:
        """The entry, made if need be. While another process is making it: waits, or else gives None."""
        if (found := self._read(name)) is not None:
            return found
        with contextlib.ExitStack() as held:
            try:
                self.folder.mkdir(parents=True, exist_ok=True)
                # The lock only saves work, so a holder that is stuck is not waited for without end.
                held.enter_context(filelock.FileLock(self.folder / f"{name}.lock", timeout=120 if wait else 0))
            except filelock.Timeout:
                if not wait:
                    return None
            except (OSError, NotImplementedError):
                pass
            if (found := self._read(name)) is None:
                found = make()
                self._write(name, found)
            return found

    def _read(self, name: str) -> bytes | None:
        try:
            stored = (self.folder / name).read_bytes()
        except OSError:
            return None
        content = stored[_DIGEST_BYTES:]
        return content if hashlib.sha256(content).digest() == stored[:_DIGEST_BYTES] else None

    def _write(self, name: str, content: bytes) -> None:
        partial = self.folder / f"{name}.{uuid.uuid4().hex}"
        try:
            partial.write_bytes(hashlib.sha256(content).digest() + content)
            partial.replace(self.folder / name)
        except OSError:
            with contextlib.suppress(OSError):
                partial.unlink()


def sharing_work(items: Sequence[Item], get: Callable[[Item, bool], Made | None]) -> Iterator[tuple[Item, Made]]:
    """`get(item, wait)` of each. It waits only in a second round, so processes with one cache divide the making."""
    for wait in (False, True):
        taken = []
        for item in items:
            if (made := get(item, wait)) is None:
                taken.append(item)
            else:
                yield item, made
        items = taken


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:24]


@functools.cache
def source_digest() -> str:
    """Of all that decides a kernel's code or a choice. The public operators only use kernels."""
    root = Path(__file__).parents[1]
    users = ("operators", "__init__.py")
    paths = (path for path in sorted(root.rglob("*.py")) if path.relative_to(root).parts[0] not in users)
    return digest("".join(path.read_text("utf-8") for path in paths))
