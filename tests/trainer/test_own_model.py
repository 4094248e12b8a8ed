"""Jobs whose network comes from `model.file`."""

import json
from dataclasses import replace

import numpy as np
import pytest
import safetensors.numpy

from fusefleet.checkpoints.model_file import ModelFile
from fusefleet.configs.errors import InputError
from fusefleet.configs.graph import Output
from fusefleet.configs.layers import build_graph
from fusefleet.configs.sections.model import ModelSpec
from fusefleet.configs.spec import validate_spec
from fusefleet.run_folder.folder import RunFolder
from fusefleet.trainer.job import open_job
from fusefleet.trainer.weights.fitting import initial_state
from tests.checkpoints.models import RULE, small, write_model
from tests.trainer.photos import class_folders
from tests.trainer.workers import LINEAR, Turn, bits, checkpoint, take_turns

SYNTHETIC = {"builtin": "synthetic", "samples": 8}


@pytest.fixture
def job_for(tmp_path):
    def opened(keys=None, data=SYNTHETIC, train=None, model=None):
        file = {"file": str(write_model(tmp_path / "net.safetensors", model or small()))}
        return open_job(validate_spec({"model": file | (keys or {}), "data": data, "train": train or {}}))

    return opened


def test_a_job_takes_the_files_shape_weights_and_preprocessing(job_for, tmp_path):
    photos = class_folders(tmp_path / "photos", dict.fromkeys("abcde", 2), (20, 30, 3), ".png")
    job = job_for(data={"path": str(photos)})
    assert job.data.preprocessing == replace(RULE, pixel_type="uint8", pixel_range=(0, 255))
    state = initial_state(job.graph, job.spec)
    assert all(np.array_equal(state[name], tensor) for name, tensor in small().tensors.items())


@pytest.mark.parametrize("channels", [1, 4])
def test_synthetic_data_has_the_files_shape_and_classes(job_for, channels):
    graph = build_graph(ModelSpec(**LINEAR), (channels, 6, 7), 3)
    model = ModelFile(graph=graph, tensors={"fc.weight": np.ones((3, channels * 42), np.float32)})
    data = job_for(model=model).data
    assert (data.input_shape, len(data.classes)) == ((channels, 6, 7), 3)


def test_freeze_and_multipliers_take_modules_and_tensors(job_for):
    rules = [{"layers": "fc", "lr_mult": [10, 20]}, {"layers": "c2.weight", "decay_mult": 0}]
    graph = job_for({"freeze": ["c1", "b1"], "multipliers": rules}).graph
    assert {name for name in graph.table if graph.table[name].frozen != small().graph.table[name].frozen} == {
        *("c1.weight", "b1.weight", "b1.bias")
    }
    assert (graph["b1"].use_global_stats, graph["b2"].use_global_stats) == (True, False)
    assert (graph.table["fc.weight"].lr_mult, graph.table["fc.bias"].lr_mult, graph.table["c2.weight"].decay_mult) == (
        10,
        20,
        0,
    )


def test_weights_replace_the_files_but_for_a_head_of_other_classes(job_for, tmp_path):
    other = {name: tensor + 1 for name, tensor in small().tensors.items() if tensor.ndim}
    other |= {"fc.weight": np.ones((9, 6), np.float32), "fc.bias": np.ones(9, np.float32)}
    safetensors.numpy.save_file(other, weights := tmp_path / "model.safetensors")
    job = job_for({"weights": str(weights)})
    state = initial_state(job.graph, job.spec)
    assert np.array_equal(state["c1.weight"], other["c1.weight"])
    assert np.array_equal(state["fc.weight"], small().tensors["fc.weight"])
    (tmp_path / "config.json").write_text(json.dumps({"architecture": "resnetaa50"}))
    with pytest.raises(InputError, match="for resnetaa50, which is another network than resnet50"):
        job_for({"weights": str(weights)}, model=replace(small(), origin="timm:resnet50.a1_in1k"))


@pytest.mark.parametrize(
    ("sections", "complaint"),
    [
        ({"data": SYNTHETIC | {"classes": 3}}, "tells 5 classes apart, but the data has 3"),
        ({"data": SYNTHETIC | {"image_size": 16}}, "converted for 8×8"),
        ({"data": SYNTHETIC | {"task": "segmentation"}}, "masks need a score"),
        ({"keys": {"freeze": "*"}}, "nothing to learn"),
        ({"keys": {"zero_gamma": True}}, "brings its own weights"),
        ({"keys": {"batch_norm": {"eps": 0.1}}}, "its own momentum and eps"),
        ({"train": {"output_weights": [1, 1, 1]}}, "one number for each of the model's outputs: 0, maps"),
        ({"train": {"output_weights": [1, 1]}}, "output `maps` is 6×8×8"),
        ({"train": {"output_weights": [0, 1]}}, "above 0 for the first"),
    ],
)
def test_what_does_not_suit_the_file_is_refused(job_for, sections, complaint):
    graph = replace(small().graph, outputs=(*small().graph.outputs, Output(name="maps", node="r1", loss_weight=0)))
    with pytest.raises(InputError, match=complaint):
        job_for(**sections, model=replace(small(), graph=graph))


def remove_the_file(run):
    (run.path.parent / "net.safetensors").unlink()


def test_a_resume_follows_the_stored_graph_to_the_same_bits_without_the_file(tmp_path):
    model = {"model": {"file": "net.safetensors", "freeze": "b2"}}
    for name in ("whole", "paused"):
        write_model(tmp_path / name / "net.safetensors", small())
    turns = [
        Turn("whole", model),
        Turn("paused", model, at={3: "pause"}),
        Turn("paused", model, before=remove_the_file),
    ]
    assert take_turns(2, tmp_path, turns) == [0, 0, 0]
    whole, paused = (RunFolder(tmp_path / name / "run") for name in ("whole", "paused"))
    assert (checkpoint(paused).step, bits(paused)) == (7, bits(whole))
    assert checkpoint(paused).graph["b2"].use_global_stats
