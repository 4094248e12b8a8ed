"""The state that a job starts from: drawn from its seed, or read from `model.weights`."""

import math
from pathlib import Path

import numpy as np

from fusefleet.checkpoints.safetensors_file import read_safetensors
from fusefleet.configs.errors import InputError
from fusefleet.configs.graph import BatchNorm, Conv, Graph, Linear, tensor_shapes
from fusefleet.configs.spec import JobSpec

State = dict[str, np.ndarray]  # a PyTorch state dict
_COUNTER = ".num_batches_tracked"
_MAX_NAMED = 5


def initial_state(graph: Graph, spec: JobSpec) -> State:
    if spec.model.weights is None:
        return _random_state(graph, spec.seed)
    return _loaded_state(graph, Path(spec.model.weights))


def _random_state(graph: Graph, seed: int) -> State:
    """As torchvision's ResNets start: He's normal by fan-out for convs, and PyTorch's defaults for the rest."""
    shapes = tensor_shapes(graph)
    state = {name: np.zeros(shape, _dtype(name)) for name, shape in shapes.items()}
    for node in graph.nodes:
        if isinstance(node, BatchNorm):
            state[f"{node.name}.weight"][:] = state[f"{node.name}.running_var"][:] = 1
        elif isinstance(node, Conv | Linear):
            # A stream for each layer, so that editing one layer leaves the others' weights as they were.
            random = np.random.default_rng([seed, *node.name.encode()])
            weight = state[f"{node.name}.weight"]
            bound = 1 / math.sqrt(weight[0].size)
            if isinstance(node, Conv):
                random.standard_normal(dtype=np.float32, out=weight)
                weight *= math.sqrt(2 / (len(weight) * math.prod(node.kernel)))
            else:
                random.random(dtype=np.float32, out=weight)
                weight -= 0.5
                weight *= 2 * bound
            if node.bias:
                state[f"{node.name}.bias"][:] = random.uniform(-bound, bound, len(weight))
    return state


def _loaded_state(graph: Graph, path: Path) -> State:
    shapes = tensor_shapes(graph)
    # Many published files leave the counters out, and no result depends on them.
    given = {name: np.zeros((), np.int64) for name in shapes if name.endswith(_COUNTER)} | read_safetensors(path)
    # Some writers store a scalar as a list of one.
    given |= {name: tensor.reshape(()) for name, tensor in given.items() if shapes.get(name) == () and tensor.size == 1}
    problems = {
        "missing": [name for name in shapes if name not in given],
        "not in the model": [name for name in given if name not in shapes],
        "of the wrong shape": [
            f"{name} is {given[name].shape} but the model needs {shape}"
            for name, shape in shapes.items()
            if name in given and given[name].shape != shape
        ],
        "holding NaN or Inf": [name for name, tensor in given.items() if not np.isfinite(tensor).all()],
    }
    if found := [f"  {kind}: {_some(names)}" for kind, names in problems.items() if names]:
        heading = f"{path} does not fit this model and its data; give weights of the same network and classes. Tensors"
        raise InputError("\n".join([heading, *found]))
    return {name: given[name].astype(_dtype(name), copy=False) for name in shapes}


def _dtype(name: str) -> type[np.generic]:
    return np.int64 if name.endswith(_COUNTER) else np.float32


def _some(names: list[str]) -> str:
    more = f" and {len(names) - _MAX_NAMED} more" if len(names) > _MAX_NAMED else ""
    return ", ".join(names[:_MAX_NAMED]) + more
