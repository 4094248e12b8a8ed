"""What the first release stored is opened, resumed, predicted from and exported by today's code."""

import json
import shutil
import signal
import subprocess
from contextlib import contextmanager

import h5py
import httpx
import numpy as np
import onnxruntime
import pytest
import safetensors.numpy
from PIL import Image

from fusefleet.client import Client
from tests.api.harness import (
    LAYERS,
    PATIENCE_S,
    end_processes_under,
    environment,
    read_until,
    run_command,
    serve_command,
    stopped,
    until,
)
from tests.trainer.photos import class_folders, noise, save

pytestmark = pytest.mark.long

STEPS = 600  # enough that a run can be paused before its end
MASK_LAYERS = [LAYERS[0], {"name": "head", "op": "conv", "filters": "classes", "kernel": 1}]


def spec(path="photos", layers=LAYERS, steps=STEPS, **data):
    return {
        "model": {"layers": layers},
        "data": {"path": path, "image_size": 8, "val_fraction": 0.25, "augment": ["flip"], **data},
        "train": {"steps": steps, "batch_size": 8, "reproducible": True, "optimizer": {"name": "sgd", "lr": 0.01}},
        "fleet": {"ranks": 1, "threads": 1},
    }


@pytest.fixture
def folder(tmp_path):
    """With photographs, and with images and masks."""
    class_folders(tmp_path / "photos", {"ant": 22, "bee": 21})
    for number in range(12):
        mask = noise(number, (8, 8), top=2)
        save(tmp_path / "cells" / "masks" / f"{number}.png", mask)
        save(tmp_path / "cells" / "images" / f"{number}.png", noise(number, top=100) + 150 * mask[..., None])
    yield tmp_path
    end_processes_under(tmp_path)


def today(*arguments, cwd):
    done = run_command(*arguments, cwd=cwd)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def tensors(path):
    with h5py.File(path) as file:
        return {name: tensor[()] for name, tensor in file["model"].items()}


def assert_same_to_rounding(ours, theirs):
    ours, theirs = tensors(ours), tensors(theirs)
    assert ours.keys() == theirs.keys()
    for name in theirs:
        np.testing.assert_allclose(ours[name], theirs[name], rtol=1e-3, atol=1e-3, err_msg=name)


def logits(model, image):
    pixels = np.asarray(Image.open(image), np.float32).transpose(2, 0, 1)[None] / 255
    return onnxruntime.InferenceSession(model).run(["logits"], {"image": pixels})[0]


@contextmanager
def running(release, *arguments, cwd):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "env": environment(), "cwd": cwd}
    # A shell that runs the tests in the background has them ignore Ctrl-C, and children would inherit that.
    options["preexec_fn"] = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen([release.bin / "fusefleet", *map(str, arguments)], **options) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.mark.parametrize(
    ("job", "image"),
    [
        (spec(steps=60), "photos/bee/000.png"),
        (spec("cells", MASK_LAYERS, 60, task="segmentation"), "cells/images/0.png"),
    ],
    ids=["classification", "segmentation"],
)
def test_a_checkpoint_predicts_and_exports_as_it_did(release, folder, job, image):
    (folder / "spec.yaml").write_text(json.dumps(job))
    release.run("fusefleet", "train", "spec.yaml", "--out", "run", cwd=folder)
    stored, model = (folder / "run/model.h5").read_bytes(), "run/model.h5"
    for name, run in {"old": lambda *words, cwd: release.run("fusefleet", *words, cwd=cwd), "new": today}.items():
        for kind in ("onnx", "safetensors"):
            run("export", model, "--to", f"{name}.{kind}", cwd=folder)
        where = ("--out", name) if "cells" in image else ()
        (folder / f"{name}.json").write_text(run("predict", model, image, *where, "--json", cwd=folder))

    np.testing.assert_allclose(*(logits(folder / f"{name}.onnx", folder / image) for name in ("new", "old")), atol=1e-5)
    new, old = (safetensors.numpy.load_file(folder / f"{name}.safetensors") for name in ("new", "old"))
    np.testing.assert_equal(new, old)
    if "cells" in image:
        new, old = (np.asarray(Image.open(next((folder / name).glob("*.png")))) for name in ("new", "old"))
        assert np.array_equal(new, old) and set(new.flat) == {0, 1}
    else:
        new, old = (json.loads((folder / f"{name}.json").read_text()) for name in ("new", "old"))
        assert (new["label"], new["scores"]) == ("bee", pytest.approx(old["scores"], abs=1e-5))
    assert (folder / model).read_bytes() == stored


