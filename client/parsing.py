"""JSON replies to the dataclasses of `configs/replies.py`.

Unknown fields are ignored and states stay plain text, so that a client keeps working with a newer coordinator.
"""

from dataclasses import fields, is_dataclass
from datetime import datetime
from typing import Any, TypeVar, get_args

from fusefleet.client.errors import ClientError

T = TypeVar("T")

Event = dict[str, Any]  # `seq`, `time`, `type`, and that type's fields


def from_reply(kind: type[T], reply: Any) -> T:
    try:
        return _converted(kind, reply)
    except (TypeError, ValueError) as error:
        raise ClientError(f"the coordinator's reply is no {kind.__name__.lower()}: {error}") from None


def _converted(hint: Any, value: Any) -> Any:
    for kind in () if value is None else (hint, *get_args(hint)):
        if kind is datetime:
            return datetime.fromisoformat(value)
        if isinstance(kind, type) and is_dataclass(kind):
            if kind is not hint and isinstance(value, list):
                return [_converted(kind, item) for item in value]
            return kind(
                **{one.name: _converted(one.type, value[one.name]) for one in fields(kind) if one.name in value}
            )
    return value
