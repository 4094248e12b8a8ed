"""YAML for specs, through PyYAML: with YAML 1.2's scalars, within fixed limits, and with no repeated key.

PyYAML wraps libyaml, which reads a large file many times faster than Python could. Left alone it follows YAML 1.1, in
which `no` is false and `1e-3` is text, and it lets aliases expand without bound.
"""

import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import yaml
from yaml import MappingNode, Node, ScalarNode

from fusefleet.configs.errors import MAX_MISTAKES, FlawedTextError, InputError, Mistake
from fusefleet.configs.spaces import has_odd_space, mend_spaces
from fusefleet.system.text import encodable

MAX_DEPTH = 20
MAX_VALUES = 50_000  # counted with aliases expanded
MAX_CHARACTERS = 4_000_000  # likewise
MAX_DIGITS = 100
TOO_DEEP = f"a spec may nest at most {MAX_DEPTH} levels deep"

_TAG = "tag:yaml.org,2002:"
_SCALARS = {  # YAML 1.2's core schema, and `_` between digits
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?[0-9][0-9_]*+|0o[0-7]++|0x[0-9a-fA-F]++",
    "float": r"[-+]?(\.[0-9]++|[0-9][0-9_]*+(\.[0-9_]*+)?)([eE][-+]?[0-9]++)?|[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN)",
}


class SizeLimit:
    def __init__(self) -> None:
        self._values = self._characters = 0

    def count(self, depth: int, value: object = None) -> None:
        self._values += 1
        self._characters += len(value) if isinstance(value, str) else 0
        if self._characters > MAX_CHARACTERS:
            raise InputError(f"a spec may hold at most {MAX_CHARACTERS:,} characters, with its aliases expanded")
        if depth > MAX_DEPTH:
            raise InputError(TOO_DEEP)
        if self._values > MAX_VALUES:
            raise InputError(f"a spec may hold at most {MAX_VALUES:,} values, with its aliases expanded")


class _Composer(yaml.composer.Composer, yaml.CSafeLoader):
    """PyYAML's composer in Python, since the one in C cannot be stopped at a limit."""

    yaml_implicit_resolvers: dict[Any, Any] = {}  # noqa: RUF012

    def __init__(self, text: str) -> None:
        yaml.CSafeLoader.__init__(self, text)
        self.anchors, self._limit, self._depth = {}, SizeLimit(), 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._limit.count(self._depth)
        event: Any = self.peek_event()
        if not isinstance(event, yaml.AliasEvent):
            self.anchors.pop(event.anchor, None)  # YAML 1.2 lets an anchor be used again
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node


class _Constructor(yaml.constructor.SafeConstructor):
    def construct_integer(self, node: ScalarNode) -> int:
        return int(node.value.replace("_", ""), 0 if node.value.startswith(("0o", "0x")) else 10)  # 010 is ten


class _Dumper(yaml.SafeDumper):
    """Quotes any text that either version of YAML would take for something else."""

    def ignore_aliases(self, data: Any) -> bool:
        return True


_Constructor.add_constructor(f"{_TAG}int", _Constructor.construct_integer)  # type: ignore[type-var]
for _kind, _pattern in _SCALARS.items():
    for _class in (_Composer, _Dumper):
        _class.add_implicit_resolver(_TAG + _kind, re.compile(rf"(?:{_pattern})\Z"), None)


def to_yaml(document: Any, *, one_key_a_line: bool = False) -> str:
    style = False if one_key_a_line else None
    return yaml.dump(
        document, None, _Dumper, default_flow_style=style, sort_keys=False, allow_unicode=True, width=1 << 16
    )


def parse_yaml(text: str, text_keys: Collection[str]) -> Any:
    """The parsed document, or None if it is empty. Scalars under `text_keys` stay as they are written."""
    written = _read(text, text_keys)
    if written.error or written.has_stray_spaces:
        mended, odd_lines = mend_spaces(text)
        meant = _read(mended, text_keys) if odd_lines else written
        if meant.error is None and odd_lines:
            raise _flawed([*odd_lines, *meant.repeats], meant.document)
        if meant.error and str(meant.error) != str(written.error):  # else the spaces were harmless, like tabs in JSON
            raise _on_lines(odd_lines)
    if written.error:
        raise written.error
    if written.repeats:
        raise _flawed(written.repeats, written.document)
    return written.document


