"""A checkpoint's model, in the formats that other programs read."""

import json
from dataclasses import asdict, replace
from typing import BinaryIO, Literal

import numpy as np
import safetensors.numpy

from fusefleet.checkpoints.format import CheckpointData
from fusefleet.configs.errors import InputError
from fusefleet.configs.graph import CONSTANT, Graph, pruned, single_pixel, tensor_shapes
from fusefleet.configs.layers import build_graph, for_task, scores_classes

Format = Literal["onnx", "onnx_any_size", "safetensors", "text"]
SUFFIXES: dict[str, Format] = {".onnx": "onnx", ".safetensors": "safetensors", ".txt": "text"}

_TEXT_COLUMNS = 9


def export(checkpoint: CheckpointData, kind: Format, file: BinaryIO) -> None:
    if kind == "onnx_any_size" and checkpoint.preprocessing.is_for_volumes:
        raise InputError(
            "a model for volumes is exported for one patch, since a scan's spacing and orientation are in its header; "
            "leave out --any-size"
        )
    if kind in ("onnx", "onnx_any_size"):
        from fusefleet.checkpoints.export.any_size import for_any_size  # onnx is slow to import
        from fusefleet.checkpoints.export.onnx_model import to_onnx

        plain = to_onnx(graph := predicting_graph(checkpoint), checkpoint, _metadata(checkpoint))
        file.write(plain if kind == "onnx" else for_any_size(plain, checkpoint, sigmoid=graph.outputs[0].sigmoid))
    elif kind == "safetensors":
        file.write(safetensors.numpy.save(state_dict(checkpoint), {"format": "pt"} | _metadata(checkpoint)))
    else:
        for name, tensor in state_dict(checkpoint).items():
            _write_text(name, tensor, file)


def graph_of(checkpoint: CheckpointData) -> Graph:
    """The checkpoint's stored graph, or else the graph built from its spec's layers."""
    spec, shape, classes = checkpoint.spec, checkpoint.preprocessing.input_shape, len(checkpoint.classes)
    if checkpoint.graph is None and spec.model.file:
        raise InputError("this checkpoint of a converted model has no graph; was it edited?")
    graph = checkpoint.graph or for_task(
        build_graph(spec.model, shape, classes, per_pixel=spec.data.per_pixel), spec, classes
    )
    if tensor_shapes(graph) != {name: tensor.shape for name, tensor in checkpoint.model.items()}:
        raise InputError("this checkpoint's tensors are not those of the model in its spec; was it edited?")
    (logits, *size), wanted = graph.logits.shape, shape[1:] if spec.data.per_pixel else single_pixel(shape)
    if (graph.nodes[0].shape, tuple(size)) != (shape, wanted) or not scores_classes(logits, classes):
        raise InputError("this checkpoint's graph does not suit its preprocessing and its classes; was it edited?")
    return graph


def predicting_graph(checkpoint: CheckpointData) -> Graph:
    """The checkpoint's graph, without the outputs that only training needs."""
    graph = graph_of(checkpoint)
    return pruned(replace(graph, outputs=graph.outputs[:1]))


def state_dict(checkpoint: CheckpointData) -> dict[str, np.ndarray]:
    """The PyTorch module's state dict: a tied tensor appears under each name, and constants are left out."""
    rows = checkpoint.graph.parameters if checkpoint.graph else ()
    tied = {alias: checkpoint.model[row.name] for row in rows for alias in row.aliases}
    return {name: tensor for name, tensor in checkpoint.model.items() if not name.startswith(CONSTANT)} | tied


def _metadata(checkpoint: CheckpointData) -> dict[str, str]:
    calibration = {
        f"target_{key}" if key != "thresholds" else key: own for key, own in asdict(checkpoint.calibration).items()
    }
    return {key: json.dumps(numbers) for key, numbers in calibration.items() if numbers} | {
        "classes": json.dumps(checkpoint.classes, ensure_ascii=False),
        "task": checkpoint.spec.data.kind.name,
        "resize": checkpoint.preprocessing.resize,
        "preprocessing": json.dumps(checkpoint.preprocessing.as_json()),
        "producer": "fusefleet",
        "step": str(checkpoint.step),
    }


def _write_text(name: str, tensor: np.ndarray, file: BinaryIO) -> None:
    """Writes nine significant digits, which are enough to read a float32 back exactly."""
    file.write(f"# {name} {tensor.dtype} {list(tensor.shape)}\n".encode())
    values, style = tensor.reshape(-1), "%.9g" if tensor.dtype.kind == "f" else "%d"
    lines, rest = np.split(values, [len(values) - len(values) % _TEXT_COLUMNS])
    np.savetxt(file, lines.reshape(-1, _TEXT_COLUMNS), style)
    if len(rest):
        np.savetxt(file, rest[None], style)
