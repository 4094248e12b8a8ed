"""Fleets that the user starts. They get a cache of their own, and never see the coordinator's folders."""

import json
import os
import subprocess
from contextlib import contextmanager, suppress

import h5py
import httpx
import psutil
import pytest

from fusefleet.run_folder.folder import RunFolder
from fusefleet.system.cache_root import cache_root
from tests.api.harness import (
    ENDLESS,
    FUSEFLEET,
    PATIENCE_S,
    TOKEN,
    bits,
    environment,
    problem,
    service,
    stopped,
    tiny_spec,
    training,
    until,
)
from tests.comms.ranks import MPIEXEC
from tests.trainer.photos import noise, opened, save

# Each rank is a host with a name of its own, and rank 0's download lasts until the file `go` appears.
TWO_HOSTS = """
import os, pathlib, socket, time
import fusefleet.external.relay as relay
rank, fetch = os.environ["PMI_RANK"], relay.Relay.fetch
socket.gethostname = lambda: f"host-{rank}"
def slowly(*arguments):
    while rank == "0" and not pathlib.Path(__file__).with_name("go").exists():
        time.sleep(0.05)
    fetch(*arguments)
relay.Relay.fetch = slowly
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with service(tmp_path_factory.mktemp("external")) as running:
        yield running


def external(steps, **sections):
    spec = tiny_spec(steps=steps, **sections)
    return spec | {"fleet": {"launcher": "external", "ranks": 64, "threads": 1}}


@contextmanager
def fleet(server, job, *flags, ranks=2, **variables):
    command = [*FUSEFLEET, "worker", "--server", server.url, "--job", job.id, *map(str, flags)]
    launcher = [MPIEXEC, "-n", str(ranks)] if ranks > 1 else []
    options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    process = psutil.Popen([*launcher, *command], env=environment(FUSEFLEET_TOKEN=TOKEN, **variables), **options)
    try:
        yield process
    finally:
        with suppress(psutil.Error):
            for member in (*process.children(recursive=True), process):
                member.kill()
        process.wait()


def ended(process):
    output, _ = process.communicate(timeout=PATIENCE_S)
    return process.returncode, output


def trained(client, job, process):
    until(lambda: client.job(job.id).step or process.poll() is not None)
    assert process.poll() is None, ended(process)
    return training(client, job)


def test_a_job_waits_for_its_fleet_pauses_and_goes_on_with_the_bits_of_a_local_one(server, tmp_path):
    client = server.client
    job = client.submit(external(ENDLESS))
    run = RunFolder(server.home / "jobs" / job.id / "run")
    (tmp_path / "sitecustomize.py").write_text(TWO_HOSTS)
    with fleet(server, job, PYTHONPATH=str(tmp_path), MPIR_CVAR_NUM_CLIQUES="2") as first:
        # A host that has its files, and waits for another's, is not stalled.
        until(lambda: [each.waiting for each in run.read_statuses()] == [False, True])
        beat = run.read_statuses()[0].beat
        until(lambda: run.read_statuses()[0].beat > beat + 1)  # by now, rank 0 could have heard of the other
        (tmp_path / "go").touch()
        assert [rank.host for rank in trained(client, job, first).ranks] == ["host-0", "host-1"]
        assert [place.stat().st_mode & 0o77 for place in cache_root().glob(f"external/{job.id}-*")] == [0, 0]
        client.pause(job.id)
        assert ended(first)[0] == 0
    paused = stopped(client, job)
    assert (paused.state, client.checkpoints(job.id)[-1].step) == ("paused", paused.step)

    steps = paused.step + 20
    client.resume(job.id, {"train": {"steps": steps}})
    local = stopped(client, client.submit(tiny_spec(steps=steps, ranks=2)))  # it is not held up by the other
    assert (local.state, client.job(job.id).state) == ("succeeded", "queued")
    with fleet(server, job, "--data-root", server.data) as second:
        status, output = ended(second)
    assert status == 0, output
    assert stopped(client, job).state == "succeeded"
    theirs, ours = (client.download(each.id, "latest", tmp_path / each.id) for each in (job, local))
    assert bits(theirs) == bits(ours)

    events = client.events(job.id)
    assert [event["seq"] for event in events] == list(range(1, len(events) + 1))
    assert [event["step"] for event in events if event["type"] == "resumed"] == [paused.step]
    assert sum("rank 1 of 2" in line for line in client.logs(job.id, rank=1)) == 2
    assert {path.stem for path in run.path.glob("checkpoints/*")} == {each.name for each in client.checkpoints(job.id)}


def test_a_silent_fleet_loses_the_job_and_is_refused_when_it_wakes(server):
    client = server.client
    job = client.submit(external(ENDLESS, guard={"stall_seconds": 4}))
    route = f"/v1/worker/{job.id}"
    with fleet(server, job, ranks=1) as first:
        trained(client, job, first)
        claim = {"release": server.http.get("/openapi.json").json()["info"]["version"], "ranks": 1}
        assert "another fleet is running" in problem(server.http.post(f"{route}/claim", json=claim), 409)
        first.suspend()
        until(lambda: client.job(job.id).state == "queued")
        launch = server.http.post(f"{route}/claim", json=claim).json()["launch"]
        events = client.events(job.id)
        first.resume()
        status, output = ended(first)
    assert (status, client.events(job.id)) == (1, events)
    assert "this fleet no longer has job" in output
    assert client.job(job.id).restarts >= 1
    problem(server.http.put(f"{route}/{launch - 1}/run/timeline.json?sha256=0", content=b""), 401)
    client.cancel(job.id)


def test_the_routes_reach_only_what_is_the_jobs(server):
    http, job = server.http, server.client.submit(external(10))
    route, release = f"/v1/worker/{job.id}", http.get("/openapi.json").json()["info"]["version"]
    claim = {"release": release, "ranks": 1}
    problem(http.post(f"{route}/claim", json=claim, headers={"Authorization": "Bearer wrong"}), 401)
    assert "has fusefleet 0.0" in problem(http.post(f"{route}/claim", json=claim | {"release": "0.0"}), 409)
    claimed = http.post(f"{route}/claim", json=claim).json()
    route += f"/{claimed['launch']}"
    http = httpx.Client(base_url=server.url, headers={"Authorization": f"Bearer {claimed['token']}"}, trust_env=False)
    assert claimed["inputs"]["data"]["files"] == ["tiny.npz"]
    assert http.get(f"{route}/data/tiny.npz").content == (server.data / "tiny.npz").read_bytes()
    for name in ("data/..%2Fhome%2Fjobs.sqlite", "run/..%2Finputs.json", "weights/tiny.npz"):
        problem(http.get(f"{route}/{name}"), 404)
    problem(http.put(f"{route}/run/..%2Fspec.yaml?sha256=0", content=b"x"), 404)
    assert "damaged" in problem(http.put(f"{route}/run/checkpoints/step-1.h5?sha256=0", content=b"x"), 422)
    for _ in range(2):  # as after a lost reply
        event = {"seq": 1, "time": 1.0, "type": "note", "message": "hello"}
        assert http.post(f"{route}/report", json={"rank": 0, "log": "aGkK", "events": [event]}).is_success
    assert (list(server.client.logs(job.id)), server.client.events(job.id)) == (["hi"], [event])


def test_a_folder_of_images_arrives_whole_whatever_its_names_and_links(server, tmp_path):
    photos = server.data / "photos"
    for number, name in enumerate(["50% off?.png", "%41#.png", "fourmi é.png", os.fsdecode(b"caf\xe9.png")] * 2):
        save(photos / "train" / "ab"[number // 4] / name, noise(number, (8, 8)))
    (photos / "val").symlink_to("train")
    data = {"image_size": 8, "channels": 1}
    job = server.client.submit(external(2, data={"path": "photos", **data}))
    with fleet(server, job, ranks=1) as process:
        status, output = ended(process)
    assert status == 0, output
    assert stopped(server.client, job).state == "succeeded"
    with h5py.File(server.client.download(job.id, "latest", tmp_path / "latest.h5")) as file:
        assert json.loads(file["data"][0])["fingerprint"] == opened(photos, **data).fingerprint


def test_uploaded_data_and_another_jobs_weights_reach_the_fleet_and_its_blow_up_comes_back(server):
    assert server.http.put("/v1/datasets/mine", content=(server.data / "tiny.npz").read_bytes()).is_success
    earlier = stopped(server.client, server.client.submit(tiny_spec(steps=1)))
    spec = external(10, path="mine", guard={"on_blowup": "fail"})
    spec["model"] |= {"weights": f"job:{earlier.id}/best"}
    spec["train"]["optimizer"] |= {"lr": 1e30, "weight_decay": 1e10}
    job = server.client.submit(spec)
    with fleet(server, job, ranks=1) as process:
        assert ended(process)[0] == 1
    job = stopped(server.client, job)
    assert (job.state, job.error.code, len(server.client.blowups(job.id))) == ("failed", "blowup", 1)
