"""What the coordinator refuses, and how it says so."""

import os
import re
from pathlib import Path

import h5py
import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import save_file

from tests.api.harness import LAYERS, TOKEN, problem, service, tiny_spec, write_data

OPEN = ("/healthz", "/spec.schema.json")
ONE_LAYER = "data: {path: tiny.npz}\nmodel:\n layers:\n - {name: a, op: relu}\n"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with service(tmp_path_factory.mktemp("door"), {"failed_sign_ins": 10_000}) as running:
        yield running


def refusal(server, spec):
    detail = problem(server.http.post("/v1/jobs", json=spec), 422)
    assert list(server.client.jobs()) == []
    assert not (server.home / "jobs").exists()
    return detail


@pytest.mark.parametrize("header", [b"", b"Bearer wrong", b"Bearer caf\xe9", f"Basic {TOKEN}".encode(), TOKEN.encode()])
def test_every_route_under_v1_needs_the_token(server, header):
    paths = server.http.get("/openapi.json").json()["paths"]
    routes = [(method, path) for path, methods in paths.items() for method in methods if path not in OPEN]
    assert len(routes) >= 13
    for method, path in routes:
        response = server.http.request(method, re.sub(r"{\w+}", "x", path), headers={"Authorization": header})
        assert TOKEN not in problem(response, 401)
        assert response.headers["WWW-Authenticate"] == "Bearer"


def test_health_needs_no_token(server):
    assert server.http.get("/healthz", headers={"Authorization": ""}).json() == {"status": "ok"}


@pytest.mark.parametrize("route", ["", "/events", "/logs", "/blowups", "/metrics", "/checkpoints/best"])
def test_an_unknown_job_is_a_404(server, route):
    assert "nobody" in problem(server.http.get(f"/v1/jobs/nobody{route}"), 404)


def test_the_frameworks_own_errors_are_problems_too(server):
    problem(server.http.get("/v2/jobs"), 404)
    problem(server.http.put("/v1/jobs"), 405)
    assert problem(server.http.get("/v1/jobs?limit=0"), 422).startswith("limit:")
    assert problem(server.http.get(f"/v1/jobs?cursor={2**70}"), 422).startswith("cursor:")


@pytest.mark.parametrize("chunked", [False, True])
def test_a_large_body_is_refused(server, chunked):
    chunks = [b"#" * 2**16] * 17
    response = server.http.post("/v1/jobs", content=iter(chunks) if chunked else b"".join(chunks))
    assert "1 MiB" in problem(response, 413)


@pytest.mark.parametrize(
    ("body", "named"),
    [(b"", "empty"), (b"model: [", "line 1"), (b"\xff\x00\xfe", "UTF-8"), (b"[1, 2]", "mapping")],
)
def test_a_body_that_is_no_spec(server, body, named):
    assert named in problem(server.http.post("/v1/jobs", content=body), 422)


def test_an_unknown_key_is_named_with_its_nearest(server):
    detail = refusal(server, tiny_spec(train={"epoch": 1}))
    assert "train.epoch" in detail
    assert "`epochs`" in detail


@pytest.mark.parametrize(
    ("text", "places"),
    [
        (
            "model: {arch: unet}\ndata:\n  path: a\n  shufle: true\nseed: x",
            [("seed", 5), ("data.shufle", 4), ("data.path", 3)],
        ),
        ('{"model": {"arch": "unet"},\n"data": {\n\t"path": "absent"}}', [("data.path", 3)]),
        (ONE_LAYER + " - {op: relu}", [("model.layers[1].name", 5)]),
        (ONE_LAYER + " - {name: a, op: relu}", [("model.layers[1]", 5)]),
        ("\ufeffmodel: {arch: unet}\r\ntrain.epochs: 3\r\n", [("data", None), ("train.epochs", 2)]),
        (
            "model: {arch: unet, weights: gone}\ndata: {path: absent}\ntrain:\n  steps: -5\n\u00a0 batchsize: 64",
            [("", 5), ("train.steps", 4), ("train.batchsize", 5), ("data.path", 2), ("model.weights", 1)],
        ),
        (
            "model: {arch: unet, weights: gone}\ndata: {path: absent}\nfleet: {ranks: 99}",
            [("fleet.ranks", 3), ("data.path", 2), ("model.weights", 1)],
        ),
        ("model: {arch: unet}", [("data", None)]),
        ("name: a\nname: b", [("", 2), ("model", None), ("data", None)]),
        ("", [("", None)]),
    ],
)
def test_each_mistake_has_its_path_and_line(server, text, places):
    response = server.http.post("/v1/jobs/validate", content=text)
    errors = response.json()["errors"]
    assert [(error["path"], error["line"]) for error in errors] == places
    assert all(error["message"] and error["message"] in problem(response, 422) for error in errors)


