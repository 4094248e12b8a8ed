"""Who starts next, and what can never start."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from fusefleet.system.topology import read_topology
from tests.api.harness import ENDLESS, LAYERS, bits, hold_the_queue, problem, service, stopped, tiny_spec, until
from tests.trainer.photos import noise


@pytest.fixture
def crowded(tmp_path, monkeypatch):
    hold_the_queue(monkeypatch)
    with service(tmp_path) as running:
        yield running


def head(client):
    (job,) = until(lambda: [job for job in client.jobs() if job.waiting_for])
    return job


def test_jobs_leave_the_queue_by_priority_and_then_in_order(crowded):
    client = crowded.client
    low, first, second = (client.submit(tiny_spec(priority=priority)).id for priority in (-1, 0, 0))
    assert (head(client).id, head(client).waiting_for) == (first, "memory")
    assert client.pause(first).state == "paused"
    assert head(client).id == second
    client.delete(second)
    assert head(client).id == low
    client.resume(first, {"fleet": {"priority": -2}})
    assert client.cancel(client.pause(low).id).state == "cancelled"
    assert head(client).id == first
    client.resume(low)
    until(lambda: client.job(low).waiting_for)
    assert (client.job(first).state, client.job(first).waiting_for) == ("queued", None)


def test_a_retried_submit_makes_one_job(crowded):
    client = crowded.client
    with ThreadPoolExecutor(2) as pool:
        one, other = pool.map(lambda _: client.submit(tiny_spec(), idempotency_key="k"), range(2))
    (crowded.data / "tiny.npz").unlink()  # the answer is as before, whatever a check would say now
    again = crowded.http.post("/v1/jobs", json=tiny_spec(), headers={"Idempotency-Key": "k"})
    assert (again.status_code, again.headers["Location"]) == (201, f"/v1/jobs/{one.id}")
    assert [job.id for job in client.jobs()] == [one.id] == [other.id]
    for other_spec in (tiny_spec(steps=3), tiny_spec(train=tiny_spec()["train"] | {"schedule": "cosine"})):
        assert one.id in problem(crowded.http.post("/v1/jobs", json=other_spec, headers={"Idempotency-Key": "k"}), 422)


def test_a_job_waits_for_memory_that_another_holds_and_one_that_cannot_fit_is_refused(tmp_path):
    with service(tmp_path) as server:
        facts = server.client.validate(tiny_spec())
        assert list(server.client.jobs()) == []
    assert (facts["total_steps"], facts["ranks"], facts["threads"], facts["parameters"]) == (40, 1, 1, 72 + 16 + 18)
    fused = {"fusions": ["bn_sums", "update", "bn_grad"], "fused_into": []}
    assert facts["layers"][0] == {"name": "c.conv", "op": "conv", "shape": [8, 8, 8], "parameters": 72, **fused}
    assert facts["spec"]["guard"]["on_blowup"] == "recover"

    with service(tmp_path, limits={"memory": facts["memory_bytes"] * 3 // 2}) as server:
        client = server.client
        wide = [{"name": "wide", "op": "conv", "filters": 60_000, "kernel": 1, "padding": 60}, *LAYERS[1:]]
        for route in ("/v1/jobs", "/v1/jobs/validate"):
            detail = problem(server.http.post(route, json=tiny_spec(model={"layers": wide})), 422)
            assert "GiB of memory, and the limit is" in detail
        holder, waiter = (client.submit(tiny_spec(steps=ENDLESS)) for _ in range(2))
        lack = "memory" if read_topology().usable_cores > 1 else "cores"
        assert (head(client).id, head(client).waiting_for) == (waiter.id, lack)
        client.cancel(holder.id)
        until(lambda: client.job(waiter.id).state != "queued")
        client.cancel(waiter.id)
        assert stopped(client, holder).finished_at <= stopped(client, waiter).started_at


def test_a_job_that_would_not_fit_recomputes_and_ends_with_the_same_bits(tmp_path):
    np.savez(tmp_path / "large.npz", images=noise(0, (16, 96, 96, 1)), labels=np.arange(16) % 2)
    wide, narrow = ({"op": "conv_bn", "filters": filters, "kernel": 1, "relu": True} for filters in (64, 8))
    layers = [{"name": f"c{n}"} | (narrow if n % 2 else wide) for n in range(10)] + LAYERS[1:]
    spec = tiny_spec(steps=2, model={"layers": layers}, data={"path": "large.npz", "val_fraction": 0})
    never = spec | {"train": spec["train"] | {"recompute": False}}

    def train(server, name):
        job = stopped(server.client, server.client.submit(spec))
        log = "\n".join(server.client.logs(job.id))
        return "to save memory" in log, bits(server.client.download(job.id, "latest", tmp_path / name))

    with service(tmp_path) as server:
        (tmp_path / "large.npz").rename(server.data / "large.npz")
        needed, (recomputes, expected) = server.client.validate(spec)["memory_bytes"], train(server, "roomy.h5")
        assert not recomputes
    with service(tmp_path, limits={"memory": (limit := needed - (50 << 20))}) as server:
        assert "of memory, and the limit is" in problem(server.http.post("/v1/jobs", json=never), 422)
        assert limit - (40 << 20) < server.client.validate(spec)["memory_bytes"] <= limit
        assert train(server, "tight.h5") == (True, expected)
