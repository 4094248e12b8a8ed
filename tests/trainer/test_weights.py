import json
import re
from typing import get_args

import numpy as np
import pytest
from safetensors.numpy import save_file

from fusefleet.checkpoints.export import export
from fusefleet.checkpoints.format import write_checkpoint
from fusefleet.configs.errors import InputError
from fusefleet.configs.graph import tensor_shapes
from fusefleet.configs.layers import build_graph
from fusefleet.configs.recipes.starter import starter_spec
from fusefleet.configs.sections.model import Arch, ModelSpec
from fusefleet.configs.spec import validate_spec
from fusefleet.trainer.data.source import quietly
from fusefleet.trainer.job import open_job
from fusefleet.trainer.start import ResumePoint
from fusefleet.trainer.weights.fitting import initial_state
from tests.trainer.fleets import SMALL
from tests.trainer.photos import class_folders, noise, save
from tests.trainer.untrained import untrained

GRAPH = build_graph(ModelSpec(arch="resnet20"), (3, 32, 32), 100)


def state_of(seed=0, weights=None):
    model = {"arch": "resnet20", "weights": weights and str(weights)}
    return initial_state(GRAPH, validate_spec({"seed": seed, "model": model, "data": {"builtin": "synthetic"}}))


def test_a_fresh_state_is_torchvisions():
    state = state_of()
    assert {name: tensor.shape for name, tensor in state.items()} == tensor_shapes(GRAPH)
    assert all(tensor.dtype == (np.float32 if tensor.ndim else np.int64) for tensor in state.values())
    assert state["layer3.0.conv1.weight"].std() == pytest.approx((2 / (64 * 9)) ** 0.5, rel=0.02)  # 32 to 64: fan-out
    for name in ("fc.weight", "fc.bias"):
        assert (state[name].min(), state[name].max()) == pytest.approx((-1 / 8, 1 / 8), rel=0.1)
    parts = ("weight", "bias", "running_mean", "running_var", "num_batches_tracked")
    assert [np.unique(state[f"bn1.{part}"]).item() for part in parts] == [1, 0, 0, 1, 0]


def test_the_seed_decides_and_layers_differ():
    np.testing.assert_equal(state_of(1), state := state_of(1))
    assert (state["conv1.weight"] != state_of(2)["conv1.weight"]).all()
    assert (state["layer1.0.conv1.weight"] != state["layer1.0.conv2.weight"]).all()


def test_weights_load_with_or_without_their_counters(tmp_path):
    state = state_of(5) | {"bn1.num_batches_tracked": np.array(9)}
    saved = {name: tensor for name, tensor in state.items() if tensor.ndim}
    save_file(saved | {"bn1.num_batches_tracked": np.array([9])}, tmp_path / "w.safetensors")
    loaded = state_of(weights=tmp_path / "w.safetensors")
    assert list(loaded) == list(state)
    for name, tensor in state.items():
        np.testing.assert_array_equal(loaded[name], tensor, strict=True)


def test_every_misfit_is_named_at_once(tmp_path):
    state = state_of() | {"head.bias": np.zeros(1), "bn1.bias": np.zeros(10)}
    del state["bn1.running_var"]
    state["conv1.weight"][-1, -1, -1, -1] = np.inf
    save_file(state, tmp_path / "w.safetensors")
    with pytest.raises(InputError, match=r"w\.safetensors does not fit") as caught:
        state_of(weights=tmp_path / "w.safetensors")
    assert str(caught.value).splitlines()[1:] == [
        "  missing: bn1.running_var",
        "  not in the model: head.bias",
        "  of the wrong shape: bn1.bias is (10,) but the model needs (16,)",
        "  holding NaN or Inf: conv1.weight",
    ]


def job_from(weights, data, model=None, **options):
    model = (model or {"arch": "resnet20"}) | {"weights": str(weights)}
    job = open_job(validate_spec({"model": model, "data": {"path": str(data)}}), progress=quietly, **options)
    return job, None if options else initial_state(job.graph, job.spec, job.data)


def test_a_timm_folder_gets_a_new_head_a_grey_stem_and_its_own_rule(tmp_path):
    given = state_of(5)
    save_file({f"module.{name}": tensor for name, tensor in given.items()}, tmp_path / "model.safetensors")
    rule = {"input_size": [3, 20, 20], "mean": [0.3, 0.4, 0.8], "std": [0.2] * 3, "crop_pct": 0.9}
    (tmp_path / "config.json").write_text(json.dumps({"pretrained_cfg": rule}))
    for name in "ab":
        save(tmp_path / "grey" / name / "1.png", noise(ord(name), (9, 9)))
    job, state = job_from(tmp_path, tmp_path / "grey")
    found = job.data.preprocessing
    assert (found.input_shape, found.resize, found.crop_fraction, found.mean) == ((1, 20, 20), "crop", 0.9, (0.5,))
    np.testing.assert_allclose(state["conv1.weight"], given["conv1.weight"].sum(1, keepdims=True), atol=1e-6)
    np.testing.assert_array_equal(state["layer3.2.conv2.weight"], given["layer3.2.conv2.weight"])
    assert state["fc.weight"].shape == (2, 64)
    assert job.notes == (
        f"loaded {len(given) - 2} of the model's {len(given)} tensors from {tmp_path}",
        "the head, fc, starts afresh: its weight is (100, 64) in the file, and these classes need (2, 64)",
        "conv1.weight was adapted from 3 input channels to 1",
    )

    (tmp_path / "config.json").write_text(json.dumps({"pretrained_cfg": rule | {"std": [0, 0, 0]}}))
    with pytest.raises(InputError, match="does not give a sound size, mean and deviation"):
        job_from(tmp_path, tmp_path / "grey")
    (tmp_path / "model.safetensors").unlink()
    assert (
        job_from(tmp_path, tmp_path / "grey", resumed=ResumePoint(preprocessing=found, classes=2))[0].data.preprocessing
        == found
    )


