"""Another user's things, reached by other ways than their own routes; and what ends with a token."""

import shutil
import time
from pathlib import Path

import pytest

from fusefleet.api.limits import Quota
from fusefleet.client import ApiError, Client
from tests.api.harness import ENDLESS, LAYERS, TOKEN, problem, service, stopped, tiny_spec, training, until, write_data
from tests.trainer.photos import noise, save

EXTERNAL = {"launcher": "external"}  # such a job waits for ever, at no cost


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("privacy")
    (folder / "adas").mkdir()
    write_data(folder / "adas" / "private.npz")
    with service(folder, users={"ada": Quota(data_roots=[folder / "adas"])}) as running:
        yield running


def refusal(user, **sections):
    with pytest.raises(ApiError) as refused:
        user.client.validate(tiny_spec(**sections))
    return refused.value.detail


def test_anothers_job_or_upload_cannot_be_named_in_a_spec_until_it_is_shared(server, new_user):
    owner, other = new_user(server), new_user(server)
    upload = owner.client.upload("aaa", server.data / "tiny.npz")
    job = stopped(owner.client, owner.client.submit(tiny_spec(steps=1, path="aaa")))
    assert other.client.upload("bbb", server.data / "tiny.npz").owner == other.name
    uploads = server.home / "datasets"
    for path in (
        "{name}",
        "{owner}~{name}",
        "{uploads}/{owner}~{name}",
        "{uploads}/{owner}~{name}@{version}",
        "bbb/../{owner}~{name}",
        "{uploads}/{other}~bbb/../{owner}~{name}",
    ):
        names = {"owner": owner.name, "other": other.name, "uploads": uploads, "version": upload.version}
        there, absent = (refusal(other, path=path.format(name=name, **names)) for name in ("aaa", "zzz"))
        assert there == absent.replace("zzz", "aaa")
    weights = {"layers": LAYERS, "weights": f"job:{job.id}/best"}
    assert f"there is no job {job.id}" in refusal(other, model=weights)
    checkpoint = server.home / "jobs" / job.id / "run" / "checkpoints" / "step-1.h5"
    assert "outside" in refusal(other, model=weights | {"weights": str(checkpoint)})

    owner.client.share("job", job.id, ["*"])
    owner.client.share("dataset", "aaa", [other.name])
    heir = other.client.submit(tiny_spec(steps=1, path=f"{owner.name}~aaa", model=weights))
    assert stopped(other.client, heir).state == "succeeded"
    assert sorted(dataset.name for dataset in other.client.datasets()) == ["bbb", f"{owner.name}~aaa"]
    assert [holder.id for holder in owner.client.dataset("aaa").jobs] == [job.id]
    assert owner.client.delete_dataset("aaa") == [job.id]
    owner.client.upload("aaa", server.data / "tiny.npz")
    assert owner.client.shared_with("dataset", "aaa") == []


def test_a_table_in_an_upload_cannot_name_anothers_images(server, new_user, tmp_path):
    owner, other = new_user(server), new_user(server)
    for number in range(4):
        save(tmp_path / f"{number}.png", noise(number))
    owner.client.upload("photos", tmp_path)
    rows = "".join(f"../{owner.name}~photos/{number}.png,{number % 2}\n" for number in range(4))
    other.client.upload("spy", {"labels.csv": f"path,label\n{rows}".encode()})
    assert "outside the coordinator's data roots" in refusal(other, path="spy/labels.csv")


def test_two_users_have_the_same_names_and_keys_apart(server, new_user, tmp_path):
    users = new_user(server), new_user(server)
    jobs = [user.client.submit(tiny_spec(fleet=EXTERNAL), idempotency_key="same") for user in users]
    assert [job.owner for job in jobs] == [user.name for user in users]
    seen = [[job.id for job in user.client.jobs() if job.owner in (users[0].name, users[1].name)] for user in users]
    assert seen == [[job.id] for job in jobs]
    files = server.data / "tiny.npz", write_data(tmp_path / "other.npz", poison=True)
    versions = [
        user.client.upload("same", file, replace=False).version for user, file in zip(users, files, strict=True)
    ]
    assert [user.client.dataset("same").version for user in users] == versions != versions[::-1]


def test_a_users_own_data_roots_are_theirs_alone(server, new_user):
    ada, other = new_user(server, name="ada"), new_user(server)
    assert stopped(ada.client, ada.client.submit(tiny_spec(steps=1, path="private.npz"))).state == "succeeded"
    assert "outside" in refusal(other, path=str(server.home.parent / "adas" / "private.npz"))


def test_a_data_root_that_holds_the_home_is_for_admins_alone(tmp_path, new_user):
    with service(tmp_path, users={"default": Quota(data_roots=[tmp_path])}) as server:
        server.client.upload("secret", server.data / "tiny.npz")
        assert "does not exist" in refusal(new_user(server), path="home/datasets/secret")
        assert server.client.validate(tiny_spec(path="home/datasets/secret"))["train_samples"] == 256


