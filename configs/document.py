"""Parses a spec's YAML 1.2 or JSON within fixed limits, and turns pydantic's errors into messages about its keys."""

import json
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fusefleet.configs.errors import MAX_MISTAKES, InputError, Mistake
from fusefleet.configs.yaml12 import TOO_DEEP, SizeLimit, parse_yaml
from fusefleet.system.text import decode_text, encodable

if TYPE_CHECKING:  # `fusefleet submit` reads a spec, and starts twice as fast without pydantic
    from pydantic import ValidationError
    from pydantic_core import ErrorDetails

MAX_BYTES = 1 << 20
PATHS = ("data.path", "model.weights", "model.file")  # the keys that name files
_LINE_LENGTH = 1000
# Under these keys `2024`, `007` and `1.10` are text, exactly as they are written.
_TEXT_KEYS = frozenset(
    {"name", "path", "images", "masks", "weights", "file", "inputs", "residual", "like", "freeze", "layers"}
)


def read_document(path: Path, what: str = "spec") -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read this {what}: {error.strerror}") from None


def parse_document(text: str | bytes, *, if_empty: Any = None) -> Any:
    """Parses YAML or JSON. An empty document gives `if_empty`, or is an error if that is None."""
    if len(text) > MAX_BYTES:
        raise InputError(f"a spec may be at most {MAX_BYTES >> 20} MiB")
    text = decode(text)
    try:
        document = json.loads(text, object_pairs_hook=_without_repeats)
        _measure(document, SizeLimit(), depth=0)
    except RecursionError:
        raise InputError(TOO_DEEP) from None
    except ValueError:  # YAML reads JSON too, and can give the line of a mistake
        document = parse_yaml(text, _TEXT_KEYS)
    if document is None and if_empty is None:
        raise InputError("the spec is empty; it needs at least `model` and `data`")
    return if_empty if document is None else document


def decode(text: str | bytes) -> str:
    if isinstance(text, str):
        return text.removeprefix("\ufeff")
    try:
        return decode_text(text)
    except UnicodeDecodeError:
        raise InputError("a spec must be YAML or JSON text; save it as UTF-8") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(mapping := dict(pairs)) < len(pairs):
        raise ValueError("repeated key")
    return mapping


def _measure(value: Any, limit: SizeLimit, depth: int) -> None:
    limit.count(depth)
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        _measure(item, limit, depth + 1)


def explain(error: "ValidationError", document: Any, what: str = "spec") -> InputError:
    """Turns pydantic's error into an InputError with a line for each mistake, led by its path in the document."""
    mistakes = [
        Mistake(path=_clipped(_path(details, document)), message=_clipped(_complaint(details)))
        for details in error.errors()[:MAX_MISTAKES]
    ]
    lines = [_clipped(f"{mistake.path or f'the {what}'}: {mistake.message}") for mistake in mistakes]
    if error.error_count() > MAX_MISTAKES:
        lines.append(f"and {error.error_count() - MAX_MISTAKES} more")
    return InputError("\n".join(lines), mistakes)


def _clipped(text: str) -> str:
    return encodable(text if len(text) <= _LINE_LENGTH else f"{text[:_LINE_LENGTH]}...")


def _path(details: "ErrorDetails", document: Any) -> str:
    path = ""
    for part in details["loc"]:  # `loc` also names union members, which are not in the document
        if isinstance(document, list) and isinstance(part, int):
            path, document = f"{path}[{part}]", document[part]
        elif isinstance(document, dict) and part in document:
            path, document = f"{path}.{part}", document[part]
    if details["type"] == "missing":
        path += f".{details['loc'][-1]}"
    elif details["type"] == "unknown_key":
        path += f".{details['ctx']['key']}"
    return path.removeprefix(".")


def _complaint(details: "ErrorDetails") -> str:
    from fusefleet.configs.fields import suggest

    context, given = details.get("ctx", {}), details["input"]
    match details["type"]:
        case "unknown_key":
            return details["msg"]
        case "value_error":
            return str(context["error"])
        case "missing":
            return "this key is required"
        case "literal_error":
            return f"{_show(given)} is not supported; {suggest(given, _quoted(context['expected']))}"
        case "union_tag_invalid":
            tag = context["tag"]
            return f"{_show(tag)} is not supported; {suggest(tag, _quoted(context['expected_tags']))}"
        case "union_tag_not_found":
            return f"the key `{_quoted(context['discriminator'])[0]}` is required"
        case "model_type" | "model_attributes_type":
            return f"should be a mapping of keys to values, not {_show(given)}"
        case "tuple_type":
            return f"should be a list, not {_show(given)}"
        case "too_long":
            return f"may have at most {context['max_length']} items"
        case "string_pattern_mismatch":
            return "may not hold control characters"
    return f"{details['msg'].removeprefix('Input ').removeprefix('String ')}, not {_show(given)}"


def _quoted(text: str) -> list[str]:
    return re.findall(r"'([^']*)'", text)


def _show(value: Any) -> str:
    text = json.dumps(value, default=str, ensure_ascii=False)
    return text if len(text) <= 60 else f"{text[:60]}..."
