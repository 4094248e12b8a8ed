"""Where in a spec's text each of an error's mistakes lies, so that an editor can show it there."""

import re
from dataclasses import replace

from yaml import Node

from fusefleet.configs.document import MAX_BYTES, decode
from fusefleet.configs.errors import InputError, Mistake
from fusefleet.configs.spaces import mend_spaces
from fusefleet.configs.spec import JobSpec
from fusefleet.configs.yaml12 import entries, outline

# Errors from checking a spec against its data or the machine, some from other processes, start with a key or a layer.
_KEY = re.compile(rf"((?:{'|'.join([*JobSpec.model_fields, 'sweep'])})(?:\.\w+|\[\d+\])*): (.*)", re.DOTALL)
_LAYER = re.compile(r"(?:the last )?layer,? `([^`]+)`")


def locate(error: InputError, text: str | bytes) -> list[Mistake]:
    """The error's mistakes (at least one), with their lines. A missing key gets the line of its nearest section."""
    try:
        root = outline(mend_spaces(decode(text))[0]) if len(text) <= MAX_BYTES else None
    except InputError:
        root = None
    given = error.mistakes or (Mistake(message=str(error)),)
    mistakes = [one if one.path or one.line else _from_message(one.message, root) for one in given]
    return [replace(mistake, line=mistake.line or _find(root, mistake.path)[1]) for mistake in mistakes]


def _from_message(message: str, root: Node | None) -> Mistake:
    if found := _KEY.fullmatch(message):
        return Mistake(path=found[1], message=found[2])
    if found := _LAYER.match(message):
        layers, _ = _find(root, "model.layers")
        names = [(name := _find(layer, "name")[0]) and name.value for *_, layer in (entries(layers) if layers else ())]
        places = [f"model.layers[{index}]" for index, name in enumerate(names) if name == found[1]]
        return Mistake(path=places[-1] if places else "model", message=message)  # of duplicates, blame the last
    return Mistake(message=message)


def _find(node: Node | None, path: str) -> tuple[Node | None, int | None]:
    """The value at `path` if there is one, and the line of the last key or item on the way to it."""
    line, rest = None, f".{path}" if path else ""
    while node and rest:
        steps = [entry for entry in entries(node) if _leads(entry[0], rest)]
        if not steps:
            return None, line
        step, line, node = max(steps, key=lambda entry: len(entry[0]))  # an unknown key may hold a dot
        rest = rest.removeprefix(step)
    return node, line


def _leads(step: str, path: str) -> bool:
    return path.startswith(step) and path[len(step) : len(step) + 1] in ("", ".", "[")