def test_a_running_job_shows_in_no_one_elses_figures(server, new_user):
    owner, other = new_user(server), new_user(server)
    job = training(owner.client, owner.client.submit(tiny_spec(steps=ENDLESS)))
    for route in ("/metrics", "/v1/fleet", f"/v1/dashboard/jobs?ticked={job.id}"):
        assert [job.id in user.http.get(route).text for user in (owner, other, server)] == [True, False, True]
    assert 'fusefleet_jobs{state="running"} 0.0' in other.http.get("/metrics").text
    stopped(owner.client, owner.client.cancel(job.id))


@pytest.mark.parametrize("how", ["revoked", "deleted", "expired", "unshared"])
def test_sessions_tickets_and_streams_end_with_the_access_that_they_rest_on(server, new_user, monkeypatch, how):
    job, user = server.client.submit(tiny_spec(fleet=EXTERNAL)), new_user(server)
    server.client.share("job", job.id, [user.name])
    token = user.client.create_token(days=0.0001)
    bearer = {"Authorization": f"Bearer {token.token}"}
    session = {"Authorization": f"Bearer {user.http.post('/v1/dashboard/session', headers=bearer).json()['session']}"}
    target = {"target": f"/v1/jobs/{job.id}/metrics?format=csv"}
    link = user.http.post("/v1/dashboard/tickets", params=target, headers=session).json()["url"]

    def statuses():
        passes = (f"/v1/jobs/{job.id}", bearer), (f"/v1/jobs/{job.id}", session), (link, {"Authorization": ""})
        return {user.http.get(path, headers=headers).status_code for path, headers in passes}

    assert user.http.post("/v1/tokens", headers=session).status_code == 401
    with user.http.stream(
        "GET", f"/v1/jobs/{job.id}/events", headers=session | {"Accept": "text/event-stream"}
    ) as stream:
        assert statuses() == {stream.status_code} == {200}
        if how == "expired":
            now = time.time
            monkeypatch.setattr(time, "time", lambda: now() + 10)
        elif how == "revoked":
            user.client.revoke_token(token.id)
        elif how == "deleted":
            server.client.delete_user(user.name)
        else:
            server.client.share("job", job.id, [])
        assert stream.read() == b""  # else it would stay open for as long as the job waits
    assert statuses() == {404 if how == "unshared" else 401}


def test_a_deleted_users_name_cannot_be_taken_with_their_jobs(server, new_user):
    user = new_user(server)
    job = user.client.submit(tiny_spec(fleet=EXTERNAL))
    server.client.delete_user(user.name)
    assert "has been a user" in problem(server.http.post("/v1/users", json={"name": user.name}), 409)
    assert server.client.job(job.id).owner == user.name
    problem(server.http.delete("/v1/users/admin"), 409)
    for name in ("Ada", "a~b", "../x", "", "a\n"):
        problem(server.http.post("/v1/users", json={"name": name}), 422)


def test_accounts_outlast_a_restart_as_digests_and_the_audit_log_says_who_did_what(tmp_path, new_user):
    with service(tmp_path) as server:
        user = new_user(server, name="ada")
        job = user.client.submit(tiny_spec(name="first", fleet=EXTERNAL))
        user.client.share("job", job.id, ["*"])
        user.client.cancel(job.id)
        problem(user.http.post(f"/v1/jobs/{job.id}/pause"), 409)
        session = user.http.post("/v1/dashboard/session").json()["session"]
        server.client.delete(job.id)
    stored = b"".join(path.read_bytes() for path in server.home.rglob("*") if path.is_file())
    assert user.token.encode() not in stored and session.encode() not in stored
    with service(tmp_path) as server:
        assert [Client(server.url, secret).me().name for secret in (user.token, session, TOKEN)] == [
            "ada",
            "ada",
            "admin",
        ]
        assert [(one.user, one.action, one.subject, one.detail) for one in server.client.audit()][::-1] == [
            ("admin", "create_user", "ada", "member"),
            ("ada", "submit_job", job.id, "first"),
            ("ada", "share_job", job.id, "with *"),
            ("ada", "cancel_job", job.id, ""),
            ("admin", "delete_job", job.id, ""),
        ]


def test_all_that_a_released_home_has_is_the_first_admins(tmp_path, new_user):
    shutil.copytree(Path(__file__).parents[1] / "api" / "fixtures" / "uploads-0.1.0", tmp_path / "home")
    with service(tmp_path) as server:
        theirs = [*server.client.jobs(), *server.client.datasets()]
        assert len(theirs) > 2 and {one.owner for one in theirs} == {"admin"}
        assert {job["owner"] for job in server.http.get("/v1/jobs").json()["items"]} == {"admin"}
        user = new_user(server)
        assert [*user.client.jobs(), *user.client.datasets()] == []
        server.client.share("dataset", theirs[-1].name, [user.name])
        assert until(user.client.datasets)[0].name == f"admin~{theirs[-1].name}"
