"""Writes a changed spec with the comments of the text that it came from, since PyYAML keeps none."""

import itertools
import re
from collections.abc import Iterator
from typing import Any

from yaml import Node

from fusefleet.configs.yaml12 import entries, outline, to_yaml

_AFTER_VALUE = re.compile(r"""[^'"#]*? (#.*)""")


def to_yaml_like(document: Any, original: str) -> str:
    """`document` as YAML, with `original`'s leading comments and the end-of-line comments of keys that remain."""
    before, lines = original.splitlines(), (text := to_yaml(document, one_key_a_line=True)).splitlines()
    places, first_keys = (
        dict(_key_lines(outline(text))),
        {line: key for key, line in [*_key_lines(outline(original))][::-1]},
    )
    for line, key in first_keys.items():
        if key in places and (comment := _AFTER_VALUE.fullmatch(before[line - 1])):
            lines[places[key] - 1] += f"  {comment[1]}"
    return "\n".join([*itertools.takewhile(lambda line: line.startswith("#"), before), *lines, ""])


def _key_lines(node: Node | None, path: str = "") -> Iterator[tuple[str, int]]:
    for step, line, value in entries(node) if node else ():
        yield path + step, line
        yield from _key_lines(value, path + step)
