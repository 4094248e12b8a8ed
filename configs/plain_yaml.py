"""YAML 1.2 to plain values, within fixed limits.

libyaml only splits the text into events, many times faster than Python could. The values are built here, since
PyYAML's loaders follow YAML 1.1, take repeated keys, and leave aliases to be expanded without bound by whoever is next.
"""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import yaml

from fusefleet.configs.errors import MAX_MISTAKES, FlawedTextError, InputError, Mistake, encodable
from fusefleet.configs.spaces import has_odd_space, mend_spaces

MAX_DEPTH = 20
MAX_VALUES = 50_000  # counted with aliases expanded
MAX_CHARACTERS = 4_000_000  # likewise
MAX_DIGITS = 100
TOO_DEEP = f"a spec may nest at most {MAX_DEPTH} levels deep"

_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)  # a build without libyaml is as right, only slower
_TAG = "tag:yaml.org,2002:"
_KINDS = {  # the core schema, and `_` between digits
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?[0-9][0-9_]*+|0o[0-7]++|0x[0-9a-fA-F]++",
    "float": r"[-+]?(\.[0-9]++|[0-9][0-9_]*+(\.[0-9_]*+)?)([eE][-+]?[0-9]++)?|[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN)",
}
_KIND = re.compile("|".join(f"(?P<{kind}>{pattern})" for kind, pattern in _KINDS.items()))


class Budget:
    def __init__(self) -> None:
        self._values = self._characters = 0

    def spend(self, depth: int, value: object = None) -> None:
        self._values += 1
        self._characters += len(value) if isinstance(value, str) else 0
        if self._characters > MAX_CHARACTERS:
            raise InputError(f"a spec may hold at most {MAX_CHARACTERS:,} characters, with its aliases expanded")
        if depth > MAX_DEPTH:
            raise InputError(TOO_DEEP)
        if self._values > MAX_VALUES:
            raise InputError(f"a spec may hold at most {MAX_VALUES:,} values, with its aliases expanded")


@dataclass(frozen=True, eq=False)
class Node:
    event: Any  # a scalar's, or the one that starts a collection
    children: list["Node"]  # a mapping's keys and values take turns

    @property
    def line(self) -> int:
        return self.event.start_mark.line + 1

    @property
    def text(self) -> str | None:
        return getattr(self.event, "value", None)

    def entries(self) -> list[tuple[str, int, "Node"]]:
        """For each of a collection's values: its step in a path (`.key` or `[index]`), its line, and itself."""
        if isinstance(self.event, yaml.SequenceStartEvent):
            return [(f"[{index}]", item.line, item) for index, item in enumerate(self.children)]
        pairs = zip(self.children[::2], self.children[1::2], strict=True)
        return [(f".{key.text}", key.line, value) for key, value in pairs]


def parse_yaml(text: str, text_keys: Collection[str]) -> Any:
    """None for a text with no value. Scalars under `text_keys` stay as they are written."""
    written = _read(text, text_keys)
    if written.error or written.has_stray_spaces:
        mended, odd_lines = mend_spaces(text)
        meant = _read(mended, text_keys) if odd_lines else written
        if meant.error is None and odd_lines:
            raise _flawed([*odd_lines, *meant.repeats], meant.document)
        if meant.error and str(meant.error) != str(written.error):  # else they did no harm, as tabs in JSON do none
            raise _on_lines(odd_lines)
    if written.error:
        raise written.error
    if written.repeats:
        raise _flawed(written.repeats, written.document)
    return written.document


@dataclass
class _Reading:
    """One pass over a text, and what it has found."""

    text_keys: Collection[str]
    budget: Budget = field(default_factory=Budget)
    document: Any = None
    error: InputError | None = None  # which ended it
    repeats: list[Mistake] = field(default_factory=list)
    has_stray_spaces: bool = False  # odd ones, in a key or in a value that is no name or path


def _read(text: str, text_keys: Collection[str]) -> _Reading:
    reading = _Reading(text_keys)
    try:
        if root := outline(text):
            reading.document = _build(root, reading, depth=0, as_text=False)
    except InputError as error:
        reading.error = error
    return reading


def outline(text: str) -> Node | None:
    try:
        roots = _compose(yaml.parse(text, _LOADER))
    except yaml.MarkedYAMLError as error:
        if "nesting depth" in str(error.problem):  # libyaml looks ahead, and can meet its own limit before ours
            raise InputError(TOO_DEEP) from None
        message, mark = f"not valid YAML or JSON: {error.problem}", error.problem_mark
        raise (_on_line(min(mark.line, text.count("\n")) + 1, message) if mark else InputError(message)) from None
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        raise InputError(f"not valid YAML or JSON: {str(error).splitlines()[0]}") from None
    if len(roots) > 1:
        raise _at(roots[1], "a file may hold only one YAML document")
    return roots[0] if roots else None


