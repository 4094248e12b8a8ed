"""One job, paused, resumed, continued from and deleted."""

import pytest

from fusefleet.client import ApiError
from tests.api.harness import ENDLESS, LAYERS, bits, problem, processes_under, service, stopped, tiny_spec, training


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with service(tmp_path_factory.mktemp("resume")) as running:
        yield running


@pytest.fixture(scope="module")
def story(server):
    """The job when it was paused, and when it had been resumed and had finished."""
    client = server.client
    job = training(client, client.submit(tiny_spec(steps=ENDLESS)))
    for method, route in (("POST", "/resume"), ("DELETE", "")):
        assert "running" in problem(server.http.request(method, f"/v1/jobs/{job.id}{route}"), 409)
    assert client.pause(job.id).stopping == "pause"
    paused = stopped(client, job)
    assert (paused.state, paused.stopping, client.checkpoints(job.id)[-1].step) == ("paused", None, paused.step)
    assert (client.pause(job.id), processes_under(server.home)) == (paused, [])
    return paused, stopped(client, client.resume(job.id, f"train: {{steps: {paused.step + 21}}}"))


def test_a_paused_job_ends_with_the_bits_of_one_that_never_stopped(server, story, tmp_path):
    paused, job = story
    assert (job.state, job.step, job.total_steps, job.restarts) == ("succeeded", *[paused.step + 21] * 2, 0)
    assert job.started_at == paused.started_at
    straight = stopped(server.client, server.client.submit(tiny_spec(steps=job.step)))
    one, other = (server.client.download(each.id, "latest", tmp_path / each.id) for each in (job, straight))
    assert bits(one) == bits(other) != {}


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ("train: {batch_size: 8}", "`train.batch_size` was 16 and is now 8"),
        ("{seed: 1, data: {shuffle: true}}", "`seed` was 0 and is now 1; `data.shuffle` was false"),
        ("data: {path: ../home/jobs.sqlite}", "outside the coordinator's data roots"),
        ("train: {epoch: 3}", "did you mean `epochs`?"),
        ("train: {steps: 1}", "cannot end at step 1"),
        ("fleet: {ranks: 3}", "3 ranks can never run here"),
        ("[]", "a part of a spec"),
    ],
)
def test_a_refused_resume_changes_nothing(server, story, body, named):
    before = server.client.job(story[1].id)
    assert named in problem(server.http.post(f"/v1/jobs/{before.id}/resume", content=body), 422)
    assert server.client.job(before.id) == before


def test_the_coordinator_allows_the_changes_that_a_rank_does(server):
    client = server.client
    job = stopped(client, client.submit(tiny_spec(steps=3)))
    changes = {"name": "decayed", "train": {"steps": 5, "optimizer": {"weight_decay": 0.01}}}
    job = stopped(client, client.resume(job.id, changes))
    (resumed,) = (event for event in client.events(job.id) if event["type"] == "resumed")
    assert (job.state, job.step, job.name) == ("succeeded", 5, "decayed")
    assert any("`train.optimizer.weight_decay` was" in change for change in resumed["changes"])
    client.delete(job.id)


def test_a_finished_job_goes_on_longer_at_a_lower_rate_from_its_last_whole_checkpoint(server, story):
    client, job = server.client, story[1]
    with pytest.raises(ApiError, match="has succeeded"):
        client.pause(job.id)
    events = server.home / "jobs" / job.id / "run" / "events.jsonl"
    events.write_text(events.read_text().splitlines(keepends=True)[0])  # as after a power cut: they are not synced
    latest = events.with_name("checkpoints") / f"step-{job.step}.h5"
    latest.write_bytes(latest.read_bytes()[:-100])
    epochs, before = job.step // 16 + 1, client.checkpoints(job.id)[-2]
    job = stopped(client, client.resume(job.id, {"train": {"epochs": epochs, "optimizer": {"lr": 0.001}}}))
    assert (job.state, job.step, job.metrics["lr"]) == ("succeeded", 16 * epochs, pytest.approx(0.001))
    assert [event["step"] for event in client.events(job.id) if event["type"] == "resumed"] == [before.step]
    assert "steps" not in job.spec["train"]
    assert job.spec["train"]["optimizer"]["momentum"] == 0.9


def test_another_job_starts_from_its_weights_even_once_it_is_deleted(server, story, tmp_path):
    client, job = server.client, story[1]
    source = bits(client.download(job.id, "latest", tmp_path / "source.h5"))
    for weights, named in (("job:0123/best", "there is no job 0123"), (f"job:{job.id}/step-9999999", "no checkpoint")):
        with pytest.raises(ApiError, match=named):
            client.submit(tiny_spec(model={"layers": LAYERS, "weights": weights}))
    heir = client.submit(tiny_spec(steps=1, model={"layers": LAYERS, "weights": f"job:{job.id}/latest"}))

    client.delete(job.id)
    assert {path.name for path in (server.home / "jobs").iterdir()} <= {kept.id for kept in client.jobs()} - {job.id}
    problem(server.http.delete(f"/v1/jobs/{job.id}"), 404)

    assert stopped(client, heir).state == "succeeded"
    start = bits(client.download(heir.id, "step-0", tmp_path / "start.h5"))
    assert start["model/c.conv.weight"] == source["model/c.conv.weight"]
