"""The state that a job starts from: drawn from its seed, or read from `model.weights`."""

from pathlib import Path

import numpy as np

from fusefleet.checkpoints.safetensors_file import read_safetensors
from fusefleet.configs.errors import InputError
from fusefleet.configs.graph import Graph, tensor_shapes
from fusefleet.configs.spec import JobSpec
from fusefleet.trainer.initialisation import COUNTER, State, dtype_of, random_state

_MAX_NAMED = 5


def initial_state(graph: Graph, spec: JobSpec) -> State:
    if spec.model.weights is None:
        return random_state(graph, spec)
    return _loaded_state(graph, Path(spec.model.weights))


def _loaded_state(graph: Graph, path: Path) -> State:
    shapes = tensor_shapes(graph)
    # Many published files leave the counters out, and no result depends on them.
    given = {name: np.zeros((), np.int64) for name in shapes if name.endswith(COUNTER)} | read_safetensors(path)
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
    return {name: given[name].astype(dtype_of(name), copy=False) for name in shapes}


def _some(names: list[str]) -> str:
    more = f" and {len(names) - _MAX_NAMED} more" if len(names) > _MAX_NAMED else ""
    return ", ".join(names[:_MAX_NAMED]) + more
