import json
import shutil
import sqlite3
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

import pytest

from fusefleet.api.models import Job, State
from fusefleet.api.storage import store
from fusefleet.api.storage.home import Home
from fusefleet.api.storage.record import Record
from fusefleet.api.storage.store import Store
from fusefleet.checkpoints.format import read_checkpoint
from fusefleet.configs.errors import InputError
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


def test_a_version_1_store_is_taken_over(tmp_path):
    """The fixture is never rewritten. It has a job in each of four states, the running one being cancelled."""
    (tmp_path / "home").mkdir()
    shutil.copy(Path(__file__).parent / "fixtures" / "jobs-v1.sqlite", tmp_path / "home" / "jobs.sqlite")
    with service(tmp_path) as server:
        queued, running, failed, succeeded = server.client.jobs()
        assert (succeeded.state, succeeded.metrics["accuracy"], succeeded.crashes) == ("succeeded", 0.125, [])
        assert (failed.state, failed.error.message) == ("failed", "NaN at step 2")
        assert server.http.get("/v1/jobs").json()["items"][-1] == server.http.get(f"/v1/jobs/{succeeded.id}").json()
        assert running.state == "cancelled"
        assert (stopped(server.client, queued).state, server.client.job(queued.id).step) == ("succeeded", 2)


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
    home.condemn("a")
    with service(tmp_path) as server:
        assert (list(server.client.jobs()), list((home.path / "jobs").iterdir())) == ([], [])
