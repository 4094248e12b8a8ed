"""Other programs get our model from its exports."""

import io
import json
from dataclasses import replace
from typing import get_args

import numpy as np
import pytest
import safetensors.numpy

from fusefleet.checkpoints.export import export
from fusefleet.configs import graph
from fusefleet.configs.errors import InputError
from fusefleet.configs.sections.model import Arch
from fusefleet.trainer.scoring.models import Models
from tests.checkpoints.models import every_node
from tests.trainer.fleets import SMALL
from tests.trainer.photos import noise
from tests.trainer.untrained import onnx_logits, onnx_session, untrained

EVERY_OP = {
    "layers": [
        {"name": "logits", "op": "pad", "multiple": 4},
        {"name": "image", "op": "conv", "filters": 4, "kernel": [2, 3], "padding": "same", "dilation": [1, 2]},
        {"name": "bn", "op": "batch_norm", "stride": 2, "fix_gamma": True, "eps": 0.1},
        {"name": "up", "op": "conv_transpose", "filters": 4, "kernel": 3, "stride": 2, "padding": [1, 0], "groups": 2}
        | {"output_padding": 1},
        {"name": "cut", "op": "crop", "like": "image"},
        {"name": "near", "op": "upsample", "inputs": "bn"},
        {"name": "smooth", "op": "upsample", "inputs": "bn", "mode": "bilinear"},
        {"name": "sum", "op": "add", "inputs": ["cut", "near", "smooth"]},
        {"name": "six", "op": "relu6"},
        {"name": "both", "op": "concat", "inputs": ["six", "image"]},
        {"name": "mean", "op": "avg_pool", "kernel": 3, "stride": 2, "padding": 1},
        {"name": "most", "op": "max_pool", "kernel": [2, 3], "stride": 1, "padding": [0, 1]},
        {"name": "drop", "op": "dropout"},
        {"name": "wide", "op": "linear", "features": 7, "bias": False},
        {"name": "relu", "op": "relu"},
        {"name": "fc", "op": "linear", "features": "classes"},
    ]
}


def assert_onnxruntime_agrees(checkpoint):
    rule, session = checkpoint.preprocessing, onnx_session(checkpoint)
    pixels = noise(0, (3, *rule.input_shape[1:], 3)) // np.array([1, 2, 9], np.uint8)[:, None, None, None]
    with Models([checkpoint], 3) as models:
        engine = models.scorer
        engine.images[:3] = (pixels / 255 - rule.mean) / rule.std
        ours = engine.evaluate(3).logits.transpose(0, 3, 1, 2).squeeze().copy()
    tolerance = 1e-4 * np.abs(ours).max()
    assert np.abs(ours[0] - ours[2]).max() > 20 * tolerance
    np.testing.assert_allclose(onnx_logits(session, pixels), ours, atol=tolerance)
    np.testing.assert_allclose(onnx_logits(session, pixels[2:]), ours[2:], atol=tolerance)
    return session


def test_onnxruntime_agrees_on_every_kind_of_layer():
    checkpoint = untrained(EVERY_OP, (7, 10), classes=("ant", "bée"))
    checkpoint.model["image.weight"][:] *= 3  # so that relu6 clips
    metadata = assert_onnxruntime_agrees(checkpoint).get_modelmeta().custom_metadata_map
    assert (json.loads(metadata["classes"]), metadata["resize"]) == (["ant", "bée"], "whole")
    assert json.loads(metadata["preprocessing"])["input_shape"] == [3, 7, 10]


def test_onnxruntime_agrees_on_every_kind_of_node():
    model = every_node()
    assert {type(node) for node in model.graph.nodes} == set(get_args(graph.AnyNode))
    assert_onnxruntime_agrees(replace(untrained(SMALL), graph=model.graph, model=model.tensors))


@pytest.mark.parametrize("arch", get_args(Arch))
def test_onnxruntime_agrees_on_each_built_in_model(arch):
    task, size = ("segmentation", (13, 18)) if arch == "unet" else ("classification", (32, 32))
    assert_onnxruntime_agrees(untrained({"arch": arch}, size, task=task))


def test_safetensors_and_text_hold_every_tensor_exactly():
    checkpoint = untrained(SMALL)
    export(checkpoint, "safetensors", binary := io.BytesIO())
    export(checkpoint, "text", text := io.BytesIO())
    tensors, dumped = safetensors.numpy.load(binary.getvalue()), {}
    for block in text.getvalue().decode().split("# ")[1:]:
        header, _, values = block.partition("\n")
        name, dtype, shape = header.split(" ", 2)
        dumped[name] = np.array(values.split(), dtype).reshape(json.loads(shape))
    assert tensors.keys() == dumped.keys() == checkpoint.model.keys()
    for name, tensor in checkpoint.model.items():
        np.testing.assert_array_equal(tensors[name], tensor, strict=True)
        np.testing.assert_array_equal(dumped[name], tensor, strict=True)


def test_a_checkpoint_whose_tensors_do_not_fit_its_model_is_refused():
    with pytest.raises(InputError, match="not those of the model"):
        export(replace(untrained(SMALL), classes=("a", "b")), "onnx", io.BytesIO())
