"""Sweeps of real jobs."""

import csv
import itertools

import numpy as np
import psutil
import pytest

from fusefleet.client import ApiError, Client
from fusefleet.system.topology import read_topology
from tests.api.harness import (
    PATIENCE_S,
    TOKEN,
    bits,
    end_processes_under,
    environment,
    problem,
    serve_command,
    service,
    stopped,
    tiny_spec,
    until,
    write_data,
)

LR = "train.optimizer.lr"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with service(tmp_path_factory.mktemp("sweeps")) as running:
        yield running


def grid(key, *values, steps=32, **more):
    return tiny_spec(steps=steps, sweep={"parameters": {key: {"grid": list(values)}}, **more})


def finished(client, sweep):
    return client.wait_for_sweep(sweep.id, timeout=PATIENCE_S)


def test_a_bad_trial_fails_alone_and_only_the_winner_keeps_its_checkpoints(server, tmp_path):
    client, spec = server.client, grid(LR, 1e-9, -1, 1e30, 0.1, metric="loss", parallel=2)
    spec["train"]["optimizer"]["weight_decay"] = 1e-3
    sweep = finished(client, client.submit_sweep(spec, idempotency_key="once"))
    assert [row["state"] for row in sweep.trials] == ["succeeded", "failed", "failed", "succeeded"]
    assert "train.optimizer.lr" in sweep.failures["1"] and "0 of 0 rollbacks" in sweep.failures["2"]
    assert (sweep.state, sweep.best["trial"], sweep.best[LR]) == ("succeeded", 3, 0.1)
    assert 0 < sweep.best["score"] < sweep.trials[0]["score"]
    assert [bool(client.checkpoints(row["job"])) for row in sweep.trials if row["job"]] == [False, False, True]
    assert any(event["type"] == "eval" for event in client.events(sweep.trials[0]["job"]))

    winner = client.job(sweep.best["job"])
    again = stopped(client, client.submit(winner.spec))
    one, other = (client.download(job.id, "best", tmp_path / job.id) for job in (winner, again))
    assert (winner.sweep, again.sweep) == (sweep.id, None) and bits(one) == bits(other)
    assert client.submit_sweep(spec, idempotency_key="once") == sweep == next(client.sweeps())
    with pytest.raises(ApiError, match="whose spec differs"):
        client.submit_sweep(grid(LR, 1), idempotency_key="once")
    client.delete_sweep(sweep.id)
    assert ([job.id for job in client.jobs()], list(client.sweeps())) == ([again.id], [])


def test_unlike_trials_are_compared_at_equal_shares_on_the_same_samples_and_a_weak_one_is_stopped(server, tmp_path):
    with np.load(server.data / "tiny.npz") as arrays:
        np.savez(server.data / "whole.npz", **{key: arrays[key] for key in arrays if key.startswith("train")})
    good = {"steps": 90, "batch_size": 16, "optimizer": {"name": "sgd", "lr": 0.1}}
    weak = {"steps": 90_000, "batch_size": 4, "optimizer": {"name": "sgd", "lr": 1e-12}, "log_every": 10_000}
    spec = grid("train", good, weak, stopping="asha", metric="loss", parallel=1) | {"data": {"path": "whole.npz"}}
    spec["sweep"]["parameters"]["seed"] = {"int": [0, 10**6]}
    spec["sweep"]["trials"] = 1
    sweep = finished(server.client, server.client.submit_sweep(spec))
    assert [row["state"] for row in sweep.trials] == ["succeeded", "pruned"]
    assert 10_000 <= sweep.trials[1]["steps"] < 90_000
    evaluated = [
        [one["step"] for one in server.client.events(row["job"]) if one["type"] == "eval"] for row in sweep.trials
    ]
    assert (evaluated[0], evaluated[1][0]) == (list(range(10, 91, 10)), 10_000)
    splits = [(server.home / "jobs" / row["job"] / "run" / "splits.csv").read_text() for row in sweep.trials]
    assert splits[0] == splits[1] and "val" in {row["split"] for row in csv.DictReader(splits[0].splitlines())}


