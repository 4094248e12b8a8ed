"""Server-sent events as they are on the wire. The job stays queued, and the test writes its events."""

import json
from contextlib import closing
from datetime import UTC, datetime

from fusefleet.api.routes import streams
from fusefleet.api.storage.home import Home
from fusefleet.api.storage.record import Record
from fusefleet.api.storage.store import Store
from fusefleet.configs.events import Note
from fusefleet.configs.replies import Job
from fusefleet.run_folder.event_log import append_event
from tests.api.harness import problem, service

STREAM = {"Accept": "text/event-stream"}


def test_a_stream_has_ids_and_keep_alives_and_ends_with_the_job(tmp_path, monkeypatch):
    monkeypatch.setattr(streams, "KEEP_ALIVE_S", 0.01)
    home, route = Home(tmp_path / "home"), "/v1/jobs/a/events"
    home.job("a").out.mkdir(parents=True)
    with closing(Store(home.database)) as store:
        spec = {"fleet": {"launcher": "external"}}
        store.add(Record(job=Job(id="a", name="a", spec=spec, total_steps=1, created_at=datetime.now(UTC))))

    def note(message):
        append_event(home.job("a").out / "events.jsonl", Note(message=message))

    note("before")
    with service(tmp_path) as server:
        with server.http.stream("GET", f"{route}?after=1", headers=STREAM) as response:
            assert response.headers["Content-Type"].startswith("text/event-stream")
            lines = response.iter_lines()
            assert next(lines) == ": keep-alive"
            note("two\n\nid: 9")
            note("three")
            server.client.cancel("a")
            fields = [line.split(": ", 1) for line in lines if line and not line.startswith(":")]
        assert fields[::2] == [["id", "2"], ["id", "3"]]
        assert [json.loads(data) for _, data in fields[1::2]] == server.client.events("a", after=1)

        def again(last):
            return server.http.get(f"{route}?after=1", headers=STREAM | {"Last-Event-ID": last})

        assert again("2").text.startswith("id: 3\n")
        assert again("3").status_code == 204
        assert "last-event-id" in problem(again("x"), 422).lower()
