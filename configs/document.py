"""A spec as text: YAML 1.2 or JSON to plain values within fixed limits, and complaints in the text's own terms."""

import codecs
import io
import json
import re
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails
from ruamel.yaml import YAML
from ruamel.yaml.composer import Composer
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, SequenceNode

from fusefleet.configs.errors import InputError
from fusefleet.configs.fields import suggest

MAX_BYTES = 1 << 20
MAX_DEPTH = 20
MAX_VALUES = 50_000  # counted with aliases expanded
_TOO_DEEP = f"a spec may nest at most {MAX_DEPTH} levels deep"
_MAX_COMPLAINTS = 10
_TAG = "tag:yaml.org,2002:"
# Under these keys `2024`, `007` and `1.10` are text, exactly as they are written.
_TEXT_KEYS = frozenset({"name", "path", "weights", "inputs", "residual"})


def read_document(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read this spec: {error.strerror}") from None


def parse_document(text: str | bytes) -> Any:
    if len(text) > MAX_BYTES:
        raise InputError(f"a spec may be at most {MAX_BYTES >> 20} MiB")
    text = _decode(text).removeprefix("\ufeff")
    try:
        try:
            return json.loads(text, object_pairs_hook=_without_repeats)
        except ValueError:
            # YAML reads JSON too, and can give the line of a mistake.
            return _parse_yaml(text)
    except RecursionError:
        raise InputError(_TOO_DEEP) from None


def _decode(text: str | bytes) -> str:
    if isinstance(text, str):
        return text
    try:
        # Windows PowerShell writes UTF-16.
        return text.decode("utf-16" if text.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8")
    except UnicodeDecodeError:
        raise InputError("a spec must be YAML or JSON text; save it as UTF-8") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(mapping := dict(pairs)) < len(pairs):
        raise ValueError("repeated key")
    return mapping


class _Budget:
    def __init__(self) -> None:
        self.values = 0

    def spend(self, depth: int) -> None:
        self.values += 1
        if depth > MAX_DEPTH:
            raise InputError(_TOO_DEEP)
        if self.values > MAX_VALUES:
            raise InputError(f"a spec may hold at most {MAX_VALUES:,} values, with its aliases expanded")


class _BoundedComposer(Composer):
    """Stops at a limit as soon as it is reached, since parsing all that fits in MAX_BYTES can take a minute."""

    def __init__(self, loader: YAML) -> None:
        super().__init__(loader)
        self.warn_double_anchors = False  # YAML allows them
        self._budget, self._level = _Budget(), 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._budget.spend(self._level)
        self._level += 1
        node = super().compose_node(parent, index)
        self._level -= 1
        return node


def _parse_yaml(text: str) -> Any:
    yaml = YAML(typ="safe", pure=True)
    yaml.Composer = _BoundedComposer  # type: ignore[assignment]
    try:
        root = yaml.compose(text)
    except MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        raise InputError(f"{line}not valid YAML or JSON: {error.problem}") from None
    except (YAMLError, ValueError, OverflowError, AssertionError) as error:  # the last is a bad %YAML directive
        raise InputError(f"not valid YAML or JSON: {str(error).splitlines()[0]}") from None
    if root is None:
        raise InputError("the spec is empty; it needs at least `model` and `data`")
    return _build(root, yaml, _Budget(), depth=0, as_text=False)


def _build(node: Node, yaml: YAML, budget: _Budget, *, depth: int, as_text: bool) -> Any:
    """Plain values from YAML nodes. The library's own loader would expand aliases without bound."""
    budget.spend(depth)
    kind = str(node.tag).removeprefix(_TAG)
    if kind not in {"map", "seq", "str", "int", "float", "bool", "null", "timestamp"}:
        raise _at(node, f"a spec is plain data, and cannot hold the tag `{kind}`")
    if isinstance(node, SequenceNode):
        return [_build(item, yaml, budget, depth=depth + 1, as_text=as_text) for item in node.value]
    if isinstance(node, MappingNode):
        mapping: dict[str, Any] = {}
        for key, value in node.value:
            if not isinstance(key.value, str):
                raise _at(key, "a key must be text")
            if key.value in mapping:
                raise _at(key, f"the key `{key.value}` is repeated; keep one")
            mapping[key.value] = _build(value, yaml, budget, depth=depth + 1, as_text=key.value in _TEXT_KEYS)
        return _merge(mapping, node)
    if kind == "null":
        return None
    if as_text or kind not in {"int", "float", "bool"}:
        return node.value
    try:
        return yaml.constructor.construct_object(node)
    except (ValueError, LookupError):
        raise _at(node, f"cannot read `{node.value[:40]}` as {kind}") from None


def _merge(mapping: dict[str, Any], node: Node) -> dict[str, Any]:
    """Apply `<<: *anchor`. A mapping's own keys win, then the earlier anchor's."""
    bases = mapping.pop("<<", [])
    for base in bases if isinstance(bases, list) else [bases]:
        if not isinstance(base, dict):
            raise _at(node, "`<<` takes a mapping, or a list of them")
        mapping = base | mapping
    return mapping


def _at(node: Node, message: str) -> InputError:
    return InputError(f"line {node.start_mark.line + 1}: {message}")


def to_yaml(document: Any) -> str:
    yaml = YAML(typ="safe", pure=True)
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.width = 1 << 16
    text = io.StringIO()
    yaml.dump(document, text)
    return text.getvalue()


def explain(error: ValidationError, document: Any) -> str:
    """One line for each mistake, led by its path in the document."""
    lines = [f"{_path(details, document)}: {_complaint(details)}" for details in error.errors()[:_MAX_COMPLAINTS]]
    if error.error_count() > _MAX_COMPLAINTS:
        lines.append(f"and {error.error_count() - _MAX_COMPLAINTS} more")
    return "\n".join(lines)


def _path(details: ErrorDetails, document: Any) -> str:
    path = ""
    for part in details["loc"]:  # it also names union members, which are not in the document
        if isinstance(document, list) and isinstance(part, int):
            path, document = f"{path}[{part}]", document[part]
        elif isinstance(document, dict) and part in document:
            path, document = f"{path}.{part}", document[part]
    if details["type"] == "missing":
        path += f".{details['loc'][-1]}"
    elif details["type"] == "unknown_key":
        path += f".{details['ctx']['key']}"
    return path.removeprefix(".") or "the spec"


def _complaint(details: ErrorDetails) -> str:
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