@pytest.mark.skipif(read_topology().usable_cores < 2, reason="needs two cores")
def test_trials_run_side_by_side_on_their_own_cores_and_pause_resume_and_cancel_together(server):
    client, spec = server.client, grid("seed", 1, 2, 3, steps=10**8, parallel=2)
    sweep = client.submit_sweep(spec | {"fleet": {}})

    def both_training(past=0):
        rows = client.sweep(sweep.id).trials
        return [row["state"] for row in rows] == ["running"] * 2 and min(row["steps"] for row in rows) > past and rows

    jobs = [client.job(row["job"]) for row in until(both_training)]
    first, second = (set(psutil.Process(job.ranks[0].pid).cpu_affinity()) for job in jobs)
    assert first.isdisjoint(second)
    problem(server.http.delete(f"/v1/sweeps/{sweep.id}"), 409)
    paused = finished(client, client.pause_sweep(sweep.id))
    assert [paused.state, *(row["state"] for row in paused.trials)] == ["paused"] * 3
    problem(server.http.delete(f"/v1/jobs/{jobs[0].id}"), 409)
    for stop in (client.cancel_sweep, None):
        client.resume_sweep(sweep.id)
        rows = until(lambda: both_training(past=max(row["steps"] for row in paused.trials)))
        assert [row["job"] for row in rows] == [job.id for job in jobs]
        assert finished(client, (stop or client.pause_sweep)(sweep.id)).state == ("cancelled" if stop else "paused")
    cancelled = finished(client, client.cancel_sweep(sweep.id))
    assert [cancelled.state, *(client.job(job.id).state for job in jobs)] == ["cancelled"] * 3


def test_a_sweep_that_cannot_run_is_refused_at_once_with_its_line(server):
    text = "model: {arch: resnet20}\ndata: {path: tiny.npz}\nsweep:\n  parameters:\n    train.epoch: {grid: [1]}\n"
    (mistake,) = server.http.post("/v1/sweeps", content=text).json()["errors"]
    assert (mistake["path"], mistake["line"]) == ("sweep.parameters.train.epoch", 5)
    before = list(server.client.sweeps())
    for data, named in (
        ({"path": "none.npz"}, "does not exist"),
        ({"builtin": "synthetic", "val_fraction": 0}, "validate on"),
    ):
        assert named in problem(server.http.post("/v1/sweeps", json=grid("seed", 1) | {"data": data}), 422)
    assert list(server.client.sweeps()) == before


def test_a_coordinator_that_is_killed_again_and_again_loses_no_trial_and_runs_none_twice(tmp_path):
    write_data(tmp_path / "tiny.npz")
    sweep, spec = None, grid("seed", 1, 2, 3, 4, parallel=1)
    # Each is killed at another point: as a trial is proposed, queued, running, and done.
    moments = [
        lambda _: True,
        lambda rows: rows,
        lambda rows: rows[1:] and rows[1]["state"] == "starting",
        lambda rows: rows[3:],
    ]
    try:
        for has_come in itertools.chain(moments, [None]):
            with (
                serve_command(tmp_path, env=environment(FUSEFLEET_TOKEN=TOKEN)) as (_, url),
                Client(url, TOKEN) as client,
            ):
                sweep = sweep or client.submit_sweep(spec)
                if has_come:
                    until(lambda: has_come((now := client.sweep(sweep.id)).trials) or now.stopped)  # noqa: B023
                    continue
                sweep, jobs = finished(client, sweep), list(client.jobs())
                starts = [[event["type"] for event in client.events(job.id)].count("finished") for job in jobs]
    finally:
        end_processes_under(tmp_path)
    assert [(row["seed"], row["state"], row["steps"]) for row in sweep.trials] == [
        (n, "succeeded", 32) for n in (1, 2, 3, 4)
    ]
    assert sorted(job.id for job in jobs) == sorted(row["job"] for row in sweep.trials) and starts == [1] * 4


def test_a_resume_is_held_to_the_limits_and_a_delete_is_whole_or_nothing(server, monkeypatch):
    client = server.client
    sweep = client.submit_sweep(grid("train.steps", 2, 10**8, parallel=1))
    done, endless = until(
        lambda: len(jobs := [row["job"] for row in client.sweep(sweep.id).trials if row["job"]]) > 1 and jobs
    )
    assert finished(client, client.pause_sweep(sweep.id)).state == "paused"
    monkeypatch.setattr("fusefleet.api.sweeps.service.MAX_RUNNING", 0)
    assert "running sweeps" in problem(server.http.post(f"/v1/sweeps/{sweep.id}/resume"), 429)
    client.resume(endless)
    until(lambda: client.job(endless).state != "queued")
    assert endless in problem(server.http.delete(f"/v1/sweeps/{sweep.id}"), 409)
    assert client.checkpoints(done)
    stopped(client, client.cancel(endless))
    client.delete_sweep(sweep.id)