def _compose(events: Iterator[Any]) -> list[Node]:
    """The documents. An alias is the very node that it names, so this takes no more room than the text."""
    budget, anchors, unclosed = Budget(), dict[str, Node](), [Node(None, [])]
    for event in events:
        if isinstance(event, yaml.CollectionEndEvent):
            unclosed.pop()
        elif isinstance(event, yaml.NodeEvent):
            budget.spend(len(unclosed) - 1)
            node = Node(event, [])
            if isinstance(event, yaml.AliasEvent):
                if event.anchor not in anchors:
                    raise _at(node, f"no anchor above is called `{str(event.anchor)[:40]}`")
                node = anchors[event.anchor]
            elif event.anchor is not None:
                anchors[event.anchor] = node
            unclosed[-1].children.append(node)
            if isinstance(event, yaml.CollectionStartEvent):
                unclosed.append(node)
    return unclosed[0].children


def _build(node: Node, reading: _Reading, *, depth: int, as_text: bool) -> Any:
    reading.budget.spend(depth, node.text)
    tag = "" if node.event.tag is None else "str" if node.event.tag == "!" else node.event.tag.removeprefix(_TAG)
    if tag not in {"", "map", "seq", "str", "timestamp", *_KINDS}:
        raise _at(node, f"a spec is plain data, and cannot hold the tag `{tag[:80]}`")
    if isinstance(node.event, yaml.ScalarEvent):
        reading.has_stray_spaces |= not as_text and has_odd_space(node.event.value)
        return _scalar(node, tag, as_text)
    if isinstance(node.event, yaml.SequenceStartEvent):
        return [_build(item, reading, depth=depth + 1, as_text=as_text) for item in node.children]
    mapping: dict[str, Any] = {}
    for key, value in zip(node.children[::2], node.children[1::2], strict=True):
        if not isinstance(key.event, yaml.ScalarEvent):
            raise _at(key, "a key must be text")
        if (name := key.event.value) in mapping:
            reading.repeats += _at(key, f"the key `{name[:80]}` is repeated; keep one").mistakes
        reading.has_stray_spaces |= has_odd_space(name)
        mapping.setdefault(name, _build(value, reading, depth=depth + 1, as_text=name in reading.text_keys))
    return _merge(mapping, node)


def _scalar(node: Node, tag: str, as_text: bool) -> Any:
    text = node.event.value
    if tag in ("str", "timestamp") or (not tag and node.event.style):  # quoted, or a block
        return text
    found = _KIND.fullmatch(text[: MAX_DIGITS + 1])
    kind = found.lastgroup if found else None
    if kind == "null" and tag in ("", "null"):
        return None
    if as_text or not (kind or tag):
        return text
    if len(text) > MAX_DIGITS or (tag not in ("", kind) and (tag, kind) != ("float", "int")):
        raise _at(node, f"cannot read `{text[:40]}` as {tag or kind}")
    text = text.lower().replace("_", "")
    if kind == "bool":
        return text == "true"
    if kind == "int":
        number = int(text, 0 if text.startswith(("0o", "0x")) else 10)
        return float(number) if tag == "float" else number
    return float(text.replace(".", "") if text.endswith(("inf", "nan")) else text)


def _merge(mapping: dict[str, Any], node: Node) -> dict[str, Any]:
    """Apply `<<: *anchor`. A mapping's own keys win, then the earlier anchor's."""
    bases = mapping.pop("<<", [])
    for base in bases if isinstance(bases, list) else [bases]:
        if not isinstance(base, dict):
            raise _at(node, "`<<` takes a mapping, or a list of them")
        for key, value in base.items():
            mapping.setdefault(key, value)
    return mapping


def _at(node: Node, message: str) -> InputError:
    return _on_line(node.line, message)


def _on_line(line: int, message: str) -> InputError:
    return _on_lines([Mistake(line=line, message=encodable(message))])


def _on_lines(mistakes: Sequence[Mistake]) -> InputError:
    first = list(dict.fromkeys(mistakes))[:MAX_MISTAKES]  # each use of an alias finds its mistakes again
    return InputError("\n".join(f"line {mistake.line}: {mistake.message}" for mistake in first), first)


def _flawed(mistakes: Sequence[Mistake], document: Any) -> FlawedTextError:
    error = _on_lines(mistakes)
    return FlawedTextError(str(error), error.mistakes, document)
