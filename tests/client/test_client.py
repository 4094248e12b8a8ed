import hashlib
import socket

import pytest

from fusefleet.client import ApiError, Client, ClientError
from fusefleet.configs.spec import validate_spec
from tests.api.harness import ENDLESS, TOKEN, service, stopped, tiny_spec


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


def test_wait_gives_up_and_jobs_are_listed_newest_first(server, job):
    endless = server.client.submit(tiny_spec(steps=ENDLESS))
    with pytest.raises(TimeoutError, match=endless.id):
        server.client.wait(endless.id, timeout=0)
    server.client.cancel(endless.id)
    assert stopped(server.client, endless).state == "cancelled"
    assert [listed.id for listed in server.client.jobs()] == [endless.id, job.id]
    page = server.http.get("/v1/jobs?limit=1").json()
    assert server.http.get("/v1/jobs", params={"cursor": page["next"]}).json()["items"][0]["id"] == job.id


def test_a_refusal_carries_the_problem(server):
    with pytest.raises(ApiError, match="data: this key is required") as refusal:
        server.client.submit("model: {arch: resnet20}")
    assert (refusal.value.status, refusal.value.code) == (422, "invalid_input")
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
