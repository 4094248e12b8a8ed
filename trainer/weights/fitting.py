"""The state that a job starts from: drawn from its seed, or fitted from `model.weights`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from fusefleet.configs.errors import InputError, some
from fusefleet.configs.graph import CONSTANT, Conv, Frame, Graph, Input, Weighted, pruned, tensor_shapes
from fusefleet.configs.spec import JobSpec
from fusefleet.trainer.data.dataset import JobData
from fusefleet.trainer.weights.initialisation import COUNTER, State, random_state
from fusefleet.trainer.weights.own_model import read_own_model
from fusefleet.trainer.weights.pretrained import Pretrained, read_pretrained, refuse_other_architecture


def initial_state(graph: Graph, spec: JobSpec, data: JobData | None = None) -> State:
    """The starting state dict. With `data`, a head for as many classes but with other names is replaced too."""
    classes = data.classes if data else ()
    loaded = fit(graph, spec, read_pretrained(spec.model.weights), classes)[0] if spec.model.weights else {}
    if len(loaded) == len(graph.parameters):
        return loaded
    return (dict(read_own_model(spec).tensors) if spec.model.file else random_state(graph, spec, data)) | loaded


def fit(graph: Graph, spec: JobSpec, source: Pretrained, classes: Sequence[str]) -> tuple[State, list[str]]:
    """The tensors of `source` that the model takes, and lines that say what was loaded and what was not."""
    shapes = {name: shape for name, shape in tensor_shapes(graph).items() if not name.startswith(CONSTANT)}
    tied = {alias: row.name for row in graph.parameters for alias in row.aliases}
    given = {tied.get(name, name): one for name, one in source.tensors.items() if not name.startswith(CONSTANT)}
    notes = refuse_other_architecture(source, spec.model)
    layers = {_layer(name) for name in given}
    for name in filter(lambda name: name.endswith(COUNTER) and _layer(name) in layers, shapes):
        # Many published files leave the counters out, and some store a scalar as a list of one.
        counter = given.get(name, np.zeros((), np.int64))
        given[name] = counter.reshape(()) if counter.size == 1 else counter

    head = _head(graph, shapes)
    has_body = any(name in shapes and name not in head for name in given)  # else nothing would be left to load
    if reason := has_body and _why_new_head(head, shapes, given, source.classes, classes):
        notes.append(f"the head, {_layer(head[0])}, starts afresh: {reason}")
        given = {name: tensor for name, tensor in given.items() if name not in head}
    for name in _stem(graph):
        own, needed = given[name].shape if name in given else (), graph.table[name].shape
        if len(own) == 4 and own[1] != needed[1] and (own[0], *own[2:]) == (needed[0], *needed[2:]) and own[1]:
            given[name] = _for_channels(given[name], needed[1])
            notes.append(f"{name} was adapted from {own[1]} input channels to {needed[1]}")

    missing = [name for name in shapes if name not in given and not (reason and name in head)]
    unused = [name for name in given if name not in shapes]
    # A list of layers may add to a backbone or cut it short. Any other model that does not match is a mistake.
    is_loose = spec.model.layers is not None and has_body
    has_other_head = bool(head) and _layer(head[0]) not in layers
    problems = {
        "missing": [name for name in missing if not is_loose or _layer(name) in layers],
        "not in the model": [] if is_loose or (has_other_head and len(unused) <= 2) else unused,
        "of the wrong shape": [
            f"{name} is {given[name].shape} but the model needs {shape}"
            for name, shape in shapes.items()
            if name in given and given[name].shape != shape
        ],
        "holding NaN or Inf": [name for name, tensor in given.items() if not np.isfinite(tensor).all()],
    }
    if found := [f"  {kind}: {some(names)}" for kind, names in problems.items() if names]:
        heading = f"{spec.model.weights} does not fit this model; give weights of the same network. Tensors"
        raise InputError("\n".join([heading, *found]))
    state = {name: given[name].astype(graph.table[name].dtype, copy=False) for name in shapes if name in given}
    if missing:
        notes.append(f"not in the file, so these layers start afresh: {some(_layers(missing), 20)}")
    if unused:
        notes.append(f"not in the model, so not loaded: {some(_layers(unused), 20)}")
    return state, [f"loaded {len(state)} of the model's {len(shapes)} tensors from {spec.model.weights}", *notes]


def _layer(tensor: str) -> str:
    return tensor.rpartition(".")[0] or tensor


def _layers(tensors: Sequence[str]) -> list[str]:
    return list(dict.fromkeys(map(_layer, tensors)))


def _head(graph: Graph, shapes: Mapping[str, tuple[int, ...]]) -> list[str]:
    """The tensors of the last layer that mixes channels, and of any BN after it."""
    nodes = pruned(replace(graph, outputs=graph.outputs[:1])).nodes
    mixing = [index for index, node in enumerate(nodes) if isinstance(node, Weighted) and node.weight in shapes]
    return [name for node in nodes[mixing[-1] :] for name in node.rows if name in shapes] if mixing else []


def _why_new_head(
    head: list[str], shapes: Mapping[str, tuple[int, ...]], given: State, old: Sequence[str], new: Sequence[str]
) -> str | None:
    if not head:
        return None
    if head[0] not in given:
        return "the file has none"
    if (own := given[head[0]].shape) != (needed := shapes[head[0]]):
        return f"its weight is {own} in the file, and these classes need {needed}"
    is_named = all(any(name != str(number) for number, name in enumerate(names)) for names in (old, new))
    return "it was trained on other classes" if is_named and tuple(old) != tuple(new) else None


def _stem(graph: Graph) -> list[str]:
    """The weights of the convs that read the images."""
    images: set[str] = set()
    for node in graph.nodes:
        if isinstance(node, Input) or (isinstance(node, Frame) and node.inputs[0] in images):
            images.add(node.name)
    return [node.weight for node in graph.nodes if isinstance(node, Conv) and node.inputs[0] in images]


def _for_channels(weight: np.ndarray, channels: int) -> np.ndarray:
    """Adapts filters to `channels` inputs, so that an image whose channels are equal gives the same output."""
    return np.repeat(weight.sum(axis=1, keepdims=True) / channels, channels, axis=1)
