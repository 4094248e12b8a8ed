"""Data as people have it goes from `train --data` to right predictions, and is scored for what it is."""

import csv
import io
import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import yaml
from PIL import Image

from fusefleet.checkpoints.format import read_checkpoint, write_checkpoint
from fusefleet.configs.spec import validate_spec
from fusefleet.trainer.data.opening import open_dataset
from tests.trainer.fleets import SMALL
from tests.trainer.photos import class_folders, noise, save
from tests.trainer.untrained import PER_PIXEL, untrained

QUICK = ("data.image_size=8", "fleet={ranks: 1, threads: 1}", "train.reproducible=true", "train.batch_size=8")


def train(fusefleet, data, model, *overrides):
    settings = (f"model={json.dumps(model)}", *QUICK, *overrides)
    fusefleet("train", "--data", data, "--out", "run", *(part for one in settings for part in ("--set", one)))


def cell(number):
    """An image of 24×40 and its mask of 0, 128 and 255, in bands."""
    edges = np.array([5, 25]) + 5 * np.array([number % 3, number % 2])
    mask = np.broadcast_to(np.array([0, 128, 255], np.uint8)[np.searchsorted(edges, np.arange(40), "right")], (24, 40))
    return noise(number, (24, 40, 3), top=60) + np.dstack([mask == 128, mask == 255, mask == 0]) * np.uint8(150), mask


def test_images_beside_masks_of_three_greys(fusefleet, tmp_path):
    for number in range(30):
        for ending, pixels in zip(("bmp", "png"), cell(number), strict=True):
            save(tmp_path / "cells" / f"{number:03}.{ending}", pixels.copy())
    train(fusefleet, "cells", PER_PIXEL, "train.epochs=12", "data.val_fraction=0.2", "data.image_size=[12, 20]")
    stored = yaml.safe_load((tmp_path / "run" / "spec.yaml").read_text())["data"]
    assert (stored["task"], stored["classes"], list(stored["mask_values"])) == ("segmentation", 3, ["0", "128", "255"])
    image, mask = cell(31)
    fusefleet("predict", "run", save(tmp_path / "new.png", image))
    with Image.open(tmp_path / "predictions" / "new.png") as found:
        assert (np.asarray(found) == mask).mean() > 0.95 and set(np.unique(found)) == {0, 128, 255}

    with (tmp_path / "run" / "splits.csv").open() as file:
        held = [row["sample"] for row in csv.DictReader(file) if row["split"] == "val"]
    scores = json.loads(fusefleet("evaluate", "run", "cells", "--split", "val", "--json").out)
    assert ([case["sample"] for case in scores["cases"]], scores["trained_on"]) == (held, 0)
    assert scores["mean_iou"] == pytest.approx(read_checkpoint(tmp_path / "run" / "best.h5").metrics["mean_iou"])
    fusefleet("predict", "run", *(tmp_path / "cells" / name for name in held), "--out", "again")
    right = [np.asarray(Image.open(f"again/{name[:3]}.png")) == cell(int(name[:3]))[1] for name in held]
    assert (scores["accuracy"], np.sum(scores["confusion_matrix"])) == (np.mean(right), np.size(right))
    whole = fusefleet("evaluate", "run", "cells")
    assert f"trained on {30 - len(held)} of these 30" in whole.err and "All of the data, 30 samples" in whole.out


def test_a_table_of_ids_as_kaggle_gives_them(fusefleet, tmp_path):
    rows = ["id_code,diagnosis"]
    for number in range(48):
        pixels = noise(number, (12, 12, 3), top=99) + np.uint8(150) * (np.arange(3) == number % 3)
        save(tmp_path / "set" / ("train_images" if number < 42 else "test_images") / f"{number:04x}.png", pixels)
        rows.append(f"{number:04x},{number % 3}")
    (tmp_path / "set" / "train.csv").write_text("\n".join(rows[:43]))
    (tmp_path / "set" / "test.csv").write_text("\n".join(row.split(",")[0] for row in rows[:1] + rows[43:]))
    train(fusefleet, "set", SMALL, "train.epochs=8")
    answers = list(csv.DictReader(io.StringIO(fusefleet("predict", "run", "set/test_images", "--csv", "--top", 2).out)))
    assert [row["label"] for row in answers] == list("012012")
    assert all(row["label_2"] != row["label"] and float(row["probability_2"]) < 0.5 for row in answers)
    assert json.loads(fusefleet("evaluate", "run", "set", "--json").out)["samples"] == 42
    (tmp_path / "set" / "other.csv").write_text("file,kind,site\n0000.png,0,a\n0001.png,1,a\n0003.png,0,b\n")
    assert "the label may be in the column" in fusefleet("evaluate", "run", "set/other.csv", status=2).err
    (tmp_path / "set" / "other.csv").unlink()
    fusefleet(
        "train", "--data", "set", "--out", "run", "--resume", *(f"--set={one}" for one in (*QUICK, "train.epochs=9"))
    )
    assert read_checkpoint(tmp_path / "run" / "model.h5").spec.data.columns.path == "id_code"


def test_a_model_of_class_numbers_is_scored_on_masks_of_other_values(fusefleet, tmp_path):
    model = untrained(PER_PIXEL, task="segmentation")
    write_checkpoint(tmp_path / "m.h5", model)
    count, results = len(model.classes), []
    truth = noise(1, (8, 8), top=count)
    for name, values in {
        "numbers": np.arange(count),
        "greys": np.linspace(0, 255, count),
        "few": [0, 255] * count,
    }.items():
        save(tmp_path / name / "images" / "1.png", noise(0))
        save(tmp_path / name / "masks" / "1.png", np.array(values).astype(np.uint8)[truth])
        results.append(json.loads(fusefleet("evaluate", "m.h5", name, "--json").out))
    assert results[0]["confusion_matrix"] == results[1]["confusion_matrix"] and results[1]["ignored"] == 0
    assert results[2]["ignored"] == (truth % 2).mean() and "pixels are ignored" in results[2]["notes"][0]
    given = json.loads(fusefleet("evaluate", "m.h5", "few", "--json", "--set", "data.mask_values={0: 0, 255: 1}").out)
    assert given["ignored"] == 0 and given["classes"][1]["count"] == (truth % 2).sum()


def test_white_that_training_only_ignored_is_a_class_in_masks_of_black_and_white(fusefleet, tmp_path):
    truth = noise(1, (8, 8), top=3)
    for name, values in {"void": (0, 1, 255), "white": (0, 255, 255)}.items():
        save(tmp_path / name / "images" / "1.png", noise(0))
        save(tmp_path / name / "masks" / "1.png", np.array(values, np.uint8)[truth])
    train(fusefleet, "void", PER_PIXEL, "train.epochs=1", "data.task=segmentation", "data.val_fraction=0")
    void, white = (json.loads(fusefleet("evaluate", "run", name, "--json").out) for name in ("void", "white"))
    assert (void["ignored"], white["ignored"]) == ((truth == 2).mean(), 0)
    assert white["classes"][1]["count"] == (truth > 0).sum()


def test_predictions_do_not_depend_on_how_the_pixels_are_stored(fusefleet, tmp_path):
    model = untrained(SMALL)
    as_floats = replace(model.preprocessing, scale=1 / 255, pixel_type="float32", pixel_range=(0.0, 255.0))
    with_range = model.spec.model_copy(update={"data": model.spec.data.model_copy(update={"pixel_range": (0, 255)})})
    write_checkpoint(tmp_path / "m.h5", replace(model, preprocessing=as_floats, spec=with_range))
    grey = noise(0, (8, 8))
    files = {"8.png": grey, "12.png": np.rint(grey * (4095 / 255)).astype("u2"), "1.tif": (grey / 255).astype("f4")}
    scores = []
    for name, pixels in files.items():
        output = fusefleet("predict", "m.h5", save(tmp_path / name, pixels), "--json")
        scores.append([score for _, score in sorted(json.loads(output.out)["scores"].items())])
        assert ("4095 is taken for white" in output.err) == (name == "12.png")
    np.testing.assert_allclose(scores[1:], [scores[0]] * 2, atol=1e-3)
    own = fusefleet("predict", "m.h5", "1.tif", "--json", "--set", "data.pixel_range=[0, 255]")
    dark = fusefleet("predict", "m.h5", save(tmp_path / "0.png", grey // 128), "--json")
    assert json.loads(own.out)["scores"] == pytest.approx(json.loads(dark.out)["scores"], abs=2e-3)
    signed = save(tmp_path / "z.tif", grey.astype("f4") - 128)
    assert "data.pixel_range=[" in fusefleet("predict", "m.h5", signed, status=2).err
    output = fusefleet("predict", "m.h5", signed, "--json", "--set", "data.pixel_range=[-128, 127]")
    np.testing.assert_allclose(
        [score for _, score in sorted(json.loads(output.out)["scores"].items())], scores[0], atol=1e-5
    )


def test_a_checkpoint_that_lists_no_samples_finds_its_held_out_ones_again(fusefleet, tmp_path):
    model = untrained(SMALL)
    class_folders(tmp_path / "photos", dict.fromkeys(model.classes, 10))
    keys = {"image_size": 8, "layout": "literal", "split": {"by": "position", "seed": 5}}
    spec = validate_spec({"model": SMALL, "data": keys | {"path": str(tmp_path / "photos")}})
    data = open_dataset(spec)
    old = replace(model, spec=spec, classes=data.classes, data_fingerprint=data.fingerprint, samples=None)
    write_checkpoint(tmp_path / "m.h5", old)
    shutil.move(tmp_path / "photos", tmp_path / "moved")
    scores = json.loads(fusefleet("evaluate", "m.h5", "moved", "--split", "val", "--json").out)
    assert (scores["split"], scores["samples"], scores["trained_on"]) == ("val", len(model.classes), 0)