def test_a_paused_run_goes_on_to_the_end_that_the_release_reaches(release, folder):
    (folder / "spec.yaml").write_text(json.dumps(spec()))
    with running(release, "train", "spec.yaml", "--out", "new", cwd=folder) as process:
        log = until(lambda: next(folder.glob("new/coordinator/jobs/*/run/events.jsonl"), None))
        until(lambda: '"eval"' in log.read_text())
        process.send_signal(signal.SIGINT)
        process.communicate(timeout=PATIENCE_S)
    before = log.read_text()
    assert 0 < json.loads(before.splitlines()[-1])["step"] < STEPS
    shutil.copytree(folder / "new", folder / "old", symlinks=True)

    release.run("fusefleet", "train", "spec.yaml", "--out", "old", "--resume", cwd=folder)
    assert f"Finished {STEPS:,} steps" in today("train", "spec.yaml", "--out", "new", "--resume", cwd=folder)
    assert log.read_text().startswith(before)
    assert_same_to_rounding(folder / "new/model.h5", folder / "old/model.h5")
    assert json.loads(today("predict", "new/model.h5", "photos/bee/000.png", "--json", cwd=folder))["label"] == "bee"
    today("export", "new/model.h5", "--to", "model.onnx", cwd=folder)
    assert logits(folder / "model.onnx", folder / "photos/bee/000.png").argmax() == 1


FILL_HOME = f"""
import json, sys, time
from fusefleet.client import Client

with Client(*sys.argv[1:]) as client:
    client.upload("insects", "photos")
    done = client.wait(client.submit({spec("insects")}).id)
    paused = client.submit({spec("insects")})
    while not client.job(paused.id).step:
        time.sleep(0.01)
    client.pause(paused.id)
    assert client.wait(paused.id).state == "paused"
    client.download(done.id, "latest", "done.h5")
    print(json.dumps([done.id, paused.id, client.events(done.id), client.predict(done.id, "photos/bee/000.png")]))
"""


def test_a_home_keeps_its_jobs_uploads_token_and_session(release, folder):
    with running(release, "serve", "--home", folder / "home", "--port", 0, cwd=folder) as process:
        url = read_until(process, r"Listening on (\S+)")[1]
        token = (folder / "home/token").read_text().strip()
        done, paused, events, predicted = json.loads(release.run("python", "-c", FILL_HOME, url, token, cwd=folder))
        with httpx.Client(base_url=url, headers={"Authorization": f"Bearer {token}"}, trust_env=False) as http:
            session, jobs = http.post("/v1/dashboard/session").json()["session"], http.get("/v1/jobs").json()["items"]
        process.terminate()
        process.communicate(timeout=PATIENCE_S)

    with serve_command(folder) as (_, url), Client(url, token) as client:
        now = httpx.get(f"{url}/v1/jobs", headers={"Authorization": f"Bearer {session}"}, trust_env=False).json()
        kept = ("id", "name", "state", "step", "total_steps", "created_at", "started_at", "finished_at", "restarts")
        assert [[job[key] for key in kept] for job in now["items"]] == [[job[key] for key in kept] for job in jobs]
        assert {job["owner"] for job in now["items"]} == {"admin"}
        assert [dataset.name for dataset in client.datasets()] == ["insects"]
        assert client.events(done) == events
        assert any(f"finished: step={STEPS}" in line for line in client.logs(done))
        assert client.download(done, "latest", folder / "again.h5").read_bytes() == (folder / "done.h5").read_bytes()
        scores = client.predict(done, folder / "photos/bee/000.png")["scores"]
        assert scores == pytest.approx(predicted["scores"], abs=1e-5)
        client.download(done, "latest", folder / "model.onnx", format="onnx")
        assert logits(folder / "model.onnx", folder / "photos/bee/000.png").argmax() == 1

        assert stopped(client, client.resume(paused)).state == "succeeded"
        assert_same_to_rounding(client.download(paused, "latest", folder / "resumed.h5"), folder / "done.h5")
        assert stopped(client, client.submit(spec("insects", steps=5))).state == "succeeded"
