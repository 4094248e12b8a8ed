"""Jobs in SQLite, and in memory whatever is newer than that."""

import json
import logging
import os
import sqlite3
import threading
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import chain, groupby, zip_longest
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

from pydantic_core import from_json

from fusefleet.api.models import adapter
from fusefleet.api.storage.idempotency import Idempotency
from fusefleet.api.storage.migrations import migrate
from fusefleet.api.storage.record import Record
from fusefleet.configs.errors import InputError
from fusefleet.configs.replies import Job, State

log = logging.getLogger(__name__)


class CannotStoreError(Exception):
    """The store cannot be written, most likely because its disk is full. Nothing was changed."""


class UploadUser(NamedTuple):
    id: str
    state: State
    owner: str
    name: str
    uploads: dict[str, str | None]
    data: dict[str, Any]  # that section of its spec


class Store:
    """Safe to share between threads.

    There are three ways to change a job. `save` is for what is promised: it reaches the disk, or fails. `put` is for
    what has happened anyway: on a full disk it is shown all the same, and written when there is room. `note` is for
    progress, which can be read again from the run folder, and waits for the next write.
    """

    def __init__(self, path: Path, *, has_locks: bool = True) -> None:
        self._lock = threading.RLock()
        self._newer: dict[str, Record | None] = {}  # None: deleted
        self._positions: dict[str, int] | None = None  # of the queued jobs; None after any write
        self.is_behind = False  # a `put` or a `delete` has yet to reach the disk
        self.writes = 0  # it grows whenever a job's state may have changed
        address = path.absolute().as_uri() + ("" if has_locks else "?vfs=unix-none")
        try:
            with ExitStack() as on_error:
                self._db = sqlite3.connect(address, uri=True, isolation_level=None, check_same_thread=False, timeout=1)
                on_error.callback(self._db.close)  # which rolls a failed migration back
                # Exclusive, WAL needs no shared-memory file, which a full disk or a network's could not give it.
                self._db.execute("PRAGMA locking_mode = EXCLUSIVE")
                self._db.execute("PRAGMA journal_mode = WAL")
                self._db.execute("PRAGMA synchronous = FULL")
                migrate(self._db, path)
                on_error.pop_all()
        except (sqlite3.DatabaseError, OSError) as error:
            raise InputError(f"cannot open the job store {path}: {error}") from error

    def close(self) -> None:
        with self._lock:
            self.flush()
            self._db.close()

    def query(self, sql: str, *values: object) -> list[Any]:
        with self._lock:
            return self._db.execute(sql, values).fetchall()

    def write(self, *statements: tuple[Any, ...]) -> None:
        """Writes to tables other than `jobs`, in one transaction. Each statement is SQL followed by its values."""
        with self._transaction(changes_jobs=False):
            for sql, *values in statements:
                self._db.execute(sql, values)

    def add(self, record: Record, idempotency: Idempotency | None = None) -> None:
        columns = "state, launcher, priority, bytes, record, id, owner, sweep, idempotency_key, spec_digest"
        key, digest = (idempotency.key, idempotency.spec_digest) if idempotency else (None, None)
        with self._transaction():
            self._db.execute(
                f"INSERT INTO jobs ({columns}) VALUES ({', '.join('?' * 10)})",
                (*_columns(record), record.job.owner, record.job.sweep, key, digest),
            )

    def save(self, record: Record) -> None:
        with self._transaction():
            self._write(record.job.id, record)

    def put(self, record: Record) -> None:
        self._write_or_defer(record.job.id, record)

    def delete(self, job_id: str) -> None:
        self._write_or_defer(job_id, None)

    def note(self, record: Record) -> None:
        with self._lock:
            self._newer[record.job.id] = record

    def flush(self) -> bool:
        """Whether the disk now has everything."""
        try:
            if self._newer:
                with self._transaction():
                    pass
        except CannotStoreError:
            return False
        return True

    def get(self, job_id: str) -> Record | None:
        try:
            return self._newer[job_id]  # without the lock, so that those who poll a job wait for no write
        except KeyError:
            return next(iter(self._select("id = ?", job_id)), None)

    def find(self, idempotency_key: str) -> tuple[Record, str] | None:
        """The job that was submitted with this key, and its spec's digest at the time."""
        for job_id, digest in self.query("SELECT id, spec_digest FROM jobs WHERE idempotency_key = ?", idempotency_key):
            if record := self.get(job_id):
                return record, digest
        return None

    def heads(self) -> list[Record]:
        """The first job in each user's queue for each launcher."""
        heads, queue = [], [("", "")]
        after = "SELECT launcher, owner FROM jobs WHERE state = 'queued' AND {} ORDER BY launcher, owner LIMIT 1"
        in_turn = "state = 'queued' AND launcher = ? AND owner = ? ORDER BY priority DESC, seq LIMIT ?"
        with self._lock:
            while queue := (
                self.query(after.format("launcher = ? AND owner > ?"), *queue[0])
                or self.query(after.format("launcher > ?"), queue[0][0])
            ):
                first = self._select(in_turn, *queue[0], 1 + self._behind_by())  # any newer record may have left it
                heads += [record for record in first if record.job.state == "queued"][:1]
        return heads

    def count_queued(self, owner: str) -> int:
        return self.query("SELECT count(*) FROM jobs WHERE owner = ? AND state = 'queued'", owner)[0][0]

    def bytes_of(self, owner: str) -> int:
        """The size of a user's checkpoints, as of the last write."""
        return self.query("SELECT coalesce(sum(bytes), 0) FROM jobs WHERE owner = ?", owner)[0][0]

    def launched(self) -> list[Record]:
        """The jobs that should have a fleet."""
        records = self._select("state IN ('starting', 'running')")
        return [record for record in records if record.job.state in ("starting", "running")]

    def with_uploads(self) -> list[UploadUser]:
        """The jobs that hold an upload, newest first. There may be thousands, so no more of each is read."""
        parts = "json_extract(record, '$.job.owner', '$.job.name', '$.job.uploads', '$.job.spec.data')"
        sql = f"SELECT id, state, {parts} FROM jobs WHERE json_extract(record, '$.job.uploads') != '{{}}'"
        with self._lock:  # only `add` and `save` change what a job holds, and they reach the disk
            rows = self.query(f"{sql} ORDER BY seq DESC")
            states = {job_id: record and record.job.state for job_id, record in self._newer.items()}
        newest = ((job_id, states.get(job_id, state), text) for job_id, state, text in rows)
        return [UploadUser(job_id, State(state), *from_json(text)) for job_id, state, text in newest if state]

    def counts(self, viewer: str | None = None) -> Counter[str]:
        """How many jobs are in each state."""
        if viewer is not None:
            return Counter(self.states(viewer=viewer).values())
        with self._lock:
            counts = Counter(dict(self.query("SELECT state, count(*) FROM jobs GROUP BY state")))
            for job_id, record in self._newer.items():
                counts.subtract(state for (state,) in self.query("SELECT state FROM jobs WHERE id = ?", job_id))
                counts.update([record.job.state.value] if record else [])
        return counts

    def shown(self, job: Job) -> Job:
        """The job with its place in the queue. That is never stored, since one job's start would change thousands."""
        position = self.queue_positions().get(job.id) if job.state is State.QUEUED else None
        return replace(job, queue_position=position) if position else job

    def page(
        self, cursor: int | None, limit: int, states: Collection[State] = (), viewer: str | None = None
    ) -> tuple[list[bytes], int | None]:
        """Up to `limit` jobs as JSON, newest first, and the cursor of the page after. No `states` means all."""
        wanted = sorted({state.value for state in states})
        among = f"AND state IN ({', '.join('?' * len(wanted))})" if wanted else ""
        seen, viewers = _seen_by(viewer)
        # The inner query needs only an index, so just the page's own records are read.
        seqs = f"SELECT seq FROM jobs WHERE seq < ? {among} AND {seen} ORDER BY seq DESC LIMIT ?"
        sql = f"SELECT id, json_extract(record, '$.job'), seq FROM jobs WHERE seq IN ({seqs}) ORDER BY seq DESC"
        with self._lock:
            rows, jobs = self.query(sql, 2**63 - 1 if cursor is None else cursor, *wanted, *viewers, limit + 1), []
            positions = self.queue_positions()
            for job_id, text, _ in rows[:limit]:
                if job_id in self._newer:
                    if (record := self._newer[job_id]) is None or (states and record.job.state not in states):
                        continue
                    text = adapter(Job).dump_json(record.job).decode()
                if position := positions.get(job_id):  # no string can match this, as its quotes would be escaped
                    text = text.replace('"queue_position":null', f'"queue_position":{position}', 1)
                jobs.append(text.encode())
        return jobs, rows[limit - 1][2] if len(rows) > limit else None

    def states(self, words: Collection[str] = (), viewer: str | None = None) -> dict[str, str]:
        """Each job's state by its id, newest first. With `words`, only of the jobs that have them all, in any case.

        They are looked for in the id, the name, and the names of the model and the data, as the dashboard shows them.
        """
        keys = ("name", "spec.model.arch", "spec.model.file", "spec.data.builtin", "spec.data.path")
        fields = ", ".join(f"'$.job.{key}'" for key in keys)
        described = f"json_extract(record, {fields})" if words else "NULL"
        seen, viewers = _seen_by(viewer)
        with self._lock:
            rows = self.query(f"SELECT id, state, {described} FROM jobs WHERE {seen} ORDER BY seq DESC", *viewers)
            newer = dict(self._newer)
        found = {job_id: state for job_id, state, fields in rows if not words or _has_all(words, job_id, fields)}
        found |= {job_id: record and record.job.state.value for job_id, record in newer.items() if job_id in found}
        return {job_id: state for job_id, state in found.items() if state}

    def queue_positions(self) -> dict[str, int]:
        """Each queued job's place in its launcher's queue, from 1, if the users take turns."""
        with self._lock:
            if self._positions is None:
                sql = (
                    "SELECT launcher, owner, seq, id FROM jobs WHERE state = 'queued' ORDER BY 1, 2, priority DESC, seq"
                )
                gone = {job_id for job_id, new in self._newer.items() if new is None or new.job.state != "queued"}
                self._positions = {}
                for _, rows in groupby((row for row in self.query(sql) if row[3] not in gone), itemgetter(0)):
                    queues = sorted([row[2:] for row in own] for _, own in groupby(rows, itemgetter(1)))
                    in_turn = filter(None, chain.from_iterable(zip_longest(*queues)))
                    self._positions |= {job_id: place for place, (_, job_id) in enumerate(in_turn, 1)}
            return self._positions

    def _behind_by(self) -> int:
        return len(self._newer) if self.is_behind else 0

    def _write_or_defer(self, job_id: str, record: Record | None) -> None:
        with self._lock:
            self._newer[job_id], self._positions = record, None
            self.writes += 1
            if not self.flush() and not self.is_behind:
                self.is_behind = True
                log.error("cannot write to the job store; its changes are kept in memory until the disk has room")

    @contextmanager
    def _transaction(self, changes_jobs: bool = True) -> Iterator[None]:
        """Every transaction also writes the changes that so far are only in memory."""
        with self._lock:
            try:
                with self._db:
                    self._db.execute("BEGIN")
                    for job_id, record in self._newer.items():
                        self._write(job_id, record)
                    yield
            except sqlite3.OperationalError as error:
                raise CannotStoreError(str(error)) from error
            self._newer, self._positions, self.is_behind = {}, None if changes_jobs else self._positions, False
            self.writes += 1

    def _write(self, job_id: str, record: Record | None) -> None:
        if record is None:
            self._db.execute("DELETE FROM jobs WHERE id = ?", (job_id,))
            self._db.execute("DELETE FROM shares WHERE kind = 'job' AND subject = ?", (job_id,))
        else:
            sql = "UPDATE jobs SET state = ?, launcher = ?, priority = ?, bytes = ?, record = ? WHERE id = ?"
            self._db.execute(sql, _columns(record))

    def _select(self, condition: str, *values: object) -> list[Record]:
        with self._lock:
            return self._newest(self.query(f"SELECT id, record FROM jobs WHERE {condition}", *values))

    def _newest(self, rows: list[Any]) -> list[Record]:
        records = (self._newer[row[0]] if row[0] in self._newer else Record.model_validate_json(row[1]) for row in rows)
        return [record for record in records if record is not None]


def _seen_by(viewer: str | None) -> tuple[str, tuple[str, ...]]:
    """A condition on jobs, and its values. With no viewer, all are seen."""
    shared = "IN (SELECT subject FROM shares WHERE kind = '{}' AND user IN (?, '*'))"
    condition = f"(owner = ? OR id {shared.format('job')} OR sweep {shared.format('sweep')})"
    return ("1", ()) if viewer is None else (condition, (viewer,) * 3)


def _has_all(words: Collection[str], job_id: str, fields: str) -> bool:
    name, arch, file, builtin, path = json.loads(fields)
    model, data = (os.path.basename(one) for one in (arch or file or "own layers", builtin or path or ""))
    text = f"{job_id} {name} {model} {data}".casefold()
    return all(word.casefold() in text for word in words)


def _columns(record: Record) -> tuple[str, str, int, int, str, str]:
    job = record.job
    return (
        job.state.value,
        record.launcher,
        job.spec.get("fleet", {}).get("priority", 0),
        record.disk_bytes,
        record.model_dump_json(),
        job.id,
    )
