"""A resumed run keeps its meaning, whatever today's defaults are."""

from pathlib import Path

import pytest

from fusefleet.checkpoints.format import read_spec
from fusefleet.cli.jobs.training import choose_spec
from fusefleet.cli.specs.overrides import load
from fusefleet.configs.inheriting import inherit
from fusefleet.configs.spec import validate_spec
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
    assert read_spec(VERSION_1).train.last_batch == "short"
