"""Compares a graph with the module that it was traced from, so that no conversion is silently wrong."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fusefleet.configs.errors import InputError
from fusefleet.configs.graph import Graph
from fusefleet.pytorch.layout import BATCH
from fusefleet.pytorch.outputs import named_tensors
from fusefleet.pytorch.replay import replay

_TOLERANCE = 0.01  # relative to the largest value; a wrong conversion is off by far more, and rounding by far less


class _WithoutDropout(TorchFunctionMode):
    """Turns off `functional.dropout(x)`, which by default drops even in `eval()` mode. Our inference never drops."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        drops = function in (functional.dropout, functional.dropout2d, functional.dropout3d)
        return args[0] if drops else function(*args, **kwargs or {})


def check_against(module: nn.Module, graph: Graph, state: Mapping[str, torch.Tensor], *, gradients: bool) -> None:
    """Compares in `eval()` mode, on new random images and with a larger batch than was traced."""
    images = torch.randn(BATCH + 1, *graph.nodes[0].shape)
    with torch.set_grad_enabled(gradients):
        logits = replay(graph, state, images)[0]
        with _WithoutDropout():
            theirs = next(iter(named_tensors(module.eval()(images.clone()), images.ndim).values()))
    if not theirs.isfinite().all():  # an untrained network may overflow, as its running statistics fit no data
        return
    own = logits[:, 1:] if theirs.numel() * 2 == logits.numel() else logits
    forms = [own, own.sigmoid(), own.softmax(1), own.log_softmax(1)] if own.numel() == theirs.numel() else []
    ours = next((form for form in forms if _is_close(form.flatten(), theirs.flatten())), None)
    if ours is None:
        raise InputError(
            "this module cannot be converted: in eval() mode, or with another batch size, it computes something other "
            "than it did when it was traced. Only dropout, stochastic depth and batch norm may depend on those"
        )
    if gradients and (learning := [tensor for tensor in state.values() if tensor.requires_grad]):
        slope = torch.randn(theirs.numel())
        if not _is_close(*(_gradient(y.flatten() @ slope, learning) for y in (ours, theirs))):
            raise InputError(
                "this module cannot be converted: an autograd.Function or a hook gives it gradients that are not "
                "the derivatives of its forward pass"
            )


def _gradient(loss: torch.Tensor, parameters: list[torch.Tensor]) -> torch.Tensor:
    for one in parameters:
        one.grad = torch.zeros_like(one)
    loss.backward()  # activation checkpointing may refuse `autograd.grad`
    return torch.cat([one.grad.flatten() for one in parameters])


def _is_close(ours: torch.Tensor, theirs: torch.Tensor) -> bool:
    return bool((ours - theirs).abs().max() <= _TOLERANCE * theirs.abs().max() + 1e-30)
