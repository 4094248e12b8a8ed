"""A resumed run keeps its meaning, whatever today's defaults are."""

import json
import shutil
from pathlib import Path

import pytest

from fusefleet.checkpoints.format import read_spec
from fusefleet.cli.jobs.training import choose_spec
from fusefleet.cli.specs.overrides import load
from fusefleet.configs.inheriting import inherit
from fusefleet.configs.spec import validate_spec
from fusefleet.configs.upgrade import upgrade_spec
from tests.api.harness import run_command
from tests.checkpoints.examples import VERSION_1

SHORT = {"model": {"arch": "resnet20"}, "data": {"path": "/photos"}}
STORED = validate_spec(
    {
        "name": "old",
        "seed": 3,
        "model": {"arch": "resnet20", "weights": "/w.h5", "batch_norm": {"momentum": 0.5}},
        "data": {"path": "/photos", "val_fraction": 0.3, "augment": [{"name": "pad_crop", "padding": 1}, "flip"]},
        "train": {
            "steps": 7,
            "last_batch": "short",
            "optimizer": {"name": "sgd", "lr": 0.5},
            "schedule": {"name": "step", "step_size": 2},
            "early_stopping": {"patience": 1},
        },
        "guard": {"on_blowup": "fail"},
    }
)


def resumed(**sections):
    return validate_spec(inherit(SHORT | sections, STORED))


def test_what_is_left_out_comes_from_the_run():
    spec = resumed(data={"path": "/photos", "augment": ["pad_crop", "flip"], "val_fraction": None})
    assert (spec.seed, spec.model, spec.data) == (3, STORED.model, STORED.data)
    assert spec.train == STORED.train.model_copy(update={"early_stopping": None})
    assert spec.guard.on_blowup == "recover"


def test_what_is_said_holds():
    train = resumed(train={"epochs": 2, "optimizer": {"lr": 0.25}, "schedule": "cosine"}).train
    assert (train.epochs, train.steps, train.schedule.name) == (2, None, "cosine")
    assert (train.optimizer.name, train.optimizer.lr) == ("sgd", 0.25)
    assert [step.name for step in resumed(data={"builtin": "synthetic", "augment": "vflip"}).data.augment] == ["vflip"]


@pytest.mark.parametrize("document", [[], {"train": 3}, {"data": {"augment": [1, None]}}, {"model": "resnet20"}])
def test_a_mistake_is_left_for_the_check_to_name(document):
    with pytest.raises(Exception, match="should be a mapping"):
        validate_spec(inherit(document, STORED))


def test_train_with_data_resumes_without_todays_starting_settings():
    spec = choose_spec(None, Path("/photos"), None, None, ["train.optimizer={lr: 0.5}"], STORED, remote=False)
    assert (spec.name, spec.model, spec.data) == ("old", STORED.model, STORED.data)
    assert (spec.train.batch_size, spec.train.optimizer) == (128, STORED.train.optimizer)


def test_set_null_still_restores_a_default(tmp_path):
    (tmp_path / "spec.yaml").write_text(str(SHORT))
    assert load(tmp_path / "spec.yaml", ["train.optimizer.lr=null"], STORED).train.optimizer.lr == 0.1


def test_a_spec_from_the_first_release_has_its_old_defaults_written_out():
    spec = read_spec(VERSION_1)
    assert (spec.train.last_batch, spec.checkpoint.every_epochs, spec.checkpoint.tie_break) == ("short", 1, "earlier")
    old = SHORT | {"data": {"path": "a", "augment": [{"name": "random_crop"}, {"name": "random_resized_crop"}]}}
    crop, resized = validate_spec(upgrade_spec(old)).data.augment
    assert (crop.patches, resized.stretch, old["data"]["augment"][0]) == (1, False, {"name": "random_crop"})


def test_train_resumes_the_first_releases_paused_job_from_a_spec_that_relied_on_its_defaults(tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "api" / "fixtures" / "home-0.1.0", tmp_path / "out" / "coordinator")
    layers = [
        {"name": "c", "op": "conv_bn", "filters": 8, "kernel": 3, "padding": 1, "relu": True},
        {"name": "pool", "op": "global_avg_pool"},
        {"name": "fc", "op": "linear", "features": "classes"},
    ]
    data = {"builtin": "synthetic", "samples": 1700, "image_size": 8, "classes": 3}
    train = {"steps": 147, "batch_size": 16, "optimizer": {"lr": 0.1}, "reproducible": True}
    spec = {"model": {"layers": layers}, "data": data, "train": train, "fleet": {"ranks": 1, "threads": 1}}
    (tmp_path / "spec.json").write_text(json.dumps(spec))
    result = run_command("train", tmp_path / "spec.json", "--out", tmp_path / "out", "--resume")
    assert (result.returncode, "Going on from step 145" in result.stdout) == (0, True), result.stderr
    stored = read_spec(tmp_path / "out" / "model.h5")
    assert (stored.train.schedule.name, stored.train.last_batch) == ("constant", "short")
    assert stored.checkpoint.tie_break == "earlier"
