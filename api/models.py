"""What the routes return, beside the replies of `configs/replies.py`."""

from collections.abc import Iterable
from functools import cache
from typing import Any, Generic, TypeVar

from pydantic import BaseModel, Field, TypeAdapter

Item = TypeVar("Item")


@cache
def adapter(kind: type) -> TypeAdapter[Any]:
    """Validates and dumps a reply's dataclass."""
    return TypeAdapter(kind)


class Layer(BaseModel, frozen=True):
    name: str
    op: str
    shape: list[int] = Field(description="Of one sample's output: channels, height, width.")
    parameters: int
    fusions: list[str] = Field(description="The work that its kernels do on the way, such as `bn`, `relu` or `update`.")
    fused_into: list[str] = Field(description="The layers that compute this one as they read it; it is never stored.")


class Facts(BaseModel, frozen=True, extra="allow"):
    """What a job would be."""

    spec: dict[str, Any] = Field(description="With every default filled in.")
    input_shape: list[int]
    classes: int
    train_samples: int
    val_samples: int
    parameters: int
    layers: list[Layer]
    notes: list[str] = Field(description="Such as files that are left out, and which weights are loaded.")
    steps_per_epoch: int
    total_steps: int
    ranks: int
    threads: int
    memory_bytes: int = Field(description="An estimate, for all ranks together.")


class Host(BaseModel, frozen=True):
    name: str
    launchers: list[str]
    cores: int
    cores_in_use: int
    memory_bytes: int | None
    memory_in_use: int = Field(description="By the jobs' estimates.")
    jobs: list[str]
    error: str | None = Field(default=None, description="Why it did not answer, if it was asked in the last minute.")


class Page(BaseModel, Generic[Item]):
    items: list[Item]
    next: str | None = Field(default=None, description="The cursor of the next page, or null on the last.")


def page_json(items: Iterable[bytes], cursor: int | None) -> bytes:
    """A `Page` of items that are JSON already."""
    return b'{"items":[%b],"next":%b}' % (b",".join(items), b"null" if cursor is None else b'"%d"' % cursor)
