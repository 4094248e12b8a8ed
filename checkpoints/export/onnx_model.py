"""A layer graph as an ONNX model that takes images in 0..1, normalises them, and gives logits or amounts."""

from collections.abc import Mapping
from importlib.metadata import version

import numpy as np
from onnx import TensorProto, helper

from fusefleet.checkpoints.export.onnx_nodes import OnnxWriter, write_node
from fusefleet.checkpoints.format import CheckpointData
from fusefleet.configs import graph as ours
from fusefleet.configs.errors import InputError

OPSET, IR_VERSION = 17, 8  # old enough for any runtime in use
_MAX_BYTES = 2**31 - (1 << 24)  # protobuf's limit, minus 16 MiB for the rest of the model


def to_onnx(graph: ours.Graph, checkpoint: CheckpointData, metadata: Mapping[str, str]) -> bytes:
    if sum(tensor.nbytes for tensor in checkpoint.model.values()) > _MAX_BYTES:
        raise InputError("an ONNX file holds at most 2 GiB; export this model as safetensors")
    writer, rule = OnnxWriter(checkpoint.model), checkpoint.preprocessing
    by_channel = 1, -1, *ours.single_pixel(rule.input_shape)
    mean, std = (np.array(values, np.float32).reshape(by_channel) for values in (rule.mean, rule.std))
    nodes, last = {node.name: node for node in graph.nodes}, graph.logits
    values = {graph.nodes[0].name: writer.add("Div", [writer.add("Sub", ["image", mean]), std])}
    for node in graph.nodes[1:]:
        writer.layer = node.name
        values[node.name] = write_node(
            node, [values[name] for name in node.inputs], nodes[node.inputs[0]].shape, writer
        )
    per_pixel = checkpoint.spec.data.per_pixel
    result, name, calibration = values[last.name], "logits", checkpoint.calibration
    if checkpoint.spec.data.kind.is_numeric:  # in the labels' own units
        name, result = "values", writer.add("Sigmoid", [result]) if graph.outputs[0].sigmoid else result
        for op, numbers in (("Mul", calibration.std), ("Add", calibration.mean)):
            result = writer.add(op, [result, np.array(numbers, np.float32).reshape(by_channel)]) if numbers else result
    writer.nodes.append(helper.make_node("Identity" if per_pixel else "Flatten", [result], [name]))

    image = helper.make_tensor_value_info("image", TensorProto.FLOAT, ["N", *rule.input_shape])
    logits = helper.make_tensor_value_info(name, TensorProto.FLOAT, ["N", *last.shape[: None if per_pixel else 1]])
    model = helper.make_model(
        helper.make_graph(writer.nodes, checkpoint.spec.name, [image], [logits], writer.constants),
        opset_imports=[helper.make_opsetid("", OPSET)],
        ir_version=IR_VERSION,
        producer_name="fusefleet",
        producer_version=version("fusefleet"),
    )
    helper.set_model_props(model, dict(metadata))
    return bytes(model.SerializeToString())
