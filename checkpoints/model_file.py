"""The model file: a safetensors file with a graph and its preprocessing, as JSON, in its metadata. It holds no code."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import h5py
import numpy as np
import safetensors.numpy
from pydantic import TypeAdapter, ValidationError
from safetensors import SafetensorError, safe_open

from fusefleet.checkpoints.export import graph_of
from fusefleet.checkpoints.format import Preprocessing, read_checkpoint
from fusefleet.checkpoints.safetensors_file import MODEL_KEY, read_metadata, read_safetensors
from fusefleet.configs.errors import InputError, some
from fusefleet.configs.graph import Graph, tensor_shapes
from fusefleet.configs.graph_check import dump_graph, parse_graph
from fusefleet.system.atomic import replacing

VERSION = "1"
_MAX_HEADER_BYTES = 32 << 20


@dataclass(frozen=True, kw_only=True)
class ModelFile:
    graph: Graph
    tensors: Mapping[str, np.ndarray]  # for each row of the graph's table
    rule: Preprocessing | None = None  # the preprocessing that the weights expect; if None, the data is measured
    origin: str = ""  # the timm, torchvision or smp model that was converted, if any

    @property
    def classes(self) -> int:
        """The number of classes. A single logit stands for two."""
        return max(self.graph.logits.shape[0], 2)


def origin_of(reference: str, pretrained: bool) -> str:
    return reference + " --pretrained" * pretrained


def read_origin(path: Path) -> str:
    """The model file's `origin`, or "" if it has none or cannot be read."""
    with suppress(SafetensorError, OSError):
        return read_metadata(path).get("origin", "")
    return ""


def write_model_file(path: Path, model: ModelFile) -> None:
    """Whatever happens, `path` is left either as it was or as the whole new file."""
    metadata = {"format": "pt", MODEL_KEY: VERSION, "graph": dump_graph(model.graph), "origin": model.origin}
    metadata |= {"preprocessing": json.dumps(model.rule.as_json())} if model.rule else {}
    tensors = {name: np.require(tensor, requirements="C") for name, tensor in model.tensors.items()}
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            file.write(safetensors.numpy.save(tensors, metadata))
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None


def read_model_file(path: Path) -> ModelFile:
    """Reads and checks a model file, its graph before any tensor. Also accepts a checkpoint, which has a graph."""
    if not path.is_file():
        raise InputError(f"{path}: no such file")
    try:
        if h5py.is_hdf5(path):
            checkpoint = read_checkpoint(path)
            model = ModelFile(graph=graph_of(checkpoint), tensors=checkpoint.model, rule=checkpoint.preprocessing)
        else:
            model = _read(path)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from None
    if model.rule and not _is_sound(model.rule, model.graph):
        raise InputError(f"{path} is damaged: its preprocessing does not suit its input")
    if wrong := [row.name for row in model.graph.parameters if model.tensors[row.name].dtype != row.dtype]:
        raise InputError(f"{path} is damaged: these tensors are of the wrong type: {some(wrong)}")
    if broken := [name for name, tensor in model.tensors.items() if not np.isfinite(tensor).all()]:
        raise InputError(f"{path}: these tensors hold NaN or Inf: {some(broken)}")
    return model


def _read(path: Path) -> ModelFile:
    advice = "make one with `fusefleet convert`"
    with path.open("rb") as start:
        if int.from_bytes(start.read(8), "little") > _MAX_HEADER_BYTES:
            raise InputError(f"{path} is not a model file; {advice}")
    try:
        with safe_open(path, framework="numpy") as file:
            metadata = file.metadata() or {}
            shapes = {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise InputError(f"{path} is damaged, or is not a model file ({error}); {advice}") from None
    if MODEL_KEY not in metadata:
        raise InputError(f"{path} holds weights but no graph; give it as `model.weights`, or {advice}")
    if metadata[MODEL_KEY] != VERSION:
        raise InputError(f"{path} is a model file that this release cannot read; upgrade fusefleet")
    try:
        graph, stated = parse_graph(metadata.get("graph", "").encode()), metadata.get("preprocessing")
        rule = TypeAdapter(Preprocessing).validate_json(stated) if stated else None
    except InputError as error:
        raise InputError(f"{path} is damaged: {error}") from None
    except ValidationError:
        raise InputError(f"{path} is damaged: its preprocessing cannot be read") from None
    if unlike := sorted({name for name, _ in shapes.items() ^ tensor_shapes(graph).items()}):
        raise InputError(f"{path} is damaged: these tensors are not as its graph lists them: {some(unlike)}")
    tensors = read_safetensors(path)
    ordered = {name: tensors[name] for name in graph.table}
    return ModelFile(graph=graph, tensors=ordered, rule=rule, origin=metadata.get("origin", ""))


def _is_sound(rule: Preprocessing, graph: Graph) -> bool:
    black, white = rule.pixel_range or (0, 1)
    return (
        rule.input_shape == graph.nodes[0].shape
        and len(rule.mean) == len(rule.std) == rule.input_shape[0]
        and all(abs(value) < 1e38 for value in (*rule.mean, black, white))
        and all(1e-38 < value < 1e38 for value in (*rule.std, rule.scale))
        and black <= white
        and 0.1 <= rule.crop_fraction <= 1
    )
