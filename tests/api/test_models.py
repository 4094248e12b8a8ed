"""A folder of images on one machine, and a model in use on a server that could not see it."""

import base64
import io
import json
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file

from fusefleet.api.storage.home import Home
from fusefleet.checkpoints.format import read_checkpoint, write_checkpoint
from fusefleet.client import ApiError
from tests.api.harness import TOKEN, environment, hold_the_queue, problem, run_command, service, tiny_spec
from tests.trainer.fleets import SMALL
from tests.trainer.photos import class_folders, noise, save
from tests.trainer.untrained import PER_PIXEL, onnx_logits, untrained


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    class_folders(folder / "photos", dict.fromkeys("abcde", 4))
    write_checkpoint(folder / "start.h5", untrained(SMALL))
    spec = tiny_spec(steps=2, path="photos", model=SMALL | {"weights": "start.h5"})
    spec["train"]["batch_size"] = 8
    with pytest.MonkeyPatch.context() as patch, service(folder) as server:
        patch.setenv("FUSEFLEET_IMAGE_CACHE", str(folder / "cache"))
        said = []
        for steps, options in [(2, ()), (3, ("--resume",))]:
            spec["train"]["steps"] = steps
            (folder / "spec.json").write_text(json.dumps(spec))
            command = "train", folder / "spec.json", "--out", folder / "out", "--server", server.url, *options
            result = run_command(*command, env=environment(FUSEFLEET_TOKEN=TOKEN))
            assert result.returncode == 0, result.stderr
            said.append(result.stdout + result.stderr)
        yield server, next(server.client.jobs()), folder, said


def test_train_uploads_what_the_server_lacks_and_only_once(trained):
    server, job, _, (first, second) = trained
    assert [dataset.name.partition("-")[0] for dataset in server.client.datasets()] == ["photos", "start"]
    assert (job.state, job.step, first.count("Uploading"), "Uploading" in second) == ("succeeded", 3, 2, False)


def test_predict_agrees_with_the_onnx_download(trained):
    import onnxruntime

    server, job, folder, _ = trained
    image = save(folder / "new.png", pixels := noise(0))
    line = server.client.predict(job.id, image, checkpoint="latest")
    session = onnxruntime.InferenceSession(server.client.download(job.id, "latest", folder / "m.onnx", format="onnx"))
    odds = np.exp(onnx_logits(session, pixels[None])[0])
    scores = pytest.approx(dict(zip("abcde", odds / odds.sum(), strict=True)), abs=1e-4)
    assert line == {"path": str(image), "label": "abcde"[odds.argmax()], "scores": scores}


def test_the_download_for_any_size_agrees_with_predict(trained):
    import onnxruntime

    server, job, folder, _ = trained
    line = server.client.predict(job.id, save(folder / "wide.png", pixels := noise(1, (45, 80, 3))))
    command = "download", job.id, "--to", folder / "any.onnx", "--any-size", "--server", server.url
    assert run_command(*command, env=environment(FUSEFLEET_TOKEN=TOKEN)).returncode == 0
    (found,) = onnxruntime.InferenceSession(folder / "any.onnx").run(["probabilities"], {"image": pixels})
    assert line["scores"] == pytest.approx(dict(zip("abcde", found, strict=True)), abs=2e-3)


def test_an_export_keeps_its_bytes_for_ranges(trained):
    server, job, folder, _ = trained
    path = server.client.download(job.id, "latest", folder / "m.safetensors", format="safetensors")
    np.testing.assert_equal(load_file(path), dict(read_checkpoint(folder / "out" / "model.h5").model))
    route = f"/v1/jobs/{job.id}/checkpoints/latest"
    part = server.http.get(route, params={"format": "safetensors"}, headers={"Range": "bytes=9-"})
    assert (part.status_code, part.content) == (206, path.read_bytes()[9:])
    assert part.headers["Content-Disposition"].endswith('3.safetensors"')
    problem(server.http.get(route, params={"format": "pickle"}), 422)


def test_a_bad_request_to_predict_says_why(trained):
    server, job, folder, _ = trained
    route, image = f"/v1/jobs/{job.id}/predict", (folder / "photos" / "a" / "000.png").read_bytes()
    assert "should be a JPEG" in problem(server.http.post(route, content=b"<html>"), 422)
    assert problem(server.http.post(route, content=image[:99]), 422) == "image: image file is truncated"
    assert "no checkpoint step-9" in problem(
        server.http.post(route, content=image, params={"checkpoint": "step-9"}), 404
    )


def test_a_segmentation_job_answers_with_its_mask(trained, monkeypatch):
    server, _, folder, _ = trained
    hold_the_queue(monkeypatch)
    data = {"builtin": "synthetic", "task": "segmentation", "samples": 8, "image_size": 8, "classes": 5}
    job = server.client.submit(tiny_spec(model=PER_PIXEL, data=data))
    image = save(folder / "wide.png", noise(0, (9, 21, 3)))
    with pytest.raises(ApiError, match="has no checkpoint yet"):
        server.client.predict(job.id, image)
    server.client.cancel(job.id)
    run = Home(server.home).job(job.id).run
    (run.path / "checkpoints").mkdir(parents=True)
    run.save_checkpoint(replace(untrained(PER_PIXEL, task="segmentation", resize="none"), step=0))
    line = server.client.predict(job.id, image, top=1)
    mask = np.asarray(Image.open(io.BytesIO(base64.b64decode(line["mask"]))))
    assert mask.shape == (9, 21) and line["scores"] == {line["label"]: np.bincount(mask.ravel()).max() / mask.size}
