"""Checkpoints of models that have learnt nothing, but in which every tensor matters."""

import io

import numpy as np

from fusefleet.checkpoints.export import export
from fusefleet.checkpoints.format import CheckpointData, Preprocessing
from fusefleet.configs.layers import build_graph
from fusefleet.configs.spec import validate_spec
from fusefleet.trainer.weights.initialisation import random_state

PER_PIXEL = {
    "layers": [
        {"name": "c1", "op": "conv", "filters": 6, "kernel": 3, "padding": 1},
        {"name": "r1", "op": "relu"},
        {"name": "head", "op": "conv", "filters": "classes", "kernel": 1},
    ]
}


def untrained(model, size=(8, 8), classes=tuple("abcde"), task="classification", resize="whole"):
    spec = validate_spec({"model": model, "data": {"builtin": "synthetic", "task": task}})
    state = random_state(build_graph(spec.model, (3, *size), len(classes), per_pixel=spec.data.per_pixel), spec)
    random = np.random.default_rng(0)
    for tensor in state.values():
        if tensor.ndim == 1:
            tensor += random.uniform(-0.3, 0.3, tensor.shape)
        elif tensor.ndim:  # by fan-in, so that a deep model's logits still depend on its input
            tensor[:] = random.standard_normal(tensor.shape, np.float32) * (1.5 / tensor[0].size) ** 0.5
    rule = Preprocessing(
        input_shape=(3, *size),
        scale=1 / 255,
        mean=(0.4, 0.5, 0.6),
        std=(0.2, 0.3, 0.25),
        resize=resize,
        pixel_type="uint8",
        pixel_range=(0, 255),
    )
    return CheckpointData(
        step=3, model=state, solver={}, classes=classes, spec=spec, preprocessing=rule, data_fingerprint=""
    )


def onnx_session(checkpoint, kind="onnx"):
    import onnx
    import onnxruntime

    export(checkpoint, kind, file := io.BytesIO())
    onnx.checker.check_model(file.getvalue(), full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(file.getvalue(), options, providers=["CPUExecutionProvider"])


def onnx_logits(session, pixels):
    """Of uint8 [N, H, W, C]."""
    return session.run(["logits"], {"image": np.float32(pixels).transpose(0, 3, 1, 2) / 255})[0]
