"""Jobs in SQLite."""

import sqlite3
import threading
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from fusefleet.api.models import Job
from fusefleet.configs.errors import InputError

# Script n takes a database from version n to n + 1. Append only: a released script never changes.
MIGRATIONS = (
    """
    CREATE TABLE jobs (
        seq    INTEGER PRIMARY KEY AUTOINCREMENT,  -- the order of submission, and the list's cursor
        id     TEXT NOT NULL UNIQUE,
        state  TEXT NOT NULL,
        record TEXT NOT NULL                       -- a Record, as JSON
    );
    CREATE INDEX jobs_by_state ON jobs (state, seq);
    """,
)


class Record(BaseModel, frozen=True):
    """A job, and what only the scheduler needs to know of it."""

    job: Job
    ranks: int = 0  # these two are set at launch
    cpus: tuple[int, ...] = ()
    blowups: tuple[int, ...] = ()  # the `seq` of each such event, so that listing them reads no others
    cancelled_at: float | None = None  # Unix time, so that the deadline survives a restart

    def with_job(self, **changes: Any) -> "Record":
        return self.model_copy(update={"job": self.job.model_copy(update=changes)})


class Store:
    """Safe to share between threads. Each call is one durable transaction."""

    def __init__(self, path: Path) -> None:
        self._lock = threading.Lock()
        try:
            with ExitStack() as on_error:
                self._db = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
                on_error.callback(self._db.close)  # which rolls a failed migration back
                self._db.execute("PRAGMA journal_mode = WAL")
                _migrate(self._db, path)
                on_error.pop_all()
        except sqlite3.DatabaseError as error:
            raise InputError(f"cannot open the job store {path}: {error}") from error

    def close(self) -> None:
        with self._lock:
            self._db.close()

    def add(self, record: Record) -> None:
        self._execute("INSERT INTO jobs (state, record, id) VALUES (?, ?, ?)", *_columns(record))

    def update(self, record: Record) -> None:
        self._execute("UPDATE jobs SET state = ?, record = ? WHERE id = ?", *_columns(record))

    def get(self, job_id: str) -> Record | None:
        return next(iter(self._select("id = ?", job_id)), None)

    def next_queued(self) -> Record | None:
        return next(iter(self._select("state = 'queued' ORDER BY seq LIMIT 1")), None)

    def launched(self) -> list[Record]:
        """The jobs that should have a fleet."""
        return self._select("state IN ('starting', 'running') ORDER BY seq")

    def page(self, cursor: int | None, limit: int) -> tuple[list[Job], int | None]:
        """Up to `limit` jobs, newest first, and the cursor of the page after."""
        before = 2**63 - 1 if cursor is None else cursor
        rows = self._execute("SELECT seq, record FROM jobs WHERE seq < ? ORDER BY seq DESC LIMIT ?", before, limit + 1)
        jobs = [_parse(text).job for _, text in rows[:limit]]
        return jobs, rows[limit - 1][0] if len(rows) > limit else None

    def _select(self, condition: str, *values: object) -> list[Record]:
        return [_parse(text) for (text,) in self._execute(f"SELECT record FROM jobs WHERE {condition}", *values)]

    def _execute(self, sql: str, *values: object) -> list[Any]:
        with self._lock:
            return self._db.execute(sql, values).fetchall()


def _columns(record: Record) -> tuple[str, str, str]:
    return record.job.state.value, record.model_dump_json(), record.job.id


def _parse(text: str) -> Record:
    return Record.model_validate_json(text)


def _migrate(db: sqlite3.Connection, path: Path) -> None:
    (version,) = db.execute("PRAGMA user_version").fetchone()
    if version > len(MIGRATIONS):
        raise InputError(
            f"{path} was written by a newer fusefleet (store version {version}; this one reads up to {len(MIGRATIONS)})"
        )
    for reached, script in enumerate(MIGRATIONS[version:], start=version + 1):
        db.executescript(f"BEGIN; {script}; PRAGMA user_version = {reached}; COMMIT;")