def test_a_missing_file_is_named(server):
    assert "data.path: absent.npz does not exist" in refusal(server, tiny_spec(path="absent.npz"))


def test_data_of_the_wrong_shape_is_named(server):
    np.savez(server.data / "flat.npz", **{"train/images": np.zeros((8, 64), np.uint8), "train/labels": np.arange(8)})
    assert "flat.npz" in refusal(server, tiny_spec(path="flat.npz"))


def test_weights_of_the_wrong_shape_are_named(server):
    save_file({"c.conv.weight": np.zeros((8, 1, 5, 5), np.float32)}, server.data / "wide.safetensors")
    assert "c.conv.weight" in refusal(server, tiny_spec(model={"layers": LAYERS, "weights": "wide.safetensors"}))


def test_a_fleet_that_can_never_fit_is_refused_with_the_figures(server):
    assert "3 ranks can never run here: the limit is 2" in refusal(server, tiny_spec(ranks=3))
    assert "need 100000 cores" in refusal(server, tiny_spec(fleet={"ranks": 2, "threads": 50_000}))


def test_paths_stay_inside_the_data_roots(server):
    outside = write_data(server.data.parent / "outside.npz")
    (server.data.parent / "data-too").mkdir()
    (server.data / "link.npz").symlink_to(outside)
    (server.data / "loop").symlink_to("loop")
    paths = [str(outside), "../outside.npz", "../absent.npz", "../data-too", "link.npz", "loop/../link.npz"]
    for path in paths:
        assert refusal(server, tiny_spec(path=path)) == f"data.path: {path} is outside the coordinator's data roots"
    detail = refusal(server, tiny_spec(model={"layers": LAYERS, "weights": "link.npz"}))
    assert detail.startswith("model.weights: link.npz is outside")


def test_a_link_deep_in_a_folder_cannot_leave_the_roots(server):
    for name in ("idx", "shared"):
        (server.data / name).mkdir()
    (server.data / "idx" / "more").symlink_to(server.data / "shared")
    (server.data / "shared" / "back").symlink_to(server.data / "idx")
    (server.data / "shared" / "escape").symlink_to(server.home)
    assert "escape is a link that leaves" in refusal(server, tiny_spec(path="idx"))


def test_a_file_in_the_roots_cannot_name_one_outside(server):
    outside = server.data.parent / "secret.png"
    Image.new("L", (8, 8)).save(outside)
    (server.data / "list.csv").write_text(f"path,label\n../secret.png,a\n{outside},b\n")
    assert "outside" in refusal(server, tiny_spec(path="list.csv"))
    with h5py.File(server.data / "linked.h5", "w") as file:
        file["train"] = h5py.ExternalLink(str(outside), "/")
    assert "external link" in refusal(server, tiny_spec(path="linked.h5"))


def test_a_pipe_is_not_data(server):
    os.mkfifo(server.data / "pipe.npz")
    assert "neither a file nor a folder" in refusal(server, tiny_spec(path="pipe.npz"))


def test_a_name_too_long_for_the_file_system(server):
    assert "does not exist" in refusal(server, tiny_spec(path="x" * 4000))


@pytest.mark.parametrize("host", ["evil.example", "localhost.evil.example", "127.0.0.1@evil.example", "10.0.0.1", ""])
def test_a_request_for_another_host_is_refused_even_with_the_token(server, host):
    for route in ("/v1/jobs", "/healthz"):
        assert "--allow-host" in problem(server.http.get(route, headers={"Host": host}), 400)


@pytest.mark.parametrize("host", ["localhost", "LocalHost.:8470", "[::1]:1"])
def test_loopback_has_many_names(server, host):
    assert server.http.get("/v1/jobs", headers={"Host": host}).status_code == 200


def test_the_operator_can_forbid_downloads(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with service(tmp_path, limits={"hub_weights": False}) as server:
        assert "downloads no weights" in refusal(server, tiny_spec(model={"layers": LAYERS, "weights": "hf:a/b"}))


def test_nothing_unpickles():
    root, loads = (
        Path(__file__).parents[2],
        re.compile(r"\b(import|from) (pickle|dill|marshal|shelve)\b|allow_pickle=True"),
    )
    folders = ("api", "checkpoints", "cli", "client", "comms", "configs", "kernels", "trainer")
    sources = [path for folder in folders for path in (root / folder).rglob("*.py")]
    assert len(sources) > 100
    assert [path for path in sources if loads.search(path.read_text())] == []
