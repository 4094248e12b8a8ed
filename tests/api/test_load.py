"""Many streams, few files and little memory."""

import resource
import socket
from collections import Counter
from contextlib import ExitStack, closing
from datetime import UTC, datetime

import httpx

from fusefleet.api.routes import reports, streams
from fusefleet.api.storage.home import Home
from fusefleet.api.storage.record import Record
from fusefleet.api.storage.store import Store
from fusefleet.configs.events import Note
from fusefleet.configs.replies import Job
from fusefleet.run_folder.event_log import append_event
from tests.api.harness import PATIENCE_S, TOKEN, environment, problem, serve_command, service, tiny_spec, until

AUTHORIZED = {"Authorization": f"Bearer {TOKEN}"}


def queued_job(folder):
    """It is called `a`, and waits for a fleet that never comes. Gives the path of its events."""
    home = Home(folder / "home")
    home.job("a").out.mkdir(parents=True)
    with closing(Store(home.database)) as store:
        spec = {"fleet": {"launcher": "external"}}
        store.add(Record(job=Job(id="a", name="a", spec=spec, total_steps=1, created_at=datetime.now(UTC))))
    return home.job("a").out / "events.jsonl"


def open_stream(held, url):
    connection = held.enter_context(socket.create_connection(("127.0.0.1", httpx.URL(url).port), PATIENCE_S))
    head = f"Host: localhost\r\nAuthorization: Bearer {TOKEN}\r\nAccept: text/event-stream"
    connection.sendall(f"GET /v1/jobs/a/events HTTP/1.1\r\n{head}\r\n\r\n".encode())
    return held.enter_context(connection.makefile("rb"))


def capped(kind, limit):
    return {"env": environment(FUSEFLEET_TOKEN=TOKEN), "limits": {kind: limit}}


def test_the_streams_of_a_job_share_one_look_and_one_read(tmp_path, monkeypatch):
    events, calls = queued_job(tmp_path), Counter()
    monkeypatch.setattr(streams, "QUEUED_LOOKS", 1)
    for module, name in ((reports, "event_lines"), (streams, "_size_and_time")):
        real = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *given, name=name, real=real: (calls.update([name]), real(*given))[1])
    with service(tmp_path) as server, ExitStack() as held:
        opened = [open_stream(held, server.url) for _ in range(50)]
        assert all(b"200" in stream.readline() for stream in opened)
        calls.clear()
        until(lambda: calls["_size_and_time"] >= 3)
        assert calls["event_lines"] <= 2 and calls["_size_and_time"] < 50
        append_event(events, Note(message="to all"))
        assert all(any(b"to all" in line for line in stream) for stream in opened)
        assert calls["event_lines"] <= 6


def test_with_few_files_the_streams_past_half_are_refused_and_the_rest_goes_on(tmp_path):
    queued_job(tmp_path)
    with serve_command(tmp_path, **capped(resource.RLIMIT_NOFILE, 128)) as (process, url):
        with ExitStack() as held:
            streams = [open_stream(held, url) for _ in range(150)]
            assert Counter(stream.readline().split()[1] for stream in streams) == {b"200": 64, b"503": 86}
            for route in ("/healthz", "/v1/jobs/a", "/v1/jobs/a/logs"):
                assert httpx.get(url + route, headers=AUTHORIZED, timeout=PATIENCE_S, trust_env=False).is_success
        with ExitStack() as held:
            until(lambda: b"200" in open_stream(held, url).readline())  # those that left have made room
        process.terminate()
        output = process.stdout.read()
    assert "Traceback" not in output and len(output) < 100_000
    assert "#code" not in output and "Dashboard: " in output  # this is no terminal


def test_a_model_that_is_too_large_for_a_cap_on_memory_is_refused(tmp_path):
    def spec(features):
        layers = [{"name": name, "op": "linear", "features": features} for name in "ab"]
        layers.append({"name": "fc", "op": "linear", "features": "classes"})
        return tiny_spec(model={"layers": layers}, data={"builtin": "fashion-mnist-sample"})

    with serve_command(tmp_path, **capped(resource.RLIMIT_DATA, 1 << 30)) as (_, url):
        for features in (7000, 16_000, 39_000):  # too large to train, to plan, and for its 6 GB of weights alone
            options = {"headers": AUTHORIZED, "timeout": PATIENCE_S, "trust_env": False}
            assert "memory" in problem(httpx.post(f"{url}/v1/jobs", json=spec(features), **options), 422)
