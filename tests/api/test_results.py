"""What a job shows and leaves, over plain HTTP."""

import csv
import hashlib
import io
import json
import os

import h5py
import numpy as np
import pytest

from fusefleet.configs.yaml12 import to_yaml
from tests.api.harness import LAYERS, problem, service, stopped, tiny_spec, write_data


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with service(tmp_path_factory.mktemp("results")) as running:
        yield running


@pytest.fixture(scope="module")
def submission(server):
    """Two ranks, submitted as YAML, with rank 1's log followed from before its start to the job's end."""
    response = server.http.post("/v1/jobs", content=to_yaml(tiny_spec(ranks=2, name="tiny")))
    assert response.status_code == 201, response.text
    route = response.headers["Location"]
    return response.json(), route, server.http.get(f"{route}/logs?rank=1&follow=true").text


@pytest.fixture(scope="module")
def route(submission):
    return submission[1]


def test_a_new_job_is_queued_with_its_defaults_filled_in(server, submission):
    job, route, _ = submission
    assert route == f"/v1/jobs/{job['id']}"
    assert (job["name"], job["state"], job["step"], job["total_steps"]) == ("tiny", "queued", 0, 40)
    assert job["spec"]["checkpoint"]["keep_last"] == 3
    assert job["spec"]["data"]["path"] == str(server.data / "tiny.npz")


def test_a_finished_job(server, route):
    job = server.http.get(route).json()
    assert job.keys() == {
        *("id", "name", "state", "spec", "step", "total_steps", "metrics", "progress", "restarts"),
        *("created_at", "started_at", "finished_at", "ranks", "error", "waiting_for", "stopping", "crashes"),
        *("seconds_left", "seconds_trained", "queue_position", "uploads", "owner", "sweep"),
    }
    assert (job["state"], job["error"], job["step"], job["progress"]) == ("succeeded", None, 40, None)
    assert job["metrics"]["accuracy"] > 0.9
    assert job["created_at"] < job["started_at"] < job["finished_at"]
    assert [rank["rank"] for rank in job["ranks"]] == [0, 1]
    assert job["ranks"][0]["pid"] != job["ranks"][1]["pid"]


def test_events_come_in_pages(server, route):
    whole = server.http.get(f"{route}/events").json()
    assert whole["next"] is None
    assert [event["seq"] for event in whole["items"]] == list(range(1, len(whole["items"]) + 1))
    assert [event["step"] for event in whole["items"] if event["type"] == "step"] == [1, 10, 20, 30, 40]
    assert whole["items"][-1]["type"] == "finished"
    assert server.http.get(f"{route}/events?after=2&limit=3").json() == {"items": whole["items"][2:5], "next": "5"}
    last = server.http.get(f"{route}/events?after={len(whole['items']) - 1}&limit=1").json()
    assert last == {"items": whole["items"][-1:], "next": None}


def test_a_followed_log_ends_with_the_job_and_misses_nothing(server, submission):
    _, route, followed = submission
    assert "rank 1" in followed
    assert followed == server.http.get(f"{route}/logs?rank=1").text != server.http.get(f"{route}/logs").text
    assert server.http.get(f"{route}/logs?rank=2").status_code == 404


def test_each_listed_checkpoint_downloads(server, route):
    listed = server.http.get(f"{route}/checkpoints").json()["items"]
    assert [item["step"] for item in listed][-2:] == [32, 40]
    for item in listed:
        response = server.http.get(f"{route}/checkpoints/{item['name']}")
        assert (len(response.content), hashlib.sha256(response.content).hexdigest()) == (item["size"], item["sha256"])
        assert response.headers["ETag"] == f'"{item["sha256"]}"'
        with h5py.File(io.BytesIO(response.content)) as file:
            assert file.attrs["step"] == item["step"]
    assert "step-40" in server.http.get(f"{route}/checkpoints/step-7").json()["detail"]
    assert server.http.get(f"{route}/checkpoints/..%2Fevents.jsonl").status_code == 404


def test_ranges_and_etags(server, route):
    def get(**headers):
        return server.http.get(
            f"{route}/checkpoints/latest", headers={k.replace("_", "-"): v for k, v in headers.items()}
        )

    whole = get()
    etag = whole.headers["ETag"]
    rest = get(Range="bytes=100-", If_Range=etag)
    assert (rest.status_code, rest.content) == (206, whole.content[100:])
    assert get(Range="bytes=100-", If_Range='"another"').content == whole.content
    beyond = get(Range=f"bytes={len(whole.content)}-")
    assert str(len(whole.content)) in problem(beyond, 416)
    assert beyond.headers["Content-Range"] == f"bytes */{len(whole.content)}"
    assert "`Range` should be like" in problem(get(Range="bytes=9-1"), 400)
    assert get(If_None_Match=f'"another", {etag}').status_code == 304
    assert server.http.head(f"{route}/checkpoints/latest").headers["Content-Length"] == str(len(whole.content))
    unknown_unit = get(Range="items=0-9")
    assert (unknown_unit.status_code, unknown_unit.content) == (200, whole.content)
    assert [get(If_Match=tags).status_code for tags in ("*", f'"another", {etag}')] == [200, 200]
    for tags in ('"another"', f"W/{etag}"):
        problem(get(If_Match=tags, Range="bytes=100-", If_None_Match=etag), 412)
    dates = "Sun, 06 Nov 1994 08:49:37 GMT", whole.headers["Last-Modified"], "no date"
    assert [get(If_Unmodified_Since=date).status_code for date in dates] == [412, 200, 200]


