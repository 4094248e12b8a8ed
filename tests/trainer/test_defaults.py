"""What a spec gets without asking for it must train well."""

import json

import numpy as np
import pytest
from PIL import Image, ImageDraw
from safetensors.numpy import save_file

from fusefleet.checkpoints.format import Preprocessing
from fusefleet.cli.specs.overrides import apply
from fusefleet.configs.errors import InputError
from fusefleet.configs.spec import validate_spec
from fusefleet.run_folder.folder import RunFolder
from fusefleet.system.topology import Placement
from fusefleet.trainer.data.source import quietly
from fusefleet.trainer.job import flops_of, open_job
from fusefleet.trainer.safety.saver import epochs_between_saves
from fusefleet.trainer.settings import settings_for
from tests.trainer.fleets import SMALL
from tests.trainer.photos import loaded, noise, opened, pixels_of, save
from tests.trainer.plain import HEAD, conv, make_graph
from tests.trainer.untrained import PER_PIXEL, untrained
from tests.trainer.workers import LINEAR, Turn, bits, checkpoint, events, saved, scalar_data, take_turns

TIMM = Preprocessing(input_shape=(3, 64, 64), scale=1 / 255, mean=(0.5,) * 3, std=(0.5,) * 3, resize="crop")


def job_of(progress=None, **sections):
    return open_job(validate_spec({"model": {"arch": "resnet20"}} | sections), progress=progress)


@pytest.mark.parametrize("size", [(320, 180), (100, 300)])
@pytest.mark.parametrize(
    ("keys", "is_stretched"),
    [({}, True), ({"resize": "crop"}, False), ({"origin": TIMM}, False), ({"origin": TIMM, "resize": "whole"}, True)],
)
def test_a_disc_has_the_same_shape_in_training_and_in_evaluation(tmp_path, size, keys, is_stretched):
    image = Image.new("L", size)
    ImageDraw.Draw(image).circle((size[0] / 2, size[1] / 2), 20, fill=255)
    for name in ("train/a", "train/b", "val/a"):
        save(tmp_path / name / "0.png", image)
    augment = [{"name": "random_resized_crop", "scale": [0.5, 1]}]
    data = opened(tmp_path, image_size=64, augment=augment, **keys)

    def widths_over_heights(images):
        discs = images[..., 0] > 127
        whole = discs[~(discs[:, [0, -1]].any(axis=(1, 2)) | discs[:, :, [0, -1]].any(axis=(1, 2))) & discs.any((1, 2))]
        return whole.any(axis=1).sum(axis=1) / whole.any(axis=2).sum(axis=1)

    trained = widths_over_heights(np.concatenate([pixels_of(data, augment=augment, epoch=n) for n in range(100)]))
    (evaluated,) = widths_over_heights(pixels_of(data, data.val))
    assert evaluated == pytest.approx(size[1] / size[0] if is_stretched else 1, rel=0.12)
    assert np.median(trained) == pytest.approx(evaluated, rel=0.15)


def flat(section, path=""):
    if not isinstance(section, dict):
        return {path: section}
    return {key: value for name, item in section.items() for key, value in flat(item, f"{path}.{name}").items()}


@pytest.mark.parametrize("weights", [None, "w.safetensors"])
@pytest.mark.parametrize("by_set", [False, True])
@pytest.mark.parametrize(
    ("section", "key", "value"),
    [
        ("optimizer", "lr", 1e-4),
        ("optimizer", "weight_decay", 0.05),
        ("schedule", "warmup_steps", 7),
        ("schedule", "min_lr", 1e-6),
    ],
)
def test_one_key_of_the_solver_changes_no_other(weights, by_set, section, key, value):
    document = {"model": {"arch": "resnet20", "weights": weights}, "data": {"builtin": "synthetic"}}
    before = flat(validate_spec(document).model_dump())
    if by_set:
        apply(document, [f"train.{section}.{key}={value}"])
    else:
        document["train"] = {section: {key: value}}
    assert flat(validate_spec(document).model_dump()) == before | {f".train.{section}.{key}": value}


@pytest.mark.parametrize(
    ("train", "overrides", "expected"),
    [
        ({"optimizer": "sgd"}, [], "sgd cosine"),
        ({"optimizer": {"lr": 0.01, "momentum": 0.8}}, [], "sgd cosine"),
        ({"optimizer": "adamw"}, ["train.optimizer.lr=0.1"], "adamw cosine"),
        ({"optimizer": {"lr": 0.01}}, ["train.optimizer.name=sgd"], "sgd cosine"),
        ({"optimizer": {"name": "sgd", "lr": 0.01}}, ["train.schedule.warmup_steps=5"], "sgd constant"),
    ],
)
def test_the_solver_that_a_part_of_one_stands_for(train, overrides, expected):
    document = {"model": {"arch": "resnet20", "weights": "w"}, "data": {"builtin": "synthetic"}, "train": train}
    apply(document, overrides)
    train = validate_spec(document).train
    assert f"{train.optimizer.name} {train.schedule.name}" == expected


def test_a_tiny_last_batch_that_was_asked_for_gets_a_note():
    data = {"builtin": "synthetic", "samples": 97, "val_fraction": 0}
    assert job_of(data=data, train={"batch_size": 32}).notes == ()
    assert "a batch of 1," in job_of(data=data | {"shuffle": False}, train={"batch_size": 32}).notes[0]


def test_ranks_share_their_statistics_when_the_data_is_smaller_than_a_batch():
    job = job_of(data={"builtin": "synthetic", "samples": 5, "val_fraction": 0})
    assert settings_for(job, 2, Placement(1, ())).sync_bn


