from pathlib import Path

import numpy as np

from fusefleet.checkpoints.format import CheckpointData, Preprocessing
from fusefleet.configs.spec import validate_spec

VERSION_1 = Path(__file__).with_name("version-1.h5")  # every later release must open it; never make it again


def checkpoint(step=1, *, policy=None, **changes) -> CheckpointData:
    random = np.random.default_rng(step)
    spec = {"model": {"arch": "resnet20"}, "data": {"builtin": "synthetic"}, "checkpoint": policy or {}}
    fields = {
        "step": step,
        "model": {
            "conv1.weight": random.standard_normal((4, 3, 3, 3), np.float32),
            "bn1.num_batches_tracked": np.array(step, np.int64),
        },
        "solver": {"momentum/conv1.weight": random.standard_normal((4, 3, 3, 3), np.float32)},
        "classes": ("ant", "bee"),
        "spec": validate_spec(spec),
        "preprocessing": Preprocessing(input_shape=(1, 5, 7), scale=1 / 255, mean=(0.1,), std=(0.3,)),
        "data_fingerprint": "abc",
        "plan": {"ranks": 2, "algorithms": {"conv1": "direct"}},
    }
    return CheckpointData(**fields | changes)


def contents(saved: CheckpointData) -> dict:
    """A form that `==` compares bit for bit."""

    def bits(tensors):
        return [(name, tensor.dtype, tensor.shape, tensor.tobytes()) for name, tensor in tensors.items()]

    return vars(saved) | {"model": bits(saved.model), "solver": bits(saved.solver)}
