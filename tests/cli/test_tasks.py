"""Multilabel, regression and a one-logit model, from a table to predictions, exports and Python."""

import csv
import io
import json
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
import yaml
from PIL import Image

from fusefleet.checkpoints.format import read_checkpoint
from fusefleet.inference import InputError, Model
from fusefleet.trainer.inspection import choosing
from fusefleet.trainer.scoring import models
from tests.tasks.spots import LAYERS, SPEC, spots, write_spots
from tests.trainer.photos import class_folders, save


def trained(fusefleet, folder, task, columns, *overrides, out="run"):
    data = {"path": str(write_spots(folder)), "task": task, "columns": {"label": columns}, "val_fraction": 0.25}
    (folder / "spec.yaml").write_text(json.dumps(SPEC | {"data": data}))
    flags = [f"--set={one}" for one in overrides]
    assert fusefleet("check", "spec.yaml", "--sheet", "sheet.png", *flags).out.count(f"for {task} with the loss") == 1
    return fusefleet("train", "spec.yaml", "--out", out, *flags)


def lines(output):
    return [json.loads(line) for line in output.out.splitlines()]


def through_onnx(fusefleet, pixels):
    fusefleet("export", "run", "--to", "any.onnx", "--any-size")
    session = onnxruntime.InferenceSession("any.onnx")
    return dict(zip((one.name for one in session.get_outputs()), session.run(None, {"image": pixels}), strict=True))


def test_multilabel(fusefleet, tmp_path, monkeypatch):
    assert "with mAP" in trained(fusefleet, tmp_path, "multilabel", ["red", "green"]).out
    saved, scores = (
        read_checkpoint(tmp_path / "run" / "best.h5"),
        lines(fusefleet("evaluate", "run", "t.csv", "--split", "val", "--json"))[0],
    )
    assert scores["map"] > 0.95 and scores["f1"] == pytest.approx(saved.metrics["f1"])
    assert [one["threshold"] for one in scores["classes"]] == list(saved.calibration.thresholds)
    assert "average_precision" in fusefleet("evaluate", "run", "t.csv").out

    image = spots(0, red=1, green=0)
    (line,) = lines(fusefleet("predict", "run", save(tmp_path / "new.png", image), "--json", "--explain", "--features"))
    assert (line["labels"], len(line["features"])) == (["red"], 8) and Image.open(line["explanation"]).size == (
        256,
        256,
    )
    (row,) = csv.DictReader(io.StringIO(fusefleet("predict", "run", "new.png", "--csv").out))
    assert (row["labels"], float(row["green"])) == ("red", pytest.approx(line["scores"]["green"], abs=1e-6))
    exported = through_onnx(fusefleet, image)
    assert exported["labels"].tolist() == [1, 0]
    assert exported["probabilities"] == pytest.approx(list(line["scores"].values()), abs=1e-4)

    with Model("run/best.h5") as model:
        answer = {key: line[key] for key in ("labels", "scores")}
        assert model.predict(["new.png", image]) + model.predict(image[None]) + model.predict(image) == [answer] * 4
        weights, features = saved.model, model.features("new.png")[0]
        logits = weights["fc.weight"] @ features + weights["fc.bias"]
        assert 1 / (1 + np.exp(-logits)) == pytest.approx(list(line["scores"].values()), abs=1e-5)
        heat = model.explain(image)[0]
        assert heat[np.unravel_index(image[..., 0].argmax(), heat.shape)] > 0.3 > np.median(heat)
        with pytest.raises(InputError, match=r"gone\.png: no such file"):
            model.predict(["new.png", "gone.png"])
        monkeypatch.setattr(models, "_TUNE_FROM_PIXELS", 2 * np.prod(saved.preprocessing.input_shape[1:]))
        assert [one["labels"] for one in model.predict([image] * 2)] == [["red"]] * 2
        assert not model._models().settings.reproducible  # so many images are worth timing the kernels for
    script = "import sys, fusefleet.inference as f; f.Model('run').predict('new.png'); print('mpi4py' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"


