"""A checkpoint's model, in the formats that other programs read."""

import json
from dataclasses import asdict
from typing import BinaryIO, Literal

import numpy as np
import safetensors.numpy

from fusefleet.checkpoints.format import Checkpoint
from fusefleet.configs.errors import InputError
from fusefleet.configs.graph import Graph, tensor_shapes
from fusefleet.configs.layers import build_graph

Format = Literal["onnx", "safetensors", "text"]
SUFFIXES: dict[str, Format] = {".onnx": "onnx", ".safetensors": "safetensors", ".txt": "text"}

_TEXT_COLUMNS = 9


def export(checkpoint: Checkpoint, kind: Format, file: BinaryIO) -> None:
    if kind == "onnx":
        from fusefleet.checkpoints.export.onnx_model import to_onnx  # onnx is slow to import

        file.write(to_onnx(graph_of(checkpoint), checkpoint, _metadata(checkpoint)))
    elif kind == "safetensors":
        file.write(safetensors.numpy.save(dict(checkpoint.model), {"format": "pt"} | _metadata(checkpoint)))
    else:
        for name, tensor in checkpoint.model.items():
            _write_text(name, tensor, file)


def graph_of(checkpoint: Checkpoint) -> Graph:
    spec, rule = checkpoint.spec, checkpoint.preprocessing
    graph = build_graph(spec.model, rule.input_shape, len(checkpoint.classes), per_pixel=spec.data.per_pixel)
    if tensor_shapes(graph) != {name: tensor.shape for name, tensor in checkpoint.model.items()}:
        raise InputError("this checkpoint's tensors are not those of the model in its spec; was it edited?")
    return graph


def _metadata(checkpoint: Checkpoint) -> dict[str, str]:
    return {
        "classes": json.dumps(checkpoint.classes, ensure_ascii=False),
        "task": checkpoint.spec.data.task,
        "resize": checkpoint.preprocessing.resize,
        "preprocessing": json.dumps(asdict(checkpoint.preprocessing)),
        "producer": "fusefleet",
        "step": str(checkpoint.step),
    }


def _write_text(name: str, tensor: np.ndarray, file: BinaryIO) -> None:
    """Nine digits give a float32 back exactly."""
    file.write(f"# {name} {tensor.dtype} {list(tensor.shape)}\n".encode())
    values, style = tensor.reshape(-1), "%.9g" if tensor.dtype.kind == "f" else "%d"
    lines, rest = np.split(values, [len(values) - len(values) % _TEXT_COLUMNS])
    np.savetxt(file, lines.reshape(-1, _TEXT_COLUMNS), style)
    if len(rest):
        np.savetxt(file, rest[None], style)
