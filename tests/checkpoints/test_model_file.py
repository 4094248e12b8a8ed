"""The reader of model files. The planner trusts what it lets through."""

import json
import random
import struct
from contextlib import suppress
from dataclasses import asdict

import numpy as np
import pytest
import safetensors.numpy

from fusefleet.checkpoints.model_file import read_model_file
from fusefleet.configs.errors import InputError
from fusefleet.configs.graph_check import dump_graph
from fusefleet.trainer.engine import BlowUp, Engine
from fusefleet.trainer.plan.footprint import footprint
from tests.checkpoints.models import every_node, mutated, write_model
from tests.configs.capped import run_capped
from tests.trainer.plain import fill, settings


def write_edited(path, edit):
    """`edit` changes the graph's JSON in place, given that and its nodes by name."""
    model = every_node()
    graph = json.loads(dump_graph(model.graph))
    edit(graph, {node["name"]: node for node in graph["nodes"]})
    safetensors.numpy.save_file(dict(model.tensors), path, {"fusefleet_model": "1", "graph": json.dumps(graph)})
    return path


def nested(depth):
    return {"op": "exp", "args": [nested(depth - 1)]} if depth else {"op": "input"}


FAULTS = {
    "does not come before it": lambda graph, nodes: nodes["conv"].update(inputs=["norm"]),
    "do not make": lambda graph, nodes: nodes["conv"].update(shape=[8, 7, 8]),
    "does not match any of the expected tags": lambda graph, nodes: nodes["conv"].update(op="attention"),
    "Unexpected keyword": lambda graph, nodes: nodes["conv"].update(code="import os"),
    "over the limit of 536,870,912": lambda graph, nodes: nodes["resize"].update(shape=[4, 16000, 16000]),
    "not as its graph lists them: spare": lambda graph, nodes: graph["parameters"].append(
        {"name": "spare", "shape": [10**9]}
    ),
    "needs a float32 tensor `norm.bias`": lambda graph, nodes: nodes["conv"].update(weight="norm.bias"),
    "running statistic, and has another use": lambda graph, nodes: nodes["conv"].update(bias="norm.running_mean"),
    "an input that it does not have": lambda graph, nodes: nodes["silu"].update(expression={"op": "input", "value": 1}),
    "cannot be read": lambda graph, nodes: nodes["silu"].update(expression=nested(300)),
    "without a slash": lambda graph, nodes: graph["parameters"][0].update(aliases=["../x"]),
    "is not the result of a layer": lambda graph, nodes: graph["outputs"][0].update(node="gone"),
    "400,000 items": lambda graph, nodes: graph.update(nodes=[0] * 2_000_000),
    "Field required": lambda graph, nodes: graph.update(parameters=[{}] * 390_000),
}


def test_a_model_file_reads_back_as_it_was_written(tmp_path):
    model, read = every_node(), read_model_file(write_model(tmp_path / "net.safetensors"))
    assert (read.graph, read.rule, list(read.tensors)) == (model.graph, model.rule, list(model.tensors))
    assert all(np.array_equal(read.tensors[name], tensor) for name, tensor in model.tensors.items())


def test_the_checking_process_refuses_each_fault_within_a_cap_on_memory_and_time(tmp_path):
    paths = [write_edited(tmp_path / f"{number}.safetensors", edit) for number, edit in enumerate(FAULTS.values())]
    code = """
        import sys
        from fusefleet.configs.errors import InputError
        from fusefleet.configs.spec import validate_spec
        from fusefleet.trainer.inspection.check import check_job
        for path in sys.argv[1:]:
            try:
                check_job(validate_spec({"model": {"file": path}, "data": {"builtin": "synthetic"}}))
            except InputError as error:
                print(error)
    """
    for complaint, line in zip(FAULTS, run_capped(code, *paths).splitlines(), strict=True):
        assert line.startswith("model.file: ") and complaint in line


def test_files_of_other_kinds_are_named_for_what_they_are(tmp_path):
    path, weights = tmp_path / "net.safetensors", dict(every_node().tensors)
    graph = {"fusefleet_model": "1", "graph": dump_graph(every_node().graph)}
    endless = asdict(every_node().rule) | {"pixel_range": [0, 1e308]}
    contents = {
        "give it as `model.weights`": safetensors.numpy.save(weights),
        "upgrade fusefleet": safetensors.numpy.save(weights, graph | {"fusefleet_model": "2"}),
        "NaN or Inf: conv.bias": safetensors.numpy.save(weights | {"conv.bias": weights["conv.bias"] * np.nan}, graph),
        "wrong type: conv.bias": safetensors.numpy.save(weights | {"conv.bias": np.zeros(8, np.int64)}, graph),
        "does not suit its input": safetensors.numpy.save(weights, graph | {"preprocessing": json.dumps(endless)}),
        "is not a model file": b"PK\3\4 a pickle in a zip",
        "is damaged": safetensors.numpy.save(weights, graph)[:-1],
    }
    for complaint, content in contents.items():
        path.write_bytes(content)
        with pytest.raises(InputError, match=complaint):
            read_model_file(path)


def test_no_damage_to_the_bytes_gets_past_as_another_error(tmp_path):
    whole, draws = write_model(path := tmp_path / "net.safetensors").read_bytes(), random.Random(0)
    header = 8 + struct.unpack("<Q", whole[:8])[0]
    for _ in range(600):
        damaged = bytearray(whole)
        for _ in range(draws.choice((1, 1, 4))):
            damaged[draws.randrange(header)] = draws.choice((draws.randrange(256), *b"0189-e"))
        path.write_bytes(damaged[: draws.choice((len(whole), len(whole), draws.randrange(len(whole))))])
        with suppress(InputError):
            read_model_file(path)


def test_an_edited_graph_is_refused_or_has_the_shapes_that_onnx_infers():
    """ONNX knows nothing of our rules, so it would notice a shape that they let through."""
    import onnx

    from fusefleet.checkpoints.export.onnx_nodes import OnnxWriter, write_node

    accepted = mutated(2000, seed=0)
    assert 30 < len(accepted) < 1000
    for graph in accepted:
        assert footprint(graph, 2, "fp32") > 0  # so the planner takes it too
        writer, values = OnnxWriter(every_node().tensors), {"input": "image"}
        for node in graph.nodes[1:]:
            values[node.name] = write_node(
                node, [values[name] for name in node.inputs], graph[node.inputs[0]].shape, writer
            )
        shapes = {values[node.name]: (2, *node.shape) for node in reversed(graph.nodes)}
        stated = [
            onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape) for name, shape in shapes.items()
        ]
        image = next(one for one in stated if one.name == "image")
        whole = onnx.helper.make_graph(
            writer.nodes, "edited", [image], [one for one in stated if one is not image], writer.constants
        )
        model = onnx.helper.make_model(whole, opset_imports=[onnx.helper.make_opsetid("", 17)])
        onnx.shape_inference.infer_shapes(model, strict_mode=True, data_prop=True)


@pytest.mark.long
@pytest.mark.timeout(3600)
def test_an_edited_graph_that_is_accepted_trains_within_its_buffers():
    """Each load and store is checked against its buffer, and one that is outside raises."""
    model, draws = every_node(), np.random.default_rng(0)
    for graph in mutated(1500, seed=1):
        with Engine(graph, settings(bounds=True)) as engine, suppress(BlowUp):
            engine.load(model.tensors)
            fill(engine, draws, 3)
            engine.step(1, 3, 3, 0.1)
