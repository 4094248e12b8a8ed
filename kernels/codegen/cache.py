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
    """Entries for one CPU, LLVM and version of the generator. An entry that cannot be written is remade each time."""

    def __init__(self, target: Target) -> None:
        cpu = dataclasses.replace(target, guard=True)  # so that runs with and without the guard share their choices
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
        """The entry, made if it is missing. If another process is making it: waits, or gives None if not `wait`."""
        if (found := self._read(name)) is not None:
            return found
        with contextlib.ExitStack() as held:
            try:
                self.folder.mkdir(parents=True, exist_ok=True)
                # The lock only avoids duplicate work, so stop waiting for a holder that is stuck.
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
    """Yields (item, `get(item, wait)`) for each item.

    The first round skips what another process is making and only the second waits, so processes that share a cache
    divide the work.
    """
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
    """A hash of the source that decides kernels' code and choices: all of `kernels/` but the public operators."""
    root = Path(__file__).parents[1]
    users = ("operators", "__init__.py")
    paths = (path for path in sorted(root.rglob("*.py")) if path.relative_to(root).parts[0] not in users)
    return digest("".join(path.read_text("utf-8") for path in paths))
