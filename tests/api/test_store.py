import sqlite3
from contextlib import closing
from datetime import UTC, datetime

import pytest

from fusefleet.api import store
from fusefleet.api.models import Job
from fusefleet.api.record import Record
from fusefleet.api.store import Store
from fusefleet.configs.errors import InputError


def record(job_id):
    return Record(job=Job(id=job_id, name="job", spec={}, total_steps=1, created_at=datetime.now(UTC)))


def test_pages_hold_still_while_jobs_arrive(tmp_path):
    with closing(Store(tmp_path / "db")) as jobs:
        for job_id in "abcd":
            jobs.add(record(job_id))
        first, cursor = jobs.page(None, 2)
        jobs.add(record("e"))
        second, end = jobs.page(cursor, 2)
    assert ([job.id for job in first + second], end) == (list("dcba"), None)


def test_a_migration_runs_once_and_whole_or_not_at_all(tmp_path, monkeypatch):
    kept, released = record("a"), store.MIGRATIONS
    with closing(Store(tmp_path / "db")) as jobs:
        jobs.add(kept)
    add_column = "ALTER TABLE jobs ADD COLUMN extra;"
    monkeypatch.setattr(store, "MIGRATIONS", (*released, f"{add_column} nonsense;"))
    with pytest.raises(InputError, match="nonsense"):
        Store(tmp_path / "db")
    monkeypatch.setattr(store, "MIGRATIONS", (*released, add_column))
    for _ in range(2):
        with closing(Store(tmp_path / "db")) as jobs:
            assert jobs.get("a") == kept


def test_a_newer_or_damaged_store_is_refused(tmp_path):
    with closing(sqlite3.connect(tmp_path / "newer")) as db:
        db.execute("PRAGMA user_version = 999")
    with pytest.raises(InputError, match="newer fusefleet"):
        Store(tmp_path / "newer")
    (tmp_path / "damaged").write_text("not a database" * 100)
    with pytest.raises(InputError, match="damaged"):
        Store(tmp_path / "damaged")
