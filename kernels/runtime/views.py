"""Kernels that differ only in where a slice of channels starts share their code, and get different addresses."""

import dataclasses
from dataclasses import dataclass
from typing import Any, TypeVar

from fusefleet.kernels.codegen.buffer import Buffer
from fusefleet.kernels.leaves import Broadcast
from fusefleet.kernels.sinks import Partials
from fusefleet.kernels.sources import Tensor

T = TypeVar("T")


@dataclass(frozen=True, eq=False, kw_only=True)
class View(Buffer):
    """The last `size` elements of another buffer."""

    whole: Buffer


def with_views(kernel: T) -> T:
    """The same kernel, with each slice's channel offset moved out of its code and into a `View`."""
    return _moved(kernel, {})


def _moved(part: Any, views: dict[tuple[Buffer, int], View]) -> Any:
    if isinstance(part, Tensor | Partials):
        if not part.first:
            return part
        view = View(part.buffer.size - part.first, part.buffer.dtype, whole=part.buffer)
        return dataclasses.replace(part, buffer=views.setdefault((part.buffer, part.first), view), first=0)
    if isinstance(part, tuple):
        items = tuple(_moved(item, views) for item in part)
        return part if all(new is old for new, old in zip(items, part, strict=True)) else items
    if isinstance(part, Buffer | Broadcast) or not dataclasses.is_dataclass(part) or isinstance(part, type):
        return part
    fields = {field.name: getattr(part, field.name) for field in dataclasses.fields(part)}
    changes = {name: new for name, old in fields.items() if (new := _moved(old, views)) is not old}
    return dataclasses.replace(part, **changes) if changes else part
