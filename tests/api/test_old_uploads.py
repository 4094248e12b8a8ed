"""A home that 0.1.0 wrote. The fixture is never rewritten.

It has two jobs, between which `photos` was replaced. The second started from the upload `start`. `hidden` and `.trash`
are what a coordinator left when it was killed during a replacement.
"""

import itertools
import os
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from fusefleet.api.storage.datasets import Datasets
from fusefleet.api.storage.home import Home
from fusefleet.api.storage.store import Store
from fusefleet.api.storage.unversioned import give_versions
from fusefleet.configs.spec import load_spec
from tests.api.harness import problem, service, stopped, tiny_spec
from tests.api.test_datasets import contents
from tests.api.test_upload_versions import cut_short

FIXTURE = Path(__file__).parent / "fixtures" / "uploads-0.1.0"


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSEFLEET_IMAGE_CACHE", str(tmp_path / "cache"))


def old_home(path):
    shutil.copytree(FIXTURE, path)
    with closing(sqlite3.connect(path / "jobs.sqlite")) as db, db:
        db.execute("UPDATE jobs SET record = replace(record, '/tmp/fusefleet-0.1.0/home', ?)", (str(path),))
    return Home(path)


def test_its_jobs_hold_the_uploads_that_they_used_and_keep_their_meaning(tmp_path):
    home = old_home(tmp_path / "home")
    home.path.chmod(0o755)
    with service(tmp_path) as server:
        client, http = server.client, server.http
        (after, before), (hidden, photos, start) = client.jobs(), client.datasets()
        assert (after.uploads, before.uploads) == ({"photos": photos.version, "start": start.version}, {"photos": None})
        assert ([job.id for job in photos.jobs], start.jobs, hidden.files) == ([after.id], [], 1)
        assert home.path.stat().st_mode & 0o777 == 0o700
        assert after.spec["train"]["last_batch"] == load_spec(home.job(after.id).spec).train.last_batch == "short"
        assert "does not exist any more" in problem(http.get(f"/v1/dashboard/jobs/{before.id}/pictures/best"), 422)

        spec = tiny_spec(path="photos", steps=2)
        spec["model"]["weights"], spec["train"]["batch_size"], spec["data"]["shuffle"] = "start", 3, True
        assert client.submit(spec, idempotency_key="nightly").id == after.id
        problem(http.post("/v1/jobs", json=spec | {"seed": 1}, headers={"Idempotency-Key": "nightly"}), 422)

        client.upload("photos", {"a/1.png": b"other files"})
        resumed = stopped(client, client.resume(after.id, {"train": {"steps": 3}}))
        assert (resumed.state, resumed.step, resumed.error) == ("succeeded", 3, None)


def test_a_crash_at_any_step_of_the_upgrade_loses_nothing(tmp_path, monkeypatch):
    def upgraded(home):
        with closing(Store(home.database)) as store:
            give_versions(home)
            return Datasets(home, store, 0).all()

    for steps in itertools.count():
        home = old_home(tmp_path / str(steps))
        is_done = cut_short(monkeypatch, steps, lambda: upgraded(home))  # noqa: B023
        found = upgraded(home)
        assert [(each.name, len(each.jobs)) for each in found] == [("hidden", 0), ("photos", 1), ("start", 0)]
        assert len(os.listdir(home.datasets)) == 9  # a link, the files and a description for each
        for name in ("hidden", "photos"):
            assert contents(home.datasets / name) == contents(FIXTURE / "datasets" / name)
        assert (home.datasets / "start").read_bytes() == (FIXTURE / "datasets" / "start").read_bytes()
        if is_done:
            break
    assert steps > 15
