"""Quotas, fair shares, and the limits that answer 429."""

import os
from contextlib import ExitStack

import pytest

from fusefleet.api.admission.subprocesses import Subprocesses
from fusefleet.api.limits import Quota
from fusefleet.client import ApiError
from fusefleet.system.topology import read_topology
from tests.api.harness import ENDLESS, problem, service, stopped, tiny_spec, training, until

EXTERNAL = {"launcher": "external"}


@pytest.fixture
def one_check(monkeypatch):
    """These tests submit the same job again and again."""
    real, found = Subprocesses.check, []

    async def check(*arguments):
        found[:] = found or [await real(*arguments)]
        return found[0]

    monkeypatch.setattr(Subprocesses, "check", check)


def retry_after(response):
    assert response.json()["code"] == "too_many" and problem(response, 429)
    return int(response.headers["Retry-After"])


def test_a_flood_at_top_priority_does_not_keep_anothers_job_waiting(tmp_path, new_user, one_check):
    with service(tmp_path, {"cores": 1, "max_ranks": 1}) as server:
        greedy, modest = new_user(server), new_user(server)
        first = training(greedy.client, greedy.client.submit(tiny_spec(steps=ENDLESS)))
        flood = [greedy.client.submit(tiny_spec(steps=ENDLESS, priority=2**31 - 1)) for _ in range(100)]
        late = modest.client.submit(tiny_spec(steps=ENDLESS, priority=-5))
        assert late.queue_position <= 2
        greedy.client.cancel(first.id)
        training(modest.client, late)
        assert {job.id for job in greedy.client.jobs("queued")} == {job.id for job in flood}


@pytest.mark.skipif(read_topology().usable_cores < 2, reason="needs two cores")
def test_a_user_at_their_limit_of_cores_waits_and_holds_nobody_up(tmp_path, new_user, one_check):
    with service(tmp_path, {"cores": 2}, users={"ada": Quota(cores=1)}) as server:
        ada, other = new_user(server, name="ada"), new_user(server)
        assert ada.client.validate(tiny_spec(fleet={}))["spec"]["fleet"]["threads"] == "auto"
        with pytest.raises(ApiError, match="ada may use 1"):
            ada.client.submit(tiny_spec(ranks=2))
        first, second = (ada.client.submit(tiny_spec(steps=ENDLESS, fleet={})) for _ in range(2))
        training(ada.client, first)
        until(lambda: ada.client.job(second.id).waiting_for == "cores")
        assert stopped(other.client, other.client.submit(tiny_spec(steps=1))).state == "succeeded"
        assert ada.client.job(second.id).state == "queued"
        ada.client.cancel(first.id)
        training(ada.client, second)


def test_past_their_disk_a_user_can_only_delete(tmp_path, new_user):
    with service(tmp_path, users={"default": Quota(disk="1MiB"), "admin": Quota(disk=None)}) as server:
        user = new_user(server)
        job = stopped(user.client, user.client.submit(tiny_spec(steps=1)))
        left = user.http.get("/v1/datasets").json()["max_bytes"]
        assert left == (1 << 20) - sum(checkpoint.size for checkpoint in user.client.checkpoints(job.id))
        (tmp_path / "w").write_bytes(b"\x02\0\0\0\0\0\0\0{}".ljust(left + 1, b" "))
        problem(user.http.put("/v1/datasets/large", content=(tmp_path / "w").read_bytes()), 413)
        os.truncate(tmp_path / "w", left)
        user.client.upload("fits", tmp_path / "w")
        for refused in (lambda: user.client.submit(tiny_spec()), lambda: user.client.resume(job.id)):
            with pytest.raises(ApiError, match="fill their 1 MiB"):
                refused()
        assert server.http.get("/v1/datasets").json()["max_bytes"] > 1 << 20
        user.client.delete(job.id)
        user.client.submit(tiny_spec(fleet=EXTERNAL))


def test_a_full_queue_is_refused_before_any_check(tmp_path, new_user, monkeypatch):
    with service(tmp_path, users={"default": Quota(queued_jobs=1)}) as server:
        job = server.client.submit(spec := tiny_spec(fleet=EXTERNAL), idempotency_key="first")
        new_user(server).client.submit(spec)
        monkeypatch.setattr(Subprocesses, "check", None)
        assert retry_after(server.http.post("/v1/jobs", json=spec)) == 60
        with pytest.raises(ApiError, match="1 queued job"):  # it is asked to wait for longer than it will
            server.client.submit(spec)
        assert server.client.submit(spec, idempotency_key="first").id == job.id


def test_each_token_has_its_own_rate_and_the_client_waits_as_it_is_told(tmp_path, new_user, monkeypatch):
    with service(tmp_path, {"requests_per_second": 3}) as server:
        user = new_user(server)
        refused = until(lambda: (reply := user.http.get("/v1/me")).status_code != 200 and [reply])[0]
        assert retry_after(refused) == 1
        assert server.http.get("/v1/me").status_code == 200
        user.client.retry_seconds = 600
        assert {user.client.me().name for _ in range(5)} == {user.name}
        assert user.client.create_token().user == user.name


def test_after_failed_sign_ins_an_address_can_guess_no_more_but_its_users_go_on(tmp_path, new_user):
    with service(tmp_path, {"failed_sign_ins": 3}) as server:
        unused = new_user(server)
        guesses = [server.http.get("/v1/me", headers={"Authorization": f"Bearer {n}"}) for n in range(4)]
        assert [reply.status_code for reply in guesses] == [401, 401, 401, 429]
        assert 0 < retry_after(guesses[-1]) <= 20
        retry_after(server.http.post("/v1/dashboard/session", headers={"Authorization": "Bearer guess"}))
        assert [user.client.me().name for user in (unused, server)] == [unused.name, "admin"]
    with service(tmp_path, {"failed_sign_ins": 1}) as server:
        problem(server.http.get("/v1/me", headers={"Authorization": "Bearer guess"}), 401)
        retry_after(server.http.get("/v1/me"))  # else a right guess would show


def test_each_user_may_have_only_so_many_streams(tmp_path, new_user):
    with service(tmp_path, {"streams": 2}) as server, ExitStack() as held:
        job, user = server.client.submit(tiny_spec(fleet=EXTERNAL)), new_user(server)
        server.client.share("job", job.id, ["*"])
        route = f"/v1/jobs/{job.id}/logs?follow=true"
        first, _ = (held.enter_context(user.http.stream("GET", route)) for _ in range(2))
        assert retry_after(user.http.get(route)) == 5
        assert held.enter_context(server.http.stream("GET", route)).status_code == 200
        first.close()
        until(lambda: held.enter_context(user.http.stream("GET", route)).status_code == 200)
