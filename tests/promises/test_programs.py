"""Programs that follow the first release's manual work with today's code."""

import json
import re
import shutil
import subprocess
import sys

import pytest

from tests.api.harness import TOKEN, service, tiny_spec
from tests.manual.pages import ROOT
from tests.trainer.photos import class_folders

pytestmark = pytest.mark.long

EVERY_METHOD = f"""
from fusefleet.client import ApiError, Client

spec = {tiny_spec(steps=10**8, data={"path": "insects", "image_size": 8})}
with Client() as client:
    assert client.upload("insects", "photos").name == client.datasets()[0].name == "insects"
    assert client.validate(spec)["classes"] == 2
    job = client.submit(spec, idempotency_key="once")
    assert client.submit(spec, idempotency_key="once").id == job.id
    next(event for event in client.stream_events(job.id) if event["type"] == "eval")
    client.pause(job.id)
    job = client.wait(job.id)
    assert [one.id for one in client.jobs("paused")] == [job.id]
    client.resume(job.id, {{"train": {{"steps": job.step + 5}}}})
    assert client.wait(job.id).state == "succeeded"
    assert client.events(job.id)[-1]["type"] == "finished" and client.blowups(job.id) == []
    assert any("finished" in line for line in client.logs(job.id))
    assert client.checkpoints(job.id)[-1].step == job.step + 5
    assert client.download(job.id, "best", "model.onnx", format="onnx").stat().st_size
    assert client.predict(job.id, "photos/bee/000.png", top=1)["label"] in ("ant", "bee")
    other = client.cancel(client.submit(spec).id)
    assert client.wait(other.id).state == "cancelled"
    try:
        client.submit(spec | {{"trian": {{}}}})
        raise AssertionError("a misspelt key was taken")
    except ApiError as error:
        assert (error.status, error.errors[0]["path"]) == (422, "trian"), error.errors
    for one in (job, other):
        client.delete(one.id)
    client.delete_dataset("insects")
    assert (list(client.jobs()), client.datasets()) == ([], [])
"""


def test_its_client_and_its_commands_drive_todays_coordinator(release, tmp_path):
    class_folders(tmp_path / "photos", {"ant": 20, "bee": 20})
    (tmp_path / "spec.yaml").write_text(json.dumps(tiny_spec()))
    with service(tmp_path) as server:
        places = {"cwd": tmp_path, "FUSEFLEET_SERVER": server.url, "FUSEFLEET_TOKEN": TOKEN}
        release.run("python", "-c", EVERY_METHOD, **places)
        job = release.run("fusefleet", "submit", "spec.yaml", **places).split()[0]
        release.run("fusefleet", "status", job, "--watch", **places)
        assert "succeeded" in release.run("fusefleet", "jobs", **places)
        assert "finished: step=40" in release.run("fusefleet", "logs", job, **places)
        release.run("fusefleet", "download", job, "--to", "best.h5", **places)
        assert (tmp_path / "best.h5").read_bytes() == server.client.download(
            job, "best", tmp_path / "ours"
        ).read_bytes()


@pytest.mark.timeout(3600)
def test_its_manuals_examples_run(release, tmp_path):
    """By the release's own test of them. Only the helpers that import private names are today's."""
    source = shutil.copytree(release.source, tmp_path / "source", ignore=shutil.ignore_patterns(".venv"))
    for helper in ("tests/api/harness.py", "tests/trainer/photos.py"):
        shutil.copy(ROOT / helper, source / helper)
    options = "--no-skips", "--basetemp", tmp_path / "runs"
    command = [sys.executable, "-m", "pytest", *options, "tests/manual/test_examples.py"]
    done = subprocess.run(command, cwd=source, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr


def test_its_operators_examples_run(release):
    examples = re.findall(r"(?s)```python\n(.*?)```", (release.source / "docs/operators.md").read_text())
    assert len(examples) >= 3
    exec("\n".join(examples), {})
