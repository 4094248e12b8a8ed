"""Replies that follow a job's file until the job stops. One loop watches each such file, however many follow it."""

import asyncio
import itertools
import os
from collections.abc import AsyncGenerator, Callable, Iterator, Mapping
from contextlib import aclosing, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from fastapi.responses import StreamingResponse
from starlette.concurrency import run_in_threadpool
from starlette.types import Receive, Scope, Send

from fusefleet.api.models import State
from fusefleet.api.problems import Problem
from fusefleet.api.storage.store import Store

LOOK_S = 0.2
QUEUED_LOOKS = 10  # a queued job has no fleet to write its files, so they get only every tenth look
KEEP_ALIVE_S = 15.0
_SHARED_READS = 4

Read = Callable[[int], tuple[bytes, int]]  # from a position, to what follows it and the next position


@dataclass(frozen=True)
class _Sight:
    state: State | None  # None: the job has been deleted
    file: tuple[int, int] | None  # its size and time

    @property
    def is_last(self) -> bool:
        return self.state is None or self.state.stopped


@dataclass(eq=False)
class _Feed:
    job_id: str
    followers: int = 0
    sight: _Sight | None = None
    changed: asyncio.Event = field(default_factory=asyncio.Event)
    reads: dict[int, asyncio.Future[tuple[bytes, int]]] = field(default_factory=dict)  # since the last change

    def show(self, sight: _Sight) -> None:
        if sight != self.sight:
            self.changed.set()
            self.sight, self.changed, self.reads = sight, asyncio.Event(), {}

    async def read(self, read: Read, position: int) -> tuple[bytes, int]:
        """Followers that have caught up are all at one position, and so share one read."""
        if position not in self.reads:
            self.reads = dict(list(self.reads.items())[1 - _SHARED_READS :])
            self.reads[position] = asyncio.ensure_future(run_in_threadpool(read, position))
        try:
            return await asyncio.shield(self.reads[position])
        except OSError:
            self.reads.pop(position, None)  # so that the next follower tries for itself
            raise


class Following:
    """All but `response` runs in the event loop's thread."""

    def __init__(self, store: Store, max_streams: int) -> None:
        self._store, self._max_streams, self._streams = store, max_streams, 0
        self._feeds: dict[Path, _Feed] = {}
        self._watcher: asyncio.Task[None] | None = None

    def response(
        self, job_id: str, path: Path, read: Read, position: int, headers: Mapping[str, str], keep_alive: bytes = b""
    ) -> StreamingResponse:
        """`keep_alive` fills a silence, which a proxy would take for death."""
        return _CountedResponse(self, self._chunks(job_id, path, read, position, keep_alive), headers)

    @contextmanager
    def counting(self) -> Iterator[None]:
        if self._streams >= self._max_streams:
            detail = f"the coordinator has {self._streams} streams open, which is all that its limit on files allows"
            raise Problem(503, "overloaded", detail, {"Retry-After": "5", "Connection": "close"})
        self._streams += 1
        try:
            yield
        finally:
            self._streams -= 1

    async def _chunks(
        self, job_id: str, path: Path, read: Read, position: int, keep_alive: bytes
    ) -> AsyncGenerator[bytes, None]:
        feed = self._feeds.setdefault(path, _Feed(job_id))
        feed.followers += 1
        if self._watcher is None or self._watcher.done():
            self._watcher = asyncio.create_task(self._watch())
        try:
            while True:
                sight, changed = feed.sight, feed.changed  # taken first, or the last lines could be missed
                while True:
                    chunk, position = await feed.read(read, position)
                    if not chunk:
                        break
                    yield chunk
                if sight and sight.is_last:
                    return
                while not await _is_set_within(changed, KEEP_ALIVE_S if keep_alive else None):
                    yield keep_alive
        finally:
            feed.followers -= 1
            if not feed.followers and self._feeds.get(path) is feed:
                del self._feeds[path]

    async def _watch(self) -> None:
        writes = None
        for turn in itertools.count():
            if not (feeds := dict(self._feeds)):
                return
            before, writes = writes, self._store.writes
            sights = await run_in_threadpool(self._look, feeds, writes != before, turn % QUEUED_LOOKS == 0)
            for path, sight in sights.items():
                feeds[path].show(sight)
                if sight.is_last and self._feeds.get(path) is feeds[path]:
                    del self._feeds[path]  # whoever comes after a resume must not be told of this end
            await asyncio.sleep(LOOK_S)

    def _look(self, feeds: dict[Path, _Feed], is_written: bool, at_queued: bool) -> dict[Path, _Sight]:
        """A job's state is asked for before its file, and only if the store has been written since."""
        sights = {}
        for path, feed in feeds.items():
            if feed.sight is None or is_written:
                record = self._store.get(feed.job_id)
                sights[path] = _Sight(record.job.state if record else None, _size_and_time(path))
            elif at_queued or feed.sight.state is not State.QUEUED:
                sights[path] = _Sight(feed.sight.state, _size_and_time(path))
        return sights


class _CountedResponse(StreamingResponse):
    def __init__(self, following: Following, chunks: AsyncGenerator[bytes, None], headers: Mapping[str, str]) -> None:
        super().__init__(chunks, headers=headers)
        self._following, self._chunks = following, chunks

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._following.counting():
            async with aclosing(self._chunks):
                await super().__call__(scope, receive, send)


async def _is_set_within(event: asyncio.Event, seconds: float | None) -> bool:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
    return event.is_set()


def _size_and_time(path: Path) -> tuple[int, int] | None:
    try:
        with path.open("rb", buffering=0) as file:  # on NFS, only opening it shows another host's writes at once
            status = os.fstat(file.fileno())
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns
