"""From a folder of images to predictions: `check`, a fleet, `evaluate`, `predict` and `export`."""

import csv
import io
import json
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from fusefleet.checkpoints.format import read_checkpoint, write_checkpoint
from fusefleet.configs.recipes.clothes import set_up
from fusefleet.configs.spec import load_spec
from fusefleet.run_folder.folder import RunFolder
from tests.comms.ranks import launch
from tests.trainer.fleets import SMALL
from tests.trainer.photos import class_folders, noise, save
from tests.trainer.untrained import PER_PIXEL, onnx_logits, onnx_session, untrained

CLASSES = ("=ant", "bee", "cat", "dog\x1b[0m", "eel")
AUGMENT = ["random_resized_crop", "flip", "color_jitter", "mixup"]


def work(ranks, spec, out, *options, **environment):
    environment = {"FUSEFLEET_IMAGE_CACHE": str(spec.parent / ".cache")} | environment
    result = launch(ranks, "-m", "fusefleet.cli", "worker", spec, "--out", out, *options, environment=environment)
    assert result.returncode == 0, result.stderr
    return RunFolder(out), result.stderr


def events(run, kind):
    return [event for event in run.read_events() if event["type"] == kind]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("using")
    class_folders(folder / "photos" / "train", dict.fromkeys(CLASSES, 20), (14, 19, 3), ".jpg")
    class_folders(folder / "photos" / "val", dict.fromkeys(CLASSES, 3), (21, 12, 3), ".jpg")
    (folder / "photos" / "train" / "bee" / "003.jpg").write_bytes(b"")
    train = {"epochs": 4, "batch_size": 16, "accumulate": 2, "stats_every": 20, "reproducible": True}
    data = {"path": "photos", "image_size": 8, "augment": AUGMENT}
    spec = {"model": SMALL, "data": data, "train": train, "fleet": {"threads": 1}, "checkpoint": {"keep_last": 9}}
    (folder / "spec.json").write_text(json.dumps(spec))
    run, said = work(2, folder / "spec.json", folder / "run")
    return folder, run, said, run.find_checkpoint("latest").path


def test_a_fleet_learns_from_a_folder_and_names_what_it_left_out(trained):
    folder, run, said, _ = trained
    assert "bee/003.jpg is left out: it is empty" in said
    last = events(run, "eval")[-1]
    assert (last["step"], last["samples"], last["top5"]) == (28, 15, 1)
    assert last["loss"] < 1.2  # three tints among five classes allow 0.55, and chance gives 1.61
    assert {event["step"] for event in events(run, "layer_stats")} == {20}
    details = json.loads(max((folder / "run" / "evaluations").iterdir()).read_text())
    assert details["worst"][0]["sample"].startswith("val/")


def test_a_resumed_run_with_no_cache_ends_with_the_same_bits(trained, tmp_path):
    folder, run, _, latest = trained
    (tmp_path / "run" / "checkpoints").mkdir(parents=True)
    middle = run.find_checkpoint("step-14").path
    (tmp_path / "run" / "checkpoints" / middle.name).write_bytes(middle.read_bytes())
    nowhere = {"FUSEFLEET_IMAGE_CACHE": str(tmp_path / "none"), "FUSEFLEET_IMAGE_CACHE_GB": "0"}
    again, _ = work(2, folder / "spec.json", tmp_path / "run", "--resume", **nowhere)
    assert events(again, "resumed")[0]["step"] == 14
    np.testing.assert_equal(read_checkpoint(again.find_checkpoint("latest").path).model, read_checkpoint(latest).model)


def test_check_describes_the_job_and_draws_a_sheet(trained, fusefleet, tmp_path):
    spec = trained[0] / "spec.json"
    text = fusefleet("check", spec, "--sheet", "sheet.png").out
    for part in ("bee/003.jpg is left out", "99 samples to train on and 15", "21×12 to 14×19", "max_pool", "dog\\x1b"):
        assert part in text
    facts = json.loads(fusefleet("check", spec, "--json", "--sheet", "sheet.png").out)
    assert facts["class_counts"][1] == {"name": "bee", "train": 19, "val": 3}
    with Image.open(tmp_path / "sheet.png") as sheet:
        assert len(sheet.getcolors(1 << 20)) > 1000
    mine = save(tmp_path / "mine.png", noise(0))
    assert "fusefleet did not write it" in fusefleet("check", spec, "--sheet", mine, status=2).err


def test_evaluate_predict_and_onnxruntime_agree_with_the_runs_own_evaluation(trained, fusefleet, tmp_path):
    folder, run, _, latest = trained
    result = json.loads(fusefleet("evaluate", latest, folder / "photos", "--json").out)
    expected = {key: value for key, value in events(run, "eval")[-1].items() if key not in ("seq", "time", "type")}
    assert {key: result[key] for key in expected} == pytest.approx(expected, rel=1e-4)
    assert "label \\ predicted" in fusefleet("evaluate", latest, folder / "photos" / "val").out

    lines = [
        json.loads(line) for line in fusefleet("predict", latest, folder / "photos" / "val", "--json").out.splitlines()
    ]
    truths = [line["path"].split("/")[-2] for line in lines]
    assert np.mean([line["label"] == truth for line, truth in zip(lines, truths, strict=True)]) == result["accuracy"]
    losses = [-np.log(line["scores"][truth]) for line, truth in zip(lines, truths, strict=True)]
    assert np.mean(losses) == pytest.approx(result["loss"], rel=1e-4)

    import onnxruntime

    fusefleet("export", latest, "--to", "out/m.ONNX")
    with Image.open(lines[0]["path"]) as image:
        pixels = np.asarray(image.resize((8, 8), Image.Resampling.BILINEAR))[None]
    odds = np.exp(onnx_logits(onnxruntime.InferenceSession(tmp_path / "out" / "m.ONNX"), pixels)[0])
    np.testing.assert_allclose(odds / odds.sum(), [lines[0]["scores"][name] for name in CLASSES], atol=1e-4)


def test_predict_takes_any_image_and_goes_past_an_unreadable_one(trained, fusefleet, tmp_path):
    grey, exif = noise(0, (8, 8)), Image.Exif()
    exif[274] = 6
    save(tmp_path / "new" / "1.png", np.dstack([grey] * 3))
    (tmp_path / "new" / "2.png").write_bytes(b"")
    save(tmp_path / "new" / "3.png", grey * np.uint16(257))
    save(tmp_path / "=4.png", np.rot90(grey), exif=exif)
    output = fusefleet("predict", trained[3], "new", "=4.png", "--csv", status=2)
    rows = list(csv.DictReader(io.StringIO(output.out)))
    assert [row["path"] for row in rows] == ["new/1.png", "new/3.png", "'=4.png"]
    assert np.ptp([float(row["probability"]) for row in rows]) < 1e-5
    assert "new/2.png: it is empty" in output.err
    table = fusefleet("predict", trained[3], "=4.png", "--top", 5).out
    assert table.count("%") == 5 and "\x1b" not in table


def test_evaluate_takes_arrays_and_names_mistakes(trained, fusefleet, tmp_path):
    latest = trained[3]
    np.savez("t.npz", **{"test/images": noise(0, (4, 9, 9, 3)), "test/labels": np.arange(4)})
    assert json.loads(fusefleet("evaluate", latest, "t.npz", "--json").out)["samples"] == 4
    for arguments, message in [
        (("evaluate", latest, "t.npz", "--split", "val"), "has no array `val/images`"),
        (("evaluate", latest, class_folders(tmp_path / "t", {"fox": 1})), "is of the class `fox`"),
        (("evaluate", "none.h5", "t.npz"), "none.h5: no such file"),
        (("predict", latest, "none.jpg"), "none.jpg: no such file"),
        (("predict", "t.npz", "t"), "t.npz"),
        (("export", latest, "--to", "m.txt", "--any-size"), "goes only with an ONNX file"),
        (("export", latest, "--to", "m.pt"), "must end in one of .onnx, .safetensors, .txt"),
        (("export", latest, "--to", "t.npz/m.txt"), "cannot write"),
    ]:
        assert message in fusefleet(*arguments, status=2).err


def test_tiles_give_the_mask_of_the_whole_image_and_evaluate_counts_it(fusefleet, tmp_path):
    model = untrained(PER_PIXEL, task="segmentation", resize="none")
    write_checkpoint(tmp_path / "m.h5", model)
    right = counted = 0
    for name, size in {"large": (29, 18), "sub/narrow": (13, 8)}.items():
        pixels, truth = noise(0, (*size, 3)), np.array([0, 1, 2, 255], np.uint8)[noise(1, size, top=4)]
        save(tmp_path / "set" / "images" / f"{name}.bmp", pixels)
        save(tmp_path / "set" / "masks" / f"{name}.png", truth)
        line = json.loads(fusefleet("predict", "m.h5", "set/images", "--json").out.splitlines()[-1])
        whole = replace(model, preprocessing=replace(model.preprocessing, input_shape=(3, *size)))
        expected = onnx_logits(onnx_session(whole), pixels[None])[0].argmax(0)
        with Image.open(line["mask"]) as mask:
            np.testing.assert_array_equal(mask, expected)
        assert line["mask"] == f"predictions/{name}.png" and len(np.unique(expected)) > 2
        right, counted = right + (truth == expected).sum(), counted + (truth != 255).sum()
    result = json.loads(fusefleet("evaluate", "m.h5", "set", "--json").out)
    assert (result["accuracy"], np.sum(result["confusion_matrix"])) == (right / counted, counted)
    assert "mean_iou" in fusefleet("evaluate", "m.h5", "set").out
    assert "did not write it" in fusefleet("predict", "m.h5", "set/images", "--out", "set/masks", status=2).err


def test_a_model_of_whole_images_learns_masks_and_writes_them_at_their_own_size(fusefleet, tmp_path):
    for number in range(16):
        mask = np.zeros((24, 40), np.uint8)
        mask[:, 5 * (number % 6 + 1) :] = 1
        save(tmp_path / "set" / "images" / f"{number}.png", noise(number, (24, 40, 3), top=99) + 150 * mask[..., None])
        save(tmp_path / "set" / "masks" / f"{number}.png", mask)
    data = {"path": "set", "task": "segmentation", "image_size": 8, "augment": ["flip", {"name": "cutout", "size": 2}]}
    spec = {"model": PER_PIXEL, "data": data, "train": {"batch_size": 4, "reproducible": True}, "fleet": {"threads": 1}}
    (tmp_path / "spec.json").write_text(json.dumps(spec))
    counts = json.loads(fusefleet("check", "spec.json", "--json", "--sheet", "sheet.png").out)["class_counts"]
    assert sum(one["train"] + one["val"] for one in counts) == 16 * 24 * 40
    run, _ = work(None, tmp_path / "spec.json", tmp_path / "run")
    assert events(run, "eval")[-1]["accuracy"] > 0.97  # at most one of the 40 columns is wrong
    fusefleet("predict", run.find_checkpoint("best").path, "set/images/15.png", "--out", "out")
    with Image.open(tmp_path / "out" / "15.png") as found:
        assert (np.asarray(found) == mask).mean() > 0.95


def test_cache_lists_and_clears_only_its_own(fusefleet, tmp_path, monkeypatch):
    monkeypatch.setenv("FUSEFLEET_CACHE", str(tmp_path))
    ours = [f"kernels/{'a' * 24}/x", "data/fashion-mnist/x", f".cache/{'b' * 32}.pixels"]
    theirs = ["kernels/linux/x", "data/mine/x", ".cache/x"]
    for name in ours + theirs:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("12345")
    assert [part["bytes"] for part in json.loads(fusefleet("cache", "--json").out).values()] == [5, 5, 5]
    assert "images" in fusefleet("cache", "--clear").out
    assert [name for name in ours + theirs if (tmp_path / name).exists()] == theirs


def test_the_example_is_two_specs_of_the_same_data_and_length(fusefleet, tmp_path):
    set_up(tmp_path / "example")
    tuned, scratch = (load_spec(f"example/{name}.yaml") for name in ("fine-tune", "from-scratch"))
    assert (tuned.data, tuned.model.arch, scratch.model.weights) == (scratch.data, scratch.model.arch, None)
    assert tuned.train == scratch.train.model_copy(update={"optimizer": tuned.train.optimizer})
    facts = json.loads(fusefleet("check", "example/from-scratch.yaml", "--json").out)
    assert (facts["train_samples"], facts["val_samples"], facts["total_steps"]) == (300, 300, 50)
