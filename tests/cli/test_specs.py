"""`init`, `--set` and `check`'s fusions."""

import json
from pathlib import Path

import pytest

from fusefleet.cli.specs.overrides import load, patch
from fusefleet.configs import recipes
from fusefleet.configs.errors import InputError
from fusefleet.configs.recipes.starter import starter_spec
from fusefleet.configs.spec import load_spec, parse_spec, validate_spec
from tests.api.harness import write_job

SPEC = """
model:
  layers:
    - {name: a, op: conv, filters: 4, kernel: 1, init: &init {name: gaussian}}
    - {name: b, op: linear, features: 2, init: *init}
data: {path: here, augment: [flip, cutout]}
train: {epochs: 5}
"""


@pytest.fixture
def spec(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("job").mkdir()
    Path("job/spec.yaml").write_text(SPEC, "utf-8-sig")
    return Path("job/spec.yaml")


def test_every_recipe_is_listed_and_init_writes_it_with_its_comments(fusefleet):
    listed = json.loads(fusefleet("init", "--list", "--json").out)
    assert {one["name"] for one in listed} == {path.stem for path in Path(recipes.__file__).parent.glob("*.yaml")}
    for one in listed:
        fusefleet("init", one["name"], "--force")
        assert Path("spec.yaml").read_text().endswith(one["text"])
        assert (load_spec("spec.yaml").name, one["summary"][-1]) == (one["name"], ".")
    assert "train" in json.loads(Path(Path("spec.yaml").read_text().split("=")[1].split()[0]).read_text())["properties"]
    assert "spec.yaml exists" in fusefleet("init", status=2).err
    assert "choose from photos" in fusefleet("init", "../photos", status=2).err
    assert "did you mean `epochs`" in fusefleet("init", "--to", "new.yaml", "--set", "train.epoch=1", status=2).err
    assert not Path("new.yaml").exists()
    text = fusefleet("init", "photos", "--to", "-", "--set", "data.path=a: b #1", "--set", "train.steps=3").out
    edited = parse_spec(text)
    assert (edited.data.path, edited.train.steps, "# a folder for each class" in text) == ("a: b #1", 3, True)


def test_the_photos_recipe_is_what_train_takes_without_a_spec():
    recipe = parse_spec(recipes.read_recipe("photos").text)
    assert recipe == validate_spec(starter_spec(Path("photos"), None, recipe.model.weights))


def test_set_changes_the_key_that_it_names_and_no_other(spec, tmp_path):
    assert load(spec, None) == load_spec(spec)
    changed = load(spec, ["name=007", "train.steps=3", "model.layers[0].init.std=2e-1", "data.augment.1.size=2"])
    assert (changed.name, changed.train.steps, changed.train.epochs) == ("007", 3, None)
    assert (changed.model.layers[0].init.std, changed.model.layers[1]) == (0.2, load_spec(spec).model.layers[1])
    assert (changed.data.augment[1].size, changed.data.path) == (2, str(tmp_path / "job" / "here"))
    assert load(spec, ["data.path=here"]).data.path == str(tmp_path / "here")
    assert load(spec, ["train.epochs=null", "data.builtin=synthetic"]).train.epochs == 10
    tuned = load(spec, ["train.optimizer.lr=1e-3", "model.weights=hf:a/b"]).train
    assert (tuned.optimizer.name, tuned.optimizer.lr, tuned.schedule.name) == ("adamw", 0.001, "cosine")
    assert patch(["train.epochs=9", "fleet.priority=null"]) == {"train": {"epochs": 9}, "fleet": {"priority": None}}


@pytest.mark.parametrize(
    ("override", "named"),
    [
        ("train.epochs", "--set takes KEY=VALUE"),
        ("train..epochs=1", "--set takes KEY=VALUE"),
        ("data.augment=[flip", "not one YAML value"),
        ("seed=1\nname: x", "not one YAML value"),
        ("train.epochs.x=1", "train.epochs has no keys"),
        ("model.layers[2].bias=false", "model.layers has 2 items"),
        ("trian.epochs=1", "did you mean `train`"),
        ("data.path=https://example.org/a.zip", "only a local path"),
    ],
)
def test_a_bad_override_is_named(spec, override, named):
    with pytest.raises(InputError, match=named):
        load(spec, [override])


def test_check_gives_the_fusions_of_the_plan_so_a_frozen_layer_has_fewer(fusefleet, tmp_path):
    def fusions(*flags):
        layers = json.loads(fusefleet("check", write_job(tmp_path), "--json", *flags).out)["layers"]
        return {layer["name"]: layer["fused_into"] or layer["fusions"] for layer in layers}

    assert fusions() == {
        "c.conv": ["bn_sums", "update", "bn_grad"],
        "c.bn": ["pool"],
        "c.relu": ["pool"],
        "pool": ["bn", "relu", "relu_grad", "bn_grad_sums"],
        "fc": ["bias", "update"],
    }
    assert fusions("--set", "model.freeze=[c]") == fusions() | {"c.conv": [], "pool": ["bn", "relu"]}
    assert "inside pool\n" in fusefleet("check", "spec.yaml").out
