"""A model's first weights, drawn from the job's seed."""

import math

import numpy as np

from fusefleet.configs.graph import BatchNorm, Conv, Graph, Linear, tensor_shapes
from fusefleet.configs.spec import JobSpec

State = dict[str, np.ndarray]  # a PyTorch state dict
COUNTER = ".num_batches_tracked"


def random_state(graph: Graph, spec: JobSpec) -> State:
    """As torchvision's ResNets start: He's normal by fan-out for convs, and PyTorch's defaults for the rest."""
    shapes = tensor_shapes(graph)
    state = {name: np.zeros(shape, dtype_of(name)) for name, shape in shapes.items()}
    for node in graph.nodes:
        if isinstance(node, BatchNorm):
            state[f"{node.name}.weight"][:] = state[f"{node.name}.running_var"][:] = 1
        elif isinstance(node, Conv | Linear):
            # A stream for each layer, so that editing one layer leaves the others' weights as they were.
            random = np.random.default_rng([spec.seed, *node.name.encode()])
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


def dtype_of(name: str) -> type[np.generic]:
    return np.int64 if name.endswith(COUNTER) else np.float32
