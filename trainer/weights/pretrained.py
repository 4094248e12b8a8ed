"""Reads what `model.weights` names: a model on the Hugging Face Hub, a safetensors file, or one of our checkpoints."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import h5py
import numpy as np
from pydantic import TypeAdapter

from fusefleet.checkpoints.format import Preprocessing, read_checkpoint
from fusefleet.checkpoints.safetensors_file import read_metadata, read_safetensors
from fusefleet.configs.errors import InputError

_WRAPPERS = ("module.", "_orig_mod.")  # what PyTorch's data parallelism and its compiler put before every name
_MAX_CONFIG_BYTES = 16 << 20


@dataclass(frozen=True)
class Pretrained:
    tensors: Mapping[str, np.ndarray]
    rule: Preprocessing | None  # how it took its images, if it says
    classes: tuple[str, ...]  # empty if it does not say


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
            return Pretrained(tensors, _timm_rule(path.with_name("config.json")), ())
        rule = TypeAdapter(Preprocessing).validate_json(metadata["preprocessing"])
        return Pretrained(tensors, _checked(rule), TypeAdapter(tuple[str, ...]).validate_json(metadata["classes"]))
    except OSError as error:
        raise InputError(f"cannot read {error.filename or path}: {error.strerror or error}") from None
    except (ValueError, TypeError, KeyError, RecursionError):
        raise InputError(
            f"{path}: its metadata, or the config.json beside it, does not give a sound size, mean and deviation; "
            "mend or remove it"
        ) from None


def _timm_rule(config: Path) -> Preprocessing | None:
    if not config.is_file() or config.stat().st_size > _MAX_CONFIG_BYTES:
        return None
    document = json.loads(config.read_bytes())
    if not isinstance(document, dict) or not isinstance(given := document.get("pretrained_cfg"), dict):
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
        if cached is not None:  # a path, or the memory that there is no such file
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
