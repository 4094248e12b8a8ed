"""What the tracer knows of a tensor that does not depend on the images."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from fusefleet.configs.expressions import Expression
from fusefleet.pytorch.layout import Traced, Unsupported

Value = Any  # a `Traced`, one of the classes here, a number, or a tensor that is a constant


@dataclass(frozen=True, eq=False)
class Stored:
    """A tensor of the state dict, or a view of one."""

    name: str
    learns: bool
    tensor: torch.Tensor
    moved: torch.Tensor | None = None  # the index of a view

    @property
    def index(self) -> torch.Tensor:
        """For each element, its place in the state dict's tensor."""
        return torch.arange(self.tensor.numel()).view(self.tensor.shape) if self.moved is None else self.moved

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple((self.tensor if self.moved is None else self.moved).shape)

    @property
    def is_in_order(self) -> bool:
        """Whether it is the whole tensor, at most reshaped."""
        return self.moved is None or torch.equal(self.moved.flatten(), torch.arange(self.tensor.numel()))


@dataclass(frozen=True, eq=False)
class Formula:
    """An elementwise function of stored tensors. It becomes part of the expression of whichever node reads it."""

    function: Callable[..., Expression]
    operands: tuple[Value, ...]
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Uniform:
    """Random numbers from `low` to `low + 1`."""

    shape: tuple[int, ...]
    low: float = 0


@dataclass(frozen=True)
class Mask:
    """Random numbers that are `scale` with probability `keep`, and else 0."""

    shape: tuple[int, ...]
    keep: float
    scale: float = 1


def move(value: Value, operator: Callable[[torch.Tensor], torch.Tensor]) -> Value:
    """Applies an operator that only moves elements."""
    match value:
        case Traced():
            return Traced(value.node, operator(value.index))
        case Stored():
            return replace(value, moved=operator(value.index))
        case Formula():
            operands = tuple(move(one, lambda part: operator(part.expand(value.shape))) for one in value.operands)
            return Formula(value.function, operands, tuple(operator(torch.empty(value.shape)).shape))
        case Mask() | Uniform():
            moved = operator(numbers := torch.arange(torch.Size(value.shape).numel()).view(value.shape))
            if moved.numel() == numbers.numel():
                return replace(value, shape=tuple(moved.shape))
        case torch.Tensor():
            return operator(value)
        case int() | float():
            return value
    raise Unsupported


def learns(value: Value) -> bool:
    """Whether the value is a trainable tensor, or a formula that reads one."""
    return (
        any(map(learns, value.operands)) if isinstance(value, Formula) else isinstance(value, Stored) and value.learns
    )


def is_fixed(value: Value) -> bool:
    """Whether it is the same in every step of training."""
    return isinstance(value, torch.Tensor | Stored | Formula) and not learns(value)
