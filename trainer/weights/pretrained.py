"""Reads what `model.weights` names: a model on the Hugging Face Hub, a safetensors file, or one of our checkpoints."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

import h5py
import numpy as np
from pydantic import TypeAdapter

from fusefleet.checkpoints.format import Preprocessing, read_checkpoint
from fusefleet.checkpoints.safetensors_file import read_metadata, read_safetensors
from fusefleet.configs.errors import InputError
from fusefleet.configs.sections.model import Arch, ModelSpec

_WRAPPERS = ("module.", "_orig_mod.")  # what PyTorch's data parallelism and its compiler put before every name
_MAX_CONFIG_BYTES = 16 << 20
# Earlier releases of timm put the weights' source into the name of the same network: tv_resnet50, gluon_resnet50_v1b.
_SOURCE = re.compile(r"^(tv|ssl|swsl|gluon)_|_v1b$|\..*")
# Arguments of timm's constructors that change only the stem's input, the head's size or the training.
_HARMLESS = ("in_chans", "num_classes", "drop_rate", "drop_path_rate", "drop_block_rate", "zero_init_last")


@dataclass(frozen=True)
class Pretrained:
    tensors: Mapping[str, np.ndarray]
    rule: Preprocessing | None  # the preprocessing that the weights expect, if the file says
    classes: tuple[str, ...]  # empty if the file does not say
    architecture: str | None = None  # as a timm config.json names it


def read_pretrained(reference: str) -> Pretrained:
    if reference.startswith("job:"):
        raise InputError(f"model.weights: only a coordinator knows {reference}; give the path of that job's checkpoint")
    path = _fetch(reference) if reference.startswith("hf:") else Path(reference)
    if path.is_dir():
        path /= "model.safetensors"
    if path.suffix.lower() in (".pt", ".pth", ".bin", ".ckpt"):
        raise InputError(f"{path}: a pickle can run code, so it is not read; save it with safetensors.torch.save_file")
    try:
        if path.is_file() and h5py.is_hdf5(path):
            checkpoint = read_checkpoint(path)
            return Pretrained(checkpoint.model, _checked(checkpoint.preprocessing), checkpoint.classes)
        tensors, metadata = read_safetensors(path), read_metadata(path)
        for prefix in _WRAPPERS:
            if all(name.startswith(prefix) for name in tensors):
                tensors = {name.removeprefix(prefix): tensor for name, tensor in tensors.items()}
        if metadata.get("producer") != "fusefleet":
            config = _read_config(path.with_name("config.json"))
            return Pretrained(tensors, _timm_rule(config), (), _architecture(config))
        rule = TypeAdapter(Preprocessing).validate_json(metadata["preprocessing"])
        return Pretrained(tensors, _checked(rule), TypeAdapter(tuple[str, ...]).validate_json(metadata["classes"]))
    except OSError as error:
        raise InputError(f"cannot read {error.filename or path}: {error.strerror or error}") from None
    except (ValueError, TypeError, KeyError, RecursionError):
        raise InputError(
            f"{path}: its metadata, or the config.json beside it, does not give a sound size, mean and deviation; "
            "mend or remove it"
        ) from None


def refuse_other_architecture(source: Pretrained, model: ModelSpec) -> list[str]:
    """Pooling, strides and activations have no tensors, so another network's weights can fit and still be wrong.

    A list of layers may be any network, so it only gets a note, which is returned.
    """
    if model.arch is None and source.architecture not in (None, *get_args(Arch)):
        return [f"the weights are for {source.architecture}; the layers need its strides, pooling and activations"]
    if model.arch is not None and source.architecture not in (None, model.arch):
        advice = f"set `model.arch: {source.architecture}`, or " if source.architecture in get_args(Arch) else ""
        raise InputError(
            f"model.weights: the config.json of {model.weights} says that they are for {source.architecture}, which is "
            f"another network than {model.arch}; {advice}give weights that were trained as {model.arch}"
        )
    return []


def _read_config(path: Path) -> dict[str, Any]:
    if not path.is_file() or path.stat().st_size > _MAX_CONFIG_BYTES:
        return {}
    document = json.loads(path.read_bytes())
    return document if isinstance(document, dict) else {}


def _architecture(config: dict[str, Any]) -> str | None:
    """The architecture's name in a timm config, with any arguments that make it a different network."""
    if not isinstance(name := config.get("architecture"), str):
        return None
    arguments = {"global_pool": config.get("global_pool") or "avg"} | (config.get("model_args") or {})
    changes = [
        f"{key}={value}"
        for key, value in arguments.items()
        if key not in _HARMLESS and (key, value) != ("global_pool", "avg")
    ]
    return f"{_SOURCE.sub('', name)}{' with ' * bool(changes)}{', '.join(changes)}"[:200]


def _timm_rule(config: dict[str, Any]) -> Preprocessing | None:
    # Earlier releases of timm wrote these keys at the top.
    is_flat = config.keys() >= {"architecture", "input_size", "mean", "std"}
    if not isinstance(given := config.get("pretrained_cfg", config if is_flat else None), dict):
        return None
    rule = {
        "input_shape": given["input_size"],
        "scale": 1 / 255,
        "mean": given["mean"],
        "std": given["std"],
        "resize": "crop",
        "crop_fraction": given.get("crop_pct") or 0.875,
        "interpolation": "bilinear" if given.get("interpolation") == "bilinear" else "bicubic",
    }
    return _checked(TypeAdapter(Preprocessing).validate_python(rule))


def _checked(rule: Preprocessing) -> Preprocessing:
    is_sound = (
        len(rule.mean) == len(rule.std) == rule.input_shape[0]
        and all(1 <= size <= 2**16 for size in rule.input_shape)
        and np.isfinite([*rule.mean, *rule.std]).all()
        and min(rule.std) > 0
        and 0.1 <= rule.crop_fraction <= 1
    )
    if not is_sound:
        raise ValueError(rule)
    return rule


def _fetch(reference: str) -> Path:
    """The weights, with their config.json beside them. What is in huggingface_hub's cache needs no network."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache  # slow to import
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    repository, _, revision = reference.removeprefix("hf:").partition("@")

    def get(name: str, revision: str | None) -> Path | None:
        cached = try_to_load_from_cache(repository, name, revision=revision)
        if cached is not None:  # a path, or a cached record that there is no such file
            return Path(cached) if isinstance(cached, str) else None
        try:
            return Path(hf_hub_download(repository, name, revision=revision))
        except LocalEntryNotFoundError:
            raise
        except EntryNotFoundError:
            return None

    try:
        if weights := get("model.safetensors", revision or None):
            get("config.json", weights.parent.name)  # of the same commit
            return weights
    except Exception as error:  # its HTTP library, and so its errors, differ between releases
        raise InputError(
            f"model.weights: cannot fetch {reference}: {' '.join(str(error).split())[:300]}\n"
            "Check the name, and set HF_TOKEN for a private model. Without a network, copy its model.safetensors and "
            "config.json into one folder, and give that."
        ) from None
    raise InputError(f"model.weights: {reference} has no model.safetensors; choose a model that has, such as timm's")
