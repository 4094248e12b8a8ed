import json
import shutil
import sqlite3
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

import pytest

from fusefleet.api.storage import migrations, store
from fusefleet.api.storage.home import Home
from fusefleet.api.storage.record import Record
from fusefleet.api.storage.store import Store
from fusefleet.checkpoints.format import read_checkpoint
from fusefleet.configs.errors import InputError
from fusefleet.configs.replies import Job, State
from tests.api.harness import service, stopped


def record(job_id):
    return Record(job=Job(id=job_id, name="job", spec={}, total_steps=1, created_at=datetime.now(UTC)))


def test_pages_hold_still_while_jobs_arrive(tmp_path):
    with closing(Store(tmp_path / "db")) as jobs:
        for job_id in "abcd":
            jobs.add(record(job_id))
        first, cursor = jobs.page(None, 2)
        jobs.add(record("e"))
        second, end = jobs.page(cursor, 2)
    assert ([json.loads(job)["id"] for job in first + second], end) == (list("dcba"), None)


def test_a_migration_runs_once_and_whole_or_not_at_all(tmp_path, monkeypatch):
    kept, released = record("a"), migrations.MIGRATIONS
    with closing(Store(tmp_path / "db")) as jobs:
        jobs.add(kept)
    add_column = "ALTER TABLE jobs ADD COLUMN extra;"
    monkeypatch.setattr(migrations, "MIGRATIONS", released | {99: (f"{add_column} nonsense;", None)})
    with pytest.raises(InputError, match="nonsense"):
        Store(tmp_path / "db")
    monkeypatch.setattr(migrations, "MIGRATIONS", released | {99: (add_column, None)})
    for _ in range(2):
        with closing(Store(tmp_path / "db")) as jobs:
            assert jobs.get("a") == kept


def test_a_newer_or_damaged_store_is_refused(tmp_path):
    with closing(sqlite3.connect(tmp_path / "newer")) as db:
        db.execute("PRAGMA user_version = 999")
    with pytest.raises(InputError, match="newer fusefleet"):
        Store(tmp_path / "newer")
    with closing(sqlite3.connect(tmp_path / "older")) as db:
        db.execute("PRAGMA user_version = 3")
    with pytest.raises(InputError, match="unreleased fusefleet"):
        Store(tmp_path / "older")
    (tmp_path / "damaged").write_text("not a database" * 100)
    with pytest.raises(InputError, match="damaged"):
        Store(tmp_path / "damaged")


def test_a_record_of_the_first_release_keeps_its_launcher_and_its_outcome(tmp_path):
    shutil.copytree(Path(__file__).parent / "fixtures" / "home-0.1.0", tmp_path / "home")
    with closing(sqlite3.connect(path := tmp_path / "home" / "jobs.sqlite")) as db, db:
        changes = "'$.in_slurm', json('true'), '$.last_word.message', 'stopped early: no gain'"
        ((job_id,),) = db.execute(f"UPDATE jobs SET record = json_set(record, {changes}) RETURNING id")
    with closing(Store(path)) as jobs:
        assert (jobs.get(job_id).launcher_kind, jobs.get(job_id).last_word.outcome) == ("slurm", "stopped_early")


def test_a_home_of_the_first_release_is_shown_whole_and_its_paused_job_goes_on(tmp_path):
    """The fixture is never rewritten: a store at version 4, and the run folder of a job that was paused."""
    shutil.copytree(Path(__file__).parent / "fixtures" / "home-0.1.0", tmp_path / "home")
    with service(tmp_path) as server:
        client, (job,) = server.client, server.client.jobs()
        kinds = {event["type"] for event in client.events(job.id)}
        assert (job.state, kinds) == ("paused", {"started", "step", "eval", "checkpoint", "finished"})
        assert "paused" in list(client.logs(job.id))[-1]
        assert read_checkpoint(client.download(job.id, "latest", tmp_path / "old.h5")).step == job.step
        assert server.http.get(f"/v1/jobs/{job.id}/checkpoints/best/evaluation").json()["classes"]
        after = stopped(client, client.resume(job.id, {"train": {"steps": job.step + 2}}))
        assert (after.state, after.step) == ("succeeded", job.step + 2)
        assert [event["step"] for event in client.events(job.id) if event["type"] == "resumed"] == [job.step]


def test_a_full_store_refuses_promises_and_remembers_facts(tmp_path):
    large = {"spec": {"filler": "x" * 100_000}}
    with closing(Store(tmp_path / "db")) as jobs:
        for job_id in "abc":
            jobs.add(record(job_id))
        jobs._db.execute("PRAGMA max_page_count = 1")  # it cannot grow, and says so as a full disk does
        with pytest.raises(store.CannotStoreError, match="full"):
            jobs.add(record("d").with_job(**large))
        with pytest.raises(store.CannotStoreError):
            jobs.save(record("c").with_job(**large))
        ended = record("a").with_job(**large).stopped(State.CANCELLED)
        jobs.put(ended)
        jobs.delete("b")
        assert (jobs.is_behind, jobs.get("a"), jobs.get("b"), jobs.heads()[0].job.id) == (True, ended, None, "c")
        assert [(job["id"], bool(job["spec"])) for job in map(json.loads, jobs.page(None, 9)[0])] == [
            ("c", False),
            ("a", True),
        ]
        jobs._db.execute("PRAGMA max_page_count = 1000000")
        assert jobs.flush()
    with closing(Store(tmp_path / "db")) as jobs:
        assert (jobs.get("a"), jobs.get("b"), jobs.get("d")) == (ended, None, None)


def test_a_delete_that_was_cut_short_is_finished(tmp_path):
    home = Home(tmp_path / "home")
    home.job("a").out.mkdir(parents=True)
    with closing(Store(home.database)) as jobs:
        jobs.add(record("a").stopped(State.FAILED))
    home.mark_deleted("a")
    with service(tmp_path) as server:
        assert (list(server.client.jobs()), list((home.path / "jobs").iterdir())) == ([], [])
