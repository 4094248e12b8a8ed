"""What an operator sees of a coordinator: its Prometheus metrics, its log, and its shutdown."""

import json
import signal
import socket
import subprocess
from contextlib import ExitStack, closing
from datetime import UTC, datetime

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from fusefleet.api.storage.home import Home
from fusefleet.api.storage.record import Record
from fusefleet.api.storage.store import Store
from fusefleet.configs.replies import Job, State
from fusefleet.configs.spec import validate_spec
from tests.api.harness import (
    ENDLESS,
    PATIENCE_S,
    TOKEN,
    environment,
    serve_command,
    service,
    stopped,
    tiny_spec,
    training,
    until,
)


def waiting_job(job_id):
    spec = validate_spec(tiny_spec(fleet={"launcher": "external"})).model_dump(mode="json")
    return Record(job=Job(id=job_id, name="job", spec=spec, total_steps=1, created_at=datetime.now(UTC)))


def scrape(server):
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    return {(each.name, *each.labels.values()): each.value for family in families for each in family.samples}


def test_prometheus_sees_running_jobs_and_never_a_users_text(tmp_path):
    with service(tmp_path) as server:
        job = training(server.client, server.client.submit(tiny_spec(steps=ENDLESS, name="stranger")))
        until(lambda: "loss" in server.client.job(job.id).metrics)
        for method, path in (("GET", "/v1/jobs/stranger"), ("GET", "/stranger"), ("STRANGER", "/v1/jobs")):
            server.http.request(method, path)
        during = scrape(server)
        server.client.cancel(job.id)
        stopped(server.client, job)
        after = scrape(server)
    assert (during["fusefleet_jobs", "running"], during["fusefleet_job_total_steps", job.id]) == (1, ENDLESS)
    assert during["fusefleet_job_loss", job.id] > 0
    assert during["fusefleet_host_used_cores", socket.gethostname()] == 1
    assert during["fusefleet_http_requests_total", "get_job", "404"] == 1
    assert during["fusefleet_http_response_seconds_count", "submit_job"] >= 1
    assert "stranger" not in str(during).lower()
    assert (after["fusefleet_jobs", "running"], after["fusefleet_jobs", "cancelled"]) == (0, 1)
    assert job.id not in str(after)


def test_jobs_are_counted_as_they_are_and_not_as_the_disk_has_them(tmp_path):
    with closing(Store(tmp_path / "jobs.sqlite")) as store:
        for job_id in "abc":
            store.add(waiting_job(job_id))
        store.note(waiting_job("a").stopped(State.PAUSED))
        assert store.counts() == {"queued": 2, "paused": 1}


def test_a_shutdown_sees_open_requests_off_and_the_log_is_json_with_no_secret(tmp_path):
    (tmp_path / "home").mkdir()
    with closing(Store(Home(tmp_path / "home").database)) as store:
        store.add(waiting_job("a"))
    options = {"env": environment(FUSEFLEET_TOKEN=TOKEN), "stderr": subprocess.PIPE}
    with serve_command(tmp_path, "--log-level", "debug", **options) as (process, url), ExitStack() as held:
        headers = {"Authorization": f"Bearer {TOKEN}"}
        http = held.enter_context(httpx.Client(base_url=url, headers=headers, timeout=PATIENCE_S, trust_env=False))
        unfinished = held.enter_context(socket.create_connection((http.base_url.host, http.base_url.port)))
        head = (
            f"POST /v1/jobs HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {TOKEN}\r\nContent-Length: 9\r\n\r\n"
        )
        unfinished.sendall(head.encode())
        assert http.get(f"/v1/jobs/{TOKEN}%0A?code=a-secret").status_code == 404
        events = held.enter_context(http.stream("GET", "/v1/jobs/a/events", headers={"Accept": "text/event-stream"}))
        followed = held.enter_context(http.stream("GET", "/v1/jobs/a/logs?follow=true"))

        process.terminate()
        assert events.read() == b""
        process.send_signal(signal.SIGINT)  # as an impatient operator would
        with pytest.raises(httpx.RemoteProtocolError):  # its end would have said that the job had stopped
            followed.read()
        assert unfinished.recv(4096).startswith(b"HTTP/1.1 503")
        said, logged = process.communicate(timeout=PATIENCE_S)
    assert (process.returncode, "Stopped." in said) == (0, True)
    assert TOKEN not in logged
    assert "a-secret" not in logged
    lines = [json.loads(line) for line in logged.splitlines()]
    assert {line["level"] for line in lines} == {"debug", "info"}, logged
    assert [(line["route"], line["status"]) for line in lines if "status" in line] == [
        ("get_job", 404),
        ("list_events", 200),
        ("get_logs", 200),
        ("submit_job", 503),
    ]
