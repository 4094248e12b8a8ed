"""What a kernel is: a frozen description of work on buffers, which can emit its own code."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

import numpy as np

from fusefleet.kernels.codegen.values import ITEM_BYTES

if TYPE_CHECKING:
    from fusefleet.kernels.codegen.emitter import Emitter


@dataclass(frozen=True, eq=False)
class Buffer:
    """Memory that kernels name. With no `array`, it lives in the arena from its first use to its last."""

    size: int  # in elements
    dtype: str = "f32"
    array: np.ndarray | None = None

    @classmethod
    def over(cls, array: np.ndarray) -> Buffer:
        if not array.flags.c_contiguous:
            raise ValueError("a buffer needs a contiguous array")
        return cls(array.size, _DTYPES[array.dtype.name], array)

    @property
    def nbytes(self) -> int:
        return self.size * ITEM_BYTES[self.dtype]


_DTYPES = {"float32": "f32", "float64": "f64", "bfloat16": "bf16", "uint8": "u8", "int32": "i32", "int64": "i64"}


class Kernel(Protocol):
    """A frozen dataclass whose fields (buffers, numbers, tuples, more dataclasses) determine its code."""

    def emit(self, k: Emitter) -> None:
        """Emits what one thread does. All threads run a kernel together, and meet at a barrier after it."""


def describe(kernel: object) -> tuple[str, list[Buffer]]:
    """A text that is equal for kernels that can share code, and the buffers that are this one's arguments."""
    buffers: dict[Buffer, int] = {}

    def text(part: object) -> str:
        if isinstance(part, Buffer):
            return f"{part.dtype}#{buffers.setdefault(part, len(buffers))}"
        if dataclasses.is_dataclass(part):
            return type(part).__name__ + text(tuple(getattr(part, field.name) for field in dataclasses.fields(part)))
        if isinstance(part, tuple):
            return f"({','.join(map(text, part))})"
        if part is None or isinstance(part, int | float | str):
            return repr(part)
        raise TypeError(f"a kernel cannot hold a {type(part).__name__}")

    return text(kernel), list(buffers)
