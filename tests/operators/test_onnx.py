"""The onnx package's own node tests, through the operators."""

import numpy as np
import onnx
import pytest

# Importing a module of cases registers them. Importing all of onnx's would take many seconds.
from onnx.backend.test.case.node import _NodeTestCases, batch_normalization, conv, convtranspose  # noqa: F401

from fusefleet import kernels


def conv_options(attributes, axes):
    auto_pad = attributes.pop("auto_pad", b"NOTSET")
    pads = attributes.pop("pads", [0] * 2 * axes)
    attributes.pop("kernel_shape", None)
    return {
        "stride": attributes.pop("strides", [1] * axes),
        "dilation": attributes.pop("dilations", [1] * axes),
        "groups": attributes.pop("group", 1),
        "padding": "same" if auto_pad.startswith(b"SAME") else list(zip(pads[:axes], pads[axes:], strict=True)),
    }, auto_pad


def run_conv(attributes, x, weight, bias=None):
    options, auto_pad = conv_options(attributes, x.ndim - 2)
    if auto_pad == b"SAME_LOWER":  # the odd pixel goes first
        size, stride = np.array(x.shape[2:]), np.array(options["stride"])
        reach = (np.array(weight.shape[2:]) - 1) * options["dilation"] + 1
        total = np.maximum((-(-size // stride) - 1) * stride + reach - size, 0)
        options["padding"] = np.stack([total - total // 2, total // 2], axis=1)
    return [kernels.conv(x, weight, bias, **options).y]


def run_conv_transpose(attributes, x, weight, bias=None):
    options, auto_pad = conv_options(attributes, x.ndim - 2)
    assert auto_pad != b"SAME_LOWER"
    extra = attributes.pop("output_padding", 0)
    if "output_shape" in attributes:
        reach = (np.array(weight.shape[2:]) - 1) * options["dilation"] + 1
        extra = attributes.pop("output_shape") - ((np.array(x.shape[2:]) - 1) * options["stride"] + reach)
    return [kernels.conv_transpose(x, weight, bias, output_padding=extra, **options).y]


def run_batch_norm(attributes, x, gamma, beta, mean, var):
    mean, var, training = mean.copy(), var.copy(), bool(attributes.pop("training_mode", 0))
    options = {"eps": attributes.pop("epsilon", 1e-5), "momentum": 1 - attributes.pop("momentum", 0.9)}
    y = kernels.batch_norm(x, gamma, beta, mean, var, training=training, unbiased=False, **options).y
    return [y, mean, var] if training else [y]


RUNNERS = {"Conv": run_conv, "ConvTranspose": run_conv_transpose, "BatchNormalization": run_batch_norm}
CASES = [case for case in _NodeTestCases if [node.op_type in RUNNERS for node in case.model.graph.node] == [True]]


def test_the_cases_were_found():
    assert {case.model.graph.node[0].op_type for case in CASES} == set(RUNNERS)
    assert len(CASES) >= 21


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_node(case):
    (node,) = case.model.graph.node
    for inputs, expected in case.data_sets:
        attributes = {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}
        outputs = RUNNERS[node.op_type](attributes, *inputs)
        assert not attributes, "an attribute was ignored"
        for got, right in zip(outputs, expected, strict=True):
            np.testing.assert_allclose(got, right, rtol=case.rtol, atol=case.atol, strict=True)