def test_a_checkpoint_that_is_damaged_in_place_is_refused_and_a_damaged_export_is_made_anew(server, route):
    def flip(path):
        with path.open("r+b") as file:
            last = file.seek(-1, os.SEEK_END)
            os.pwrite(file.fileno(), bytes([file.read(1)[0] ^ 1]), last)

    url, folder = f"{route}/checkpoints/step-40", server.home / route.removeprefix("/v1/")
    export = server.http.get(f"{url}?format=safetensors").content
    flip(next(folder.glob("exports/*.safetensors")))
    assert server.http.get(f"{url}?format=safetensors").content[-100:] == export[-100:]  # its header's order varies
    flip(checkpoint := folder / "run" / "checkpoints" / "step-40.h5")
    try:
        for response in (server.http.get(url), server.http.get(url, headers={"Range": "bytes=200-"})):
            assert "step-40 is damaged" in problem(response, 409)
        problem(server.http.get(f"{url}?format=safetensors"), 409)
    finally:
        flip(checkpoint)
    assert server.http.get(url).status_code == 200


def test_a_download_completes_when_its_checkpoint_is_pruned(server):
    wide = {"name": "wide", "op": "linear", "features": 8192}  # 32 MiB with its momentum: more than sockets buffer
    job = stopped(
        server.client, server.client.submit(tiny_spec(steps=1, model={"layers": [LAYERS[0], wide, LAYERS[2]]}))
    )
    listed = server.client.checkpoints(job.id)[-1]
    with server.http.stream("GET", f"/v1/jobs/{job.id}/checkpoints/latest") as response:
        (server.home / "jobs" / job.id / "run" / "checkpoints" / f"{listed.name}.h5").unlink()
        assert hashlib.sha256(response.read()).hexdigest() == listed.sha256


def test_a_finished_job_cannot_be_cancelled(server, route):
    response = server.http.post(f"{route}/cancel")
    assert (response.status_code, response.json()["code"]) == (409, "wrong_state")
    assert server.http.get(f"{route}/blowups").json() == {"items": [], "next": None}


def test_a_blow_up_fails_the_job_and_names_its_origin(server):
    write_data(server.data / "nan.npz", poison=True)
    job = stopped(server.client, server.client.submit(tiny_spec(ranks=2, path="nan.npz", guard={"on_blowup": "fail"})))
    assert (job.state, job.error.code) == ("failed", "blowup")
    assert (job.restarts, [(crash.rank, crash.restarted) for crash in job.crashes]) == (0, [(1, False)])
    assert "step 2" in job.error.message
    assert "rank 1" in job.error.message
    (blowup,) = server.client.blowups(job.id)
    assert (blowup["step"], blowup["rank"], blowup["layer"], blowup["kind"]) == (2, 1, "input", "nan")
    json.loads(server.http.get(f"/v1/jobs/{job.id}/events").text, parse_constant=pytest.fail)


def test_a_nan_validation_loss_is_null_in_every_reply(server):
    arrays = dict(np.load(write_data(server.data / "val-nan.npz")))
    arrays["val/images"][0] = np.nan
    np.savez(server.data / "val-nan.npz", **arrays)
    job = stopped(server.client, server.client.submit(tiny_spec(steps=1, path="val-nan.npz")))
    routes = (f"/v1/jobs/{job.id}", "/v1/jobs", f"/v1/jobs/{job.id}/events")
    one, page, events = (json.loads(server.http.get(route).text, parse_constant=pytest.fail) for route in routes)
    assert (one["state"], one["metrics"]["val_loss"], page["items"][0]) == ("succeeded", None, one)
    assert [event["loss"] for event in events["items"] if event["type"] == "eval"] == [None]


def test_blow_ups_that_were_skipped_are_listed_in_pages(server):
    write_data(server.data / "nan.npz", poison=True)
    job = stopped(server.client, server.client.submit(tiny_spec(path="nan.npz")))
    blowups = server.client.blowups(job.id)
    assert (job.state, [(each["step"], each["action"]) for each in blowups]) == (
        "succeeded",
        [(2, "skip"), (18, "skip"), (34, "skip")],
    )
    page = server.http.get(f"/v1/jobs/{job.id}/blowups?after={blowups[0]['seq']}&limit=1").json()
    assert page == {"items": blowups[1:2], "next": str(blowups[1]["seq"])}


def test_metrics_download_for_other_tools(server, route):
    table = list(csv.DictReader(server.http.get(f"{route}/metrics").text.splitlines()))
    assert [int(row["step"]) for row in table] == [1, 10, 16, 20, 30, 32, 40]
    assert float(table[-1]["accuracy"]) == server.http.get(route).json()["metrics"]["accuracy"]
    events = server.http.get(f"{route}/metrics?format=tensorboard")
    assert "events.out.tfevents." in events.headers["Content-Disposition"]
    assert events.content.count(b"train/loss") == 5
