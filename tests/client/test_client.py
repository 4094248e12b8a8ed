import hashlib
import socket
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from fusefleet.client import ApiError, Client, ClientError, UnreachableError, connection
from fusefleet.configs.spec import validate_spec
from tests.api.harness import PATIENCE_S, TOKEN, service, stopped, tiny_spec
from tests.client.cutter import cutting


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with service(tmp_path_factory.mktemp("client")) as running:
        yield running


@pytest.fixture(scope="module")
def job(server):
    """Its events fill more than a page."""
    train = {"steps": 1024, "batch_size": 16, "log_every": 1, "reproducible": True}
    return stopped(server.client, server.client.submit(validate_spec(tiny_spec(train=train))))


def test_events_are_gathered_across_pages(server, job):
    events = server.client.events(job.id)
    assert [event["step"] for event in events if event["type"] == "step"] == list(range(1, 1025))
    assert server.client.events(job.id, after=1000) == events[1000:]
    assert server.client.events(job.id, limit=1001) == events[:1001]


def test_a_spec_may_hold_paths_and_numpys_numbers_or_be_a_file(server, tmp_path):
    spec = tiny_spec(path=Path("tiny.npz"), steps=np.int64(7))
    spec["train"] |= {"class_weights": np.array([1, 2]), "clip_norm": np.float32(0.5), "reproducible": np.True_}
    train = server.client.validate(spec)["spec"]["train"]
    assert train.items() >= {"steps": 7, "class_weights": [1, 2], "clip_norm": 0.5, "reproducible": True}.items()
    with pytest.raises(ClientError, match=r"model\.freeze\[0\]: .* type object"):
        server.client.submit({"model": {"freeze": [object()]}})
    (tmp_path / "spec.yaml").write_text("seed: x")
    with pytest.raises(ApiError, match="seed: should be"):
        server.client.submit(tmp_path / "spec.yaml")


def test_logs_come_as_lines(server, job):
    lines = list(server.client.logs(job.id, follow=True))
    assert lines
    assert lines == server.http.get(f"/v1/jobs/{job.id}/logs").text.splitlines()


def test_a_download_is_the_listed_file(server, job, tmp_path):
    path = server.client.download(job.id, "latest", tmp_path / "model.h5")
    assert hashlib.sha256(path.read_bytes()).hexdigest() == server.client.checkpoints(job.id)[-1].sha256
    assert list(tmp_path.iterdir()) == [path]


def test_a_damaged_download_leaves_the_old_file_alone(server, job, tmp_path):
    name = server.client.checkpoints(job.id)[0].name
    with (server.home / "jobs" / job.id / "run" / "checkpoints" / f"{name}.h5").open("r+b") as file:
        file.write(b"rot")
    (tmp_path / "model.h5").write_text("old")
    with pytest.raises(ClientError, match="damaged"):
        server.client.download(job.id, name, tmp_path / "model.h5")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


@pytest.fixture
def cut(server):
    """A relay that cuts connections, and a client behind it."""
    with cutting(server.url) as cutter, Client(cutter.url, TOKEN, retry_seconds=PATIENCE_S) as client:
        yield cutter, client
        assert cutter.cuts == []


def test_a_request_whose_reply_is_lost_is_carried_out_once(server, job, cut):
    cutter, client = cut
    cutter.cut("POST", 0, 30)
    queued = client.submit(tiny_spec(fleet={"launcher": "external"}))  # so it stays in the queue
    assert [listed.id for listed in client.jobs()] == [queued.id, job.id]
    assert [listed.id for listed in client.jobs("queued", "failed")] == [queued.id]
    page = server.http.get("/v1/jobs?limit=1").json()
    assert server.http.get("/v1/jobs", params={"cursor": page["next"]}).json()["items"][0]["id"] == job.id
    with pytest.raises(TimeoutError, match=queued.id):
        client.wait(queued.id, timeout=0)
    cutter.cut("POST", 0, 0)
    assert client.pause(queued.id).state == "paused"
    cutter.cut("POST", 0)
    assert client.resume(queued.id, {"fleet": {"priority": 2}}).spec["fleet"]["priority"] == 2
    cutter.cut("POST", 0)
    with pytest.raises(ApiError, match="cannot resume"):
        client.resume(queued.id)
    cutter.cut("DELETE", 0)
    client.delete(queued.id)
    with pytest.raises(ApiError, match="no job"):
        client.delete(queued.id)
    cutter.cut("PUT", 0)
    assert [client.upload("again", server.data / "tiny.npz")] == client.datasets()


