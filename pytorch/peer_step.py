"""PyTorch's training step at its best: in either layout, with a fused solver, and a loader that allocates nothing."""

from collections.abc import Callable, Mapping
from itertools import count
from typing import Any

import torch


def prepare(threads: int) -> dict[str, Any]:
    """Sets PyTorch up for timing, and returns its version and whether it supports bf16 on this CPU."""
    torch.manual_seed(0)
    torch.set_num_threads(threads)
    torch.set_flush_denormal(True)  # as our trainer does
    has_bf16 = torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return {"version": torch.__version__, "has_bf16": has_bf16}


def training_step(
    model: torch.nn.Module,
    shape: tuple[int, ...],
    classes: int,
    sgd: Mapping[str, float],
    *,
    per_pixel: bool,
    bf16: bool,
    compiled: bool,
    channels_last: bool,
) -> Callable[[], float]:
    """Returns a function that runs one step. The data is random bytes of `shape`: [batches, samples, *size, C]."""
    last = torch.channels_last if len(shape) == 5 else torch.channels_last_3d
    layout = last if channels_last else torch.contiguous_format
    model = model.to(memory_format=layout)
    solver = torch.optim.SGD(model.parameters(), **sgd, fused=True)
    pixels = torch.randint(256, shape, dtype=torch.uint8)
    labels = torch.randint(classes, shape[: -1 if per_pixel else 2])
    images, turns = torch.empty((shape[1], shape[-1], *shape[2:-1]), memory_format=layout), count()

    def loss_of(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
            return torch.nn.functional.cross_entropy(model(x), y)

    forward = torch.compile(loss_of) if compiled else loss_of

    def step() -> float:
        turn = next(turns) % len(pixels)
        images.copy_(pixels[turn].movedim(-1, 1)).sub_(127.5).mul_(1 / 74)
        solver.zero_grad()
        loss = forward(images, labels[turn])
        loss.backward()
        solver.step()
        return loss.item()

    return step