def outline(text: str) -> Node | None:
    """The text's nodes, which know their lines. An alias is the very node that it names."""
    with _as_input_error(text):
        composer = _Composer(text)
        root = composer.get_node() if composer.check_node() else None
        if composer.check_node():
            raise _at(composer.get_node(), "a spec may be only one YAML document")
        return root


def entries(node: Node) -> list[tuple[str, int, Node]]:
    """For each value in a mapping or a list: its step in a path (`.key` or `[index]`), its line, and its node."""
    if isinstance(node, MappingNode):
        return [(f".{key.value}", _line(key), value) for key, value in node.value if isinstance(key, ScalarNode)]
    items = [] if isinstance(node, ScalarNode) else node.value
    return [(f"[{index}]", _line(item), item) for index, item in enumerate(items)]


@dataclass
class _Reading:
    """One pass over a text, and what it has found."""

    text_keys: Collection[str]
    limit: SizeLimit = field(default_factory=SizeLimit)
    document: Any = None
    error: InputError | None = None  # the error that ended the pass
    repeats: list[Mistake] = field(default_factory=list)
    has_stray_spaces: bool = False  # a non-ASCII space in a key, or in a value that is no name or path


def _read(text: str, text_keys: Collection[str]) -> _Reading:
    reading = _Reading(text_keys)
    try:
        with _as_input_error(text):
            if root := outline(text):
                reading.document = _Constructor().construct_document(_checked(root, reading, 0, as_text=False))
    except InputError as error:
        reading.error = error
    return reading


def _checked(node: Any, reading: _Reading, depth: int, *, as_text: bool) -> Node:
    """A copy that is safe to construct: with aliases expanded, no repeated key, and text tagged as text."""
    reading.limit.count(depth, node.value)
    tag, value = node.tag.removeprefix(_TAG), node.value
    if tag not in {"map", "seq", "str", "timestamp", *_SCALARS}:
        raise _at(node, f"a spec is plain data, and cannot hold the tag `{tag[:80]}`")
    if isinstance(node, ScalarNode):
        reading.has_stray_spaces |= not as_text and has_odd_space(value)
        if tag in ("str", "timestamp") or (as_text and tag != "null"):
            tag = "str"
        elif len(value) > MAX_DIGITS or not re.fullmatch(_SCALARS.get(tag, "(?!)"), value):
            raise _at(node, f"cannot read `{value[:40]}` as {tag}")
    elif isinstance(node, MappingNode):
        pairs: dict[str, tuple[Node, Node]] = {}
        for key, item in node.value:
            if not isinstance(key, ScalarNode):
                raise _at(key, "a key must be text")
            if (name := key.value) in pairs:
                reading.repeats += _at(key, f"the key `{name[:80]}` is repeated; keep one").mistakes
            reading.has_stray_spaces |= has_odd_space(name)
            key = ScalarNode(_TAG + ("merge" if name == "<<" else "str"), name)
            pairs.setdefault(name, (key, _checked(item, reading, depth + 1, as_text=name in reading.text_keys)))
        tag, value = "map", list(pairs.values())
    else:
        tag, value = "seq", [_checked(item, reading, depth + 1, as_text=as_text) for item in value]
    return type(node)(_TAG + tag, value, node.start_mark, node.end_mark)


@contextmanager
def _as_input_error(text: str) -> Iterator[None]:
    try:
        yield
    except yaml.MarkedYAMLError as error:
        if "nesting depth" in str(error.problem):  # libyaml looks ahead, and can meet its own limit before ours
            raise InputError(TOO_DEEP) from None
        message, mark = f"not valid YAML or JSON: {str(error.problem)[:200]}", error.problem_mark
        raise (_on_line(min(mark.line, text.count("\n")) + 1, message) if mark else InputError(message)) from None
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        raise InputError(f"not valid YAML or JSON: {str(error).splitlines()[0]}") from None


def _line(node: Any) -> int:
    return node.start_mark.line + 1


def _at(node: Any, message: str) -> InputError:
    return _on_line(_line(node), message)


def _on_line(line: int, message: str) -> InputError:
    return _on_lines([Mistake(line=line, message=encodable(message))])


def _on_lines(mistakes: Sequence[Mistake]) -> InputError:
    first = list(dict.fromkeys(mistakes))[:MAX_MISTAKES]  # each use of an alias finds its mistakes again
    return InputError("\n".join(f"line {mistake.line}: {mistake.message}" for mistake in first), first)


def _flawed(mistakes: Sequence[Mistake], document: Any) -> FlawedTextError:
    error = _on_lines(mistakes)
    return FlawedTextError(str(error), error.mistakes, document)
