"""A coordinator that is killed, and the one that comes after it."""

import psutil
import pytest

from fusefleet.client import Client
from tests.api.harness import (
    ENDLESS,
    TOKEN,
    end_processes_under,
    environment,
    processes_under,
    serve_command,
    stopped,
    tiny_spec,
    training,
    until,
    write_data,
)


@pytest.fixture
def serve(tmp_path):
    write_data(tmp_path / "tiny.npz")
    yield lambda: serve_command(tmp_path, "--max-ranks", 2, env=environment(FUSEFLEET_TOKEN=TOKEN))
    end_processes_under(tmp_path)


def test_a_running_fleet_is_adopted_and_the_queue_goes_on(serve, tmp_path):
    with serve() as (coordinator, url), Client(url, TOKEN) as client:
        job = training(client, client.submit(tiny_spec(steps=ENDLESS, ranks=2)))
        waiting = client.submit(tiny_spec(steps=2, fleet={"ranks": 1, "threads": "auto"}))

        fleet = psutil.Process(coordinator.pid).children(recursive=True)
        assert {rank.pid for rank in job.ranks} < {process.pid for process in fleet}
        assert not any(TOKEN in str((process.environ(), process.cmdline())) for process in fleet)
        libraries = [mapping.path for mapping in psutil.Process(coordinator.pid).memory_maps()]
        assert not [path for path in libraries if "libmpi" in path or "llvmlite" in path]

    with serve() as (_, url), Client(url, TOKEN) as client:
        adopted = client.job(job.id)
        assert (adopted.state, adopted.ranks, client.job(waiting.id).state) == ("running", job.ranks, "queued")
        until(lambda: client.job(job.id).step > adopted.step)
        client.cancel(job.id)
        assert (stopped(client, job).state, stopped(client, waiting).state) == ("cancelled", "succeeded")
    assert processes_under(tmp_path) == []
    assert not [
        path for path in (tmp_path / "home").rglob("*") if path.is_file() and TOKEN.encode() in path.read_bytes()
    ]


def test_a_fleet_that_died_unwatched_is_never_shown_as_running(serve, tmp_path):
    with serve() as (_, url), Client(url, TOKEN) as client:
        job = training(client, client.submit(tiny_spec(steps=ENDLESS, restarts=0)))
    end_processes_under(tmp_path)
    until(lambda: not processes_under(tmp_path))
    with serve() as (_, url), Client(url, TOKEN) as client:
        job = client.job(job.id)
        assert job.state == "failed"
        assert job.error.code in ("fleet_lost", "killed")


def test_a_fleet_that_finished_unwatched_has_succeeded(serve, tmp_path):
    with serve() as (_, url), Client(url, TOKEN) as client:
        job = client.submit(tiny_spec())
        until(lambda: processes_under(tmp_path))
    until(lambda: not processes_under(tmp_path))
    with serve() as (_, url), Client(url, TOKEN) as client:
        job = client.job(job.id)
        assert (job.state, job.step) == ("succeeded", 40)
        assert job.metrics["accuracy"] > 0.9