@pytest.mark.parametrize(
    ("config", "refusal"),
    [
        ({"architecture": "resnet20", "global_pool": "avg", "model_args": {"in_chans": 3}}, None),
        ({"architecture": "tv_resnet20"}, None),
        ({"architecture": "resnetaa20"}, "for resnetaa20, which is another network than resnet20"),
        ({"architecture": "resnet18"}, "set `model.arch: resnet18`"),
        ({"architecture": "resnet20", "model_args": {"act_layer": "silu"}}, "resnet20 with act_layer=silu"),
        ({"architecture": "resnet20", "global_pool": "max"}, "resnet20 with global_pool=max"),
    ],
)
def test_weights_of_another_network_are_refused_though_they_fit(tmp_path, config, refusal):
    save_file(dict(untrained({"arch": "resnet20"}).model), tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(config))
    sections = {"model": {"arch": "resnet20", "weights": str(tmp_path)}, "data": {"builtin": "synthetic"}}
    if refusal is None:
        assert job_of(**sections).notes[0].startswith("loaded")
    else:
        with pytest.raises(InputError, match=refusal):
            job_of(**sections)


def test_a_list_of_layers_is_told_which_network_its_weights_are_for(tmp_path):
    save_file(dict(untrained(SMALL).model), tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text('{"architecture": "resnetaa50"}')
    job = job_of(model=SMALL | {"weights": str(tmp_path)}, data={"builtin": "synthetic", "image_size": 8})
    assert "are for resnetaa50" in job.notes[1]


@pytest.mark.parametrize(("patches", "counts"), [("auto", [1, 2, 24]), (1, [1, 1, 1]), (3, [3, 3, 3])])
def test_an_epoch_of_patches_covers_each_image(tmp_path, patches, counts):
    for number, size in enumerate([(5, 5), (9, 8), (32, 48)]):
        save(tmp_path / "images" / f"{number}.png", noise(number, (*size, 3)))
        save(tmp_path / "masks" / f"{number}.png", noise(number, size, top=2))
    augment = [{"name": "random_crop", "patches": patches}]
    data = {"path": str(tmp_path), "task": "segmentation", "image_size": 8, "val_fraction": 0, "augment": augment}
    sections = {"model": PER_PIXEL, "data": data, "train": {"epochs": 2, "batch_size": 1}}
    quick, job = job_of(**sections), job_of(quietly, **sections)
    assert np.bincount(job.samples.rows).tolist() == counts
    assert quick.total_steps == job.total_steps == 2 * sum(counts)
    largest = loaded(job.data, job.samples, augment=augment)[0][job.samples.rows == 2]
    assert len(np.unique(largest, axis=0)) >= 0.9 * counts[2]


@pytest.mark.parametrize(("arch", "samples", "epochs"), [("unet", 24, 11), ("unet", 800, 1), ("resnet20", 8, 1)])
def test_short_epochs_of_a_large_model_are_saved_less_often(arch, samples, epochs):
    task = "segmentation" if arch == "unet" else "classification"
    data = {"builtin": "synthetic", "task": task, "samples": samples, "val_fraction": 0}
    assert epochs_between_saves(job_of(model={"arch": arch}, data=data, train={"batch_size": 8})) == epochs


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Each epoch is one step. The accuracy is always 1, and the loss falls until the rate drops to 0 after step 4."""
    folder = tmp_path_factory.mktemp("defaults")
    save_file({"fc.weight": np.array([[1], [0]], np.float32)}, folder / "start.safetensors")
    train = {"steps": 12, "batch_size": 4, "schedule": {"name": "step", "step_size": 4, "gamma": 0}}
    spec = {
        "model": LINEAR | {"weights": str(folder / "start.safetensors")},
        "data": scalar_data(folder / "scalars.npz", [1] * 4),
        "train": train,
    }
    sparse = spec | {"checkpoint": {"every_epochs": 10}}
    turns = [
        Turn("each", spec),
        Turn("earlier", spec | {"checkpoint": {"tie_break": "earlier"}}),
        Turn("sparse", sparse),
        *(
            Turn("paused", sparse | {"train": train | {"early_stopping": {"patience": 2}}}, at)
            for at in ({5: "pause"}, {})
        ),
    ]
    assert take_turns(2, folder, turns) == [0] * len(turns)
    return lambda name: RunFolder(folder / name / "run")


def test_a_tie_goes_to_the_lower_loss(runs):
    assert {event["accuracy"] for event in events(runs("each"), "eval")} == {1}
    assert (checkpoint(runs("each"), "best").step, checkpoint(runs("earlier"), "best").step) == (4, 1)


def test_the_best_epoch_is_saved_even_between_two_saves(runs):
    run = runs("sparse")
    assert (saved(run), len(events(run, "eval"))) == ([0, 4, 10, 12], 12)
    assert bits(run, "best") == bits(runs("each"), "best") != bits(run, "step-0")
    assert run.evaluation_path(4).exists()


def test_early_stopping_counts_a_lower_loss_and_saves_where_it_stops(runs):
    assert saved(runs("paused")) == [0, 4, 5, 6]
    assert events(runs("paused"), "finished")[-1]["message"].startswith("stopped early")


def test_a_transposed_conv_costs_what_the_conv_that_it_undoes_does():
    down = conv("down", filters=3, kernel=2, stride=2, padding=0)
    up = conv("up", "conv_transpose", filters=3, kernel=2, stride=2, padding=0)
    one, both = (flops_of(make_graph({"layers": layers + HEAD}, (3, 8, 8))) for layers in ([down], [down, up]))
    assert both == 2 * one == 2 * 6 * (3 * 3 * 2 * 2) * (4 * 4)
