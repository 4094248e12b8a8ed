"""A module's state dict, on its way into a graph's table and back."""

import os
from pathlib import Path

import torch
from torch import nn

from fusefleet.checkpoints.export import state_dict
from fusefleet.checkpoints.format import read_checkpoint
from fusefleet.configs.errors import InputError, some
from fusefleet.configs.graph import Parameter


def unwrapped(module: nn.Module) -> nn.Module:
    """The module without the wrappers of `torch.compile` and data parallelism."""
    if not isinstance(module, nn.Module):
        raise InputError(f"give a torch.nn.Module, not a {type(module).__name__}")
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(module.module)
    return unwrapped(module._orig_mod) if hasattr(module, "_orig_mod") else module


def tensors_of(module: nn.Module) -> dict[str, torch.Tensor]:
    """The state dict's own tensors, apart from empty ones."""
    state = module.state_dict(keep_vars=True)
    return {name: one for name, one in state.items() if isinstance(one, torch.Tensor) and one.numel()}


def table_of(module: nn.Module) -> tuple[list[Parameter], dict[str, torch.Tensor]]:
    """The graph's `Parameter` for each tensor, and the tensors by name. A tied tensor takes the first of its names."""
    state = tensors_of(module)
    names: dict[int, list[str]] = {}
    for name, tensor in state.items():
        names.setdefault(id(tensor), []).append(name)
    rows = [
        Parameter(
            name=name,
            aliases=tuple(aliases),
            shape=tuple(state[name].shape),
            dtype="float32" if state[name].is_floating_point() else "int64",
            frozen=not state[name].requires_grad,
        )
        for name, *aliases in names.values()
    ]
    return rows, {row.name: state[row.name] for row in rows}


def load(module: nn.Module, checkpoint: str | os.PathLike[str]) -> nn.Module:
    """Copies a checkpoint's tensors into the module, and returns it. Unless they all fit, nothing is changed."""
    path, inner = Path(checkpoint), unwrapped(module)
    trained, own = state_dict(read_checkpoint(path / "best.h5" if path.is_dir() else path)), tensors_of(inner)
    problems = {
        "missing": [name for name in own if name not in trained],
        "not in the module": [name for name in trained if name not in own],
        "of the wrong shape": [
            f"{name} is {trained[name].shape} but the module's is {tuple(tensor.shape)}"
            for name, tensor in own.items()
            if name in trained and trained[name].shape != tuple(tensor.shape)
        ],
    }
    if found := [f"  {kind}: {some(names)}" for kind, names in problems.items() if names]:
        raise InputError(
            "\n".join([f"{path} does not fit this module; give the one that was converted. Tensors", *found])
        )
    inner.load_state_dict(inner.state_dict() | {name: torch.from_numpy(array) for name, array in trained.items()})
    return module