def test_events_and_logs_go_on_after_cuts_with_nothing_lost_or_repeated(server, job, cut):
    cutter, client = cut
    cutter.cut("GET", 0, 1001, 20_002, 50_003)
    assert list(client.stream_events(job.id, after=2)) == server.client.events(job.id, after=2)
    cutter.cut("GET", 401, 502)
    assert list(client.logs(job.id)) == list(server.client.logs(job.id))
    assert b"offset=0" not in cutter.requests[-1]


def test_a_download_goes_on_after_a_cut_even_in_a_later_call(server, job, cut, tmp_path):
    (cutter, client), latest, path = cut, server.client.checkpoints(job.id)[-1], tmp_path / "[m].h5"

    def leave_half(name):
        cutter.cut("GET", latest.size // 2)
        with Client(cutter.url, TOKEN, retry_seconds=0) as impatient, pytest.raises(UnreachableError):
            impatient.download(job.id, name, path)
        return next(tmp_path.glob(".*.partial"))

    def finish():
        counts = []
        client.download(job.id, "latest", path, progress=lambda *pair: counts.append(pair))
        assert (hashlib.sha256(path.read_bytes()).hexdigest(), counts[-1]) == (latest.sha256, (latest.size,) * 2)
        assert list(tmp_path.iterdir()) == [path]

    leave_half("latest")
    assert not path.exists()
    cutter.cut("GET", 2000, 3000)
    finish()
    assert cutter.bytes_passed < latest.size + 3000  # the headers of four replies
    leave_half(server.client.checkpoints(job.id)[-2].name)  # as if `latest` had moved on since
    finish()
    for rot in (b"rot", bytes(2 * latest.size)):
        leave_half("latest").write_bytes(rot)
        finish()


def test_pauses_double_and_end(server, job, cut, monkeypatch):
    (cutter, client), pauses = cut, []
    monkeypatch.setattr(connection, "time", SimpleNamespace(monotonic=lambda: 1 + sum(pauses), sleep=pauses.append))
    monkeypatch.setattr(connection.random, "uniform", max)
    client.retry_seconds = 15
    cutter.cut("GET", *[0] * 9)
    with pytest.raises(UnreachableError):
        client.job(job.id)
    assert pauses == pytest.approx([0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 5, 3.7])


def test_a_refusal_carries_the_problem(server):
    with pytest.raises(ApiError, match="data: this key is required") as refusal:
        server.client.submit("model: {arch: resnet20}")
    assert (refusal.value.status, refusal.value.code) == (422, "invalid_input")
    assert refusal.value.errors[0]["path"] == "data"
    with pytest.raises(ApiError, match=r"there is no job a\?b"):
        server.client.job("a?b")


def test_the_environment_names_the_server_and_no_proxy_is_asked_for_loopback(server, job, monkeypatch):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        nowhere = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        for name, value in {"FUSEFLEET_SERVER": server.url, "FUSEFLEET_TOKEN": TOKEN, "http_proxy": nowhere}.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setenv("no_proxy", "")
        with Client() as client:
            assert client.job(job.id) == job
        with (
            Client(nowhere) as client,
            pytest.raises(ClientError, match=f"no answer from the coordinator at {nowhere}"),
        ):
            client.job(job.id)


@pytest.mark.parametrize("address", ["example:8470", "ftp://example", "http://", "http://example:port"])
def test_an_address_must_be_a_url(address):
    with pytest.raises(ValueError, match="not a coordinator's address"):
        Client(address)