def test_regression_in_its_own_units_and_as_an_ensemble(fusefleet, tmp_path):
    for seed in (1, 2):
        trained(fusefleet, tmp_path, "regression", ["mass", "constant"], f"data.split.seed={seed}", out=f"runs/{seed}")
    image = spots(0, red=1, green=1)
    save(tmp_path / "new.png", image)

    def mass(*arguments):
        return lines(fusefleet("predict", *arguments, "--json"))[0]["values"]["mass"] - 1e6

    first, second = mass("runs/1", "new.png"), mass("runs/2", "new.png")
    assert first == pytest.approx(2, abs=0.35) and first != second
    assert (
        mass("runs/1", "runs/2/best.h5", "new.png")
        == mass("runs", "new.png")
        == pytest.approx((first + second) / 2, abs=1e-4)
    )
    mirrored = mass("runs/1", save(tmp_path / "mirrored.png", image[:, ::-1].copy()))
    assert mass("runs/1", "new.png", "--tta") == pytest.approx((first + mirrored) / 2, abs=1e-4)
    (scores,) = lines(fusefleet("evaluate", "runs/1", "runs/2", "t.csv", "--tta", "--json"))
    assert scores["classes"][0]["r2"] > 0.8 and scores["classes"][1]["mae"] < 0.3
    (tmp_path / "runs" / "1").rename(tmp_path / "run")
    assert through_onnx(fusefleet, image)["values"] == pytest.approx([1e6 + first, 7], abs=0.3)


def test_two_classes_may_share_one_logit(fusefleet, tmp_path):
    layers = json.dumps([*LAYERS[:-1], LAYERS[-1] | {"features": 1}])
    trained(fusefleet, tmp_path, "classification", "green", f"model.layers={layers}", "train.loss=bce")
    for green in (0, 1):
        (answer,) = Model("run").predict(image := spots(0, red=0, green=green))
        assert answer["label"] == str(green) and sum(answer["scores"].values()) == pytest.approx(1)
        assert through_onnx(fusefleet, image)["probabilities"][1] == pytest.approx(answer["scores"]["1"], abs=1e-4)
        (tmp_path / "any.onnx").unlink()


def chosen(fusefleet, *arguments):
    text = fusefleet("init", "--to", "-", "--data", *arguments).out
    return yaml.safe_load(text), text


def test_defaults_follow_the_data(fusefleet, tmp_path, monkeypatch):
    spec, text = chosen(fusefleet, write_spots(tmp_path, ("red", "green")), "--set=train.time_budget=1m")
    assert (spec["data"]["task"], spec["train"]["loss"], spec["train"]["tta"]) == ("multilabel", "bce", True)
    assert all(f"# {what}: " in text for what in ("Task", "Model", "Size", "Augmentation", "Loss", "Length"))
    assert "epochs" not in spec["train"] and spec["data"]["image_size"] == [16, 16]

    arrows = np.random.default_rng(0).integers(0, 40, (200, 1, 20)) + np.arange(20) * 10 + np.zeros((20, 1))
    arrows[1::2] = arrows[1::2, :, ::-1]
    np.savez("arrows.npz", images=arrows.astype(np.uint8), labels=np.arange(200) % 2)
    spec, text = chosen(fusefleet, "arrows.npz")
    assert "no mirroring" in text and "flip" not in str(spec["data"]["augment"]) and "tta" not in spec["train"]

    class_folders(tmp_path / "photos", {"a": 6, "b": 6}, (150, 200, 3))
    for is_there, arch, size in ((True, "resnet18", [224, 224]), (False, "airnet_s", [48, 64])):
        monkeypatch.setattr(choosing, "_is_at_hand", lambda _, is_there=is_there: is_there)
        spec = chosen(fusefleet, "photos")[0]
        assert (spec["model"]["arch"], "weights" in spec["model"], spec["data"]["image_size"]) == (arch, is_there, size)


def test_train_says_what_it_chose_and_resumes_with_it(fusefleet, tmp_path):
    class_folders(tmp_path / "small", {"a": 20, "b": 20}, (16, 16, 3))
    assert (
        "Length: 2 epochs, as you set it"
        in fusefleet("train", "--data", "small", "--out", "run", "--set=train.epochs=2").err
    )
    assert (
        "Finished 18 steps"
        in fusefleet("train", "--data", "small", "--out", "run", "--resume", "--set=train.epochs=6").out
    )
    stem = read_checkpoint(tmp_path / "run" / "model.h5").model["whiten.weight"]
    np.testing.assert_array_equal(stem[:12], -stem[12:])
