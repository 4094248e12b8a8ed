"""How a model file gets to a job. None of this needs PyTorch."""

import json
import subprocess

import pytest

from fusefleet.checkpoints.format import read_checkpoint
from fusefleet.cli.models import convert
from tests.api.harness import FUSEFLEET, PATIENCE_S, TOKEN, environment, problem, service, stopped
from tests.checkpoints.models import small, write_model

SPEC = {
    "model": {"file": "net.safetensors"},
    "data": {"builtin": "synthetic", "samples": 16, "val_fraction": 0.5},
    "train": {"steps": 2, "batch_size": 8, "reproducible": True},
    "fleet": {"ranks": 1, "threads": 1},
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with service(tmp_path_factory.mktemp("files")) as running:
        yield running


def test_submit_uploads_it_and_a_resume_needs_it_no_more(fusefleet, server, tmp_path, monkeypatch):
    monkeypatch.setenv("FUSEFLEET_TOKEN", TOKEN)
    write_model(tmp_path / "net.safetensors", small())
    (tmp_path / "config.json").write_text("{}")  # which would go along with weights
    (tmp_path / "spec.yaml").write_text(json.dumps(SPEC))
    job = server.client.job(fusefleet("submit", "spec.yaml", "--server", server.url).out.strip())
    assert stopped(server.client, job).state == "succeeded"
    (upload,) = server.client.datasets()
    assert (upload.is_model, upload.files) == (True, 1)
    server.client.delete_dataset(upload.name)
    job = stopped(server.client, server.client.resume(job.id, {"train": {"steps": 3}}))
    assert (job.state, job.step) == ("succeeded", 3)


def test_train_uploads_it_to_a_server(fusefleet, server, tmp_path, monkeypatch):
    monkeypatch.setenv("FUSEFLEET_TOKEN", TOKEN)
    write_model(tmp_path / "mine.safetensors", small())
    (tmp_path / "spec.yaml").write_text(json.dumps(SPEC | {"model": {"file": "mine.safetensors"}}))
    fusefleet("train", "spec.yaml", "--server", server.url, "--out", "out")
    (upload,) = server.client.datasets()
    assert upload.is_model and upload.name.startswith("mine-")
    trained = read_checkpoint(tmp_path / "out" / "model.h5")
    assert (trained.step, trained.graph) == (2, small().graph)
    server.client.delete_dataset(upload.name)


def test_an_external_fleet_fetches_it(server, tmp_path):
    write_model(server.data / "own.safetensors", small())
    job = server.client.submit(
        SPEC | {"model": {"file": "own.safetensors"}, "fleet": {"launcher": "external", "threads": 1}}
    )
    command = [*FUSEFLEET, "worker", "--server", server.url, "--job", job.id]
    subprocess.run(command, env=environment(FUSEFLEET_TOKEN=TOKEN), timeout=PATIENCE_S, check=True)
    assert stopped(server.client, job).state == "succeeded"
    stored = server.client.download(job.id, "latest", tmp_path / "model.h5")
    assert b"/model/own.safetensors" in stored.read_bytes()  # its own copy, and not the coordinator's


def test_a_coordinator_reads_none_outside_its_roots_and_runs_no_librarys_code(server, tmp_path):
    outside = {"file": str(write_model(tmp_path / "net.safetensors", small()))}
    for model, complaint in (
        (outside, "outside the coordinator's data roots"),
        ({"arch": "timm:resnet18"}, "runs no code"),
    ):
        assert complaint in problem(server.http.post("/v1/jobs", json=SPEC | {"model": model}), 422)


def test_without_pytorch_the_commands_say_what_to_install(fusefleet, tmp_path, monkeypatch):
    monkeypatch.setattr(convert, "find_spec", lambda name: None)
    for arguments in (
        ("convert", "timm:resnet18", "--to", "net.safetensors"),
        ("train", "--data", ".", "--arch", "timm:resnet18"),
    ):
        assert "pip install 'fusefleet[torch]'" in fusefleet(*arguments, status=2).err
    assert "--pretrained goes with" in fusefleet("train", "--data", ".", "--pretrained", status=2).err
    assert not list(tmp_path.iterdir())
