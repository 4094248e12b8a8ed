"""The operator's webhook, on a receiver of our own."""

import hmac
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest

from fusefleet.api.limits import WebhookSpec
from fusefleet.api.monitoring import webhook
from tests.api.harness import problem, service, stopped, tiny_spec, until, write_data


@pytest.fixture
def receiver(monkeypatch):
    """It fails the first attempt."""
    got = SimpleNamespace(attempts=0, messages=[], signatures=[])

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body, got.attempts = self.rfile.read(int(self.headers["Content-Length"])), got.attempts + 1
            if got.attempts > 1:
                got.signatures.append(
                    self.headers["Fusefleet-Signature"] == f"sha256={hmac.digest(b'key', body, 'sha256').hex()}"
                )
                got.messages.append(json.loads(body))
            self.send_response(204 if got.attempts > 1 else 503)
            self.end_headers()

    monkeypatch.setattr(webhook, "PAUSES_S", (0.01,))
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        got.url = f"http://127.0.0.1:{server.server_port}/hook"
        yield got
        server.shutdown()


def test_it_hears_once_of_each_end_and_blow_up_and_of_a_sweep_but_not_its_trials(tmp_path, receiver):
    with service(tmp_path, webhook=WebhookSpec(url=receiver.url, secret="key")) as server:
        client = server.client
        write_data(server.data / "bad.npz", poison=True)
        good = stopped(client, client.submit(tiny_spec(steps=2, name="<!channel> @all")))
        data = {"path": "bad.npz", "shuffle": False, "mean": 0, "std": 1}
        bad = stopped(client, client.submit(tiny_spec(steps=4, data=data, guard={"on_blowup": "fail"})))
        queued = client.cancel(client.submit(tiny_spec(fleet={"launcher": "external"})).id)
        sweep = client.submit_sweep(tiny_spec(steps=2, sweep={"parameters": {"seed": {"grid": [1, 2]}}}))
        until(lambda: receiver.messages[4:])
        assert "unknown key" in problem(
            server.http.post("/v1/jobs", json=tiny_spec(webhook={"url": receiver.url})), 422
        )
    told = [(message["event"], message[message["event"].partition(".")[0]]["id"]) for message in receiver.messages]
    events = "job.succeeded", "job.blowup", "job.failed", "job.cancelled", "sweep.succeeded"
    assert told == list(zip(events, (good.id, bad.id, bad.id, queued.id, sweep.id), strict=True))
    first, *_, last = receiver.messages
    assert first["job"]["name"] == good.name and "<!" not in first["text"] and "@all" not in first["text"]
    assert last["sweep"]["best"]["score"] is not None and all(receiver.signatures)
