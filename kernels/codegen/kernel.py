"""What a kernel is: a frozen description of work on buffers, which can emit its own code."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol, TypeVar

from fusefleet.kernels.codegen.buffer import Buffer
from fusefleet.kernels.codegen.emitter import Emitter

T = TypeVar("T")


class Kernel(Protocol):
    """A frozen dataclass whose fields (buffers, numbers, tuples, more dataclasses) determine its code."""

    def emit(self, k: Emitter) -> None:
        """Emits one thread's work. All threads run a kernel together, and finish it before any dependent kernel."""


class ByChannel:
    """A kernel whose threads each keep to their own channels of every buffer: those that `each_vector` gives them."""

    if TYPE_CHECKING:

        @property
        def channels(self) -> int: ...


def describe(kernel: object) -> tuple[str, list[Buffer]]:
    """A key that is equal for kernels that can share code, and the buffers that are this kernel's arguments."""
    buffers: dict[Buffer, int] = {}
    return _text(kernel, buffers), list(buffers)


def _text(part: object, buffers: dict[Buffer, int]) -> str:
    # A closure that called itself would be a reference cycle, and keep the buffers' memory until a garbage collection.
    if isinstance(part, Buffer):
        return f"{part.dtype}#{buffers.setdefault(part, len(buffers))}"
    if dataclasses.is_dataclass(part):
        fields = tuple(getattr(part, field.name) for field in dataclasses.fields(part))
        return type(part).__name__ + _text(fields, buffers)
    if isinstance(part, tuple):
        return f"({','.join([_text(item, buffers) for item in part])})"
    if part is None or isinstance(part, int | float | str):
        return repr(part)
    raise TypeError(f"a kernel cannot hold a {type(part).__name__}")


def with_buffers(part: T, swap: Callable[[Buffer], Buffer]) -> T:
    """The same kernel, or part of one, on other buffers."""
    result: object = part
    if isinstance(part, Buffer):
        result = swap(part)
    elif isinstance(part, tuple):
        result = tuple(with_buffers(item, swap) for item in part)
    elif dataclasses.is_dataclass(part) and not isinstance(part, type):
        fields = {field.name: with_buffers(getattr(part, field.name), swap) for field in dataclasses.fields(part)}
        result = dataclasses.replace(part, **fields)
    return result  # type: ignore[return-value]
