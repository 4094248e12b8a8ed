"""Reads safetensors files, which hold weights that were trained elsewhere."""

from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open

from fusefleet.configs.errors import InputError

MODEL_KEY = "fusefleet_model"  # the metadata key that marks a model file; its value is the version
_STORED_AS = {
    **dict.fromkeys(("F64", "F32", "F16", "BF16"), np.float32),
    **dict.fromkeys(("I64", "I32"), np.int64),
}


def read_safetensors(path: Path) -> dict[str, np.ndarray]:
    """Every tensor of the file, as float32 or int64."""
    if not path.is_file():
        raise InputError(f"{path}: no such file")
    tensors = {}
    try:
        with safe_open(path, framework="numpy") as file:
            for name in file.keys():  # noqa: SIM118  (it is not a dict)
                kind = file.get_slice(name).get_dtype()
                if kind not in _STORED_AS:
                    raise InputError(f"{path}: `{name}` has the type {kind}; save it as float32, float16 or bfloat16")
                if kind == "BF16":  # slow to import; it teaches numpy the name `bfloat16`, which safetensors asks for
                    import ml_dtypes  # noqa: F401
                tensors[name] = file.get_tensor(name).astype(_STORED_AS[kind], copy=False)
    except (SafetensorError, OSError) as error:
        raise InputError(f"{path} cannot be read as a safetensors file: {error}") from None
    return tensors


def is_model_file(path: Path) -> bool:
    try:
        return MODEL_KEY in read_metadata(path)
    except (SafetensorError, OSError):
        return False


def read_metadata(path: Path) -> dict[str, str]:
    """The file's metadata. Errors are not turned into InputError, so check the file first or catch them."""
    with safe_open(path, framework="numpy") as file:
        return file.metadata() or {}