@pytest.mark.parametrize("suffix", [".h5", ".safetensors"])
def test_our_own_files_bring_their_rule_and_keep_the_head_for_the_same_classes(tmp_path, suffix):
    checkpoint, path = untrained(SMALL, classes=("ant", "bee")), tmp_path / f"w{suffix}"
    if suffix == ".h5":
        write_checkpoint(path, checkpoint)
    else:
        with path.open("wb") as file:
            export(checkpoint, "safetensors", file)
    job, state = job_from(path, class_folders(tmp_path / "same", {"ant": 1, "bee": 1}), SMALL)
    assert job.data.preprocessing == checkpoint.preprocessing
    np.testing.assert_equal(state, checkpoint.model)
    job, state = job_from(path, class_folders(tmp_path / "other", {"cat": 1, "dog": 1}), SMALL)
    assert job.notes[1:] == ("the head, fc, starts afresh: it was trained on other classes",)
    assert [name for name in state if (state[name] != checkpoint.model[name]).any()] == ["fc.weight", "fc.bias"]


def test_a_list_of_layers_may_take_part_of_a_file_but_not_none(tmp_path):
    write_checkpoint(tmp_path / "w.h5", untrained(SMALL))
    data, head = (
        class_folders(tmp_path / "photos", {"a": 1, "b": 1}),
        {"name": "out", "op": "linear", "features": "classes"},
    )
    extra = {"name": "extra", "op": "conv", "filters": 2, "kernel": 1}
    assert job_from(tmp_path / "w.h5", data, {"layers": [*SMALL["layers"][:3], extra, head]})[0].notes[1:] == (
        "the head, out, starts afresh: the file has none",
        "not in the file, so these layers start afresh: extra",
        "not in the model, so not loaded: c2, b2, fc",
    )
    with pytest.raises(InputError, match=r"missing: out\.weight"):
        job_from(tmp_path / "w.h5", data, {"layers": [head]})


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ("job:abc/best", "only a coordinator knows job:abc/best"),
        ("resnet.pth", "a pickle can run code"),
        ("hf:resnet18", "hf:OWNER/NAME"),
        ("hf:../x", "hf:OWNER/NAME"),
        ("none.safetensors", "no such file"),
    ],
)
def test_weights_that_cannot_be_had_are_named(weights, message):
    with pytest.raises(InputError, match=re.escape(message)):
        state_of(weights=weights)


def test_a_fetched_model_needs_no_network_and_a_missing_one_says_what_to_do(tmp_path, monkeypatch):
    from huggingface_hub import constants

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    repository, commit, given = tmp_path / "models--me--net", "a" * 40, state_of(5)
    for folder in ("refs", f"snapshots/{commit}", f".no_exist/{commit}"):
        (repository / folder).mkdir(parents=True)
    (repository / "refs" / "main").write_text(commit)
    (repository / ".no_exist" / commit / "config.json").touch()
    save_file(given, repository / "snapshots" / commit / "model.safetensors")
    np.testing.assert_equal(state_of(weights="hf:me/net"), given)
    with pytest.raises(InputError, match=r"(?s)cannot fetch hf:me/other.*copy its model\.safetensors"):
        state_of(weights="hf:me/other")


@pytest.mark.parametrize("arch", get_args(Arch))
def test_the_starter_spec_has_the_head_alone_learn_faster(arch, tmp_path):
    spec = validate_spec(starter_spec(tmp_path, arch, "w.safetensors"))
    rows = build_graph(spec.model, (3, 32, 32), 2, per_pixel=spec.data.per_pixel).parameters
    assert [row.shape[0] for row in rows if row.lr_mult == 10] == [2, 2]
    assert validate_spec(starter_spec(tmp_path, arch, None)).model.multipliers == ()


def test_the_starter_spec_suits_what_it_is_given(tmp_path):
    spec = validate_spec(starter_spec(tmp_path, None, "hf:timm/resnet50.a1_in1k"))
    assert (spec.model.arch, spec.train.optimizer.name, spec.data.augments("flip")) == ("resnet50", "adamw", True)
    assert validate_spec(starter_spec(tmp_path / "digits.npz", "resnet20", None)).data.augment == ()
    spec = validate_spec(starter_spec(tmp_path, None, None, "segmentation"))
    assert (spec.model.arch, spec.data.task) == ("unet", "segmentation")
