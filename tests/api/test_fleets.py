"""Fleets in turn and side by side, and cancelling them."""

import os
import signal

import psutil
import pytest

from fusefleet.system.topology import read_topology
from tests.api.harness import ENDLESS, processes_under, service, stopped, tiny_spec, training, until, write_data

CORES = read_topology().usable_cores
WHOLE_MACHINE = {"ranks": 1, "threads": "auto"}


@pytest.fixture
def server(tmp_path):
    with service(tmp_path) as running:
        yield running


def test_jobs_wait_in_order_and_cancel_leaves_a_checkpoint_and_no_process(server):
    client = server.client
    first = training(client, client.submit(tiny_spec(steps=ENDLESS, fleet={"ranks": 2, "threads": max(1, CORES // 2)})))
    waiting = [client.submit(tiny_spec(steps=2, fleet=WHOLE_MACHINE)) for _ in range(3)]
    assert [client.job(job.id).state for job in waiting] == ["queued"] * 3
    assert client.cancel(waiting[1].id).state == "cancelled"

    client.cancel(first.id)
    first = stopped(client, first)
    assert (first.state, first.error) == ("cancelled", None)
    assert processes_under(server.home / "jobs" / first.id) == []
    assert client.checkpoints(first.id)[-1].step == first.step > 0
    assert client.cancel(first.id) == first

    second, skipped, third = (stopped(client, job) for job in waiting)
    assert (second.state, skipped.started_at, third.state) == ("succeeded", None, "succeeded")
    assert first.finished_at <= second.started_at < second.finished_at <= third.started_at


@pytest.mark.skipif(CORES < 2, reason="needs two cores")
def test_jobs_that_run_together_have_cpus_of_their_own(server):
    jobs = [server.client.submit(tiny_spec(steps=ENDLESS)) for _ in range(2)]
    ranks = [psutil.Process(training(server.client, job).ranks[0].pid) for job in jobs]
    one, other = (set().union(*(os.sched_getaffinity(thread.id) for thread in rank.threads())) for rank in ranks)
    assert one.isdisjoint(other)


def test_a_job_that_is_still_starting_is_cancelled_too(server):
    job = server.client.submit(tiny_spec(steps=ENDLESS, ranks=2))
    until(lambda: (now := server.client.job(job.id)).progress or now.step)
    server.client.cancel(job.id)
    assert stopped(server.client, job).state == "cancelled"
    assert processes_under(server.home) == []


@pytest.mark.parametrize(("how", "ranks", "state"), [("cancel", 2, "cancelled"), ("pause", 1, "paused")])
def test_a_fleet_that_cannot_hear_a_request_is_killed(tmp_path, how, ranks, state):
    with service(tmp_path, limits={"stop_seconds": 0.5}) as server:
        job = training(server.client, server.client.submit(tiny_spec(steps=ENDLESS, ranks=ranks)))
        os.kill(job.ranks[-1].pid, signal.SIGSTOP)
        getattr(server.client, how)(job.id)
        assert stopped(server.client, job).state == state
        assert processes_under(server.home) == []


def test_data_that_changes_while_a_job_waits(server):
    client = server.client
    blocker = client.submit(tiny_spec(steps=ENDLESS, fleet=WHOLE_MACHINE))
    spoilt, relinked = (write_data(server.data / name) for name in ("spoilt.npz", "relinked.npz"))
    jobs = [client.submit(tiny_spec(ranks=2, path=path.name)) for path in (relinked, spoilt)]
    spoilt.write_text("not data")
    relinked.unlink()
    relinked.symlink_to(write_data(server.data.parent / "outside.npz"))
    client.cancel(blocker.id)

    refused, failed = (stopped(client, job) for job in jobs)
    assert (refused.state, refused.ranks) == ("failed", [])
    assert "outside the coordinator's data roots" in refused.error.message
    assert (failed.state, failed.error.code) == ("failed", "invalid_input")
    assert "spoilt.npz" in failed.error.message  # the rank's own words, not the launcher's
