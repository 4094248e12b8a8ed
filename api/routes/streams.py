"""Replies that follow a job's file until the job stops. One loop watches each such file, however many follow it."""

import asyncio
import itertools
import os
from collections import Counter
from collections.abc import AsyncGenerator, Callable, Iterator, Mapping
from contextlib import aclosing, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from fastapi.responses import StreamingResponse
from starlette.concurrency import run_in_threadpool
from starlette.types import Receive, Scope, Send

from fusefleet.api.problems import Problem
from fusefleet.api.storage.store import Store
from fusefleet.api.users.throttle import too_many
from fusefleet.configs.replies import ACTIVE, State

LOOK_S = 0.2
QUEUED_LOOKS = 10  # a queued job has no fleet to write its files, so they get only every tenth look
KEEP_ALIVE_S = 15.0
_SHARED_READS = 4

Read = Callable[[int], tuple[bytes, int]]  # from a position, to what follows it and the next position


@dataclass(frozen=True)
class _FileState:
    state: State | None  # None: the job has been deleted
    file: tuple[int, int] | None  # its size and time

    @property
    def is_last(self) -> bool:
        return self.state not in ACTIVE


@dataclass(eq=False)
class _Feed:
    job_id: str
    followers: int = 0
    file_state: _FileState | None = None
    changed: asyncio.Event = field(default_factory=asyncio.Event)
    reads: dict[int, asyncio.Future[tuple[bytes, int]]] = field(default_factory=dict)  # since the last change

    def show(self, file_state: _FileState) -> None:
        if file_state != self.file_state:
            self.changed.set()
            self.file_state, self.changed, self.reads = file_state, asyncio.Event(), {}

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


class FileStreams:
    """All but `response` runs in the event loop's thread."""

    def __init__(self, store: Store, max_streams: int, max_for_a_user: int) -> None:
        self._store, self._max_streams, self._max_for_a_user = store, max_streams, max_for_a_user
        self._streams = Counter[str]()
        self._feeds: dict[Path, _Feed] = {}
        self._watcher: asyncio.Task[None] | None = None

    def response(
        self, job_id: str, path: Path, read: Read, position: int, headers: Mapping[str, str], keep_alive: bytes = b""
    ) -> StreamingResponse:
        """`keep_alive` is sent while nothing else is, so that a proxy does not close the idle connection."""
        return _CountedResponse(self, self._chunks(job_id, path, read, position, keep_alive), headers)

    @contextmanager
    def counting(self, user: str) -> Iterator[None]:
        if self._streams[user] >= self._max_for_a_user:
            raise too_many(f"{user} has {self._streams[user]:,} streams open, which is the limit; close some", 5)
        if self._streams.total() >= self._max_streams:
            detail = (
                f"the coordinator has {self._max_streams} streams open, which is all that its limit on files allows"
            )
            raise Problem(503, "overloaded", detail, {"Retry-After": "5", "Connection": "close"})
        self._streams[user] += 1
        try:
            yield
        finally:
            self._streams[user] -= 1

    async def _chunks(
        self, job_id: str, path: Path, read: Read, position: int, keep_alive: bytes
    ) -> AsyncGenerator[bytes, None]:
        feed = self._feeds.setdefault(path, _Feed(job_id))
        feed.followers += 1
        if self._watcher is None or self._watcher.done():
            self._watcher = asyncio.create_task(self._watch())
        try:
            while True:
                file_state, changed = feed.file_state, feed.changed  # taken first, or the last lines could be missed
                while True:
                    chunk, position = await feed.read(read, position)
                    if not chunk:
                        break
                    yield chunk
                if file_state and file_state.is_last:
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
            file_states = await run_in_threadpool(self._look, feeds, writes != before, turn % QUEUED_LOOKS == 0)
            for path, file_state in file_states.items():
                feeds[path].show(file_state)
                if file_state.is_last and self._feeds.get(path) is feeds[path]:
                    del self._feeds[path]  # whoever comes after a resume must not be told of this end
            await asyncio.sleep(LOOK_S)

    def _look(self, feeds: dict[Path, _Feed], is_written: bool, at_queued: bool) -> dict[Path, _FileState]:
        """A job's state is asked for before its file, and only if the store has been written since."""
        file_states = {}
        for path, feed in feeds.items():
            if feed.file_state is None or is_written:
                record = self._store.get(feed.job_id)
                file_states[path] = _FileState(record.job.state if record else None, _size_and_time(path))
            elif at_queued or feed.file_state.state is not State.QUEUED:
                file_states[path] = _FileState(feed.file_state.state, _size_and_time(path))
        return file_states


class _CountedResponse(StreamingResponse):
    def __init__(self, following: FileStreams, chunks: AsyncGenerator[bytes, None], headers: Mapping[str, str]) -> None:
        super().__init__(chunks, headers=headers)
        self._owner, self._chunks = following, chunks

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._owner.counting(scope["principal"].name):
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
